"""The contract that every built-in transform passes, for checking your own. It needs no pytest."""

from ._suite import CHECKS, check_transform

__all__ = ["CHECKS", "check_transform"]
