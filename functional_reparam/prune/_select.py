"""Pruning the lowest scores of each row, in code that `vmap` and compilers can follow.

Entries that are pruned already rank lowest and NaN ranks as infinity. Of equal scores, the one
that comes first in its row goes first.
"""

import math

import torch
from torch import Tensor


def _ordered(scores: Tensor, alive: Tensor | None) -> Tensor:
    scores = scores.nan_to_num(math.inf, math.inf, -math.inf)
    return scores if alive is None else torch.where(alive, scores, -math.inf)


def prune_entries(scores: Tensor, alive: Tensor | None, count: int | Tensor) -> Tensor:
    """Return what is kept when each row has `count` pruned entries, or more if it had more."""
    if alive is None:
        alive = torch.ones_like(scores, dtype=torch.bool)
    if not scores.numel() or (isinstance(count, int) and count == 0):
        return alive.clone()
    scores = _ordered(scores, alive)
    if isinstance(count, int):
        threshold = scores.topk(count, largest=False, sorted=False).values.amax(-1, keepdim=True)
    else:
        count = count.to(scores.device)
        index = (count - 1).clamp(0, scores.shape[-1] - 1).reshape(1)
        threshold = scores.sort().values.index_select(-1, index)
    kept = alive & (scores >= threshold)
    tied = kept & (scores == threshold)
    remaining = count - (~kept).sum(-1, keepdim=True)
    return kept & ~(tied & (tied.cumsum(-1) <= remaining))


def prune_groups(scores: Tensor, alive: Tensor, entries: int, unit: int, goal: Tensor) -> Tensor:
    """Return which groups are kept when the pruned entries of each row come nearest to a goal.

    Args:
        scores: One score a group.
        alive: How many entries each group still has.
        entries: The entries of a row, pruned or not.
        unit: The number of entries that `goal` counts as one.
        goal: A real number in double precision. Halves round to an even number of groups.
    """
    order = _ordered(scores, alive > 0).argsort(dim=-1, stable=True)
    lost = alive.gather(-1, order)
    after = entries - alive.sum(-1, keepdim=True) + lost.cumsum(-1)
    # A group goes if the goal lies beyond its middle. In half entries all else is whole numbers.
    middle, halves = 2 * after - lost, 2 * unit * goal
    low, high = halves.floor().long().to(order.device), halves.ceil().long().to(order.device)
    makes_even = torch.arange(scores.shape[-1], device=order.device) % 2 == 1
    goes = (middle < high) | ((middle == low) & makes_even)
    return ~goes.gather(-1, order.argsort(dim=-1))
