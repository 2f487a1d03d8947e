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

    def filled(self, tensors: Sequence[Tensor], as_it_was: bool = False) -> Any:
        """Return the tree, with these tensors in place of those that were taken out.

        An object that holds no tensor is the very one that was given, unless `as_it_was` asks for
        a copy from before any change.
        """
        leaves = []
        for kind, leaf in self._leaves:
            if kind is Tensor:
                leaves.append(tensors[leaf])
            else:
                leaves.append(leaf if kind is None else leaf.filled(tensors, as_it_was))
        return self._spec.unflatten(leaves)

    def is_like(self, other: "Skeleton") -> bool:
        """Return whether two trees differ at most in their tensors."""
        pairs = zip(self._leaves, other._leaves, strict=True)
        return self._spec == other._spec and all(_are_equal(*one, *its) for one, its in pairs)


def _are_equal(kind: Any, leaf: Any, other_kind: Any, other: Any) -> bool:
    has_value = kind is not None or (isinstance(leaf, _ATOMS) and type(leaf) is type(other))
    return kind is other_kind and (leaf is other or (has_value and bool(leaf == other)))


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
        self._whole = _Pickle(value, place_of, lambda part: False)
        if self._whole.has_tensor:
            self._sharing = _Pickle(value, place_of, _is_object_without_tensors)
        else:
            self._sharing = _Pickle(value, place_of, lambda part: True)

    def filled(self, tensors: Sequence[Tensor], as_it_was: bool) -> Any:
        return (self._whole if as_it_was else self._sharing).load(tensors)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Pickled) and self._whole.data == other._whole.data


def _is_object_without_tensors(part: Any) -> bool:
    if isinstance(part, (*_ATOMS, list, tuple, dict, set)):
        return False
    return not _Pickle(part, lambda tensor: 0, lambda part: False).has_tensor


class _Pickle:
    """A pickle that refers to tensors by their place, and to code and shared parts by identity."""

    def __init__(
        self, value: Any, place_of: Callable[[Tensor], int], is_shared: Callable[[Any], bool]
    ) -> None:
        file = io.BytesIO()
        pickler = _Pickler(file, place_of, is_shared)
        pickler.dump(value)
        self.data, self.kept, self.has_tensor = file.getvalue(), pickler.kept, pickler.has_tensor

    def load(self, tensors: Sequence[Tensor]) -> Any:
        return _Unpickler(io.BytesIO(self.data), tensors, self.kept).load()


class _Pickler(pickle.Pickler):
    def __init__(
        self, file: io.BytesIO, place_of: Callable[[Tensor], int], is_shared: Callable[[Any], bool]
    ) -> None:
        super().__init__(file)
        self.place_of, self.is_shared = place_of, is_shared
        self.kept: list[Any] = []
        self.has_tensor = False

    def persistent_id(self, part: Any) -> int | None:
        if isinstance(part, Tensor):
            self.has_tensor = True
            return self.place_of(part)
        if not (isinstance(part, _KEPT) or self.is_shared(part)):
            return None
        self.kept.append(part)
        return -len(self.kept)


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, tensors: Sequence[Tensor], kept: list[Any]) -> None:
        super().__init__(file)
        self.tensors, self.kept = tensors, kept

    def persistent_load(self, place: int) -> Any:
        return self.tensors[place] if place >= 0 else self.kept[-place - 1]
