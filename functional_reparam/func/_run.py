"""The record that `fr.func` keeps of one run of a function."""

import functools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn, TypeAlias

from torch import Tensor

from .._base import torch_private as private
from .._base.draws import HOSTS, Draws
from .._base.tensors import is_inexact, known_to_differ
from .._base.writes import GET_DATA, SET_DATA
from ._stand_ins.style import Style

Proceed: TypeAlias = Callable[[Any, Any, dict[str, Any]], Any]


class Restart(BaseException):
    """Ends a batched run early. It is no `Exception`, so that most handlers let it pass."""


class Stop(NamedTuple):
    """Why the members of a run cannot go on together.

    Attributes:
        cause: A clause for a warning, which names the user's line.
        groups: The groups that can go on together. None is each member alone.
        is_write: Whether an operator that works in place has failed.
    """

    cause: str
    groups: list[list[int]] | None = None
    is_write: bool = False


class Run:
    """What one call of a function draws, and which of its arguments it writes.

    Attributes:
        style: What it asks of the stand-ins.
        owns_backward: Whether it is repeated for backward, apart from the runs around it.
        levels: The `vmap` levels that belong to this run.
        draws: The generators before the call.
        has_seen_draw: Whether it has called a function that may draw.
        stop: Set if it must start again, whatever the function has caught since.
        aliased: The places in `tensors` of those whose `.data` it has used.
        follows: Whether `after` must be told of every operator.
        intercepts: Whether `intercept` must.
    """

    follows = intercepts = False

    def __init__(self, tensors: list[Tensor], style: Style, owns_backward: bool = False) -> None:
        self.tensors, self.style, self.owns_backward = tensors, style, owns_backward
        self.levels: list[int] = []
        with private.without_function_modes():
            self._plain = [private.unwrapped(tensor) for tensor in tensors]
            self._versions = private.versions(self._plain)
            self.draws = Draws({tensor.device for tensor in tensors}, hosts=True)
        self.has_seen_draw = False
        self.stop: Stop | None = None
        self.aliased: set[int] = set()
        self._before: dict[int, Tensor] = {}

    def restart(self, stop: Stop) -> NoReturn:
        self.stop = self.stop or stop
        raise Restart

    def generators_used(self) -> list[Any]:
        """Return the generators that the run has drawn from.

        Another thread may move one of torch's too. Python's and numpy's cannot be watched, so
        those count whoever has moved them.
        """
        moved = self.draws.moved()
        if self.has_seen_draw or threading.active_count() == 1:
            return moved
        return [source for source in moved if source in HOSTS]

    @private.hidden
    def before_write(self, tensor: Tensor, func: Any) -> None:
        """Keep the values of the arguments that `func` may change through `tensor`."""
        for place in self._places.get(private.memory_of(tensor), ()):
            if func in (GET_DATA, SET_DATA):
                self.aliased.add(place)
            if place not in self._before:
                self._before[place] = self._plain[place].detach().clone()

    @functools.cached_property
    def _places(self) -> dict[int, list[int]]:
        places: dict[int, list[int]] = {}
        for place, tensor in enumerate(self._plain):
            places.setdefault(private.memory_of(tensor), []).append(place)
        return places

    @private.hidden
    def written(self) -> list[int]:
        """Return the places in `tensors` that have changed.

        Counters miss some writes, and modes miss others.
        """
        pairs = enumerate(zip(self._versions, private.versions(self._plain), strict=True))
        found = {place for place, (old, new) in pairs if old != new}
        for place, old in self._before.items():
            if known_to_differ(old, self._plain[place]):
                found.add(place)
            elif not is_inexact(old):  # With the same values and no graph, nothing happened.
                found.discard(place)
        return sorted(found)

    def before_draw(self) -> None:
        """Prepare for a function that may draw."""
        self.has_seen_draw = True

    def before_read(self, levels: list[int]) -> None:
        """Prepare for Python to read a tensor that is batched in these levels."""

    def intercept(self, func: Any, args: Any, kwargs: dict[str, Any], proceed: Proceed) -> Any:
        """Return an operator's result. `proceed` runs it, or another in its place."""
        return proceed(func, args, kwargs)

    def after(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> Any:
        """Return what the function gets as an operator's result."""
        return result

    def hidden_gradient_level(self, tensor: Tensor) -> int | None:
        """Return the level in which a tensor would need a gradient, had the run not detached it."""
        return None

    def for_each_member(self, tensor: Tensor) -> Tensor:
        """Return a tensor that the members share as one of which each has its own."""
        return tensor
