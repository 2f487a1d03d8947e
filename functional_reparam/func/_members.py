"""The members of a `vmap`: dividing their arguments, and joining their results."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from .._base import torch_private as private
from .._base.errors import describe
from .._base.tensors import known_to_differ
from .._base.torch_private import pytree


@dataclass(frozen=True)
class Members:
    """Flat arguments, each with its batch dimension or None.

    Attributes:
        numbers: Each member's position in the user's batch.
    """

    leaves: list[Any]
    dims: list[int | None]
    spec: Any
    numbers: Sequence[int]

    @classmethod
    def of(cls, f: Callable[..., Any], in_dims: Any, args: tuple[Any, ...]) -> "Members":
        """Check the arguments as torch's `vmap` does."""
        with private.without_function_modes():
            size, dims, leaves, spec = private.check_batched_inputs(in_dims, args, f)
        return cls(leaves, dims, spec, range(size))

    def __len__(self) -> int:
        return len(self.numbers)

    def tensors(self) -> list[Tensor]:
        return [leaf for leaf in self.leaves if isinstance(leaf, Tensor)]

    def after(self, shared: list[Tensor]) -> "Members":
        """Return these members, with a list of tensors that they share as a new first argument."""
        spec = pytree.tree_structure((shared, *self.spec.unflatten(self.leaves)))
        return Members(shared + self.leaves, [None] * len(shared) + self.dims, spec, self.numbers)

    def _each(self, function: Callable[[Tensor, int], Any]) -> list[Any]:
        """Map the batched leaves. A tensor that was passed twice stays one tensor."""
        pairs = list(zip(self.leaves, self.dims, strict=True))
        distinct = {(id(leaf), dim): leaf for leaf, dim in pairs if dim is not None}
        mapped = {key: function(leaf, key[1]) for key, leaf in distinct.items()}
        return [mapped.get((id(leaf), dim), leaf) for leaf, dim in pairs]  # type: ignore[arg-type]

    def only(self) -> list[Any]:
        """Return the leaves of a single member, without their batch dimension."""
        return self._each(Tensor.squeeze)

    def in_order(self, order: list[int]) -> "Members":
        """Return copies of the members, rearranged."""
        index = torch.tensor(order)
        leaves = self._each(lambda leaf, dim: leaf.index_select(dim, index.to(leaf.device)))
        return replace(self, leaves=leaves, numbers=[self.numbers[i] for i in order])

    def split(self, sizes: list[int]) -> Iterator["Members"]:
        """Yield views of consecutive members. One `split` keeps backward linear in their number."""
        pieces, start = self._each(lambda leaf, dim: leaf.split(sizes, dim)), 0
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
    spec: Any

    @classmethod
    def of(cls, output: Any, out_dims: Any) -> "Results":
        """Match one member's output to `out_dims`."""
        leaves, spec = pytree.tree_flatten(output)
        if isinstance(output, Tensor) and isinstance(out_dims, tuple) and len(out_dims) == 1:
            out_dims = out_dims[0]
        is_one = isinstance(out_dims, int)
        dims: Any = (
            [out_dims] * len(leaves) if is_one else private.broadcast_to_leaves(out_dims, spec)
        )
        if dims is None:
            raise ValueError(
                f"out_dims={out_dims} is not compatible with the structure of the output, {spec}."
            )
        results = cls(leaves, dims, spec)
        for place, (leaf, dim) in enumerate(zip(leaves, dims, strict=True)):
            if dim is not None and not isinstance(leaf, Tensor):
                raise ValueError(
                    f"A function under vmap must only return Tensors, but {results.name(place)} is "
                    f"{describe(leaf)}. Leave it out, or give it the out_dim None."
                )
        return results

    def name(self, place: int) -> str:
        """Return what errors call a leaf."""
        return "the output" + path_of(self.spec, place)

    def stacked(self) -> list[Tensor]:
        return [leaf for leaf, dim in zip(self.leaves, self.dims, strict=True) if dim is not None]

    def with_stacked(self, tensors: Sequence[Tensor]) -> "Results":
        new, pairs = iter(tensors), zip(self.leaves, self.dims, strict=True)
        return replace(self, leaves=[leaf if dim is None else next(new) for leaf, dim in pairs])

    def output(self) -> Any:
        pairs = zip(self.leaves, self.dims, strict=True)
        return self.spec.unflatten([leaf.movedim(0, dim) if dim else leaf for leaf, dim in pairs])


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
    if one.spec != other.spec:
        raise ValueError(
            f"vmap cannot stack the outputs, which have the structure {one.spec} for {its} and "
            f"{other.spec} for {others}."
        )
    for place, (a, b, dim) in enumerate(zip(one.leaves, other.leaves, one.dims, strict=True)):
        if dim is not None and a.shape[1:] != b.shape[1:]:
            raise ValueError(
                f"vmap cannot stack {one.name(place)}, which has shape {tuple(a.shape[1:])} for "
                f"{its} and {tuple(b.shape[1:])} for {others}. Pad it to one shape, or reduce it."
            )
        if dim is None and a is not b and _differ(a, b):
            raise ValueError(differs_by_member(one.name(place)))


def _differ(one: Any, other: Any) -> bool:
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        return known_to_differ(one, other)
    return type(one) is not type(other) or (one == other) is not True


def differs_by_member(name: str) -> str:
    return f"The out_dim of {name} is None, but it differs from member to member."


def path_of(spec: Any, place: int) -> str:
    """Return the keys that lead to a leaf, as in `['loss'][0]`."""
    paths, _ = pytree.tree_flatten_with_path(spec.unflatten(list(range(spec.num_leaves))))
    return next((pytree.keystr(path) for path, leaf in paths if leaf == place), "")
