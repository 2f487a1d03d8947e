"""`torch.distributions` transforms and constraints, as transforms.

Their containers are walked here, so that each part can be projected, kept from caching, and given
its constants in the weight's dtype and on its device.
"""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, distributions
from torch.distributions import constraints
from torch.distributions.constraints import Constraint

from ..._base.protocol import Context, Tensors, Transform
from ..._base.torch_private import any_in_batch, has_values
from . import projections

_INVERSE = type(distributions.ExpTransform().inv)
_JOINED = (
    constraints.cat,
    constraints.stack,
    distributions.CatTransform,
    distributions.StackTransform,
)


@dataclass(frozen=True, eq=False)
class DistributionTransform(Transform):
    """A `torch.distributions` transform, or the one that `transform_to` has for a constraint.

    Attributes:
        source: What the user gave.
    """

    source: Any

    def input_shape(self, ctx: Context) -> Sequence[int] | None:
        return tuple(_transform_of(self.source).inverse_shape(ctx.shape))

    def init(self, weight: Tensor, ctx: Context) -> tuple[Tensor, Tensors]:
        inversion = _Inversion(weight.dtype)
        x = self._invert(weight, ctx, inversion)
        with torch.enable_grad():
            if self.forward(x, {}, ctx).requires_grad:
                raise ValueError(
                    f"{self!r} on {ctx.name!r} holds a tensor that requires grad, which would not "
                    "be among the originals. Detach it, or make it a Field of an fr.Transform."
                )
        if inversion.met_boundary:
            warnings.warn(
                f"{ctx.name!r} has values on the boundary of {self!r}. They are kept, but have "
                "next to no gradient there. To train them, start from values inside it.",
                stacklevel=2,
            )
        return x, {}

    def right_inverse(self, weight: Tensor, own: Tensors, ctx: Context) -> tuple[Tensor, Tensors]:
        return self._invert(weight, ctx, _Inversion(weight.dtype)), own

    def forward(self, x: Tensor, own: Tensors, ctx: Context) -> Tensor:
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        return _forward(self.source, wide, x.dtype).to(x.dtype)

    def _invert(self, weight: Tensor, ctx: Context, inversion: "_Inversion") -> Tensor:
        if not weight.is_floating_point():
            raise TypeError(f"{self!r} needs real numbers, but {ctx.name!r} is {weight.dtype}.")
        precise = (weight.cpu() if weight.is_mps else weight).double()
        try:
            return inversion.run(self.source, precise).to(weight)
        except NotImplementedError:  # How a transform says that it has no inverse.
            return weight

    def __eq__(self, other: object) -> bool:
        return isinstance(other, DistributionTransform) and _same(
            (self.source, self.name, self.layout), (other.source, other.name, other.layout)
        )

    def __hash__(self) -> int:
        return hash((type(self.source), self.name, self.layout))

    def __reduce__(self) -> tuple[Any, ...]:
        return _restored, (_packed(self.source), self.name, self.layout)

    def __repr__(self) -> str:
        return " ".join(repr(self.source).split())


def _transform_of(source: Any) -> Any:
    if isinstance(source, _INVERSE) and source.inv is None:
        raise ValueError(
            "This inverse transform was copied or pickled, and torch drops what it inverts. Wrap "
            "it in fr.as_transform before copying it."
        )
    if not isinstance(source, Constraint):
        return source
    try:
        return distributions.transform_to(source)
    except NotImplementedError:
        raise ValueError(
            f"torch has no transform onto {source}. Give a transform in its place, such as "
            "fr.Symmetric(), or register one with torch.distributions.transform_to."
        ) from None


def _forward(source: Any, x: Tensor, dtype: torch.dtype) -> Tensor:
    source = _unwrapped(source)
    if isinstance(source, _JOINED):
        return _by_parts(source, x, lambda part, piece: _forward(part, piece, dtype))
    if isinstance(source, Constraint):
        return projections.clamped(source, _forward(_transform_of(source), x, dtype), dtype)
    if type(source) is distributions.ComposeTransform:
        for part in source.parts:
            x = _forward(part, x, dtype)
        return x
    y: Tensor = _prepared(source, x)(x)
    return y


@dataclass
class _Inversion:
    """One right inverse, for a weight that is stored as `dtype`."""

    dtype: torch.dtype
    met_boundary: bool = False

    def run(self, source: Any, y: Tensor, is_member: bool = False) -> Tensor:
        source = _unwrapped(source)
        if isinstance(source, _JOINED):
            return _by_parts(source, y, lambda part, piece: self.run(part, piece, is_member))
        if isinstance(source, Constraint):
            # It knows whether its boundary belongs to it, which its transform does not.
            return self.run(
                _transform_of(source), projections.projected(source, y, self.dtype), True
            )
        if type(source) is distributions.ComposeTransform:
            for part in reversed(source.parts):
                y = self.run(part, y, is_member)
            return y
        codomain = _unwrapped(getattr(source, "codomain", None))
        if not is_member:
            y = projections.projected(codomain, y, self.dtype)
        inside = projections.off_boundary(codomain, y, self.dtype)
        self.met_boundary |= has_values(y) and any_in_batch((inside != y) & y.isfinite())
        inverse = _prepared(source, y).inv
        x = inverse(inside)
        # An inverse that computes 2y − 1, say, cannot tell a tiny y from zero.
        further = inverse(projections.off_boundary(codomain, y, self.dtype, size=1))
        return torch.where(x.isinf(), further, x)


def _unwrapped(source: Any) -> Any:
    """Strip the wrappers that only say which dimensions form an event."""
    if type(source) is constraints.independent:
        return _unwrapped(source.base_constraint)
    if type(source) is distributions.IndependentTransform:
        return _unwrapped(source.base_transform)
    return source


def _by_parts(source: Any, x: Tensor, function: Callable[[Any, Tensor], Tensor]) -> Tensor:
    parts = source.cseq if hasattr(source, "cseq") else source.transforms
    lengths = getattr(source, "lengths", None)
    expected = len(parts) if lengths is None else sum(lengths)
    if not -x.ndim <= source.dim < x.ndim or x.shape[source.dim] != expected:
        raise ValueError(
            f"{source} needs size {expected} in dimension {source.dim}, not shape {tuple(x.shape)}."
        )
    pieces = x.unbind(source.dim) if lengths is None else x.split(lengths, source.dim)
    results = [function(part, piece) for part, piece in zip(parts, pieces, strict=True)]
    return (torch.stack if lengths is None else torch.cat)(results, source.dim)


def _prepared(transform: Any, x: Tensor) -> Any:
    """Return the same map with constants like `x`, and no cache: that would miss an optimizer's
    step.
    """
    if type(transform) is distributions.AffineTransform:
        loc, scale = projections.like(transform.loc, x), projections.like(transform.scale, x)
        return distributions.AffineTransform(loc, scale)
    if type(transform) is distributions.PowerTransform:
        return distributions.PowerTransform(transform.exponent.to(x))
    if type(transform) is _INVERSE:
        return _prepared(_transform_of(transform).inv, x).inv
    try:
        return transform.with_cache(0)
    except NotImplementedError:
        raise ValueError(
            f"{transform} caches its last result, which would be stale after an optimizer step. "
            "Make it with cache_size=0."
        ) from None


def _same(one: Any, other: Any) -> bool:
    """Compare by value, which torch's constraints and some of its transforms do not."""
    if isinstance(one, Tensor) or isinstance(other, Tensor):
        return type(one) is type(other) and one.tolist() == other.tolist()
    if isinstance(one, (list, tuple)) and isinstance(other, (list, tuple)):
        return len(one) == len(other) and all(map(_same, one, other))
    if type(one) is _INVERSE and type(other) is _INVERSE:
        return _same(one.inv, other.inv)
    if type(one) is type(other) and type(one).__module__.startswith("torch.distributions."):
        # One that only one of the two has is a lazy property that has been read.
        shared = [key for key in vars(one).keys() & vars(other).keys() if not key.startswith("_")]
        return all(_same(getattr(one, key), getattr(other, key)) for key in shared)
    return bool(one == other)


def _packed(source: Any) -> Any:
    """Put a tuple in place of each inverse, which torch would pickle without what it inverts."""
    if type(source) is _INVERSE:
        return (_packed(source.inv),)
    is_composed = type(source) is distributions.ComposeTransform
    return [_packed(part) for part in source.parts] if is_composed else source


def _unpacked(packed: Any) -> Any:
    if isinstance(packed, list):
        return distributions.ComposeTransform([_unpacked(part) for part in packed])
    return _unpacked(packed[0]).inv if isinstance(packed, tuple) else packed


def _restored(packed: Any, name: Any, layout: Any) -> DistributionTransform:
    return DistributionTransform(_unpacked(packed), name=name, layout=layout)
