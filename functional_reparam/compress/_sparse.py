"""Pruned weights that are stored as their kept values."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._base.product import Operation, Product
from .._base.protocol import Context, Field, Tensors, Traits, Transform
from .._base.rows import from_rows, rows_shape, to_rows
from .._base.torch_kernels import in_dispatch_mode
from .._base.torch_private import is_plain_autograd
from .._weights.keys import key_of
from ._sparse_product import Pattern, sparse_linear

_PRECISE = (torch.float32, torch.float64)


@dataclass(frozen=True)
class Sparse(Transform):
    """A weight as its kept values and their places, with a row for each output. `pack` makes these.

    `<tensor>_values` trains if the weight does. `<tensor>_columns` has the place of each in its
    row, and `<tensor>_offsets` where each row starts. `init` keeps the entries that are not zero.
    On a CPU, a linear layer multiplies by the values alone wherever that is faster. It must be the
    first link of its chain.

    Examples:
        >>> layer = nn.Linear(3, 3, bias=False)
        >>> _ = nn.init.eye_(layer.weight)
        >>> params, buffers = fr.init(layer, {"weight": fr.compress.Sparse()})
        >>> params["weight_values"].shape, buffers["weight_columns"].tolist()
        (torch.Size([3]), [0, 1, 2])
    """

    traits = Traits(deterministic=True, whole_stack=True)

    def fields(self, ctx: Context) -> dict[str, Field]:
        if len(ctx.shape) < 2 or math.prod(ctx.shape) >= 2**31:
            raise ValueError(
                f"Sparse needs a matrix or kernel of fewer than 2³¹ entries, but {ctx.name!r} has "
                f"shape {ctx.shape}."
            )
        rows = rows_shape(ctx.shape, ctx.layout)[0]
        return {
            "values": Field(None, "input"),
            "columns": Field(None, "fixed"),
            "offsets": Field((rows + 1,), "fixed"),
        }

    def init(self, weight: Tensor, ctx: Context) -> tuple[Any, Tensors]:
        return self._stored(weight, weight != 0, ctx)

    def _stored(self, weight: Tensor, kept: Tensor, ctx: Context) -> tuple[Any, Tensors]:
        """Return the `(x, own)` that holds these entries."""
        weight, kept = to_rows(weight, ctx.layout), to_rows(kept, ctx.layout)
        offsets = torch.nn.functional.pad(kept.sum(1).cumsum(0), (1, 0))
        return (weight[kept],), {"columns": kept.nonzero()[:, 1].int(), "offsets": offsets.int()}

    def right_inverse(self, weight: Tensor, own: Tensors, ctx: Context) -> tuple[Any, Tensors]:
        places = self._pattern(own["columns"], own, ctx).places()
        return (to_rows(weight, ctx.layout).flatten()[places],), own

    def forward(self, x: tuple[Tensor], own: Tensors, ctx: Context) -> Tensor:
        pattern = self._pattern(x[0], own, ctx)
        return from_rows(pattern.dense(x[0], pattern.places()), ctx.shape, ctx.layout)

    def on_input(
        self, x: Product, own: Tensors, ctx: Context, input: Tensor, bias: Tensor | None
    ) -> Tensor:
        stored: Any = x.build()
        shape, values = rows_shape(ctx.shape, ctx.layout), stored[0]
        is_plain = type(x.layer) is Operation and is_plain_autograd(input, values, *own.values())
        is_precise = input.dtype == values.dtype in _PRECISE and not torch.is_autocast_enabled(
            "cpu"
        )
        is_plain = is_plain and not in_dispatch_mode()
        if not (is_plain and is_precise and input.numel() and input.shape[-1] == shape[1]):
            return x.layer(input, self.forward(stored, own, ctx), bias)
        rows = sparse_linear(input.reshape(-1, shape[1]), values, self._pattern(values, own, ctx))
        output = rows.reshape(*input.shape[:-1], shape[0])
        return output if bias is None else output + bias

    def _pattern(self, values: Tensor, own: Tensors, ctx: Context) -> Pattern:
        """Return the places of these values.

        They are checked at every use, as any write may move them.
        """
        if values.ndim != 1 or values.shape != own["columns"].shape:
            raise ValueError(
                f"{ctx.name!r} has values of shape {tuple(values.shape)}, but columns of shape "
                f"{tuple(own['columns'].shape)}. They must be two vectors of one length."
            )
        shape = rows_shape(ctx.shape, ctx.layout)
        keys = key_of(ctx.name, self, "columns"), key_of(ctx.name, self, "offsets")
        pattern = Pattern(own["columns"], own["offsets"], shape, keys)
        pattern.check()
        return pattern
