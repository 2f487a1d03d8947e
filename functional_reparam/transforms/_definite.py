"""Positive definite and semidefinite weights."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from .._base.errors import require_count, require_number
from .._base.protocol import Context, Field, Tensors
from .._base.tensors import rounding_share, widen
from ._matrix import MatrixTransform, diagonal, identity, largest, lifted, margin


@dataclass(frozen=True)
class PositiveDefinite(MatrixTransform):
    """`W = L Lᴴ + min_eigenvalue · I`, where `L` is `tril(X)` with `exp` of its diagonal.

    This is the log-Cholesky form (Pinheiro and Bates 1996). The diagonal of `L Lᴴ` is enlarged by a
    few roundings, so that the weight stays definite in single and double precision however badly it
    is conditioned. In half precision only `min_eigenvalue` can ensure that. Any other weight is
    made symmetric, and its eigenvalues that are too small are raised.

    Attributes:
        min_eigenvalue: Every eigenvalue is greater than this.
        batched: See `Orthogonal`.

    Examples:
        >>> layer, transforms = nn.Linear(3, 3), {"weight": fr.PositiveDefinite()}
        >>> weight = fr.derive(layer, fr.init(layer, transforms), transforms)["weight"]
        >>> bool(torch.linalg.eigvalsh(weight).min() > 0)
        True
    """

    min_eigenvalue: float = field(default=0.0, kw_only=True)

    stackable = True

    def __post_init__(self) -> None:
        require_number(self, "min_eigenvalue")

    def fields(self, ctx: Context) -> dict[str, Field]:
        self.require_square(ctx)
        return {}

    def init(self, weight: Tensor, ctx: Context) -> tuple[Tensor, Tensors]:
        return self._input(weight, ctx, strict=True), {}

    def right_inverse(self, weight: Tensor, own: Tensors, ctx: Context) -> tuple[Tensor, Tensors]:
        return self._input(weight, ctx, strict=False), own

    def _input(self, weight: Tensor, ctx: Context, strict: bool) -> Tensor:
        """Return the input for a weight.

        With `strict`, a singular one is moved to where it can train.
        """
        matrix = _hermitian(self.precise(weight, ctx))
        eye = identity(matrix.shape[-1], matrix).real
        excess = _excess(matrix.shape[-1], weight.dtype)
        shifted = matrix - self.min_eigenvalue * eye
        matrix = shifted / (1 + excess * eye)
        factor, failed = torch.linalg.cholesky_ex(matrix)
        # A weight that rounding has pushed just over the boundary goes back by no more than that.
        values, vectors = torch.linalg.eigh(matrix)
        size, eps = largest(values) + self.min_eigenvalue, torch.finfo(weight.dtype).eps
        is_member = values.amin(-1, keepdim=True) > -size * (rounding_share(weight.dtype) + excess)
        if strict:
            is_member = torch.linalg.cholesky_ex(shifted).info.unsqueeze(-1) == 0
        floor = size * eps / 4
        values = torch.where(is_member, values.maximum(floor), lifted(values, weight.dtype))
        repaired = _cholesky_of_square(vectors * values.sqrt().unsqueeze(-2))
        factor = torch.where(failed[..., None, None] > 0, repaired, factor)
        x = factor.tril(-1) + diagonal(factor).real.log().diag_embed()
        return self.weight(x, ctx).to(weight)

    def forward(self, x: Tensor, own: Tensors, ctx: Context) -> Tensor:
        matrix = widen(self.matrices(x, ctx))
        eye = identity(matrix.shape[-1], matrix.real)
        factor = matrix.tril(-1) + diagonal(matrix).real.exp().unsqueeze(-1) * eye
        square = _hermitian(factor @ factor.mH) * (1 + _excess(eye.shape[-1], x.dtype) * eye)
        return self.weight(torch.add(square, eye, alpha=self.min_eigenvalue), ctx).to(x.dtype)


@dataclass(frozen=True)
class PositiveSemidefinite(MatrixTransform):
    """`W = X Xᴴ`, where `X` keeps the tensor's name and is n by `rank` (Burer and Monteiro 2003).

    Any other weight is made symmetric and keeps its `rank` largest eigenvalues; negative ones among
    them become small and positive, so that they can train. With a `rank` below n it must be the
    first link of its chain.

    Attributes:
        rank: The largest rank that the weight can have, or None for any.
        batched: See `Orthogonal`.

    Examples:
        >>> transforms = {"weight": fr.PositiveSemidefinite(rank=2)}
        >>> fr.init(nn.Linear(5, 5), transforms)[0]["weight"].shape
        torch.Size([5, 2])
    """

    rank: int | None = None

    stackable = True

    def __post_init__(self) -> None:
        if self.rank is not None:
            require_count(self, "rank")

    def fields(self, ctx: Context) -> dict[str, Field]:
        self.require_square(ctx)
        self.require_rank(self.rank or 1, ctx)
        return {}

    def input_shape(self, ctx: Context) -> Sequence[int]:
        batch, size, _ = self.shape(ctx)
        return (*batch, size, self.rank or size) if self._is_thin(ctx) else ctx.shape

    def init(self, weight: Tensor, ctx: Context) -> tuple[Tensor, Tensors]:
        return self._input(weight, ctx, size_of_zeros=1), {}

    def right_inverse(self, weight: Tensor, own: Tensors, ctx: Context) -> tuple[Tensor, Tensors]:
        return self._input(weight, ctx, size_of_zeros=0), own

    def _input(self, weight: Tensor, ctx: Context, size_of_zeros: float) -> Tensor:
        values, vectors = torch.linalg.eigh(_hermitian(self.precise(weight, ctx)))
        # A column of zeros would have no gradient, so a zero eigenvalue is left at rounding.
        size, eps = largest(values), torch.finfo(weight.dtype).eps
        size = torch.where(size == 0, size_of_zeros, size)
        inside = values >= -size * rounding_share(weight.dtype)
        values = torch.where(inside, values.maximum(size * eps / 4), margin(values, weight.dtype))
        factor = (vectors * values.sqrt().unsqueeze(-2)).flip(-1)[..., : self.rank]
        return (factor if self._is_thin(ctx) else self.weight(factor, ctx)).to(weight)

    def forward(self, x: Tensor, own: Tensors, ctx: Context) -> Tensor:
        factor = widen(x if self._is_thin(ctx) else self.matrices(x, ctx))
        return self.weight(_hermitian(factor @ factor.mH), ctx).to(x.dtype)

    def _is_thin(self, ctx: Context) -> bool:
        return self.rank is not None and self.rank < self.shape(ctx)[1]


def _hermitian(matrix: Tensor) -> Tensor:
    """Make a matrix exactly Hermitian, which a product with its own transpose need not be."""
    return (matrix + matrix.mH) * 0.5


def _excess(size: int, dtype: torch.dtype) -> float:
    """Return the share of the diagonal that outweighs the rounding of all other entries."""
    return 2 * math.sqrt(size) * torch.finfo(torch.promote_types(dtype, torch.float32)).eps


def _cholesky_of_square(root: Tensor) -> Tensor:
    """Return the Cholesky factor of `root @ root.mH`.

    Forming that product could round it to singular.
    """
    lower: Tensor = torch.linalg.qr(root.mH).R.mH
    return lower * diagonal(lower).sgn().conj().unsqueeze(-2)
