"""Reading from an attention mask which tokens are real."""

from typing import Any

import torch
from torch import Tensor

from ..._base import torch_private as private
from ..._base.errors import describe

# An additive mask hides a key with -inf, the lowest number, -1e9 or BERT's -10000.
_HIDDEN = -1e3


def real_tokens(key: str, mask: Any) -> Tensor:
    """Return bools of shape (batch, length) that are False for padding, or raise.

    Args:
        key: The mask's keyword.
        mask: (batch, keys), (batch, queries, keys) or (batch, heads, queries, keys). A key is
            hidden by a zero, or in an additive mask by a large negative number.
    """
    if not isinstance(mask, Tensor):
        raise _unreadable(key, f"is {describe(mask)}")
    visible = _visible(key, mask)
    if mask.ndim == 2:
        return visible
    is_whole = not private.any_in_batch(~visible)
    if mask.ndim == 1 and is_whole:
        return visible[None]
    if mask.ndim not in (3, 4) or not (is_whole or mask.shape[-2] in (1, mask.shape[-1])):
        raise _unreadable(key, f"has shape {tuple(mask.shape)}")
    visible = visible.any(1) if mask.ndim == 4 else visible
    real = visible.any(1)
    if is_whole or visible.shape[1] == 1:
        return real
    if private.any_in_batch(real & _is_irregular(visible, real)):
        raise _unreadable(key, "lets some tokens attend in a way that padding may")
    return real


def _visible(key: str, mask: Tensor) -> Tensor:
    if not private.any_in_batch(mask < 0):
        # Zeros alone are an additive mask that hides nothing. Else they would hide the whole batch.
        is_additive = mask.is_floating_point() and not private.any_in_batch(mask != 0)
        return mask == 0 if is_additive else mask != 0
    is_hidden = mask <= _HIDDEN
    if private.any_in_batch(~is_hidden & (mask != 0)):
        raise _unreadable(key, f"has negative values, but not only 0 and {_HIDDEN:g} or less")
    return ~is_hidden


def _is_irregular(visible: Tensor, real: Tensor) -> Tensor:
    """Return which queries do not see a window of real keys that moves forward with them.

    Full, causal, sliding and packed masks all have such windows. To avoid NaN, some masks let
    padding see itself or everything, and then it would pass for real.
    """
    sees = visible & real[:, None]
    rank = real.cumsum(-1)[:, None]
    first = torch.where(sees, rank, rank.shape[-1] + 1).amin(-1)
    last = torch.where(sees, rank, 0).amax(-1)
    has_gap = sees.sum(-1) != last - first + 1
    goes_back = (first < (first * real).cummax(-1).values) | (
        last < (last * real).cummax(-1).values
    )
    is_alone = (sees.sum(-1) == 1) & ((sees & real[..., None]).sum(-2) == 1)
    has_company = real.sum(-1, keepdim=True) > 1
    return has_gap | goes_back | ~sees.diagonal(0, -2, -1) | (is_alone & has_company)


def _unreadable(key: str, problem: str) -> ValueError:
    return ValueError(
        f"{key} {problem}, so it does not say which tokens are padding. Pass a mask of shape "
        "(batch, length), with ones for the real tokens."
    )
