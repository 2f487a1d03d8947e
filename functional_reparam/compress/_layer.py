"""Solving for one weight: its mask, its grid and its values."""

import torch
from torch import Tensor

from .._base.layout import Layout
from .._base.protocol import Context, Tensors
from .._base.rows import from_rows, from_runs, to_rows, to_runs
from .._base.tensors import widen
from ..prune import NofM
from ..prune._radix import prune_together
from ..prune._ranking import Ranking
from ..transforms import Quantize
from . import _solvers as solvers

# A narrower grid clips a few entries, and rounds all others more finely.
_NARROWINGS = (1.0, 0.95, 0.9, 0.85, 0.8)


def _by_group(x: Tensor, hessian: Tensor, ctx: Context) -> list[Tensor]:
    return list(to_rows(x, ctx.layout).chunk(len(hessian)))


def _joined(parts: list[Tensor], ctx: Context) -> Tensor:
    return from_rows(torch.cat(parts), ctx.shape, ctx.layout).contiguous()


def pruned(
    weight: Tensor, alive: Tensor, hessian: Tensor, amount: float | NofM | None, ctx: Context
) -> tuple[Tensor, Tensor]:
    """Return the corrected weight and its mask. `hessian` has one matrix for each group."""
    shape = (ctx.shape[0] // ctx.layout.groups, *ctx.shape[1:])
    layout = Layout(ctx.layout.out_dim, ctx.layout.in_dim)
    total = round(amount * weight.numel()) if isinstance(amount, float) else 0
    results = []
    parts = zip(
        _by_group(weight, hessian, ctx), _by_group(alive, hessian, ctx), hessian, strict=True
    )
    for index, (rows, free, own) in enumerate(parts):
        count = total * (index + 1) // len(hessian) - total * index // len(hessian)

        def choose(
            scores: Tensor, progress: float, free: Tensor = free, count: int = count
        ) -> Tensor:
            scores = torch.where(free, scores, -1)
            if isinstance(amount, NofM):  # Only those that their run can spare are candidates.
                runs = to_runs(from_rows(scores, shape, layout), layout, amount.m)
                runs = runs.scatter(1, runs.topk(amount.n).indices, torch.inf)
                scores = to_rows(from_runs(runs, shape, layout), layout)
                count = scores.numel() // amount.m * (amount.m - amount.n)
            ranking = Ranking(scores, torch.ones_like(free))
            return free & prune_together([ranking], round(progress * count))[0]

        results.append(solvers.admm(rows, own, choose))
    return _joined([rows for rows, _ in results], ctx), _joined([kept for _, kept in results], ctx)


def quantized(
    weight: Tensor, kept: Tensor, hessian: Tensor, link: Quantize, ctx: Context
) -> tuple[Tensor, Tensors]:
    """Return the weight on a grid, and that grid as the tensors of a learned `link`."""
    squares = hessian.diagonal(dim1=-2, dim2=-1)
    rows = _by_group(weight, hessian, ctx)
    importance = _joined([s.expand_as(r) for s, r in zip(squares, rows, strict=True)], ctx)
    groups, importance = link._split(weight, ctx), link._split(importance, ctx)
    widest, grid, least = link._fit(groups, 0.0), dict[str, Tensor](), None
    for share in _NARROWINGS:
        tried = widest | {"log_scale": widest["log_scale"] + torch.tensor(share).log()}
        error = ((link._on_learned_grid(groups, tried) - groups).square() * importance).sum(-1)
        is_better = error < (error + 1 if least is None else least)
        grid = {k: torch.where(is_better, v, grid.get(k, v)) for k, v in tried.items()}
        least = error if least is None else torch.minimum(least, error)
    _, scale, zero = link._levels(weight, grid, ctx)
    high = link._steps - zero if link.affine else zero
    scale, low, high = (link._join(x.expand_as(groups), ctx) for x in (scale, -zero, high))
    columns = (_by_group(x, hessian, ctx) for x in (scale, low * kept, high * kept))
    return _joined(list(map(solvers.gptq, rows, hessian, *columns)), ctx), grid


def projected(weight: Tensor, hessian: Tensor, rank: int, ctx: Context) -> Tensor:
    """Return the weight of this rank.

    One pair of factors serves all groups, so they count together.
    """
    return _joined(
        [solvers.low_rank(widen(to_rows(weight, ctx.layout)), hessian.sum(0), rank)], ctx
    )
