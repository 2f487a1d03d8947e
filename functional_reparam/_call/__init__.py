"""One forward. The folders above run it, and add to it, through these names."""

from .extension import Extension, Forward
from .options import CallOptions
from .remat import named_blocks
from .run import find_method, run_call

__all__ = ["CallOptions", "Extension", "Forward", "find_method", "named_blocks", "run_call"]
