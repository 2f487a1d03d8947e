"""Weights with a controlled Euclidean norm."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from .._base.errors import require_number
from .._base.protocol import Context, Field, Tensors, Traits, Transform
from .._base.tensors import or_one, squared
from .._base.torch_private import any_in_batch, has_values
from ._fused_norm import fused_weight_norm
from ._shared import Dim, require_dim, resolve_dim


@dataclass(frozen=True)
class WeightNorm(Transform):
    """`W = g · V / ‖V‖`, with one norm for each index of `dim` (Salimans and Kingma 2016).

    `V` keeps the tensor's name and `g` is `<tensor>_magnitude`. A slice of zeros derives to zeros
    with finite gradients; it has no direction, and does not train. A tensor that is all zeros at
    `init` is given a direction and a magnitude of zero, so that it does.

    Attributes:
        dim: The dimension that is kept: the layer's output by default, or None for one norm over
            the whole tensor.

    Examples:
        >>> params, _ = fr.init(nn.Linear(3, 2), {"weight": fr.WeightNorm()})
        >>> params["weight_magnitude"].shape
        torch.Size([2, 1])
    """

    dim: Dim | None = "out"

    stackable = True

    @property
    def traits(self) -> Traits:
        return Traits(deterministic=True, uses_layout=self.dim == "out")

    def __post_init__(self) -> None:
        require_dim(self, whole=True)

    def fields(self, ctx: Context) -> dict[str, Field]:
        if self.dim is None:
            return {"magnitude": Field(())}
        kept = resolve_dim(self.dim, ctx)
        shape = [size if dim == kept else 1 for dim, size in enumerate(ctx.shape, -len(ctx.shape))]
        return {"magnitude": Field((shape[0] * _groups(self.dim, ctx), *shape[1:]))}

    def init(self, weight: Tensor, ctx: Context) -> tuple[Tensor, Tensors]:
        x, own = self.right_inverse(weight, {}, ctx)
        if has_values(x) and not any_in_batch(x != 0):
            # With no direction, neither the magnitude nor the direction would have a gradient.
            return torch.ones_like(x), own
        return x, own

    def right_inverse(self, weight: Tensor, own: Tensors, ctx: Context) -> tuple[Tensor, Tensors]:
        norm = _squared_norm(weight, self.dim, ctx).sqrt().to(weight.real.dtype)
        return weight, {"magnitude": norm.reshape(()) if self.dim is None else norm}

    def forward(self, x: Tensor, own: Tensors, ctx: Context) -> Tensor:
        if (
            len(ctx.shape) > 1
            and self.dim is not None
            and resolve_dim(self.dim, ctx) == -len(ctx.shape)
        ):
            fused = fused_weight_norm(x, own["magnitude"])
            if fused is not None:
                return fused
        norm = or_one(_squared_norm(x, self.dim, ctx)).sqrt()
        magnitude = own["magnitude"].reshape(norm.shape)
        return (x * _spread(magnitude / norm, self.dim, ctx)).to(x.dtype)


@dataclass(frozen=True)
class Sphere(Transform):
    """`W = radius · X / ‖X‖`, with one norm for each index of `dim`.

    A slice of zeros is projected to equal entries. An input that becomes zero later derives to
    zeros, with finite gradients.

    Attributes:
        dim: The dimension that is kept: the layer's output by default, or None for one norm over
            the whole tensor. By default a vector is one point of the sphere.
        radius: The norm of every slice.

    Examples:
        >>> layer, transforms = nn.Linear(3, 2), {"weight": fr.Sphere()}
        >>> weight = fr.derive(layer, fr.init(layer, transforms), transforms)["weight"]
        >>> torch.allclose(weight.norm(dim=1), torch.ones(2))
        True
    """

    dim: Dim | None = field(default="out", kw_only=True)
    radius: float = field(default=1.0, kw_only=True)

    stackable = True

    @property
    def traits(self) -> Traits:
        return Traits(deterministic=True, uses_layout=self.dim == "out")

    def __post_init__(self) -> None:
        require_dim(self, whole=True)
        require_number(self, "radius", above=0)

    def fields(self, ctx: Context) -> dict[str, Field]:
        _summed(self._kept(ctx), ctx)
        return {}

    def right_inverse(self, weight: Tensor, own: Tensors, ctx: Context) -> tuple[Tensor, Tensors]:
        kept = self._kept(ctx)
        count = math.prod([ctx.shape[dim] for dim in _summed(kept, ctx)]) // _groups(kept, ctx)
        is_zero = _spread(_squared_norm(weight, kept, ctx) == 0, kept, ctx)
        return torch.where(is_zero, self.radius / math.sqrt(max(count, 1)), weight), own

    def forward(self, x: Tensor, own: Tensors, ctx: Context) -> Tensor:
        kept = self._kept(ctx)
        scale = or_one(_squared_norm(x, kept, ctx)).rsqrt()
        return (x * _spread(scale * self.radius, kept, ctx)).to(x.dtype)

    def _kept(self, ctx: Context) -> Dim | None:
        return None if self.dim == "out" and len(ctx.shape) == 1 else self.dim


def _summed(dim: Dim | None, ctx: Context) -> list[int]:
    kept = None if dim is None else resolve_dim(dim, ctx)
    return [other for other in range(-len(ctx.shape), 0) if other != kept]


def _groups(dim: Dim | None, ctx: Context) -> int:
    """Count the groups.

    In a transposed convolution an index of dimension 1 is one output of each.
    """
    return ctx.layout.groups if dim == "out" and ctx.layout.out_dim == 1 else 1


def _squared_norm(x: Tensor, dim: Dim | None, ctx: Context) -> Tensor:
    dims, groups = _summed(dim, ctx), _groups(dim, ctx)
    if groups > 1:
        grouped = torch.unflatten(squared(x), dims[0], (groups, -1))
        return grouped.sum(dims, keepdim=True).squeeze(dims[0])
    return squared(x).sum(dims, keepdim=True) if dims else squared(x)


def _spread(norms: Tensor, dim: Dim | None, ctx: Context) -> Tensor:
    """Reshape what `_squared_norm` gives so that it broadcasts to the weight."""
    groups = _groups(dim, ctx)
    if groups == 1:
        return norms
    return norms.repeat_interleave(ctx.shape[0] // groups, -len(ctx.shape))
