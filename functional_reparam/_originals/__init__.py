"""Functions that return new originals, or a report or a module made of them."""
