"""Weights that are stored as their singular value decomposition."""

import math
from dataclasses import dataclass, field
from typing import TypeAlias

import torch
from torch import Tensor

from .._base.errors import require_choice, require_count, require_number
from .._base.protocol import Context, Field, Tensors
from .._base.tensors import rounding_share, widen
from ._matrix import MatrixTransform, double, largest, lifted
from ._stiefel import MAPS, Map, nearest_orthonormal, orthonormal

_Parts: TypeAlias = tuple[Tensor, Tensor, Tensor]


@dataclass(frozen=True)
class _Decomposed(MatrixTransform):
    """`W = U diag(s) Vᴴ`. Both factors are as in `Orthogonal`; a subclass says what `s` may be."""

    map: Map | None = field(default=None, kw_only=True)

    stackable = True

    def __post_init__(self) -> None:
        require_choice(self, "map", (*MAPS, None))

    def _count(self, ctx: Context) -> int:
        return min(self.shape(ctx)[1:])

    def _values(self, free: Tensor) -> Tensor:
        raise NotImplementedError

    def _free(self, values: Tensor, dtype: torch.dtype) -> Tensor:
        raise NotImplementedError

    def fields(self, ctx: Context) -> dict[str, Field]:
        (batch, rows, columns), count = self.shape(ctx), self._count(ctx)
        left, right = (*batch, rows, count), (*batch, count, columns)
        return {
            "left": Field(left, "input"),
            "spectrum": Field((*batch, count), "input"),
            "right": Field(right, "input"),
            "left_base": Field(left, "state"),
            "right_base": Field(right, "state"),
        }

    def right_inverse(self, weight: Tensor, own: Tensors, ctx: Context) -> tuple[_Parts, Tensors]:
        u, values, vh = torch.linalg.svd(self.precise(weight, ctx), full_matrices=False)
        count = self._count(ctx)
        spectrum = self._free(values, weight.dtype)[..., :count].to(weight.real)
        return _centered(u[..., :count].to(weight), spectrum, vh[..., :count, :].to(weight))

    def forward(self, x: _Parts, own: Tensors, ctx: Context) -> Tensor:
        u, vh = self._factors(x, own)
        matrix = (u * self._values(widen(x[1])).unsqueeze(-2)) @ vh
        return self.weight(matrix, ctx).to(x[0].dtype)

    def recenter(self, x: _Parts, own: Tensors, ctx: Context) -> tuple[_Parts, Tensors]:
        """Return the same weight with both offsets at zero. The spectrum and its order stay."""
        u, vh = (nearest_orthonormal(double(factor)).to(x[0]) for factor in self._factors(x, own))
        return _centered(u, x[1], vh)

    def _factors(self, x: _Parts, own: Tensors) -> tuple[Tensor, Tensor]:
        u = orthonormal(x[0], own["left_base"], self.map)
        return u, orthonormal(x[2], own["right_base"], self.map)


def _centered(u: Tensor, spectrum: Tensor, vh: Tensor) -> tuple[_Parts, Tensors]:
    return (torch.zeros_like(u), spectrum, torch.zeros_like(vh)), {"left_base": u, "right_base": vh}


@dataclass(frozen=True)
class BoundedSingularValues(_Decomposed):
    """`W = U diag(s) Vᴴ`, with every singular value in an interval (Vorontsov et al. 2017).

    `s = low + (high − low) · sin²(t)`, where `t` is `<tensor>_spectrum`. A sine reaches
    both ends and can leave them again, which a sigmoid cannot. The factors are stored as in
    `Orthogonal`, under `<tensor>_left` and `<tensor>_right` with `<tensor>_left_base` and
    `<tensor>_right_base`. Singular values outside the interval are projected to just inside it. It
    must be the first link of its chain.

    Attributes:
        low: The least that a singular value can be.
        high: The most.
        map: See `Orthogonal`.
        batched: See `Orthogonal`.

    Examples:
        >>> layer, transforms = nn.Linear(4, 3), {"weight": fr.BoundedSingularValues(0.9, 1.1)}
        >>> weight = fr.derive(layer, fr.init(layer, transforms), transforms)["weight"]
        >>> all(0.9 <= value <= 1.1 for value in torch.linalg.svdvals(weight))
        True
    """

    low: float
    high: float

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number(self, "low")
        require_number(self, "high", above=self.low)

    def init(self, weight: Tensor, ctx: Context) -> tuple[_Parts, Tensors]:
        (left, angles, right), own = self.right_inverse(weight, {}, ctx)
        # Only a weight of zeros gives angles of zero, where nothing would have a gradient.
        angles = torch.where(angles == 0, math.sqrt(torch.finfo(weight.dtype).eps) / 2, angles)
        return (left, angles, right), own

    def _values(self, free: Tensor) -> Tensor:
        return self.low + (self.high - self.low) * free.sin().square()

    def _free(self, values: Tensor, dtype: torch.dtype) -> Tensor:
        size, width = largest(values), self.high - self.low
        near = rounding_share(dtype) * size
        inside = (values >= self.low - near) & (values <= self.high + near)
        # At an end the gradient is zero. A member moves off it by no more than rounding.
        least = (size * (torch.finfo(dtype).eps / 4 / width)).sqrt().clamp(max=math.pi / 4)
        edge = torch.where(inside, least, 0.05)
        angles = ((values - self.low) / width).clamp(0, 1).sqrt().asin()
        return angles.clamp(edge, math.pi / 2 - edge)


@dataclass(frozen=True)
class FixedRank(_Decomposed):
    """`W = U diag(exp(t)) Vᴴ`, with exactly `rank` singular values that are not zero.

    It is stored like `BoundedSingularValues`, and must be the first link of its chain. A weight of
    higher rank is truncated, and one of lower rank gets small singular values added. `LowRank` is
    cheaper, and lets the rank fall.

    Attributes:
        rank: The weight's rank.
        map: See `Orthogonal`.
        batched: See `Orthogonal`.

    Examples:
        >>> layer, transforms = nn.Linear(6, 4), {"weight": fr.FixedRank(2)}
        >>> weight = fr.derive(layer, fr.init(layer, transforms), transforms)["weight"]
        >>> int(torch.linalg.matrix_rank(weight))
        2
    """

    rank: int

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count(self, "rank")

    def _count(self, ctx: Context) -> int:
        self.require_rank(self.rank, ctx)
        return self.rank

    def _values(self, free: Tensor) -> Tensor:
        return free.exp()

    def _free(self, values: Tensor, dtype: torch.dtype) -> Tensor:
        return lifted(values, dtype).log()
