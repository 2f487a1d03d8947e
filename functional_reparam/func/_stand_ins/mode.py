"""The mode that puts the stand-ins in the place of torch's operators."""

import functools
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ..._base import torch_private as private
from ..._base.tensors import tensors_in
from . import (
    accessors,
    attention,
    batching,
    draws,
    embeddings,
    entrywise,
    linalg,
    losses,
    norms,
    products,
    recurrent,
)
from .autocast import autocast_stand_in
from .contract import StandIn

_Result = TypeVar("_Result")
_PLAIN_NORMS = tuple(norms.PLAIN.items())
_FAMILIES = (
    accessors,
    attention,
    batching,
    draws,
    embeddings,
    entrywise,
    linalg,
    losses,
    norms,
    products,
    recurrent,
)
REPLACEMENTS: dict[Any, StandIn] = {
    func: stand_in for family in _FAMILIES for func, stand_in in family.REPLACEMENTS.items()
}


@functools.lru_cache(maxsize=4096)
def stand_ins_for(func: Any) -> list[StandIn]:
    """Return what may run in place of a function. The first that is needed does."""
    if private.is_python_operator(func):
        return [StandIn(functools.partial(_refuse_tangents, func), is_checked=False)]
    return [each for each in (REPLACEMENTS.get(func), autocast_stand_in(func)) if each]


def _refuse_tangents(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    for tensor in tensors_in((args, kwargs)) if private.in_forward_mode() else ():
        is_dual = not private.in_torch_func() and unpack_dual(tensor).tangent is not None
        if is_dual or private.is_differentiated(tensor):
            raise RuntimeError(
                f"The custom operator {func} has no forward mode, and torch would take its tangent "
                "for zero. Wrap the function that calls it in fr.func.eager, or use reverse mode."
            )
    return func(*args, **kwargs)


def has_subclass(types: Any) -> bool:
    """Return whether an argument handles functions itself, as torch's `CausalBias` does."""
    return any(each is not Tensor for each in types) and private.asks_subclasses()


class StandIns(TorchFunctionMode):
    """Runs the stand-ins. A mode is private to its thread, and turns off attention's fast path."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return self.run(func, types, args, kwargs or {})

    def run(self, func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func is functional.multi_head_attention_forward and not has_subclass(types):
            return in_mode(self, lambda: attention.open_multi_head_attention(*args, **kwargs))
        for stand_in in stand_ins_for(func):
            if has_subclass(types):  # Torch asks it next, and shows this mode what it calls.
                return NotImplemented
            if stand_in.is_needed(*args, **kwargs):
                return stand_in.run(func, args, kwargs)
        return func(*args, **kwargs)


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
