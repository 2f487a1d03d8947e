"""The one stateful piece: a module that owns its originals."""

from ._as_module import as_module

__all__ = ["as_module"]
