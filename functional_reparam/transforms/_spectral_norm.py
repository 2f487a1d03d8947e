"""Weights whose largest singular value is one."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from .._base.errors import require_choice, require_count
from .._base.protocol import Context, Field, Tensors, Traits, Transform
from .._base.tensors import or_one, squared, widen
from ._shared import (
    Dim,
    as_matrix,
    matrix_shape,
    off_mps,
    require_decomposable,
    require_dim,
    resolve_dim,
)


@dataclass(frozen=True)
class SpectralNorm(Transform):
    """`W = X / σ`, where `σ = uᴴ X v` estimates the largest singular value (Miyato et al. 2018).

    `<tensor>_u` and `<tensor>_v` start as the exact singular vectors. They are running state: a
    call in training mode refines them by power iteration, and so needs `return_updates=True`. In
    eval mode they are used as they are. They count as constants in every derivative, as in torch.
    Zeros derive to zeros.

    Attributes:
        iterations: Power iterations for each call in training mode.
        dim: The dimension that gives the matrix its rows, by default the layer's output. All
            others form the columns.
        exact: Compute `σ` by a decomposition at every call, with no state and the true derivatives
            up to third order. Where `σ` is repeated it has none, and one of its vectors is used.

    Examples:
        >>> layer, transforms = nn.Linear(5, 3), {"weight": fr.SpectralNorm()}
        >>> weight = fr.derive(layer, fr.init(layer, transforms), transforms)["weight"]
        >>> round(torch.linalg.matrix_norm(weight, 2).item(), 4)
        1.0
    """

    iterations: int = field(default=1, kw_only=True)
    dim: Dim = field(default="out", kw_only=True)
    exact: bool = field(default=False, kw_only=True)

    stackable = True

    @property
    def traits(self) -> Traits:
        return Traits(deterministic=True, uses_layout=self.dim == "out")

    def __post_init__(self) -> None:
        require_count(self, "iterations")
        require_dim(self, whole=False)
        require_choice(self, "exact", (False, True))
        if self.exact and self.iterations != 1:
            raise ValueError("SpectralNorm(exact=True) does not iterate. Drop iterations=.")

    def fields(self, ctx: Context) -> dict[str, Field]:
        rows, columns = matrix_shape(ctx, resolve_dim(self.dim, ctx))
        if not rows or not columns:
            raise ValueError(f"{ctx.name!r}, of shape {ctx.shape}, is empty and has no norm.")
        return {} if self.exact else {"u": Field((rows,), "state"), "v": Field((columns,), "state")}

    def right_inverse(self, weight: Tensor, own: Tensors, ctx: Context) -> tuple[Tensor, Tensors]:
        require_decomposable(self, weight, ctx)
        if self.exact:
            return weight, own
        matrix = self._matrix(weight, ctx)
        tall, _ = _tall_and_scaled(matrix)
        short = off_mps(torch.linalg.eigh, tall.mH @ tall)[1][..., -1]
        uniform = tall.new_full(tall.shape[-2:-1], tall.shape[-2] ** -0.5)
        long = _unit((tall @ short.unsqueeze(-1)).squeeze(-1), uniform)
        u, v = (long, short) if tall.shape == matrix.shape else (short, long)
        return weight, {"u": u.to(weight.dtype), "v": v.to(weight.dtype)}

    def forward(self, x: Tensor, own: Tensors, ctx: Context) -> Tensor:
        matrix = self._matrix(x, ctx)
        if self.exact:
            return _divided(x, _largest_singular_value(matrix), ctx)
        u, v = _row(own["u"], matrix), _row(own["v"], matrix)
        return _divided(x, ((u.conj() @ matrix) * v).sum(-1, keepdim=True).real, ctx)

    def step(self, x: Tensor, own: Tensors, ctx: Context) -> tuple[Tensor, Tensors]:
        if self.exact or not ctx.training:
            return self.forward(x, own, ctx), {}
        matrix = self._matrix(x, ctx)
        transposed = matrix.detach().mT
        u, v = _row(own["u"], matrix), _row(own["v"], matrix)
        for _ in range(self.iterations):
            u = _unit(v @ transposed, u).detach()
            product = u.conj() @ matrix  # It gives both the next v and σ.
            v = _unit(product.conj(), v).detach()
        state = {"u": u.squeeze(-2).to(own["u"].dtype), "v": v.squeeze(-2).to(own["v"].dtype)}
        return _divided(x, (product * v).sum(-1, keepdim=True).real, ctx), state

    def _matrix(self, x: Tensor, ctx: Context) -> Tensor:
        return widen(as_matrix(x, ctx, resolve_dim(self.dim, ctx)))


def _row(vector: Tensor, like: Tensor) -> Tensor:
    return vector.unsqueeze(-2).to(like.dtype)


def _divided(x: Tensor, sigma: Tensor, ctx: Context) -> Tensor:
    """Divide by `sigma`, which ends in two dimensions of size one."""
    if len(ctx.shape) != 2:
        sigma = sigma.reshape((*sigma.shape[:-2], *[1] * len(ctx.shape)))
    # The backward of a product makes fewer passes over the weight than that of a quotient.
    return (x * or_one(sigma).reciprocal()).to(x.dtype)


def _unit(vector: Tensor, fallback: Tensor) -> Tensor:
    """Normalise a vector.

    A zero one would end the power iteration, so it gives way to `fallback`.
    """
    vector = vector.detach()
    norm = torch.linalg.vector_norm(vector, dim=-1, keepdim=True)
    return torch.where(norm > 0, vector / norm, fallback)


def _tall_and_scaled(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Return a matrix whose Gram matrix is small and cannot overflow, and its divisor."""
    scale = or_one(matrix.detach().abs().amax((-2, -1), keepdim=True))
    return (matrix if matrix.shape[-2] >= matrix.shape[-1] else matrix.mH) / scale, scale


def _largest_singular_value(matrix: Tensor) -> Tensor:
    """Compute it with finite derivatives. torch's second one is NaN if any two values are equal.

    The decomposition is a constant. The top vector gets its first-order dependence on the matrix
    back from perturbation theory, and a Rayleigh quotient is then right to third order.
    """
    tall, scale = _tall_and_scaled(matrix)
    fixed = tall.detach()
    values, vectors = off_mps(torch.linalg.eigh, fixed.mH @ fixed)
    top, gaps = vectors[..., -1:], (values[..., -1:] - values).unsqueeze(-1)
    distinct = gaps > values[..., -1:, None] * (64 * torch.finfo(values.dtype).eps)
    pull = vectors.mH @ (tall.mH @ (tall @ top))
    top = top + vectors @ ((pull - pull.detach()) * (distinct / or_one(gaps)))
    quotient = squared(tall @ top).sum(-2, keepdim=True) / squared(top).sum(-2, keepdim=True)
    return or_one(quotient).sqrt() * scale
