"""A label for every index of every dimension, and classes of labels that must go together.

A tensor's labels are a list of arrays. Each broadcasts to the tensor, and no two vary along one
dimension. Removing a class removes every entry that has one of its labels.
"""

from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
Labels: TypeAlias = list[Array]


def dims_of(array: Array) -> set[int]:
    """Return the dimensions along which an array varies."""
    return {dim for dim, size in enumerate(array.shape) if size > 1}


def along(vector: Array, dim: int, ndim: int) -> Array:
    """Return a vector as the labels of one dimension."""
    return vector.reshape([-1 if each == dim % ndim else 1 for each in range(ndim)])


def first_of(array: Array, dims: Iterable[int]) -> Array:
    """Return an array cut down to its first index along these dimensions."""
    chosen = set(dims)
    return array[tuple(slice(1 if dim in chosen else None) for dim in range(array.ndim))]


def compact(array: Array) -> Array:
    """Return the same labels, with size one wherever they do not vary."""
    array = first_of(array, [dim for dim, stride in enumerate(array.strides) if not stride])
    for dim in dims_of(array):
        if (array == first_of(array, [dim])).all():
            array = first_of(array, [dim])
    return array.copy()


class Classes:
    """A union-find over labels. The lowest label of a class is its root.

    Attributes:
        reasons: Why classes were frozen. `why` has an index into this for each root, or 0.
    """

    def __init__(self) -> None:
        self._parent, self.why = np.zeros(0, np.int64), np.zeros(0, np.int64)
        self.reasons = [""]

    def __len__(self) -> int:
        return len(self._parent)

    def fresh(self, shape: Sequence[int]) -> Labels:
        """Return new labels for each dimension of a tensor."""
        start, sizes = len(self), [size if size > 1 else 0 for size in shape]
        self._parent = np.concatenate([self._parent, np.arange(start, start + sum(sizes))])
        self.why = np.concatenate([self.why, np.zeros(sum(sizes), np.int64)])
        ends = start + np.cumsum(sizes)
        return [
            along(np.arange(end - size, end), dim, len(shape))
            for dim, (size, end) in enumerate(zip(sizes, ends, strict=True))
            if size
        ]

    def find(self, labels: Array) -> Array:
        roots = self._parent[labels]
        while not np.array_equal(above := self._parent[roots], roots):
            self._parent[roots] = self._parent[above]  # Halving keeps long chains cheap.
            roots = self._parent[roots]
        return roots

    def unite(self, one: Array, other: Array) -> None:
        """Unite the labels that meet when the two are broadcast."""
        one, other = (each.ravel() for each in np.broadcast_arrays(one, other))
        while len(one):
            one, other = self.find(one), self.find(other)
            apart = one != other
            one, other = np.minimum(one, other)[apart], np.maximum(one, other)[apart]
            np.minimum.at(self._parent, other, one)
            frozen = other[self.why[other] > 0]
            roots = self.find(frozen)
            self.why[roots] = np.where(self.why[roots] > 0, self.why[roots], self.why[frozen])

    def freeze(self, labels: Array, reason: str) -> None:
        roots = self.find(labels.ravel())
        if not self.why[roots].all():
            self.reasons.append(reason)
            self.why[roots[self.why[roots] == 0]] = len(self.reasons) - 1

    def is_frozen(self, labels: Array) -> bool:
        return bool(self.why[self.find(labels)].all())

    def fix(self, labels: Labels, dims: Iterable[int], reason: str) -> Labels:
        """Keep the sizes of these dimensions, by uniting along them. Return the other labels.

        Fixing a head's width makes each head one class. If only one class is left, it is frozen.
        """
        dims, left = set(dims), []
        for array in labels:
            rest = first_of(array, dims) if dims & dims_of(array) else array
            if rest is not array:
                self.unite(array, rest)
                if len(np.unique(self.find(rest))) == 1:
                    self.freeze(rest, reason)
            left += [rest] if rest.size > 1 else []
        return left

    def meet(self, labels: Labels, reason: str) -> Labels:
        """Return the labels of an entrywise result, from those of all its operands."""
        found: Labels = []
        pending = list(labels)
        while pending:
            array = pending.pop()
            index = next(
                (i for i, each in enumerate(found) if dims_of(each) & dims_of(array)), None
            )
            if index is None:
                found.append(array)
                continue
            pair = [found.pop(index), array]
            common = dims_of(pair[0]) & dims_of(array)
            if all(min(dims_of(each)) in common for each in pair):  # As heads with their entries.
                pair = [self._only(each, common) for each in pair]
                self.unite(*pair)
                found.append(pair[0])
            else:  # As a head's entries with what all heads share, such as rotary frequencies.
                pending += self.fix(pair, common, reason)
        return found

    def _only(self, array: Array, dims: set[int]) -> Array:
        rest = first_of(array, dims_of(array) - dims)
        self.unite(array, rest)
        return rest
