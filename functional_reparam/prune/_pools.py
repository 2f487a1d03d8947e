"""Meeting an amount in a pool of entries that compete with each other, for each pattern."""

import math
from typing import cast

import torch
from torch import Tensor

from .._base.rows import from_runs, known_layout, require_runs, rows_shape, to_runs
from ._amounts import Amount
from ._patterns import Block, Channel, NofM, grouping
from ._radix import prune_together
from ._ranking import Ranking, count_true
from ._select import prune_entries, prune_groups
from ._targets import Target, on_host


def _title(pool: list[Target]) -> str:
    return repr(pool[0].name) if len(pool) == 1 else f"the {len(pool)} tensors"


def unstructured(pool: list[Target], rankings: list[Ranking], amount: Amount) -> list[Tensor]:
    """Rank single entries, all of the pool against each other."""
    size = sum(ranking.alive.numel() for ranking in rankings)
    count = amount.entries(size, _title(pool))
    pruned = size - cast(Tensor, sum(count_true(ranking.alive) for ranking in rankings))
    amount.refuse_too_low(pruned > count, pruned, size, _title(pool))
    return prune_together(rankings, count)


def per_output(target: Target, ranking: Ranking, amount: Amount) -> Tensor:
    """Rank single entries against those that feed the same output."""
    shape, title = target.chain.shape, f"an output of {target.name!r}"
    layout = known_layout(target.name, shape, target.chain.layout, "over='output'")
    inputs = rows_shape(shape, layout)[1]
    alive = to_runs(ranking.alive, layout, inputs)
    count, pruned = amount.entries(alive.shape[-1], title), (~alive).sum(-1)
    amount.refuse_too_low(on_host(pruned) > count, pruned, alive.shape[-1], title)
    return from_runs(
        prune_entries(to_runs(ranking.values(), layout, inputs), alive, count), shape, layout
    )


def n_of_m(target: Target, ranking: Ranking, pattern: NofM, at_least: bool) -> Tensor:
    """Rank single entries against those of the same run of inputs."""
    shape, layout, size = target.chain.shape, target.chain.layout, ranking.alive.numel()
    require_runs(target.name, shape, layout, pattern.m, repr(pattern))
    pruned = size - count_true(ranking.alive)
    amount = Amount(1 - pattern.n / pattern.m, f"{pattern}, with sparsity", at_least=at_least)
    count = size // pattern.m * (pattern.m - pattern.n)
    amount.refuse_too_low(pruned > count, pruned, size, repr(target.name))
    scores, alive = (to_runs(x, layout, pattern.m) for x in (ranking.values(), ranking.alive))
    return from_runs(prune_entries(scores, alive, pattern.m - pattern.n), shape, layout)


def structured(
    pool: list[Target], rankings: list[Ranking], amount: Amount, pattern: Block | Channel, over: str
) -> list[Tensor]:
    """Rank whole groups by the norm of the scores that they have left."""
    cuts = [grouping(pattern, t.name, t.chain.shape, t.chain.layout) for t in pool]
    norms, counts, widths = [], [], []
    for cut, ranking in zip(cuts, rankings, strict=True):
        scores = cut.split(torch.where(ranking.alive, ranking.values(), 0))
        norms.append(torch.linalg.vector_norm(scores, pattern.norm, dim=-1))
        counts.append(cut.split(ranking.alive).sum(-1))
        widths.append(scores.shape[-1])
    if over == "output":
        kept = [_blocks_per_output(pool[0], norms[0], counts[0], widths[0], amount)]
    else:
        size, title = sum(ranking.alive.numel() for ranking in rankings), _title(pool)
        amount.entries(size, title)
        flat = [torch.cat([x.flatten().to(xs[0].device) for x in xs]) for xs in (norms, counts)]
        parts = _nearest(flat[0], flat[1], size, widths, amount, 1, title)
        kept = list(parts.split([norm.numel() for norm in norms]))
    return [
        ranking.alive
        & cut.join(part.to(norm.device).reshape(*norm.shape, 1).expand(*norm.shape, n))
        for ranking, cut, part, norm, n in zip(rankings, cuts, kept, norms, widths, strict=True)
    ]


def _blocks_per_output(
    target: Target, norms: Tensor, alive: Tensor, width: int, amount: Amount
) -> Tensor:
    shape = target.chain.shape
    layout = known_layout(target.name, shape, target.chain.layout, "over='output'")
    if norms.shape[0] % layout.groups:
        raise ValueError(
            f"With over='output' a block must lie inside one of the {layout.groups} groups of "
            f"{target.name!r}, of shape {shape}. Choose a block that divides a group."
        )
    amount.entries(rows_shape(shape, layout)[1], f"an output of {target.name!r}")
    height = shape[layout.out_dim] // max(norms.shape[layout.out_dim], 1)
    size, title = height * rows_shape(shape, layout)[1], f"a row of blocks of {target.name!r}"
    blocks = [to_runs(x, layout, rows_shape(norms.shape, layout)[1]) for x in (norms, alive)]
    rows = _nearest(blocks[0], blocks[1], size, [width], amount, height, title)
    return from_runs(rows, norms.shape, layout)


def _nearest(
    norms: Tensor,
    alive: Tensor,
    size: int,
    widths: list[int],
    amount: Amount,
    outputs: int,
    title: str,
) -> Tensor:
    """Return the groups kept in rows of `size` entries, where a count applies `outputs` times."""
    # Counting in whole groups rounds exactly as torch's `round(amount * channels)` does.
    unit = 1 if amount.is_count else max(math.gcd(*widths), 1)
    value = torch.as_tensor(amount.value, dtype=torch.float64)
    goal = value * (outputs if amount.is_count else size // unit)
    pruned = size - alive.sum(-1)
    # An earlier call with this very amount may have rounded up by half a group.
    amount.refuse_too_low(2 * on_host(pruned) - max(widths) > 2 * unit * goal, pruned, size, title)
    return prune_groups(norms, alive, size, unit, goal)
