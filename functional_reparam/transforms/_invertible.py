"""Invertible weights, and those of determinant one."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .._base.protocol import Context, Field, Tensors
from .._base.tensors import widen
from ._matrix import MatrixTransform, diagonal, identity, lifted
from ._shared import off_mps


@dataclass(frozen=True)
class Invertible(MatrixTransform):
    """`W = B · exp(X)`, which has the inverse `exp(−X) · B⁻¹` (Lezcano-Casado 2019).

    `X` keeps the tensor's name and starts at zero, where the weight is the base `<tensor>_base`;
    `fr.recenter` moves the base. A real weight keeps the sign of its determinant. A singular weight
    is projected by raising the singular values that are zero.

    Attributes:
        batched: See `Orthogonal`.

    Examples:
        >>> layer, transforms = nn.Linear(3, 3), {"weight": fr.Invertible()}
        >>> _ = nn.init.ones_(layer.weight)
        >>> weight = fr.derive(layer, fr.init(layer, transforms), transforms)["weight"]
        >>> int(torch.linalg.matrix_rank(weight))
        3
    """

    stackable = True

    def fields(self, ctx: Context) -> dict[str, Field]:
        self.require_square(ctx)
        return {"base": Field(ctx.shape, "state")}

    def right_inverse(self, weight: Tensor, own: Tensors, ctx: Context) -> tuple[Tensor, Tensors]:
        base = self._projected(self.precise(weight, ctx), weight.dtype)
        return torch.zeros_like(weight), {"base": self.weight(base, ctx).to(weight)}

    def forward(self, x: Tensor, own: Tensors, ctx: Context) -> Tensor:
        exponent = self._exponent(widen(self.matrices(x, ctx)))
        base = self.matrices(own["base"], ctx).to(exponent.dtype)
        return self.weight(base @ off_mps(torch.matrix_exp, exponent), ctx).to(x.dtype)

    def recenter(self, x: Tensor, own: Tensors, ctx: Context) -> tuple[Tensor, Tensors]:
        """Return the same weight with `x` at zero."""
        return torch.zeros_like(x), {"base": self.forward(x, own, ctx)}

    def _exponent(self, x: Tensor) -> Tensor:
        return x

    def _projected(self, matrix: Tensor, dtype: torch.dtype) -> Tensor:
        u, values, vh = torch.linalg.svd(matrix)
        raised: Tensor = (u * (lifted(values, dtype) - values).unsqueeze(-2)) @ vh
        return matrix + raised


@dataclass(frozen=True)
class DeterminantOne(Invertible):
    """`W = B · exp(X − tr(X)/n · I)` with `det B = 1`, so that the weight preserves volume.

    It is stored like `Invertible`. Any other weight is made invertible, reflected along its
    weakest direction if its determinant is negative, and scaled.

    Attributes:
        batched: See `Orthogonal`.

    Examples:
        >>> layer, transforms = nn.Linear(3, 3), {"weight": fr.DeterminantOne()}
        >>> weight = fr.derive(layer, fr.init(layer, transforms), transforms)["weight"]
        >>> round(torch.linalg.det(weight).item(), 3)
        1.0
    """

    def recenter(self, x: Tensor, own: Tensors, ctx: Context) -> tuple[Tensor, Tensors]:
        """Return the same weight with `x` at zero. Scaling keeps rounding from adding up."""
        base = _unit_volume(self.precise(self.forward(x, own, ctx), ctx))
        return torch.zeros_like(x), {"base": self.weight(base, ctx).to(x)}

    def _exponent(self, x: Tensor) -> Tensor:
        return x - diagonal(x).mean(-1)[..., None, None] * identity(x.shape[-1], x)

    def _projected(self, matrix: Tensor, dtype: torch.dtype) -> Tensor:
        return _unit_volume(super()._projected(matrix, dtype))


def _unit_volume(matrix: Tensor) -> Tensor:
    sign, log_volume = (part[..., None, None] for part in torch.linalg.slogdet(matrix))
    if matrix.is_complex():
        log_volume = log_volume + 1j * sign.angle()
    else:
        weakest = torch.linalg.svd(matrix).Vh[..., -1:, :]
        matrix = matrix + (sign - 1) * (matrix @ weakest.mT) @ weakest
    scaled: Tensor = matrix * (-log_volume / matrix.shape[-1]).exp()
    return scaled
