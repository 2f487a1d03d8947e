"""torch's own prune, parametrize and norms."""
