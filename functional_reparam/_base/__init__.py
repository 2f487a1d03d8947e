"""What needs no module: the protocol, error wording, and helpers for dicts and tensors."""
