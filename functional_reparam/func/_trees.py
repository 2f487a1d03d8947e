"""Taking the tensors out of arguments and results, and putting others in their place."""

import io
import pickle
from collections.abc import Callable, Sequence
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from .._base.torch_private import pytree

_ATOMS = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device)
# Code and its like, which is never looked into or copied.
_KEPT = (type, FunctionType, MethodType, ModuleType, nn.Module, torch.Generator)


class Skeleton:
    """A pytree without its tensors.

    A leaf such as a cache may hold tensors too. Pickling finds them in any object, and shows
    whether the object has changed.
    """

    def __init__(self, tree: Any, tensors: list[Tensor]) -> None:
        """Append the distinct tensors of `tree` to `tensors`."""
        leaves, self._spec = pytree.tree_flatten(tree)
        places: dict[int, int] = {}

        def place_of(tensor: Tensor) -> int:
            if id(tensor) not in places:
                places[id(tensor)] = len(tensors)
                tensors.append(tensor)
            return places[id(tensor)]

        self._leaves = [_without_tensors(leaf, place_of) for leaf in leaves]

    def filled(self, tensors: Sequence[Tensor]) -> Any:
        """Return the tree, with these tensors in place of those that were taken out."""
        leaves = [
            tensors[leaf] if kind is Tensor else leaf.filled(tensors) if kind else leaf
            for kind, leaf in self._leaves
        ]
        return self._spec.unflatten(leaves)

    def is_like(self, other: "Skeleton") -> bool:
        """Return whether two trees differ at most in their tensors."""
        return self._spec == other._spec and all(
            kind is its_kind and (leaf is its or (kind is not None and leaf == its))
            for (kind, leaf), (its_kind, its) in zip(self._leaves, other._leaves, strict=True)
        )


def take_apart(tree: Any) -> tuple[list[Tensor], Skeleton]:
    """Return the distinct tensors of a tree, and the rest of it."""
    tensors: list[Tensor] = []
    return tensors, Skeleton(tree, tensors)


def watch_structure(tree: Any) -> tuple[list[Tensor], Callable[[], bool]]:
    """Return a tree's tensors, and a function that tells if its containers or objects changed."""
    tensors, skeleton = take_apart(tree)

    def has_changed() -> bool:
        now, rest = take_apart(tree)
        return list(map(id, now)) != list(map(id, tensors)) or not rest.is_like(skeleton)

    return tensors, has_changed


def _without_tensors(leaf: Any, place_of: Callable[[Tensor], int]) -> tuple[Any, Any]:
    if isinstance(leaf, Tensor):
        return Tensor, place_of(leaf)
    if isinstance(leaf, _ATOMS + _KEPT):
        return None, leaf
    try:
        return _Pickled, _Pickled(leaf, place_of)
    except Exception:  # A lock, an open file or an iterator, each with an error of its own.
        return None, leaf


class _Pickled:
    """An object that pytrees do not open."""

    def __init__(self, value: Any, place_of: Callable[[Tensor], int]) -> None:
        self._kept: list[Any] = []
        self._tensorless = [value]  # It serves as it is, unless it turns out to hold a tensor.

        def reference(part: Any) -> int | None:
            if isinstance(part, Tensor):
                self._tensorless = []
                return place_of(part)
            if not isinstance(part, _KEPT):
                return None
            self._kept.append(part)
            return -len(self._kept)

        class Pickler(pickle.Pickler):
            persistent_id = staticmethod(reference)

        file = io.BytesIO()
        Pickler(file).dump(value)
        self._bytes = file.getvalue()

    def filled(self, tensors: Sequence[Tensor]) -> Any:
        if self._tensorless:
            return self._tensorless[0]
        kept = self._kept

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, place: int) -> Any:
                return tensors[place] if place >= 0 else kept[-place - 1]

        return Unpickler(io.BytesIO(self._bytes)).load()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Pickled) and self._bytes == other._bytes
