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


def _is_no_matrix(input: Tensor, *args: Any, **kwargs: Any) -> bool:
    """Return whether torch would take the members for rows, where a loop raises."""
    return input.ndim < 2 and _is_batched(input)


_TRIANGLES = torch.tril, torch.triu, Tensor.tril, Tensor.triu
REPLACEMENTS: dict[Any, StandIn] = {
    torch.select_scatter: StandIn(_select_scatter, _is_batched),
    Tensor.select_scatter: StandIn(_select_scatter, _is_batched),
    **{func: StandIn(func, _is_no_matrix) for func in _TRIANGLES},
}
