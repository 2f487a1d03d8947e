"""Operators that torch's `vmap` gets wrong."""

from typing import Any

import torch
from torch import Tensor

from ..._base import torch_private as private
from ..._base.tensors import tensors_in
from .contract import StandIn


def _is_batched(*args: Any, **kwargs: Any) -> bool:
    return any(map(private.batch_levels, tensors_in((args, kwargs))))


def _select_scatter(input: Tensor, src: Tensor, dim: int, index: int) -> Tensor:
    """Write a slice of one. Torch's rule counts the gradient of `src` once for each position."""
    start = index % input.shape[dim]
    return input.slice_scatter(src.unsqueeze(dim), dim, start, start + 1)


def _index_fill(input: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    """Choose by a mask.

    Torch's rule writes all members' values into a shared input, and gives a shared value no
    gradient. It also takes a negative index into the member before.
    """
    size, index = (input.shape or (1,))[dim], index.reshape(-1).to(input.device)
    index = torch.where(index < 0, index + size, index)
    is_filled = torch.zeros(size, dtype=torch.bool, device=input.device).scatter(0, index, True)
    shape = [size if each == dim % input.ndim else 1 for each in range(input.ndim)]
    return torch.where(is_filled.view(shape), value, input).to(input.dtype)


def _index_fill_(input: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    return input.copy_(_index_fill(input, dim, index, value))


def _fills_wrongly(input: Tensor, dim: int, index: Tensor, value: Any) -> bool:
    return _is_batched(index) or (isinstance(value, Tensor) and _is_batched(input, value))


def _pinv_of_nothing(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Give the empty result the tolerances' batch dimension, which torch's leaves out."""
    return input.mT + sum(tolerance.sum() for tolerance in tensors_in((args, kwargs)))


def _is_empty_with_batched_tolerance(input: Tensor, *args: Any, **kwargs: Any) -> bool:
    return not input.numel() and _is_batched(*args, **kwargs)


def _roll_a_scalar(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Return a copy. Torch's rule hands each member's value on to another member."""
    return input.clone()


def _is_batched_scalar(input: Tensor, *args: Any, **kwargs: Any) -> bool:
    return input.ndim == 0 and _is_batched(input)


def _refuse_new_strides(*args: Any, **kwargs: Any) -> Tensor:
    """Raise, so that the members loop. Torch's `vmap` ignores the call."""
    raise RuntimeError("vmap has no rule for as_strided_. Use as_strided.")


def _is_no_matrix(input: Tensor, *args: Any, **kwargs: Any) -> bool:
    """Return whether torch would take the members for rows, where a loop raises."""
    return input.ndim < 2 and _is_batched(input)


_TRIANGLES = torch.tril, torch.triu, Tensor.tril, Tensor.triu
REPLACEMENTS: dict[Any, StandIn] = {
    torch.select_scatter: StandIn(_select_scatter, _is_batched),
    Tensor.select_scatter: StandIn(_select_scatter, _is_batched),
    torch.index_fill: StandIn(_index_fill, _fills_wrongly),
    Tensor.index_fill: StandIn(_index_fill, _fills_wrongly),
    Tensor.index_fill_: StandIn(_index_fill_, _fills_wrongly, is_checked=False),
    torch.linalg.pinv: StandIn(_pinv_of_nothing, _is_empty_with_batched_tolerance),
    torch.roll: StandIn(_roll_a_scalar, _is_batched_scalar),
    Tensor.roll: StandIn(_roll_a_scalar, _is_batched_scalar),
    Tensor.as_strided_: StandIn(_refuse_new_strides, _is_batched, is_checked=False),
    **{func: StandIn(func, _is_no_matrix) for func in _TRIANGLES},
}
