"""torch's own parametrizations as built-in transforms."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrizations

from ...transforms import Orthogonal, SpectralNorm, WeightNorm

_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def as_builtin(link: Any) -> Any:
    """Return the built-in for one of torch's parametrization modules.

    Anything else stays as it is.
    """
    cls = type(link)
    match cls.__name__.lstrip("_") if cls.__module__ == parametrizations.__name__ else "":
        case "WeightNorm":
            return WeightNorm()  # The magnitude's shape gives the dimension.
        case "SpectralNorm":
            return SpectralNorm(dim=link.dim, iterations=getattr(link, "n_power_iterations", 1))
        case "Orthogonal":
            return Orthogonal(link.orthogonal_map.name)
    return link


def torch_orthogonal(like: Tensor, map: str | None, base: Tensor | None) -> nn.Module:
    """Return torch's own orthogonal parametrization, made without drawing random numbers."""
    holder: Any = nn.Module()
    dtype = torch.promote_types(like.dtype, torch.float32)
    holder.weight = nn.Parameter(torch.zeros(like.shape, dtype=dtype, device="cpu"))
    parametrizations.orthogonal(holder, orthogonal_map=map, use_trivialization=False)
    link: nn.Module = holder.parametrizations.weight[0]
    if base is not None:
        link.register_buffer("base", base.detach().clone())
    return link


def is_near_orthogonal(weight: Tensor) -> bool:
    """Return whether only rounding, even that of half precision, keeps it from being orthogonal."""
    tall = weight if weight.shape[-2] >= weight.shape[-1] else weight.mH
    tall = tall.to(torch.promote_types(tall.dtype, torch.float32))
    error = tall.mH @ tall - torch.eye(tall.shape[-1], dtype=tall.dtype, device=tall.device)
    return bool(error.abs().amax() < 0.05)


def magnitude_dims(magnitude: Tensor, shape: tuple[int, ...]) -> list[int | None]:
    """Return the values of weight norm's `dim` that give this magnitude. They all mean the same."""
    if not magnitude.ndim:
        return [None]
    dims = range(len(shape))
    return [d for d in dims if magnitude.shape == tuple(shape[i] if i == d else 1 for i in dims)]


def spectral_dim(x: Tensor, u: Tensor, v: Tensor, owner: nn.Module, name: str) -> int:
    """Return the dimension that `u` runs along.

    Where shapes allow several, torch's default is meant.
    """
    dims = [
        d for d in range(x.ndim) if u.shape == (x.shape[d],) and u.numel() * v.numel() == x.numel()
    ]
    if not dims:
        raise ValueError(
            f"The spectral norm vectors of {name!r} have shapes {tuple(u.shape)} and "
            f"{tuple(v.shape)}, which fit no dimension of its shape {tuple(x.shape)}."
        )
    usual = int(isinstance(owner, _TRANSPOSED))
    if len(dims) == 1:
        return dims[0]
    misfit = {dim: _misfit(x.movedim(dim, 0).reshape(len(u), -1), u, v) for dim in dims}
    least = min(misfit.values())
    if usual not in dims or (least < 0.05 and misfit[usual] > 10 * least + 1e-3):
        best = min(dims, key=misfit.__getitem__)
        raise ValueError(
            f"The keys cannot tell which of the dimensions {dims} the spectral norm of {name!r} "
            f"used, and its vectors suggest {best}, not torch's default {usual}. Say which, as in "
            f"transforms={{{name!r}: fr.SpectralNorm(dim={best})}}."
        )
    return usual


def _misfit(matrix: Tensor, u: Tensor, v: Tensor) -> float:
    """Return zero if a power iteration on this matrix made `u` from `v`, or `v` from `u`."""
    matrix, u, v = (t.to(torch.promote_types(t.dtype, torch.float32)) for t in (matrix, u, v))
    sigma = torch.vdot(u, matrix @ v).abs()
    size = torch.minimum((matrix @ v).norm() * u.norm(), (matrix.mH @ u).norm() * v.norm())
    cosine = float(sigma / size)
    return max(1 - cosine, 0.0) if math.isfinite(cosine) else 1.0
