"""One forward. The folders above run it, and add to it, through these names."""

from .escapes import refuse_parameter_hooks
from .extension import Extension, Forward
from .options import CallOptions
from .remat import named_blocks
from .run import run_call
from .stage import find_method

__all__ = [
    "CallOptions",
    "Extension",
    "Forward",
    "find_method",
    "named_blocks",
    "refuse_parameter_hooks",
    "run_call",
]
