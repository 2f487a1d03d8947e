"""Pruning the lowest scores of many tensors together, in linear time and little extra memory.

The bits of a float, read as an integer, sort as the float does. So a histogram of the leading 16
bits tells which bin holds the threshold, a histogram of the next 16 bits inside that bin narrows
it, and so on. Nothing is sampled, sorted or concatenated, and no distribution is a bad case.
"""

import functools
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from .._base import torch_private as private
from ._ranking import Ranking, flat_pieces, is_eager
from ._select import prune_entries

_DIGIT = 16
_BINS = 1 << _DIGIT
# Up to this many entries, the histograms cost more than a direct selection.
_SMALL = 1 << 14
# Each piece of theirs makes the host wait for a device, so there they serve only to save memory.
_SMALL_ON_A_DEVICE = 1 << 26


def prune_together(rankings: Sequence[Ranking], count: int | Tensor) -> list[Tensor]:
    """Return the masks that have `count` pruned entries in all, with ties as in `prune_entries`."""
    dtype = functools.reduce(torch.promote_types, [ranking.dtype for ranking in rankings])
    sizes = [ranking.alive.numel() for ranking in rankings]
    device = rankings[0].alive.device
    is_large = sum(sizes) > (_SMALL if device.type == "cpu" else _SMALL_ON_A_DEVICE)
    if is_eager(rankings[0].source) and not private.in_torch_func() and is_large:
        return _by_histograms(rankings, int(count), dtype)
    scores = torch.cat([ranking.values(dtype).reshape(-1).to(device) for ranking in rankings])
    alive = torch.cat([ranking.alive.reshape(-1).to(device) for ranking in rankings])
    parts = prune_entries(scores, alive, count).split(sizes)
    # Copies, because views of one storage cannot be saved or freed one by one.
    return [
        part.reshape(ranking.alive.shape).to(ranking.alive.device, copy=True)
        for part, ranking in zip(parts, rankings, strict=True)
    ]


def _keys(piece: Ranking, dtype: torch.dtype) -> Tensor:
    """Return integers in the order of the scores.

    Pruned entries get one below that of any number.
    """
    integer = torch.int64 if dtype == torch.float64 else torch.int32
    limits = torch.iinfo(integer)
    keys = piece.values(dtype).view(integer)
    if not piece.absolute:
        # From sign and magnitude to two's complement, which also makes −0 equal to 0.
        sign = keys >> (limits.bits - 1)
        keys = (keys & limits.max).bitwise_xor_(sign).sub_(sign)
    if int(piece.alive.count_nonzero()) == len(keys):
        return keys
    # Arithmetic, because `where` branches on every entry and a mask is unpredictable.
    alive = piece.alive.to(integer)
    return (keys ^ limits.min).mul_(alive).bitwise_xor_(limits.min)


def _threshold(rankings: Sequence[Ranking], count: int, dtype: torch.dtype) -> tuple[int, int]:
    """Return the key of the last entry to prune, and how many entries with that key to prune."""
    narrowed: list[Tensor] = []

    def all_keys() -> Iterable[Tensor]:
        return narrowed or (_keys(p, dtype) for ranking in rankings for p in ranking.pieces())

    # The lowest value that the digits read so far, and the next one, can have.
    first = -_BINS // 2
    for shift in range(torch.finfo(dtype).bits - _DIGIT, -1, -_DIGIT):
        histogram = torch.zeros(_BINS + 2, dtype=torch.int64, device="cpu")
        for keys in all_keys():
            # All that lies below or above the bin in question falls into the two outer bins.
            digits = (keys >> shift).clamp_(first - 1, first + _BINS).sub_(first - 1)
            histogram += digits.bincount(minlength=_BINS + 2).cpu()
        totals = histogram.cumsum(0)
        found = int(torch.searchsorted(totals, count))
        key, below = first + found - 1, int(totals[found - 1])
        first = key << _DIGIT
        if shift > _DIGIT and histogram[found] * 16 < totals[-1]:
            # Double precision has several digits to go, and now only a few keys matter.
            narrowed = list(flat_pieces(_collect(all_keys(), shift, key, int(histogram[found]))))
            count -= below
    return key, count - below


def _collect(parts: Iterable[Tensor], shift: int, prefix: int, size: int) -> Tensor:
    """Return the keys with these leading digits. Many small results would fragment the heap."""
    collected, filled = torch.empty(size, dtype=torch.int64, device="cpu"), 0
    for keys in parts:
        matching = keys[keys >> shift == prefix]
        collected[filled : filled + len(matching)] = matching
        filled += len(matching)
    return collected


def _by_histograms(rankings: Sequence[Ranking], count: int, dtype: torch.dtype) -> list[Tensor]:
    masks = [ranking.alive.clone(memory_format=torch.contiguous_format) for ranking in rankings]
    if count <= sum(mask.numel() - int(mask.count_nonzero()) for mask in masks):
        return masks
    threshold, ties = _threshold(rankings, count, dtype)
    for ranking, mask in zip(rankings, masks, strict=True):
        for piece, kept in zip(ranking.pieces(), flat_pieces(mask), strict=True):
            keys = _keys(piece, dtype)
            if not ties:
                torch.ge(keys, threshold, out=kept)
                continue
            torch.gt(keys, threshold, out=kept)
            tied = keys == threshold
            found = int(tied.count_nonzero())
            if found > ties:
                kept |= tied & (tied.cumsum(0) > ties)
            ties -= min(found, ties)
    return masks
