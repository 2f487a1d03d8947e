"""Keeping derived weights out of what autograd saves.

Autograd would hold every derived weight until backward. Under `lazy=True` and in a block that FSDP
has sharded it is given a recipe in their place, which derives the weight again.
"""

import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from .._base.protocol import Tensors
from .._base.torch_private import in_backward, saving_hook, version, view_base

_Value = TypeVar("_Value")
PLAIN = (None, True)


def region_now() -> tuple[object, bool]:
    """Changes on the way into a checkpoint: the reentrant kind turns gradients off."""
    hook = saving_hook()
    return None if isinstance(hook, Lean) else hook, torch.is_grad_enabled()


def in_plain_region() -> bool:
    """Whether this code runs once, with gradients on."""
    return region_now() == PLAIN and not in_backward()


def leanly(derive: Callable[[], _Value], tensors: Tensors) -> _Value:
    """Run a derivation from `tensors`, through the running `Lean` if there is one."""
    hook = saving_hook()
    if isinstance(hook, Lean) and torch.is_grad_enabled():
        return hook.derive(derive, derive, tensors)
    return derive()


def _memory_of(value: Any) -> Tensor:
    """The base of a tensor, or of the part of an unbuilt weight that is built."""
    tensor = value if isinstance(value, Tensor) else value.x
    tensor = tensor[0] if isinstance(tensor, tuple) else tensor
    base = view_base(tensor)
    return tensor if base is None else base


def _unchanged(tensor: Tensor, expected: int, name: str) -> Tensor:
    """Autograd leaves this check to whoever packs its tensors."""
    if version(tensor) != expected:
        raise RuntimeError(
            f"{name} is needed for the gradient, but has been modified by an inplace operation "
            "since the forward pass. Change it after backward()."
        )
    return tensor


class _Recipe:
    """One derivation. It runs at most once more, and goes with the last node that needs it."""

    def __init__(self, again: Callable[[], Any], tensors: Tensors) -> None:
        self.again, self.count = again, 0
        self.sources = [(tensor, version(tensor), repr(key)) for key, tensor in tensors.items()]
        self.results: list[Tensor] = []

    def pack(self, tensor: Tensor) -> Callable[[], Tensor]:
        index = self.count
        self.count += 1
        return lambda: self.result(index)

    def result(self, index: int) -> Tensor:
        """What the derivation saves at this place in its order, or at -1 what it gives."""
        if not self.results:
            for source in self.sources:
                _unchanged(*source)
            saved: list[Tensor] = []
            keep = saved_tensors_hooks(lambda tensor: saved.append(tensor.detach()), _unpack)
            with torch.enable_grad(), keep:
                weight = _memory_of(self.again()).detach()
            if len(saved) != self.count:
                raise RuntimeError(
                    f"The transforms of {self.sources[0][2]} ran other operations the second "
                    "time. They must depend only on their tensors and torch's random numbers."
                )
            self.results = [*saved, weight]
        return self.results[index]


def _unpack(packed: Any) -> Tensor:
    tensor: Tensor = packed()
    return tensor


class Lean:
    """The hook that packs tensors for backward while it is open."""

    def __init__(self) -> None:
        self._weights: dict[int, tuple[weakref.ref[Tensor], int, _Recipe]] = {}
        self._hooks: saved_tensors_hooks | None = saved_tensors_hooks(self, _unpack)
        self._hooks.__enter__()

    def close(self) -> None:
        if self._hooks is not None:
            self._hooks.__exit__()
        self._hooks, self._weights = None, {}

    def derive(
        self, first: Callable[[], _Value], again: Callable[[], _Value], tensors: Tensors
    ) -> _Value:
        """Run `first`, and have backward run `again`. Both read `tensors`, which may not change."""
        recipe = _Recipe(again, tensors)
        with saved_tensors_hooks(recipe.pack, _unpack):
            value = first()
        memory = _memory_of(value)
        self._weights[id(memory)] = (weakref.ref(memory), version(memory), recipe)
        return value

    def __call__(self, tensor: Tensor) -> Callable[[], Tensor]:
        now, memory = version(tensor), _memory_of(tensor)
        known = self._weights.get(id(memory))
        if known is not None and known[0]() is memory and tensor.layout == torch.strided:
            _, before, recipe = known
            kinds = [(t.dtype, t.is_conj(), t.is_neg()) for t in (tensor, memory)]
            if now == before and kinds[0] == kinds[1]:
                view = (tensor.shape, tensor.stride(), tensor.storage_offset())
                return lambda: recipe.result(-1).as_strided(*view)
        kept = tensor.detach()
        return lambda: _unchanged(kept, now, f"A tensor of shape {tuple(kept.shape)}")
