"""What the adapters share."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .._base.product import in_common_dtype
from .._base.protocol import Context, Traits, Transform
from .._base.rows import to_rows
from .._base.tensors import widen


@dataclass(frozen=True)
class Adapter(Transform):
    """A few trainable tensors over a weight that may stay frozen."""

    traits = Traits(deterministic=True, uses_layout=True)

    @property
    def _dropout(self) -> float:
        return 0.0

    def has_weight(self, ctx: Context) -> bool:
        return not (ctx.training and self._dropout)

    def _dropped(self, input: Tensor, ctx: Context) -> Tensor:
        if not (ctx.training and self._dropout):
            return input
        if ctx.generator is None:
            return torch.dropout(input, self._dropout, True)
        kept = ctx.rand(input.shape, torch.empty((), dtype=torch.float32, device=input.device))
        return input * (kept >= self._dropout) / (1 - self._dropout)

    def _require_input(self, ctx: Context) -> None:
        if self._dropout and (ctx.layout.lookup or not ctx.layout.known):
            kind = (
                "an embedding's, whose input is an index"
                if ctx.layout.lookup
                else "of no known layer"
            )
            raise ValueError(
                f"{self!r} drops entries of its layer's input, but {ctx.name!r} is {kind}. Give "
                "this tensor an adapter without dropout."
            )

    def _like(self, weight: Tensor, ctx: Context) -> Tensor:
        """Return a tensor with the dtype and device that an adapter of this weight starts in."""
        if not (weight.is_floating_point() or weight.is_complex()):
            raise ValueError(
                f"{type(self).__name__} needs a floating-point or complex weight, but {ctx.name!r} "
                f"is {weight.dtype}."
            )
        return widen(torch.zeros((), dtype=weight.dtype, device=weight.device))


def add_product(x: Tensor, a: Tensor, b: Tensor, scaling: float, ctx: Context) -> Tensor:
    """Return `X + scaling · B A` with one row for each output, in the widest of their dtypes."""
    x, a, b = in_common_dtype(x, a, b)
    b = b if scaling == 1 else b * scaling
    if len(ctx.shape) == 2 and ctx.layout.out_dim == 1 and ctx.layout.groups == 1:
        return torch.addmm(x, a.mT, b.mT).mT  # In the memory order of X.
    return torch.addmm(to_rows(x, ctx.layout), b, a)


def require_dropout(value: object, owner: Transform) -> None:
    if isinstance(value, bool) or not isinstance(value, (int, float)) or not 0 <= value < 1:
        raise ValueError(
            f"{type(owner).__name__}'s dropout must be at least 0 and below 1, not {value!r}."
        )


def require_dimensions(owner: Transform, ctx: Context, least: int) -> None:
    if len(ctx.shape) < least:
        raise ValueError(
            f"{owner!r} needs a tensor of {least} or more dimensions, but {ctx.name!r} has shape "
            f"{ctx.shape}. Select the layers' weights only, as fr.select(types=...) can."
        )
