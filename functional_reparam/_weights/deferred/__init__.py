"""A weight that is not built yet: it acts on its layer's input, or is built when it is read."""
