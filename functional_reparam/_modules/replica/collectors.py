"""Passing on what a call stores in a rebuilt object to the user's own.

A helper that holds the model has to be rebuilt to see the replica, but the user reads what it
collects, such as activations and gradients, from the original.
"""

import weakref
from collections import deque
from collections.abc import Callable
from types import BuiltinMethodType, CellType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from ..._base.objects import slots_of
from ..._base.tensors import tensors_in
from ..._base.torch_private import after_backward, never_traced, without_batching

_LISTS = (list, set, deque)
# These store nothing of their own.
_VIEWS = (tuple, frozenset, MethodType, BuiltinMethodType, weakref.ref, *weakref.ProxyTypes)
_OWNER = "_reparam_collectors"
_ABSENT = object()


class Collectors:
    """The rebuilt objects of one call, each with its original and what it held when last seen."""

    def __init__(self) -> None:
        self._originals: dict[int, Any] = {}
        self._copies: list[Any] = []
        self._views: list[Any] = []  # Kept, so that no other object gets one's id.
        self._held: list[dict[Any, Any]] = []

    def stands_for(self, copy: object, original: object) -> None:
        """Record a rebuilt object."""
        if id(copy) not in self._originals:
            self._originals[id(copy)] = original
            (self._views if issubclass(type(copy), _VIEWS) else self._copies).append(copy)

    def is_empty(self) -> bool:
        return not self._copies

    def begin(self, stand_ins: list[Any], originals: list[Any]) -> None:
        """Note what the copies hold, given the replica's own objects and what each stands for."""
        self._originals.update(zip(map(id, stand_ins), originals, strict=True))
        self._held = list(map(_entries, self._copies))

    def collecting(self, forward: Callable[[], Any]) -> Any:
        """Run a call, and pass on what it stores even if it raises."""
        try:
            output = forward()
        finally:
            self.pass_on()
        if torch.is_grad_enabled():
            self._pass_on_after_backward(output)
        return output

    def pass_on(self) -> None:
        """Give each original what has changed in its copy."""
        for index, copy in enumerate(self._copies):
            before, now = self._held[index], _entries(copy)
            keys = [k for k in before | now if before.get(k, _ABSENT) is not now.get(k, _ABSENT)]
            self._held[index], original = now, self._originals[id(copy)]
            if keys and isinstance(copy, _LISTS):
                original.clear()
                add = original.update if isinstance(original, set) else original.extend
                add(map(self._back, copy))
            else:
                for key in keys:
                    _store(original, self._back(key), self._back(now.get(key, _ABSENT)))

    @never_traced
    def _pass_on_after_backward(self, output: object) -> None:
        """Pass on what a hook stores in backward, through the output or a kept tensor."""
        # The copies keep this object alive. If the graph did, a kept activation would be a cycle.
        for copy in self._copies:
            if hasattr(copy, "__dict__") and not isinstance(copy, nn.Module):
                vars(copy)[_OWNER] = self
        pass_on = weakref.WeakMethod(self.pass_on)

        def when_reached(gradient: object) -> None:
            if (method := pass_on()) is not None:
                after_backward(method)

        kept = [value for entries in self._held for value in entries.values()]
        for tensor in tensors_in([output, [value for value in kept if isinstance(value, Tensor)]]):
            node = without_batching(tensor).grad_fn
            if node is not None:
                node.register_prehook(when_reached)

    def _back(self, value: object) -> Any:
        return self._originals.get(id(value), value)


def _entries(copy: Any) -> dict[Any, Any]:
    if isinstance(copy, dict):
        return dict(copy)
    if isinstance(copy, _LISTS):
        return dict(enumerate(copy))
    if isinstance(copy, CellType):
        return {"cell_contents": getattr(copy, "cell_contents", None)}
    entries = {**getattr(copy, "__dict__", {}), **slots_of(copy)}  # torch 2.16 cannot trace `|`.
    return {name: value for name, value in entries.items() if name != _OWNER}


def _store(original: Any, key: Any, value: object) -> None:
    if isinstance(original, CellType) or _is_slot(original, key):
        if value is not _ABSENT:
            object.__setattr__(original, key, value)
        return
    entries = original if isinstance(original, dict) else vars(original)
    if value is _ABSENT:
        entries.pop(key, None)
    else:
        entries[key] = value


def _is_slot(value: object, name: str) -> bool:
    return not isinstance(value, dict) and name in getattr(type(value), "__slots__", ())
