"""The mode that puts the stand-ins in the place of torch's operators."""

import traceback
from collections.abc import Callable
from typing import Any, TypeVar

from torch.overrides import TorchFunctionMode

from ..._base import torch_private as private
from . import attention, embeddings, entrywise, losses, norms, products, recurrent

_Result = TypeVar("_Result")
_PLAIN_NORMS = tuple(norms.PLAIN.items())
REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    fused: plain
    for family in (attention, embeddings, entrywise, losses, norms, products, recurrent)
    for fused, plain in family.REPLACEMENTS.items()
}


class StandIns(TorchFunctionMode):
    """Runs the stand-ins. A mode is private to its thread, and turns off attention's fast path."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return REPLACEMENTS.get(func, func)(*args, **(kwargs or {}))


class PlainNorms(TorchFunctionMode):
    """For a compiler, which cannot ask how many derivatives follow, and fuses operators anyway."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        for fused, plain in _PLAIN_NORMS:
            if func is fused:
                return plain(*args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))


def with_stand_ins(function: Callable[[], _Result]) -> _Result:
    """Run `function` with the stand-ins, which may be on already."""
    is_on = any(isinstance(mode, StandIns) for mode in private.function_modes())
    return function() if is_on else in_mode(StandIns(), function)


def in_mode(mode: TorchFunctionMode, function: Callable[[], _Result]) -> _Result:
    """Run `function` in a mode, and leave the mode wherever an interrupt lands."""
    # The second drop covers an interrupt that lands just before the first.
    try:
        try:
            mode.__enter__()
            return function()
        except KeyboardInterrupt as interrupt:
            # torch may have been about to put the mode back, and would when its frames are freed.
            traceback.clear_frames(interrupt.__traceback__)
            raise
        finally:
            private.drop_mode(mode)
    finally:
        private.drop_mode(mode)
