"""Weights of bounded rank."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .._protocol import Context, Field, Tensors, Transform
from ._shared import as_matrix, from_matrix, matrix_shape, or_one, require_count, resolve_dim


@dataclass(frozen=True)
class LowRank(Transform):
    """`W = L R`, stored as `<tensor>_left` (out, rank) and `<tensor>_right` (rank, in).

    A convolution's kernel counts as part of its input. A weight of higher rank is projected by its
    truncated singular value decomposition. It must be the first link of its chain.

    Attributes:
        rank: The largest rank that the weight can have.

    Example:
        >>> params, _ = fr.init(nn.Linear(6, 4, bias=False), {"weight": fr.LowRank(2)})
        >>> {key: tuple(value.shape) for key, value in params.items()}
        {'weight_left': (4, 2), 'weight_right': (2, 6)}
    """

    rank: int

    def __post_init__(self) -> None:
        require_count(self, "rank")

    def fields(self, ctx: Context) -> dict[str, Field]:
        if len(ctx.shape) < 2:
            raise ValueError(f"LowRank needs a matrix, but {ctx.name!r} has shape {ctx.shape}.")
        rows, columns = matrix_shape(ctx, resolve_dim("out", ctx))
        if self.rank > min(rows, columns):
            raise ValueError(
                f"{ctx.name!r} is {rows} by {columns} and cannot have rank {self.rank}."
            )
        return {
            "left": Field((rows, self.rank), "input"),
            "right": Field((self.rank, columns), "input"),
        }

    def right_inverse(
        self, weight: Tensor, own: Tensors, ctx: Context
    ) -> tuple[tuple[Tensor, Tensor], Tensors]:
        matrix = as_matrix(weight, ctx, resolve_dim("out", ctx))
        precise = matrix.to(torch.promote_types(matrix.dtype, torch.float64))
        u, values, vh = torch.linalg.svd(precise, full_matrices=False)
        root = values[: self.rank].sqrt()
        # Two zero factors would both have a zero gradient.
        left, right = u[:, : self.rank] * root, or_one(root)[:, None] * vh[: self.rank]
        return (left.to(weight.dtype), right.to(weight.dtype)), own

    def forward(self, x: tuple[Tensor, Tensor], own: Tensors, ctx: Context) -> Tensor:
        return from_matrix(x[0] @ x[1], ctx, resolve_dim("out", ctx))
