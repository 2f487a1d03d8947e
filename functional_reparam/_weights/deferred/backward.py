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

from ..._base.protocol import Tensors
from ..._base.torch_private import drop_saving_hook, saving_hook, version, view_base

_Value = TypeVar("_Value")
PLAIN = (None, True)


def autograd_scope() -> tuple[object, bool]:
    """Return the saved-tensor hook and the grad mode, one of which every checkpoint changes."""
    hook = saving_hook()
    return None if isinstance(hook, _Packer) else hook, torch.is_grad_enabled()


def recomputing_weights(function: Callable[[], _Value]) -> _Value:
    """Run `function`, inside which `recomputed_in_backward` takes effect.

    Another hook, such as a checkpoint's, keeps the weights out of memory in its own way.
    """
    if autograd_scope() != PLAIN:
        return function()
    packer = _Packer()
    try:
        return _packing(packer, function)
    finally:
        packer.weights.clear()


def _packing(pack: Callable[[Tensor], Any], function: Callable[[], _Value]) -> _Value:
    """Run `function` with a saved-tensor hook, and drop the hook wherever an interrupt lands."""
    try:
        try:
            saved_tensors_hooks(pack, _unpack).__enter__()
            return function()
        finally:
            drop_saving_hook(pack)
    finally:
        drop_saving_hook(pack)


def recomputed_in_backward(
    derive: Callable[[], _Value], tensors: Tensors, again: Callable[[], _Value] | None = None
) -> _Value:
    """Run `derive`, and have backward run it or `again`. Both read `tensors`, which must stay."""
    packer = saving_hook()
    if not (isinstance(packer, _Packer) and torch.is_grad_enabled()):
        return derive()
    recipe = _Recipe(again or derive, tensors)
    value = _packing(recipe.pack, derive)
    memory = _memory_of(value)
    packer.weights[id(memory)] = (weakref.ref(memory), version(memory), recipe)
    return value


def _memory_of(value: Any) -> Tensor:
    """Return the base of a tensor, or of the part of a deferred weight that is built."""
    tensor = value if isinstance(value, Tensor) else value.x
    tensor = tensor[0] if isinstance(tensor, tuple) else tensor
    base = view_base(tensor)
    return tensor if base is None else base


def _unchanged(tensor: Tensor, expected: int, name: str) -> Tensor:
    """Return a tensor, or raise if it was written.

    Autograd leaves this to whoever packs tensors.
    """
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
        """Return what the derivation saves at this place in its order, or at -1 what it gives."""
        if not self.results:
            for source in self.sources:
                _unchanged(*source)
            saved: list[Tensor] = []
            with torch.enable_grad():
                value = _packing(lambda tensor: saved.append(tensor.detach()), self.again)
            if len(saved) != self.count:
                raise RuntimeError(
                    f"The transforms of {self.sources[0][2]} ran other operations the second "
                    "time. They must depend only on their tensors and torch's random numbers."
                )
            self.results = [*saved, _memory_of(value).detach()]
        return self.results[index]


def _unpack(packed: Any) -> Tensor:
    tensor: Tensor = packed()
    return tensor


class _Packer:
    """The hook that packs a derived weight as its recipe, and any other tensor as itself."""

    def __init__(self) -> None:
        self.weights: dict[int, tuple[weakref.ref[Tensor], int, _Recipe]] = {}

    def __call__(self, tensor: Tensor) -> Callable[[], Tensor]:
        now, memory = version(tensor), _memory_of(tensor)
        known = self.weights.get(id(memory))
        if known is not None and known[0]() is memory and tensor.layout == torch.strided:
            _, before, recipe = known
            kinds = [(t.dtype, t.is_conj(), t.is_neg()) for t in (tensor, memory)]
            if now == before and kinds[0] == kinds[1]:
                view = (tensor.shape, tensor.stride(), tensor.storage_offset())
                return lambda: recipe.result(-1).as_strided(*view)
        kept = tensor.detach()
        return lambda: _unchanged(kept, now, f"A tensor of shape {tuple(kept.shape)}")
