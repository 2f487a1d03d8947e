"""What the running `fr.func` transforms ask of the stand-ins."""

import threading
from collections.abc import Callable
from typing import NamedTuple, TypeAlias, TypeVar

from torch import Tensor

from ..._base import torch_private as private
from .generators import MemberGenerators

_Result = TypeVar("_Result")
Order: TypeAlias = tuple[int, ...]


def index_order(tensor: Tensor) -> Order:
    return tuple(range(tensor.ndim))


class Style(NamedTuple):
    """How operators must run.

    Attributes:
        is_repeated: The code runs again under other transforms, and must take the same kernels.
        draw_order: Gives the order of dimensions in which a tensor's entries get their draws. With
            None, torch takes that of the memory.
        is_differentiated: `per_sample_grad` differentiates the code, with ordinary autograd.
        in_own_checkpoint: The running checkpoint is ours, which recomputes in this style.
        generators: Those of the members, inside a `vmap` that has them.
    """

    is_repeated: bool = False
    draw_order: Callable[[Tensor], Order] | None = None
    is_differentiated: bool = False
    in_own_checkpoint: bool = False
    generators: MemberGenerators | None = None


class _Running(threading.local):
    style = Style()


_running = _Running()


def current_style() -> Style:
    return _running.style


def in_style(style: Style, function: Callable[[], _Result]) -> _Result:
    before = _running.style
    try:
        _running.style = style
        return function()
    finally:
        _running.style = before


def is_transformed() -> bool:
    """Return whether a transform is running, or will be when this code runs again."""
    return private.in_torch_func() or private.in_forward_mode() or _running.style.is_repeated
