"""Symmetric, skew-symmetric and triangular weights. Each forward is its own projection."""

from dataclasses import dataclass, field
from typing import ClassVar, Literal

import torch
from torch import Tensor

from .._base.errors import require_choice
from .._base.protocol import Context, Field, Tensors
from ._matrix import MatrixTransform


@dataclass(frozen=True)
class _Mirrored(MatrixTransform):
    """`W = (X + sign · Xᴴ) / 2`."""

    sign: ClassVar[int]

    stackable = True

    def fields(self, ctx: Context) -> dict[str, Field]:
        self.require_square(ctx)
        return {}

    def forward(self, x: Tensor, own: Tensors, ctx: Context) -> Tensor:
        half = self.matrices(x, ctx) * 0.5
        return self.weight(torch.add(half, half.mH, alpha=self.sign), ctx)


@dataclass(frozen=True)
class Symmetric(_Mirrored):
    """`W = (X + Xᴴ) / 2`: symmetric, or Hermitian if complex.

    Attributes:
        batched: See `Orthogonal`.

    Examples:
        >>> layer, transforms = nn.Linear(3, 3), {"weight": fr.Symmetric()}
        >>> weight = fr.derive(layer, fr.init(layer, transforms), transforms)["weight"]
        >>> torch.equal(weight, weight.T)
        True
    """

    sign = 1


@dataclass(frozen=True)
class Skew(_Mirrored):
    """`W = (X − Xᴴ) / 2`: skew-symmetric, or skew-Hermitian if complex.

    Attributes:
        batched: See `Orthogonal`.

    Examples:
        >>> layer, transforms = nn.Linear(3, 3), {"weight": fr.Skew()}
        >>> weight = fr.derive(layer, fr.init(layer, transforms), transforms)["weight"]
        >>> torch.equal(weight, -weight.T)
        True
    """

    sign = -1


@dataclass(frozen=True)
class Triangular(MatrixTransform):
    """`W = tril(X)` or `triu(X)`, of the matrix as it is stored. It need not be square.

    For a positive diagonal, use `torch.distributions.constraints.lower_cholesky`.

    Attributes:
        upper: Keep the upper triangle in place of the lower.
        diagonal: `"free"`, or fixed at `"zero"` or at `"unit"`.
        batched: See `Orthogonal`.

    Examples:
        >>> layer, transforms = nn.Linear(3, 3), {"weight": fr.Triangular(diagonal="unit")}
        >>> fr.derive(layer, fr.init(layer, transforms), transforms)["weight"][0].tolist()
        [1.0, 0.0, 0.0]
    """

    upper: bool = field(default=False, kw_only=True)
    diagonal: Literal["free", "zero", "unit"] = field(default="free", kw_only=True)

    stackable = True

    def __post_init__(self) -> None:
        require_choice(self, "upper", (False, True))
        require_choice(self, "diagonal", ("free", "zero", "unit"))

    def fields(self, ctx: Context) -> dict[str, Field]:
        self.shape(ctx)
        return {}

    def forward(self, x: Tensor, own: Tensors, ctx: Context) -> Tensor:
        matrix, offset = self.matrices(x, ctx), int(self.diagonal != "free")
        matrix = matrix.triu(offset) if self.upper else matrix.tril(-offset)
        if self.diagonal == "unit":
            matrix = matrix + torch.eye(*matrix.shape[-2:], dtype=x.dtype, device=x.device)
        return self.weight(matrix, ctx)
