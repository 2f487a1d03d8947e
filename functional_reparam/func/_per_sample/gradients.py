"""What `per_sample_grad` returns."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._base import torch_private as private
from ..._base.autocast import outside_autocast
from ..._base.errors import describe, listing
from ..._base.pytrees import Structure, flatten, spell_path
from ..._base.tensors import widen
from .._stand_ins.contract import in_order, order_of
from .blocks import Block
from .stacked import Stacked


class Part(NamedTuple):
    """Some members' gradients of some leaves. No two parts have a gradient in common.

    Attributes:
        members: Their positions in the batch.
    """

    members: Tensor
    block: Block | Stacked


class Gradients:
    """Each member's gradient, of which you can ask four statistics.

    They are in at least single precision: a sum that is rounded to half precision can move by far
    more than one member's share of it. Ask before you change the parameters in place.
    """

    def __init__(
        self,
        count: int,
        leaves: list[Tensor],
        structure: Structure,
        parts: list[Part],
        kept: list[tuple[Tensor, int]],
    ) -> None:
        self._count, self._leaves, self._structure = count, leaves, structure
        self._parts, self._kept = parts, kept

    def __len__(self) -> int:
        return self._count

    def __repr__(self) -> str:
        return f"Gradients({self._count} members, {len(self._leaves)} leaves)"

    @property
    def factored(self) -> Any:
        """A tree like `params`, with True for the leaves that reach the weight of a product."""
        places = {i for _, block in self._parts if block.has_products for i in block.leaves}
        return self._structure.unflatten([place in places for place in range(len(self._leaves))])

    def norms(self) -> Tensor:
        """Return each member's norm over all leaves, of shape (members,)."""
        norms = self._norms(1)
        if private.has_values(norms) and private.any_in_batch(~norms.isfinite()):
            # Squares overflow long before a gradient does.
            narrowest = min(torch.finfo(self._dtype_of(leaf)).max for leaf in self._leaves)
            factor = narrowest**-0.625
            norms = torch.where(norms.isfinite(), norms, self._norms(factor) / factor)
        return norms

    def sum(self, weights: Tensor | None = None) -> Any:
        """Return the sum of the members' gradients, as a tree like `params`.

        Args:
            weights: A factor for each member, of shape (members,).
        """
        return self._sum(weights, list(self._parts))

    def _sum(self, weights: Tensor | None, parts: list[Part]) -> Any:
        """Empty `parts` while summing, the largest last, so that their memory can be freed."""
        shares = self._zeros() + 1 if weights is None else self._checked_weights(weights)
        parts.sort(key=lambda part: -part.block.size)
        return self._by_leaf(parts, lambda part: part.block.sums(shares[part.members]))

    def sum_of_squares(self) -> Any:
        """Return the sum of the members' squared gradients, as a tree like `params`.

        It is the diagonal of the empirical Fisher information, times the number of members.
        """
        return self._by_leaf(list(self._parts), lambda part: part.block.squares(), is_real=True)

    def dots(self, directions: Any) -> Tensor:
        """Return each member's product with each of k directions, of shape (members, k).

        Args:
            directions: A tree like `params`, whose leaves have a first dimension of size k.
        """
        stacks = self._checked_directions(directions)
        if not len(stacks[0]):
            return self._zeros(0)
        return self._by_member(lambda block: block.dots(stacks), len(stacks[0]))

    def _norms(self, factor: float) -> Tensor:
        squares = self._by_member(lambda block: block.squared_norms(factor))
        return torch.where(squares == 0, 0, torch.where(squares == 0, 1, squares).sqrt())

    def _by_member(self, of_block: Callable[[Any], Tensor], *shape: int) -> Tensor:
        self._require_unchanged()
        total = self._zeros(*shape)
        for members, block in self._parts:
            found = outside_autocast(self._leaves, functools.partial(of_block, block))
            total = total.index_add(0, members, found.to(total))
        return total

    def _by_leaf(
        self, parts: list[Part], of_part: Callable[[Part], dict[int, Tensor]], is_real: bool = False
    ) -> Any:
        totals: dict[int, Tensor] = {}
        self._require_unchanged()
        while parts:
            for place, found in outside_autocast(
                self._leaves, lambda: of_part(parts.pop())
            ).items():
                totals[place] = totals[place] + found if place in totals else found
        leaves = []
        for place, leaf in enumerate(self._leaves):
            like = leaf.real if is_real else leaf
            total = totals.pop(place) if place in totals else torch.zeros_like(like)
            # In the leaf's order of memory, which a fused optimizer takes for granted.
            leaves.append(in_order(total.to(widen(like.new_empty(0)).dtype), order_of(leaf)))
        return self._structure.unflatten(leaves)

    @staticmethod
    def _dtype_of(leaf: Tensor) -> torch.dtype:
        return torch.promote_types(leaf.dtype.to_real(), torch.float32)

    def _zeros(self, *shape: int) -> Tensor:
        dtype = functools.reduce(torch.promote_types, map(self._dtype_of, self._leaves))
        return torch.zeros(self._count, *shape, dtype=dtype, device=self._leaves[0].device)

    def _require_unchanged(self) -> None:
        if any(private.version(tensor) != version for tensor, version in self._kept):
            raise RuntimeError(
                "A layer's input has been changed in place since per_sample_grad ran, and the "
                "gradients are computed from it. Ask for their statistics before that change."
            )

    def _checked_weights(self, weights: Any) -> Tensor:
        if not isinstance(weights, Tensor) or weights.is_complex():
            raise TypeError(f"weights must be a real tensor, not {describe(weights)}.")
        if weights.shape != (self._count,):
            raise ValueError(
                f"weights must have one entry for each member, shape ({self._count},), not "
                f"{tuple(weights.shape)}."
            )
        return weights.to(self._zeros())

    def _checked_directions(self, directions: Any) -> list[Tensor]:
        """Return their leaves in the order of the parameters. Dicts are matched by key."""
        leaves, structure = flatten(directions)
        given, paths = dict(zip(structure.paths(), leaves, strict=True)), self._structure.paths()
        if given.keys() != set(paths):
            odd = sorted(f"params{spell_path(path)}" for path in given.keys() ^ set(paths))
            raise ValueError(
                f"directions must be a tree like params, but only one of them has {listing(odd)}."
            )
        stacks = [given[path] for path in paths]
        for path, stack, leaf in zip(paths, stacks, self._leaves, strict=True):
            is_tensor = isinstance(stack, Tensor)
            fits = is_tensor and stack.ndim > 0 and stack.shape[1:] == leaf.shape
            if not (fits and len(stack) == len(stacks[0])):
                raise ValueError(
                    f"directions{spell_path(path)} must stack k directions of shape "
                    f"{tuple(leaf.shape)}, with the same k in all leaves, but it is "
                    f"{tuple(stack.shape) if is_tensor else describe(stack)}."
                )
        return stacks


def clipped_sum(gradients: Gradients, max_norm: float) -> Any:
    """Return the sum of the gradients, each clipped to a norm. It uses `gradients` up."""
    shares = 1 / (gradients.norms() / max_norm).clamp(min=1)
    return gradients._sum(shares, gradients._parts)
