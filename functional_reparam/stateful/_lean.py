"""Keeping a sharded block's derived weights out of what autograd saves.

FSDP frees a block's originals after its forward, but autograd would hold the whole weights derived
from them until backward. So it is given a recipe in their place, which runs when FSDP has gathered
the block again.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from .._base.protocol import Tensors
from .._base.torch_private import version, view_base
from .._weights.factored import Deferred
from ._weights import Value


def _memory_of(value: Value) -> Tensor:
    tensor = value.x if isinstance(value, Deferred) else value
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

    def __init__(self, again: Callable[[], Value], tensors: Tensors) -> None:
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
    """The hook that packs tensors for backward while a sharded block runs."""

    def __init__(self) -> None:
        self._weights: dict[int, tuple[Tensor, int, _Recipe]] = {}
        self._hooks: saved_tensors_hooks | None = saved_tensors_hooks(self, _unpack)
        self._hooks.__enter__()

    def close(self) -> None:
        if self._hooks is not None:
            self._hooks.__exit__()
        self._hooks, self._weights = None, {}

    def derive(
        self, first: Callable[[], Value], again: Callable[[], Value], tensors: Tensors
    ) -> Value:
        """Run `first`, and have backward run `again`. Both read `tensors`, which may not change."""
        recipe = _Recipe(again, tensors)
        with saved_tensors_hooks(recipe.pack, _unpack):
            value = first()
        memory = _memory_of(value)
        self._weights[id(memory)] = (memory, version(memory), recipe)
        return value

    def __call__(self, tensor: Tensor) -> Callable[[], Tensor]:
        now, known = version(tensor), self._weights.get(id(_memory_of(tensor)))
        if known is not None and tensor.layout == torch.strided:
            memory, before, recipe = known
            kinds = [(t.dtype, t.is_conj(), t.is_neg()) for t in (tensor, memory)]
            if now == before and kinds[0] == kinds[1]:
                view = (tensor.shape, tensor.stride(), tensor.storage_offset())
                return lambda: recipe.result(-1).as_strided(*view)
        kept = tensor.detach()
        return lambda: _unchanged(kept, now, f"A tensor of shape {tuple(kept.shape)}")
