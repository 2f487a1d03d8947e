"""Amounts as functions of the training step."""

import math
from typing import Any

import torch
from torch import Tensor

from ._amounts import Number, fraction, real
from ._targets import anywhere


def polynomial_schedule(
    step: int | Tensor,
    final: Number,
    *,
    end: int,
    start: int = 0,
    initial: Number = 0.0,
    power: float = 3,
    every: int = 1,
) -> Number:
    """Return the sparsity at a step of gradual pruning (Zhu and Gupta 2017).

    It is `final + (initial − final) ⋅ (1 − t) ** power`, as `t` goes from 0 at `start` to 1 at
    `end`. It is 0 before `start`, and `final` from `end` on.

    Args:
        step: The training step. If it, `final` or `initial` is a tensor, so is the result.
        final: The last sparsity.
        end: The step that reaches it. `end=start` prunes in one shot.
        start: The first step that prunes.
        initial: The sparsity at `start`.
        power: 1 is linear; higher powers prune more at first.
        every: The value changes only once in so many steps, and at `end`.

    Examples:
        >>> [fr.prune.polynomial_schedule(step, 0.5, end=100) for step in (0, 50, 100, 200)]
        [0.0, 0.4375, 0.5, 0.5]
    """
    last, first = fraction(final, "final"), fraction(initial, "initial")
    if real(power, "power") == 0:
        raise ValueError("power must be above 0. To prune in one shot, pass end=start.")
    started, t = _progress(step, start, end, every)
    remaining = (1 - t) ** power
    value = started * torch.where(remaining == 1, first, last + (first - last) * remaining)
    return _like(value, step, final, initial)


def cosine_schedule(step: int | Tensor, initial: Number, *, end: int) -> Number:
    """Return `initial ⋅ (1 + cos(π ⋅ step / end)) / 2`, and 0 from `end` on.

    RigL lets the fraction that `regrow` moves decay in this way (Evci et al. 2020).

    Examples:
        >>> [fr.prune.cosine_schedule(step, 0.3, end=100) for step in (0, 50, 100, 200)]
        [0.3, 0.15, 0.0, 0.0]
    """
    _, t = _progress(step, 0, end, 1)
    return _like(fraction(initial, "initial") * (1 + (math.pi * t).cos()) / 2, step, initial)


def _progress(step: int | Tensor, start: int, end: int, every: int) -> tuple[Tensor, Tensor]:
    """Return whether the schedule has started, and how far it is from 0 to 1."""
    if real(end, "end") < real(start, "start"):
        raise ValueError(f"end={end} lies before start={start}.")
    if real(every, "every") < 1:
        raise ValueError(f"every must be at least 1 step, not {every!r}.")
    if not isinstance(step, Tensor):
        step = torch.tensor(real(step, "step"), dtype=torch.float64, device="cpu")
    now = step.cpu().double()
    if anywhere(~(now >= 0)):
        raise ValueError("step must be at least 0, but is negative or NaN.")
    held = ((now - start) / every).floor() * every
    return now >= start, torch.where(now >= end, 1.0, (held / (end - start)).clamp(0, 1))


def _like(value: Tensor, *arguments: Any) -> Number:
    return value if any(isinstance(x, Tensor) for x in arguments) else value.item()
