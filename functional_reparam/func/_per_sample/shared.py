"""The members' gradients of one shared tensor, as a sum of products."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from ..._base.tensors import widen
from .products import Pair

TILE = 2**18  # The entries of members' gradients that exist at a time on a CPU, to fit its cache.
_TILES_ON_A_DEVICE = 64  # There each tile costs launches of kernels.
# Gram matrices cancel. Their sum must be this many roundings of its terms.
_FEWEST_ROUNDINGS = 1e4
ALL = slice(None)


class _Use(NamedTuple):
    """A pair, and which of its tokens have a gradient.

    Attributes:
        live: Their places among all members' tokens. None is all.
        ends: For each member, the place after its last such token.
    """

    pair: Pair
    live: Tensor | None = None
    ends: list[int] | None = None


class Shared:
    """All uses of one tensor, with its gradients as matrices of shape (rows, columns).

    Attributes:
        edge: Where its gradient goes on.
        shape: Its shape.
        has_products: Whether some use was a product.
        whole: The members' gradients, where that is smaller than their factors. Else None.
    """

    def __init__(self, edge: GradientEdge, shape: torch.Size, terms: list[Tensor | Pair]) -> None:
        self.edge, self.shape = edge, shape
        self.rows, self.columns = as_matrix(shape)
        pairs = [term for term in terms if isinstance(term, Pair)]
        stacks = [term for term in terms if isinstance(term, Tensor)]
        first = (stacks or [pairs[0].right])[0]
        self.count, self.device = len(first), first.device
        self.has_products, self._uses = bool(pairs), list(map(_Use, pairs))
        self.whole: Tensor | None = None
        stacks = [widen(stack).reshape(self.count, self.rows, self.columns) for stack in stacks]
        if (
            stacks
            or sum(left[0].numel() + right[0].numel() for left, right in pairs) >= shape.numel()
        ):
            stacks += [self.tile(ALL, ALL)] if pairs else []
            self.whole, self._uses = sum(stacks[1:], stacks[0]), []
        elif self.device.type == "cpu":  # Elsewhere the host would have to wait.
            self._uses = list(map(_without_dead_tokens, pairs))

    @property
    def pairs(self) -> list[Pair]:
        return [use.pair for use in self._uses]

    def spans(self, count: int, size: int) -> Iterator[slice]:
        """Divide `count` things with `size` entries each into tiles."""
        most = TILE if self.device.type == "cpu" else TILE * _TILES_ON_A_DEVICE
        step = max(1, most // max(1, size))
        return (slice(start, start + step) for start in range(0, count, step))

    def tiles(self) -> Iterator[tuple[slice, slice]]:
        """Yield the members and the rows of each tile."""
        for rows in self.spans(self.rows, self.columns):
            size = len(range(self.rows)[rows]) * self.columns
            for members in self.spans(self.count, size):
                yield members, rows

    def tile(self, members: slice, rows: slice) -> Tensor:
        """Return some rows of some members' gradients. They are new unless `whole` has them."""
        if self.whole is not None:
            return self.whole[members, rows]
        total, chosen = None, range(self.rows)[rows]
        for pair, _, ends in sorted(self._uses, key=lambda use: use.pair.is_lookup):
            end = None if ends is None else max(ends[members])
            left, right = pair.left[members, :end], widen(pair.right[members, :end])
            if not pair.is_lookup:
                left = widen(left[..., rows]).mT
                total = left @ right if total is None else total.baddbmm_(left, right)
                continue
            if total is None:
                total = right.new_zeros(len(right), len(chosen), self.columns)
            places = left[..., None] - chosen.start
            inside = places.clamp(0, len(chosen) - 1)
            total.scatter_add_(1, inside.expand_as(right), right.where(places == inside, 0))
        assert total is not None
        return total

    def weighted_sum(self, shares: Tensor) -> Tensor:
        """Return the sum of the members' gradients, each times its share, as a new tensor."""
        if self.whole is not None:
            return (shares.to(self.whole) @ self.whole.flatten(1)).view(self.shape)
        total = None
        for pair, live, _ in sorted(self._uses, key=lambda use: use.pair.is_lookup):
            by_token = shares.to(self.device)[:, None].expand(pair.right.shape[:2])
            flat = [each.flatten(0, 1) for each in (*pair, by_token)]
            left, right, share = flat if live is None else [x.index_select(0, live) for x in flat]
            right = widen(right)
            share = share.to(right)[:, None]
            if pair.is_lookup:
                total = right.new_zeros(self.rows, self.columns) if total is None else total
                total.index_add_(0, left, right * share)
                continue
            left = widen(left)
            left, right = (
                (left * share, right) if self.rows < self.columns else (left, right * share)
            )
            total = left.T @ right if total is None else total.addmm_(left.T, right)
        assert total is not None
        return total.view(self.shape)

    def squared_norms(self) -> Tensor | None:
        """Return them from the factors' Gram matrices, or None if too many digits cancel."""
        pairs = [Pair(x if x.ndim == 2 else widen(x), widen(y)) for x, y in self.pairs]
        terms = [_gram(a.left, b.left) * _gram(a.right, b.right) for a in pairs for b in pairs]
        total = torch.stack([term.sum((1, 2)) for term in terms]).sum(0)
        sizes = torch.stack([term.abs().sum((1, 2)) for term in terms]).sum(0)
        rounding = torch.finfo(total.dtype).eps * sizes
        return total if (total >= _FEWEST_ROUNDINGS * rounding).all() else None


def as_matrix(shape: torch.Size) -> tuple[int, int]:
    """Return the first size, and the product of the others."""
    return shape[:1].numel(), shape[1:].numel()


def _gram(one: Tensor, other: Tensor) -> Tensor:
    """Return the products of all pairs of tokens. A row's number stands for a one-hot vector."""
    if one.ndim == other.ndim:
        return one @ other.mT if one.ndim == 3 else one[:, :, None] == other[:, None, :]
    if one.ndim == 2:
        return _gram(other, one).mT
    return one.gather(2, other[:, None, :].expand(-1, one.shape[1], -1))


def _without_dead_tokens(pair: Pair) -> _Use:
    """Note the tokens whose product is zero, as for padding, and drop those dead in all members."""
    sizes = [torch.maximum(x.amax(2), -x.amin(2)) for x in pair if x.ndim == 3]
    is_live = (sizes[0].sign() * sizes[-1].sign() != 0) | ~(sizes[0] + sizes[-1]).isfinite()
    if not 0 < is_live.sum() < 0.9 * is_live.numel():
        return _Use(pair)
    in_any = is_live.any(0)
    if not in_any.all():
        pair, is_live = Pair(pair.left[:, in_any], pair.right[:, in_any]), is_live[:, in_any]
    ends = (is_live * torch.arange(1, is_live.shape[1] + 1, device="cpu")).amax(1)
    return _Use(pair, is_live.flatten().nonzero()[:, 0], ends.tolist())
