"""What the matrix transforms share: which dimensions form the matrix, and rounding."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from .._base.protocol import Context, Transform
from .._base.tensors import or_one
from ._shared import as_matrix, from_matrix, matrix_shape, require_decomposable, resolve_dim


@dataclass(frozen=True)
class MatrixTransform(Transform):
    """A transform of a matrix, or of each matrix in a batch.

    Attributes:
        batched: For a weight of three or more dimensions. True takes the last two as the matrices.
            False makes one matrix with the layer's outputs as rows. None is False for a
            convolution, and True for a tensor of an unknown layer.
    """

    batched: bool | None = field(default=None, kw_only=True)

    def shape(self, ctx: Context) -> tuple[tuple[int, ...], int, int]:
        """Return the batch shape, the rows and the columns. Refuses a weight that has none."""
        title = type(self).__name__
        if self.batched is not None and not isinstance(self.batched, bool):
            raise TypeError(f"{title}'s batched must be True, False or None, not {self.batched!r}.")
        if len(ctx.shape) < 2 or 0 in ctx.shape:
            raise ValueError(
                f"{title} needs a matrix or a batch of them, but {ctx.name!r} has shape "
                f"{ctx.shape}."
            )
        count = self._batch_ndim(ctx)
        single, dim = self._single(ctx)
        return (tuple(ctx.shape[:count]), *matrix_shape(single, dim))

    def require_square(self, ctx: Context) -> None:
        _, rows, columns = self.shape(ctx)
        if rows != columns:
            hint = " batched=True takes its last two dimensions as the matrices."
            raise ValueError(
                f"{type(self).__name__} needs a square matrix, but {ctx.name!r}, of shape "
                f"{ctx.shape}, is {rows} by {columns}.{'' if self._is_stored_as_is(ctx) else hint}"
            )

    def require_rank(self, rank: int, ctx: Context) -> None:
        _, rows, columns = self.shape(ctx)
        if rank > min(rows, columns):
            raise ValueError(
                f"{ctx.name!r} is {rows} by {columns} and cannot have rank {rank}. Choose a rank "
                f"of at most {min(rows, columns)}."
            )

    def matrices(self, x: Tensor, ctx: Context) -> Tensor:
        """Return a tensor shaped like the weight, or a stack of them, as matrices."""
        return x if self._is_stored_as_is(ctx) else as_matrix(x, *self._single(ctx))

    def weight(self, matrices: Tensor, ctx: Context) -> Tensor:
        """Undo `matrices`."""
        return matrices if self._is_stored_as_is(ctx) else from_matrix(matrices, *self._single(ctx))

    def is_transposed(self, ctx: Context) -> bool:
        """Return whether `matrices` has the layer's outputs as its columns."""
        return ctx.layout.out_dim == len(ctx.shape) - 1 and self._is_stored_as_is(ctx)

    def precise(self, weight: Tensor, ctx: Context) -> Tensor:
        """Return the weight as matrices in double precision, for a decomposition."""
        require_decomposable(self, weight, ctx)
        return double(self.matrices(weight, ctx))

    def _batch_ndim(self, ctx: Context) -> int:
        if self.batched or (self.batched is None and not ctx.layout.known):
            return len(ctx.shape) - 2
        return 0 if self.batched is False else min(ctx.layout.out_dim, ctx.layout.in_dim)

    def _is_stored_as_is(self, ctx: Context) -> bool:
        return len(ctx.shape) == 2 or len(ctx.shape) - self._batch_ndim(ctx) == 2

    def _single(self, ctx: Context) -> tuple[Context, int]:
        """Return one member of the batch, and the dimension that gives its rows."""
        single = Context(ctx.name, ctx.shape[self._batch_ndim(ctx) :], ctx.layout)
        return single, -2 if self._is_stored_as_is(ctx) else resolve_dim("out", ctx)


def double(x: Tensor) -> Tensor:
    """Cast to double precision, on a device that has it."""
    return (x.cpu() if x.is_mps else x).to(torch.promote_types(x.dtype, torch.float64))


def identity(size: int, like: Tensor) -> Tensor:
    return torch.eye(size, dtype=like.dtype, device=like.device)


def diagonal(x: Tensor) -> Tensor:
    return x.diagonal(dim1=-2, dim2=-1)


def largest(values: Tensor) -> Tensor:
    """Return the size of each matrix, from its singular values or eigenvalues."""
    return values.abs().amax(-1, keepdim=True)


def rounding(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the singular value below which a matrix of this dtype counts as singular."""
    eps = torch.finfo(torch.promote_types(dtype, torch.float32)).eps
    return largest(values) * (min(values.shape[-1], 16) * eps)


def margin(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Return where a projection puts the values that must be positive and are not."""
    return or_one(largest(values)) * max(1e-3, 2 * torch.finfo(dtype).eps)


def lifted(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Return singular values or eigenvalues that are all clearly positive."""
    return torch.where(values > rounding(values, dtype), values, margin(values, dtype))
