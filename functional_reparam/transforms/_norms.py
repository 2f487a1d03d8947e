"""Weights with a controlled norm."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from .._protocol import Context, Field, Tensors, Transform
from ._shared import (
    Dim,
    as_matrix,
    matrix_shape,
    or_one,
    require_count,
    resolve_dim,
    squared,
    widen,
)


@dataclass(frozen=True)
class WeightNorm(Transform):
    """`W = g · V / ‖V‖`, with one norm for each index of `dim` (Salimans and Kingma 2016).

    `V` keeps the tensor's name and `g` is `<tensor>_magnitude`. A slice of zeros derives to zeros
    with finite gradients. One that is zero at `init` has no direction, and does not train.

    Attributes:
        dim: The dimension that is kept: the layer's output by default, or None for one norm over
            the whole tensor.

    Example:
        >>> params, _ = fr.init(nn.Linear(3, 2), {"weight": fr.WeightNorm()})
        >>> params["weight_magnitude"].shape
        torch.Size([2, 1])
    """

    dim: Dim | None = "out"

    stackable = True

    def fields(self, ctx: Context) -> dict[str, Field]:
        if self.dim is None:
            return {"magnitude": Field(())}
        kept = resolve_dim(self.dim, ctx)
        sizes = enumerate(ctx.shape, -len(ctx.shape))
        return {"magnitude": Field(tuple([size if dim == kept else 1 for dim, size in sizes]))}

    def right_inverse(self, weight: Tensor, own: Tensors, ctx: Context) -> tuple[Tensor, Tensors]:
        norm = self._squared_norm(weight, ctx).sqrt().to(weight.real.dtype)
        return weight, {"magnitude": norm.reshape(()) if self.dim is None else norm}

    def forward(self, x: Tensor, own: Tensors, ctx: Context) -> Tensor:
        # torch's fused kernel has wrong second derivatives and no forward mode.
        norm = or_one(self._squared_norm(x, ctx)).sqrt()
        magnitude = own["magnitude"].reshape(norm.shape)
        return (x * (magnitude / norm)).to(x.dtype)

    def _squared_norm(self, x: Tensor, ctx: Context) -> Tensor:
        kept = None if self.dim is None else resolve_dim(self.dim, ctx)
        dims = [dim for dim in range(-len(ctx.shape), 0) if dim != kept]
        return squared(x).sum(dims, keepdim=True) if dims else squared(x)


@dataclass(frozen=True)
class SpectralNorm(Transform):
    """`W = X / σ`, where `σ = uᴴ X v` estimates the largest singular value (Miyato et al. 2018).

    `<tensor>_u` and `<tensor>_v` start as the exact singular vectors. They are running state: a
    call in training mode refines them by power iteration, and so needs `return_updates=True`. In
    eval mode they are used as they are. Zeros derive to zeros.

    Attributes:
        iterations: Power iterations for each call in training mode.
        dim: The dimension that gives the matrix its rows, by default the layer's output.

    Example:
        >>> layer, transforms = nn.Linear(5, 3), {"weight": fr.SpectralNorm()}
        >>> weight = fr.derive(layer, fr.init(layer, transforms), transforms)["weight"]
        >>> round(torch.linalg.matrix_norm(weight, 2).item(), 4)
        1.0
    """

    iterations: int = field(default=1, kw_only=True)
    dim: Dim = field(default="out", kw_only=True)

    stackable = True

    def __post_init__(self) -> None:
        require_count(self, "iterations")

    def fields(self, ctx: Context) -> dict[str, Field]:
        rows, columns = matrix_shape(ctx, resolve_dim(self.dim, ctx))
        return {"u": Field((rows,), "state"), "v": Field((columns,), "state")}

    def right_inverse(self, weight: Tensor, own: Tensors, ctx: Context) -> tuple[Tensor, Tensors]:
        matrix = self._matrix(weight, ctx)
        wide = matrix if matrix.shape[-2] <= matrix.shape[-1] else matrix.mH
        wide = wide / or_one(wide.abs().amax())
        short = torch.linalg.eigh(wide @ wide.mH).eigenvectors[..., -1]
        uniform = wide.new_full(wide.shape[-1:], wide.shape[-1] ** -0.5)
        long = _unit(_times(wide.mH, short), uniform)
        u, v = (short, long) if matrix.shape[-2] <= matrix.shape[-1] else (long, short)
        return weight, {"u": u.to(weight.dtype), "v": v.to(weight.dtype)}

    def forward(self, x: Tensor, own: Tensors, ctx: Context) -> Tensor:
        matrix = self._matrix(x, ctx)
        u, v = own["u"].to(matrix.dtype), own["v"].to(matrix.dtype)
        sigma = (u.conj() * _times(matrix, v)).sum(-1).real
        return (x / or_one(sigma).reshape(*sigma.shape, *[1] * len(ctx.shape))).to(x.dtype)

    def step(self, x: Tensor, own: Tensors, ctx: Context) -> tuple[Tensor, Tensors]:
        if not ctx.training:
            return self.forward(x, own, ctx), {}
        matrix = self._matrix(x.detach(), ctx)
        u, v = own["u"].to(matrix.dtype), own["v"].to(matrix.dtype)
        for _ in range(self.iterations):
            u = _unit(_times(matrix, v), u)
            v = _unit(_times(matrix.mH, u), v)
        state = {"u": u.to(own["u"].dtype), "v": v.to(own["v"].dtype)}
        return self.forward(x, state, ctx), state

    def _matrix(self, x: Tensor, ctx: Context) -> Tensor:
        return widen(as_matrix(x, ctx, resolve_dim(self.dim, ctx)))


def _times(matrix: Tensor, vector: Tensor) -> Tensor:
    return (matrix @ vector.unsqueeze(-1)).squeeze(-1)


def _unit(vector: Tensor, fallback: Tensor) -> Tensor:
    """A zero vector would end the power iteration for good, so it gives way to `fallback`."""
    norm = torch.linalg.vector_norm(vector, dim=-1, keepdim=True)
    return torch.where(norm > 0, vector / or_one(norm), fallback)
