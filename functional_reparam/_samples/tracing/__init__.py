"""Following the entries of a batch through a forward, operator by operator."""
