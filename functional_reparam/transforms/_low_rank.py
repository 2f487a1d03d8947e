"""Weights of bounded rank."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .._base.errors import require_count
from .._base.protocol import Context, Field, Tensors
from .._base.tensors import or_one
from ._matrix import MatrixTransform, largest, rounding


@dataclass(frozen=True)
class LowRank(MatrixTransform):
    """`W = L R`, stored as `<tensor>_left` (out, rank) and `<tensor>_right` (rank, in).

    A weight of higher rank is projected by its truncated singular value decomposition (Eckart and
    Young 1936). It must be the first link of its chain.

    Attributes:
        rank: The largest rank that the weight can have.
        batched: See `Orthogonal`. A convolution's kernel counts as part of its input.

    Examples:
        >>> params, _ = fr.init(nn.Linear(6, 4, bias=False), {"weight": fr.LowRank(2)})
        >>> {key: tuple(value.shape) for key, value in params.items()}
        {'weight_left': (4, 2), 'weight_right': (2, 6)}
    """

    rank: int

    stackable = True

    def __post_init__(self) -> None:
        require_count(self, "rank")

    def fields(self, ctx: Context) -> dict[str, Field]:
        self.require_rank(self.rank, ctx)
        batch, rows, columns = self.shape(ctx)
        if self.is_transposed(ctx):
            rows, columns = columns, rows
        return {
            "left": Field((*batch, rows, self.rank), "input"),
            "right": Field((*batch, self.rank, columns), "input"),
        }

    def right_inverse(
        self, weight: Tensor, own: Tensors, ctx: Context
    ) -> tuple[tuple[Tensor, Tensor], Tensors]:
        matrix = self.precise(weight, ctx)
        matrix = matrix.mT if self.is_transposed(ctx) else matrix
        if "left" in own or "right" in own:  # A shared factor stays, and the other is fitted to it.
            left, right = (own[k].to(matrix) if k in own else None for k in ("left", "right"))
            left = matrix @ torch.linalg.pinv(right) if left is None else left
            right = torch.linalg.pinv(left) @ matrix if right is None else right
            return (left.to(weight), right.to(weight)), own
        u, values, vh = torch.linalg.svd(matrix, full_matrices=False)
        # A pair of zero factors would have no gradient, so the right one keeps a usable size.
        scales = torch.where(values > rounding(values, weight.dtype), values, largest(values))
        roots = or_one(scales).sqrt()
        left = (u * (values / roots).unsqueeze(-2))[..., : self.rank]
        right = (roots.unsqueeze(-1) * vh)[..., : self.rank, :]
        return (left.to(weight), right.to(weight)), own

    def forward(self, x: tuple[Tensor, Tensor], own: Tensors, ctx: Context) -> Tensor:
        matrix = x[0] @ x[1]
        return self.weight(matrix.mT if self.is_transposed(ctx) else matrix, ctx)
