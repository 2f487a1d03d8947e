"""A weight as a matrix with one row for each output, or each input, of its layer."""

import math

import torch
from torch import Tensor

from .._protocol import Context
from ._shared import as_matrix, from_matrix


def rows_shape(ctx: Context, dim: int) -> tuple[int, int]:
    """The shape that `as_rows` gives."""
    rows = ctx.shape[dim] * _groups(ctx, dim)
    others = math.prod([size for index, size in enumerate(ctx.shape) if index != dim])
    return rows, others // _groups(ctx, dim)


def as_rows(x: Tensor, ctx: Context, dim: int) -> Tensor:
    """One row for each channel along `dim`. In a grouped convolution, each group has its own."""
    if _groups(ctx, dim) == 1:
        return as_matrix(x, ctx, dim - len(ctx.shape))
    grouped = torch.unflatten(x, 0, (ctx.layout.groups, -1))
    return grouped.transpose(1, 2).reshape(rows_shape(ctx, dim))


def from_rows(rows: Tensor, ctx: Context, dim: int) -> Tensor:
    """Undo `as_rows`."""
    if _groups(ctx, dim) == 1:
        return from_matrix(rows, ctx, dim - len(ctx.shape))
    groups, (first, second, *kernel) = ctx.layout.groups, ctx.shape
    return rows.reshape(groups, second, first // groups, *kernel).transpose(1, 2).reshape(ctx.shape)


def _groups(ctx: Context, dim: int) -> int:
    """Dimension 1 holds only one group's share of its channels."""
    return ctx.layout.groups if dim == 1 else 1
