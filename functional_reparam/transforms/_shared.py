"""Pieces that several transforms use."""

import math
from collections.abc import Callable
from typing import Any, Literal, TypeAlias, TypeVar, cast

from torch import Tensor

from .._base.protocol import Context
from .._base.torch_private import any_in_batch, has_values

Dim: TypeAlias = int | Literal["out"]
_Result = TypeVar("_Result")


def require_dim(owner: Any, whole: bool) -> None:
    """Refuse a `dim` that names no dimension. With `whole`, None stands for the whole tensor."""
    if type(owner.dim) is not int and owner.dim != "out" and not (whole and owner.dim is None):
        raise ValueError(
            f"{type(owner).__name__}'s dim must be an integer or 'out'"
            f"{', or None' if whole else ''}, "
            f"not {owner.dim!r}."
        )


def require_decomposable(owner: object, weight: Tensor, ctx: Context) -> None:
    """Refuse a weight on which linear algebra would fail without saying why."""
    title = type(owner).__name__
    if not (weight.is_floating_point() or weight.is_complex()):
        raise TypeError(f"{title} needs floating point, but {ctx.name!r} is {weight.dtype}.")
    if has_values(weight) and any_in_batch(~weight.isfinite()):
        raise ValueError(
            f"{title} cannot project {ctx.name!r}, which holds NaN or infinity. Start from a "
            "finite weight."
        )


def off_mps(function: Callable[[Tensor], _Result], x: Tensor) -> _Result:
    """Run an operator that Apple's MPS lacks, on the CPU if the tensor is there."""
    if not x.is_mps:
        return function(x)
    result: Any = function(x.cpu())
    back: Any = (
        result.to(x.device) if isinstance(result, Tensor) else [t.to(x.device) for t in result]
    )
    return cast(_Result, back)


def resolve_dim(dim: Dim, ctx: Context) -> int:
    """Return a dimension of the weight, counted from the end so that it also fits a stack of
    weights.
    """
    ndim = len(ctx.shape)
    index = ctx.layout.out_dim if dim == "out" else dim
    if not isinstance(index, int) or not -ndim <= index < ndim:
        raise ValueError(f"{ctx.name!r}, of shape {ctx.shape}, has no dimension {dim!r}.")
    return index % ndim - ndim


def matrix_shape(ctx: Context, dim: int) -> tuple[int, int]:
    """Return the shape of the weight as a matrix with `dim`, counted from the end, as its rows."""
    others = [size for index, size in enumerate(ctx.shape, -len(ctx.shape)) if index != dim]
    return ctx.shape[dim], math.prod(others)


def as_matrix(x: Tensor, ctx: Context, dim: int) -> Tensor:
    """View a weight, or a stack of weights, in the shape that `matrix_shape` gives."""
    ndim = len(ctx.shape)
    if ndim == 2:
        return x if dim == -2 else x.mT
    return x.movedim(dim, -ndim).reshape(*x.shape[:-ndim], *matrix_shape(ctx, dim))


def from_matrix(matrix: Tensor, ctx: Context, dim: int) -> Tensor:
    """Undo `as_matrix`."""
    ndim = len(ctx.shape)
    if ndim == 2:
        return matrix if dim == -2 else matrix.mT
    others = [size for index, size in enumerate(ctx.shape, -ndim) if index != dim]
    return matrix.reshape(*matrix.shape[:-1], *others).movedim(-ndim, dim)
