"""Copying a module tree."""
