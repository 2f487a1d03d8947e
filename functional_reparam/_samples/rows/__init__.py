"""Giving each row of a batch its own adapters."""
