"""The route of a forward: which functions it calls, on which tensors, with which sizes.

The labels of a tensor follow from the route that leads to it. So the places that one traced call
has found hold for each later call that takes the same route, whatever it has branched on.
"""

import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..._base import torch_private as private
from ..._base.tensors import tensors_in
from ..._base.writes import may_write, written_by
from .memory import signature


class Route(TorchFunctionMode):
    """Keeps a running hash of the route.

    Attributes:
        digest: The hash so far.
    """

    def __init__(self, kind: Hashable, arguments: Any) -> None:
        self.digest = hash(kind)
        self._is_paused = self._has_written_argument = False
        self._origins: dict[int, tuple[weakref.ref[Tensor], int]] = {}
        with private.without_function_modes():
            self._arguments, self._signature = arguments, signature(arguments)
            self._memories = {private.memory_of(tensor) for tensor in tensors_in(arguments)}
        self._name_results(arguments)

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if torch.compiler.is_compiling() or self._is_paused:
            return result
        is_write = may_write(func)
        if is_write or kwargs:
            for tensor in written_by(func, args, kwargs):
                if private.memory_of(tensor) in self._memories:
                    self._has_written_argument = True
        if is_write or _holds_tensors(result):
            keywords = self._describe(tuple(kwargs.items())) if kwargs else None
            self.digest = hash((self.digest, func, self._describe(args), keywords))
            self._name_results(result)
        return result

    def has_changed_arguments(self) -> bool:
        """Return whether the forward has written a tensor or a container among its arguments."""
        return self._has_written_argument or signature(self._arguments) != self._signature

    def enter_layer(self, name: str, x: Tensor) -> int:
        """Add a layer that is about to run on `x`, and return the hash of the route up to it."""
        self.digest = hash((self.digest, name, self._describe(x), x.shape))
        return self.digest

    def as_one_step(self, run: Callable[[], Tensor]) -> Tensor:
        """Run the layer that was just entered, and leave its own functions out of the route."""
        before = self._is_paused
        try:
            self._is_paused = True
            output = run()
        finally:
            self._is_paused = before
        self._name_results(output)
        return output

    def _name_results(self, result: Any) -> None:
        for number, tensor in enumerate(tensors_in(result)):
            self._origins[id(tensor)] = weakref.ref(tensor), self.digest + number

    def _describe(self, value: Any) -> Hashable:
        """Return what an argument of a function can do to the place of an entry."""
        if isinstance(value, Tensor):
            origin = self._origins.get(id(value))
            return origin[1] if origin is not None and origin[0]() is value else None
        if isinstance(value, int):
            return 2 * value  # Python hashes -1 and -2 alike.
        if isinstance(value, (tuple, list)):
            return tuple(map(self._describe, value))
        if isinstance(value, slice):
            return self._describe((value.start, value.stop, value.step))
        return value if isinstance(value, str) else type(value).__name__


def _holds_tensors(result: Any) -> bool:
    if isinstance(result, (tuple, list)):
        return bool(result) and isinstance(result[0], Tensor)
    return isinstance(result, Tensor)
