"""The labels of the tensors of one call, and the steps that rules are made of."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .labels import Array, Classes, Labels, along, dims_of


@dataclass
class Tracer:
    """What a trace has found so far.

    Attributes:
        exact: Whether a norm across channels freezes them.
        stored: The labels of the module's tensors, by first name.
        limit: The labels below this one are those.
        produced: The labels of each dimension that a layer's weight gives its output.
        inexact: The labels across which a LayerNorm runs.
        scaled: For each module that is a root mean square norm, the labels of that dimension.
        grids: The arrays that vary along several dimensions, of which only one may shrink.
        aligned: The labels of the rows and columns of stacks of matrices.
        heads: The labels of the queries of each `nn.MultiheadAttention`.
        place: The module and the operator that are running.
    """

    exact: bool
    classes: Classes = field(default_factory=Classes)
    stored: dict[str, Labels] = field(default_factory=dict)
    limit: int = 0
    produced: Labels = field(default_factory=list)
    inexact: Labels = field(default_factory=list)
    scaled: dict[str, Array] = field(default_factory=dict)
    grids: Labels = field(default_factory=list)
    aligned: Labels = field(default_factory=list)
    heads: Labels = field(default_factory=list)
    place: tuple[str, str] = ("", "")
    labels: WeakIdKeyDictionary = field(default_factory=WeakIdKeyDictionary)
    weights: WeakIdKeyDictionary = field(default_factory=WeakIdKeyDictionary)
    squares: WeakIdKeyDictionary = field(default_factory=WeakIdKeyDictionary)

    def reason(self, what: str) -> str:
        path, operator = self.place
        return f"{operator} in {repr(path) if path else 'the root module'} {what}"

    def of(self, tensor: Tensor) -> Labels:
        return self.labels.get(tensor, [])  # type: ignore[no-any-return]

    def give(self, tensor: Tensor, labels: Labels) -> None:
        self.labels[tensor] = labels
        self.grids += [array for array in labels if len(dims_of(array)) > 1]

    def fix(self, labels: Labels, dims: Iterable[int], what: str = "mixes them") -> Labels:
        return self.classes.fix(labels, dims, self.reason(what))

    def vector(self, tensor: Tensor, dim: int, alone: bool = False) -> Array:
        """Return the labels of one dimension.

        With `alone`, the tensor's other dimensions are fixed.
        """
        dim %= tensor.ndim
        others = set(range(tensor.ndim)) - {dim}
        own = [array for array in self.of(tensor) if alone or dim in dims_of(array)]
        for array in self.fix(own, others):
            return array.ravel()
        fixed = self.classes.fresh([2])[0][:1]
        self.classes.freeze(
            fixed, self.reason("meets a size that comes from the input or the code")
        )
        return np.broadcast_to(fixed, tensor.shape[dim])

    def couple(self, *vectors: Array) -> Array:
        for vector in vectors[1:]:
            self.classes.unite(vectors[0], vector)
        return vectors[0]

    def give_vector(self, tensor: Tensor, vector: Array, dim: int) -> None:
        self.give(tensor, [along(vector, dim, tensor.ndim)] if len(vector) > 1 else [])

    def align(self, operands: Sequence[tuple[Tensor, Sequence[int]]], ndim: int) -> Labels:
        """Unite tensors whose dimensions lie at the given places among `ndim`."""
        labels, fixed = [], set()
        for tensor, places in operands:
            own = self.of(tensor)
            labels += [placed(array, places, ndim) for array in own]
            free = set().union(*map(dims_of, own))
            for dim, place in enumerate(places):
                if tensor.shape[dim] > 1 and dim not in free and tensor.stride(dim):
                    fixed.add(place)
        what = "meets a size that comes from the input or the code"
        return self.classes.meet(
            self.fix(labels, fixed, what), self.reason("shares them among heads")
        )


def placed(array: Array, places: Sequence[int], ndim: int) -> Array:
    """Return an array with its dimensions at these places among `ndim`.

    Others must have size one.
    """
    shape = [1] * ndim
    for size, place in zip(array.shape, places, strict=True):
        if size > 1:
            shape[place] = size
    return array.transpose(np.argsort(places, kind="stable")).reshape(shape)
