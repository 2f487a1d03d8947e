"""Folders in the format of the compressed-tensors package, which transformers loads."""
