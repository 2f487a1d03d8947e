"""Losses from plain operators, where torch's lack a derivative or a batching rule."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..._base import torch_private as private
from ..._base.tensors import widen
from .contract import StandIn, require

# Stands for log(0), whose derivatives would be NaN.
_IMPOSSIBLE = -1e30


def _huber(input: Tensor, target: Tensor, delta: float, weight: Tensor | None = None) -> Tensor:
    error = input - target
    clipped = error.clamp(-delta, delta)
    losses = clipped * (error - clipped / 2)
    return losses if weight is None else losses * weight


def _soft_margin(input: Tensor, target: Tensor) -> Tensor:
    return functional.softplus(-target * input, threshold=40)


def _hinge_embedding(input: Tensor, target: Tensor, margin: float) -> Tensor:
    apart = torch.where(target != 1, (margin - input).clamp(min=0), 0)
    return apart + torch.where(target != -1, input, 0)


def _multi_margin(
    input: Tensor, target: Tensor, p: int, margin: float, weight: Tensor | None
) -> Tensor:
    input = torch.atleast_1d(input)
    index = target.reshape(*input.shape[:-1], 1)
    shortfalls = (margin - input.gather(-1, index) + input).relu() ** p
    losses = shortfalls.scatter(-1, index, 0.0).mean(-1)
    return losses if weight is None else losses * weight[index[..., 0]]


def _multilabel_margin(input: Tensor, target: Tensor) -> Tensor:
    input, target = torch.atleast_1d(input), torch.atleast_1d(target)
    require((target >= -1) & (target < input.shape[-1]), "A target of the loss is out of range.")
    is_listed, index = (target >= 0).cumprod(-1), target.clamp(min=0)
    is_other = torch.zeros_like(is_listed).scatter_add(-1, index, is_listed) == 0
    shortfalls = (1 - input.gather(-1, index)[..., None] + input[..., None, :]).relu()
    return (shortfalls * is_listed[..., None] * is_other[..., None, :]).sum(-2).mean(-1)


def _reduced(losses: Tensor, reduction: str) -> Tensor:
    return losses if reduction == "none" else losses.mean() if reduction == "mean" else losses.sum()


def _with_reduction(fused: Callable[..., Tensor], plain: Callable[..., Tensor]) -> StandIn:
    """Give `plain`, which returns one loss for each entry, the signature of `fused`."""
    signature = inspect.signature(fused)

    def loss(*args: Any, **kwargs: Any) -> Tensor:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        given = bound.arguments
        deprecated = [given.pop(name, None) for name in ("size_average", "reduce")]
        if deprecated != [None, None]:
            return fused(*args, **kwargs)
        reduction, given["input"] = given.pop("reduction"), widen(given["input"])
        return _reduced(plain(**given), reduction)

    return StandIn(loss)


def _ctc(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor | Sequence[int],
    target_lengths: Tensor | Sequence[int],
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    is_single, device = log_probs.ndim == 2, log_probs.device
    scores = widen(log_probs[:, None] if is_single else log_probs)
    steps, sizes = (
        torch.as_tensor(n).to(device).reshape(-1) for n in (input_lengths, target_lengths)
    )
    targets = targets.to(device).long()
    targets = targets[None] if is_single and targets.ndim == 1 else targets
    require((steps >= 0) & (steps <= len(scores)), "An input length of ctc_loss is out of range.")
    fits = sizes.sum() == len(targets) if targets.ndim == 1 else sizes <= targets.shape[-1]
    require(fits & (sizes >= 0), "The target lengths of ctc_loss do not fit its targets.")
    if targets.ndim == 1:  # All sequences in a row.
        longest = private.hidden(lambda: int(private.unwrapped(sizes).max()))()
        places = (sizes.cumsum(0) - sizes)[:, None] + torch.arange(longest, device=device)
        targets = targets[places.clamp(max=len(targets) - 1)]
    is_label = torch.arange(targets.shape[-1], device=device) < sizes[:, None]
    losses = -_alignments(scores, torch.where(is_label, targets, blank), steps, sizes, blank)

    # torch's gradient has this term too. It cancels in the log_softmax that comes before.
    is_real = torch.arange(len(scores), device=device)[:, None] < steps
    mass = torch.where(is_real[..., None], scores, -torch.inf).exp().sum((0, 2))
    is_impossible = losses > -_IMPOSSIBLE / 2
    losses = losses + (mass - mass.detach())
    losses = torch.where(is_impossible, 0.0, losses) if zero_infinity else losses
    losses = losses if zero_infinity else losses * torch.where(is_impossible, torch.inf, 1.0)
    losses = losses / sizes.clamp(min=1) if reduction == "mean" else losses
    return _reduced(losses[0] if is_single else losses, reduction)


def _alignments(scores: Tensor, labels: Tensor, steps: Tensor, sizes: Tensor, blank: int) -> Tensor:
    """Return the log probability of each row of `labels`, by the forward recursion of CTC."""

    def shifted(x: Tensor, count: int, value: float) -> Tensor:
        return functional.pad(x, (count, 0), value=value)[:, :-count]

    states = torch.stack([torch.full_like(labels, blank), labels], -1).flatten(1)
    states = functional.pad(states, (0, 1), value=blank)
    may_skip = states != shifted(states, 2, blank)
    emitted = scores.gather(2, states.expand(len(scores), -1, -1)).clamp(min=_IMPOSSIBLE)
    places = torch.arange(states.shape[1], device=scores.device)
    paths = torch.where(places == 0, 0.0, _IMPOSSIBLE).to(scores.dtype).expand(len(labels), -1)
    for step, now in enumerate(emitted):
        skipping = torch.where(may_skip, shifted(paths, 2, _IMPOSSIBLE), _IMPOSSIBLE)
        ways = torch.stack([paths, shifted(paths, 1, _IMPOSSIBLE), skipping])
        paths = torch.where((step < steps)[:, None], ways.logsumexp(0) + now, paths)
    last = 2 * sizes.long()[:, None]
    return torch.cat(
        [p.gather(1, last) for p in (paths, shifted(paths, 1, _IMPOSSIBLE))], 1
    ).logsumexp(1)


_PLAIN: dict[Any, Callable[..., Tensor]] = {
    functional.huber_loss: _huber,
    functional.soft_margin_loss: _soft_margin,
    functional.hinge_embedding_loss: _hinge_embedding,
    functional.multi_margin_loss: _multi_margin,
    functional.multilabel_margin_loss: _multilabel_margin,
}
REPLACEMENTS = {fused: _with_reduction(fused, plain) for fused, plain in _PLAIN.items()}
REPLACEMENTS[functional.ctc_loss] = StandIn(_ctc)
