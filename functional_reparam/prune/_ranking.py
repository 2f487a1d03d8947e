"""One tensor's scores, beside the entries that are still in the running."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._base import torch_private as private
from .._base.tensors import pieces
from ._targets import Target, on_host, whole

# Entries handled at a time: the temporaries of a piece stay in the processor's cache.
PIECE = 1 << 17
# Elsewhere each piece makes the host wait, so they are as large as memory comfortably allows.
_PIECE_ON_A_DEVICE = 1 << 25


@dataclass(slots=True)
class Ranking:
    """Scores to prune by.

    Attributes:
        source: The scores, or with `absolute` the weights whose magnitudes they are.
        alive: False where an entry is pruned already. There `source` may hold anything.
        absolute: See `source`.
    """

    source: Tensor
    alive: Tensor
    absolute: bool = False

    @property
    def dtype(self) -> torch.dtype:
        """The floating-point type that holds these scores without rounding."""
        wide = (torch.float64, torch.complex128, torch.int32, torch.int64)
        return torch.float64 if self.source.dtype in wide else torch.float32

    def values(self, dtype: torch.dtype | None = None) -> Tensor:
        """Return the scores."""
        return (self.source.abs() if self.absolute else self.source).to(dtype or self.dtype)

    def members(self, count: int) -> list["Ranking"]:
        """Return one ranking for each weight of a stack with `count` leading dimensions."""
        source, alive = (x.flatten(0, count - 1).unbind() for x in (self.source, self.alive))
        return [Ranking(*pair, self.absolute) for pair in zip(source, alive, strict=True)]

    def pieces(self) -> Iterator["Ranking"]:
        """Yield flat parts, in the order of the entries."""
        for source, alive in zip(flat_pieces(self.source), flat_pieces(self.alive), strict=True):
            yield Ranking(source, alive, self.absolute)


def flat_pieces(tensor: Tensor) -> Iterator[Tensor]:
    """Return flat parts of a tensor in row-major order, with no large copy whatever its strides."""
    return (
        piece.reshape(-1)
        for piece in pieces(tensor, PIECE if tensor.is_cpu else _PIECE_ON_A_DEVICE)
    )


def is_eager(tensor: Tensor) -> bool:
    """Return whether Python may branch on the values, as it may not under `vmap` or a compiler."""
    return private.has_values(tensor) and "Vmap" not in private.torch_func_stack()


def count_true(mask: Tensor) -> Tensor:
    """Return the number of set entries, on the host. `sum` would copy them all to 64 bits first."""
    return on_host(mask.count_nonzero() if is_eager(mask) else mask.sum())


def rank(target: Target, scores: dict[str, Tensor] | None, source: str = "scores") -> Ranking:
    """Rank a target by checked scores, or else by magnitude. Refuse NaN, except under `vmap`."""
    alive = target.alive()
    if scores is None:
        ranking = Ranking(target.weight_where_alive(), alive, absolute=True)
        refuse_nan(ranking, f"The weight {target.name!r}")
    else:
        ranking = Ranking(whole(scores[target.name]).to(alive.device), alive)
        refuse_nan(ranking, f"{source}[{target.name!r}]")
    return ranking


def refuse_nan(ranking: Ranking, label: str) -> None:
    """Refuse NaN among the entries that are in the running."""
    if is_eager(ranking.source) and any(
        piece.source.sum().isnan() and (piece.source.isnan() & piece.alive).any()
        for piece in ranking.pieces()
    ):
        raise ValueError(
            f"{label} holds NaN, which cannot be ranked. Look for a diverged run or a bad batch, "
            "or decide its rank by passing scores that went through nan_to_num()."
        )


def by_member(
    solve: Callable[..., list[Tensor]], pool: list[Target], together: bool, *columns: list[Ranking]
) -> list[Tensor]:
    """Return `solve(pool, *columns)`, with each member of a stack as a target of its own.

    The members compete only if `together`. Each of `columns` has one ranking for each target.
    """
    if not any(target.chain.layout.batch_dims for target in pool):
        return solve(pool, *columns)
    rows: list[list[tuple[Any, ...]]] = []
    for target, *rankings in zip(pool, *columns, strict=True):
        count = target.chain.layout.batch_dims
        split = [ranking.members(count) if count else [ranking] for ranking in rankings]
        rows.append([(target.member(), *member) for member in zip(*split, strict=True)])
    flat = [member for row in rows for member in row]
    pools = [flat] if together else [[member] for member in flat]
    masks = iter([mask for each in pools for mask in solve(*map(list, zip(*each, strict=True)))])
    return [
        torch.stack([next(masks) for _ in row]).reshape(target.chain.shape)
        for target, row in zip(pool, rows, strict=True)
    ]
