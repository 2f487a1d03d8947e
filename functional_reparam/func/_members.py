"""The members of a `vmap`: dividing their arguments, and joining their results."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy
import torch
from torch import Tensor

from .._base import torch_private as private
from .._base.errors import describe
from .._base.pytrees import LEAF, Structure, flatten, spell_path
from .._base.tensors import known_to_differ
from ._dims import Matched


@dataclass(frozen=True)
class Members:
    """Flat arguments, each with its batch dimension or None.

    Attributes:
        numbers: Each member's position in the user's batch.
    """

    leaves: list[Any]
    dims: list[int | None]
    structure: Structure
    numbers: Sequence[int]

    @classmethod
    def of(cls, in_dims: Any, args: tuple[Any, ...]) -> "Members":
        """Match the arguments to `in_dims`, and check that they have one size."""
        if not isinstance(in_dims, (int, tuple)):
            raise ValueError(
                "in_dims must be an int, or a tuple with an entry for each argument, not "
                f"{describe(in_dims)}."
            )
        with private.without_function_modes():
            found = Matched(args, in_dims, is_output=False)
            members = cls(found.leaves, found.dims, found.structure, ())
            sizes = [members._size(place) for place in members.mapped()]
            dims = [d and d % x.ndim for x, d in zip(found.leaves, found.dims, strict=True)]
        if not sizes:
            raise ValueError("There must be at least one tensor to map over, but in_dims has none.")
        if len(set(sizes)) > 1:
            names = dict(zip(sizes, map(members.name, members.mapped()), strict=True))
            raise ValueError(
                "All mapped tensors must have the same size in their mapped dimension, but the "
                f"sizes are {list(names)}, in {' and '.join(names.values())}. In in_dims, give "
                "None for an argument that all members share."
            )
        return replace(members, dims=dims, numbers=range(sizes[0]))

    def _size(self, place: int) -> int:
        leaf, dim = self.leaves[place], self.dims[place]
        assert dim is not None
        if not isinstance(leaf, Tensor):
            raise ValueError(
                f"in_dims maps {self.name(place)}, which is {describe(leaf)} and not a tensor. "
                "Give it the in_dim None."
            )
        if not -leaf.ndim <= dim < leaf.ndim:
            raise ValueError(
                f"in_dims maps dimension {dim} of {self.name(place)}, which has shape "
                f"{tuple(leaf.shape)}."
            )
        return leaf.shape[dim]

    def __len__(self) -> int:
        return len(self.numbers)

    def name(self, place: int) -> str:
        """Return what errors call a leaf."""
        return "args" + spell_path(self.structure.paths()[place])

    def mapped(self) -> list[int]:
        """Return the places of the leaves that have a batch dimension."""
        return [place for place, dim in enumerate(self.dims) if dim is not None]

    def tensors(self) -> list[Tensor]:
        return [leaf for leaf in self.leaves if isinstance(leaf, Tensor)]

    def arguments(self, mapped: Sequence[Tensor]) -> Any:
        """Return the arguments, with these tensors in place of the mapped ones."""
        leaves = list(self.leaves)
        for place, tensor in zip(self.mapped(), mapped, strict=True):
            leaves[place] = tensor
        return self.structure.unflatten(leaves)

    def after(self, shared: list[Tensor]) -> "Members":
        """Return these members, with a list of tensors that they share as a new first argument."""
        first = Structure(list, range(len(shared)), [LEAF] * len(shared), list)
        children = [first, *self.structure.children]
        structure = Structure(tuple, range(len(children)), children, tuple)
        return Members(
            shared + self.leaves, [None] * len(shared) + self.dims, structure, self.numbers
        )

    def _each(self, function: Callable[[Tensor, int], Any], places: Collection[int]) -> list[Any]:
        """Map the leaves in these places. A tensor that was passed twice stays one tensor."""
        leaves, done = list(self.leaves), {}
        for place in places:
            leaf, dim = leaves[place], self.dims[place]
            assert dim is not None
            if (id(leaf), dim) not in done:
                done[id(leaf), dim] = function(leaf, dim)
            leaves[place] = done[id(leaf), dim]
        return leaves

    def only(self) -> Any:
        """Return the arguments of a single member, without their batch dimension."""
        return self.structure.unflatten(self._each(Tensor.squeeze, self.mapped()))

    def in_order(self, order: list[int]) -> "Members":
        """Return copies of the members, rearranged."""
        index = torch.tensor(order, device="cpu")
        leaves = self._each(lambda x, dim: x.index_select(dim, index.to(x.device)), self.mapped())
        return replace(self, leaves=leaves, numbers=[self.numbers[i] for i in order])

    def cloned(self, places: Collection[int]) -> "Members":
        return replace(self, leaves=self._each(lambda leaf, dim: leaf.clone(), places))

    def blank(self) -> "Members":
        """Return one member of zeros, which shows the outputs' shapes for an empty batch."""

        def zeros(leaf: Tensor, dim: int) -> Tensor:
            return leaf.new_zeros(*leaf.shape[:dim], 1, *leaf.shape[dim + 1 :])

        return replace(self, leaves=self._each(zeros, self.mapped()), numbers=[0])

    def split(self, sizes: list[int]) -> Iterator["Members"]:
        """Yield views of consecutive members. One `split` keeps backward linear in their number."""
        pieces, start = self._each(lambda leaf, dim: leaf.split(sizes, dim), self.mapped()), 0
        for index, size in enumerate(sizes):
            pairs = zip(pieces, self.dims, strict=True)
            leaves = [each if dim is None else each[index] for each, dim in pairs]
            yield replace(self, leaves=leaves, numbers=self.numbers[start : start + size])
            start += size

    def chunks(self, size: int | None) -> Iterator["Members"]:
        if size is None or size >= len(self):
            return iter([self])
        return self.split([min(size, len(self) - start) for start in range(0, len(self), size)])


@dataclass(frozen=True)
class Results:
    """Flat outputs. Those with an `out_dim` are stacked along their first dimension for now."""

    leaves: list[Any]
    dims: list[int | None]
    structure: Structure

    @classmethod
    def of(cls, output: Any, out_dims: Any) -> "Results":
        """Match one member's output to `out_dims`."""
        if isinstance(output, Tensor) and isinstance(out_dims, tuple) and len(out_dims) == 1:
            out_dims = out_dims[0]
        found = Matched(output, out_dims, is_output=True)
        results = cls(found.leaves, found.dims, found.structure)
        for place, (leaf, dim) in enumerate(zip(found.leaves, found.dims, strict=True)):
            if dim is not None and not isinstance(leaf, Tensor):
                raise ValueError(
                    f"A function under vmap must only return Tensors, but {results.name(place)} is "
                    f"{describe(leaf)}. Leave it out, or give it the out_dim None."
                )
        return results

    def name(self, place: int) -> str:
        """Return what errors call a leaf."""
        return "the output" + spell_path(self.structure.paths()[place])

    def stacked(self) -> list[Tensor]:
        return [leaf for leaf, dim in zip(self.leaves, self.dims, strict=True) if dim is not None]

    def with_stacked(self, tensors: Sequence[Tensor]) -> "Results":
        new, pairs = iter(tensors), zip(self.leaves, self.dims, strict=True)
        return replace(self, leaves=[leaf if dim is None else next(new) for leaf, dim in pairs])

    def output(self) -> Any:
        pairs = zip(self.leaves, self.dims, strict=True)
        return self.structure.unflatten([x.movedim(0, dim) if dim else x for x, dim in pairs])


def joined(parts: list[Results], firsts: list[int]) -> Results:
    """Concatenate the results of several groups, whose first members are `firsts`."""
    first = parts[0]
    for part, member in zip(parts[1:], firsts[1:], strict=True):
        _require_alike(first, part, f"member {firsts[0]}", f"member {member}")
    if len(parts) == 1:
        return first
    columns = list(zip(*[part.stacked() for part in parts], strict=True))[::-1]
    first = first.with_stacked([torch.empty(0)] * len(columns))
    parts.clear()  # Each column is freed once it is copied.
    return first.with_stacked([torch.cat(columns.pop()) for _ in range(len(columns))])


def _require_alike(one: Results, other: Results, its: str, others: str) -> None:
    if one.structure != other.structure:
        raise ValueError(
            f"vmap cannot stack the outputs, which have the structure {one.structure} for {its} "
            f"and {other.structure} for {others}."
        )
    for place, (a, b, dim) in enumerate(zip(one.leaves, other.leaves, one.dims, strict=True)):
        if dim is not None and a.shape[1:] != b.shape[1:]:
            raise ValueError(
                f"vmap cannot stack {one.name(place)}, which has shape {tuple(a.shape[1:])} for "
                f"{its} and {tuple(b.shape[1:])} for {others}. Pad it to one shape, or reduce it."
            )
        if dim is None and _differ(a, b):
            raise ValueError(differs_by_member(one.name(place)))


def _differ(one: Any, other: Any) -> bool:
    if one is other:
        return False
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        return known_to_differ(one, other)
    (these, structure), (those, others) = flatten(one), flatten(other)
    if structure != LEAF:
        return structure != others or any(map(_differ, these, those))
    if type(one) is not type(other):
        return True
    is_number = isinstance(one, (float, numpy.floating))
    return not numpy.array_equal(one, other, equal_nan=is_number)


def differs_by_member(name: str) -> str:
    return f"The out_dim of {name} is None, but it differs from member to member."
