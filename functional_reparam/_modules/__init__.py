"""Reading a module tree, and what is known of layer classes."""
