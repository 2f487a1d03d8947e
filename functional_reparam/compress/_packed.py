"""Quantized weights that are stored as their codes."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional

from .._base.product import Operation, Product
from .._base.protocol import Context, Field, Tensors, Traits, Transform
from .._base.tensors import widen
from .._base.torch_private import is_eager_autograd
from ..transforms import Quantize
from ._bits import pack_bits, packed_length, unpack_bits

# So many entries are unpacked at a time on a CPU, where they then stay in the cache.
_TILE = 1 << 20


@dataclass(frozen=True)
class Packed(Transform):
    """`W = scale · (codes − zero_point)`, stored in `bits` bits an entry. `pack` makes these.

    All its tensors are frozen: `<tensor>_codes` (bytes), `<tensor>_scale`, `<tensor>_zero_point` if
    it is affine, and `<tensor>_dtype`, one entry whose dtype is the weight's. A linear layer
    unpacks it in pieces, and again in backward, so the whole weight is never kept. It must be the
    first link of its chain.

    Attributes:
        bits: See `Quantize`.
        affine: See `Quantize`.
        per: See `Quantize`.

    Examples:
        >>> _, buffers = fr.init(nn.Linear(64, 8, bias=False), {"weight": fr.compress.Packed(3)})
        >>> buffers["weight_codes"].shape
        torch.Size([8, 24])
    """

    bits: int
    affine: bool = field(default=False, kw_only=True)
    per: Literal["tensor", "channel"] | int = field(default="channel", kw_only=True)

    def __post_init__(self) -> None:
        self._grid  # noqa: B018  # It checks the options.

    @property
    def _grid(self) -> Quantize:
        """The fake quantization with these options."""
        return Quantize(self.bits, affine=self.affine, per=self.per)

    @property
    def traits(self) -> Traits:
        return Traits(deterministic=True, uses_layout=self.per != "tensor")

    def fields(self, ctx: Context) -> dict[str, Field]:
        grid = self._grid
        grid.fields(ctx)
        channels, groups, size = grid._sizes(ctx)
        fields = {
            "codes": Field((channels, packed_length(groups * size, self.bits)), "input"),
            "dtype": Field((1,), "fixed"),
            "scale": Field((channels, groups), "fixed"),
        }
        return fields | ({"zero_point": fields["scale"]} if self.affine else {})

    def right_inverse(self, weight: Tensor, own: Tensors, ctx: Context) -> tuple[Any, Tensors]:
        grid = self._grid
        grid.right_inverse(weight, {}, ctx)
        return self._stored(*grid._levels(weight, {}, ctx), weight.dtype)

    def _stored(
        self, levels: Tensor, scale: Tensor, zero: Tensor, dtype: torch.dtype
    ) -> tuple[Any, Tensors]:
        """The `(x, own)` for what `Quantize._levels` gives."""
        own = {"dtype": scale.new_ones(1, dtype=dtype), "scale": scale[..., 0]}
        if self.affine:
            own["zero_point"] = zero[..., 0].to(torch.uint8 if self.bits <= 8 else torch.int32)
        return (pack_bits((levels + zero).flatten(1), self.bits),), own

    def forward(self, x: tuple[Tensor], own: Tensors, ctx: Context) -> Tensor:
        grid = self._grid
        return grid._join(self._values(x[0], own, grid._sizes(ctx)[2], slice(None)), ctx)

    def _codes(self, x: tuple[Tensor], ctx: Context) -> Tensor:
        """The codes as whole numbers from zero up, with a row for each channel."""
        _, groups, size = self._grid._sizes(ctx)
        return unpack_bits(x[0], self.bits, groups * size)

    def _values(self, codes: Tensor, own: Tensors, size: int, rows: slice) -> Tensor:
        """Some channels of the weight, as (channels, groups, size)."""
        scale = widen(own["scale"][rows, :, None])
        levels = unpack_bits(codes[rows], self.bits, scale.shape[1] * size)
        levels = levels.reshape(*scale.shape[:2], size).to(scale.dtype)
        zero = (
            own["zero_point"][rows, :, None].to(scale.dtype)
            if self.affine
            else (1 << (self.bits - 1)) - 1
        )
        is_ours = is_eager_autograd() and not scale.requires_grad
        values = levels.sub_(zero).mul_(scale) if is_ours else (levels - zero) * scale
        return values.to(own["dtype"].dtype)

    def on_input(
        self, x: Product, own: Tensors, ctx: Context, input: Tensor, bias: Tensor | None
    ) -> Tensor:
        stored: Any = x.build()
        is_frozen = is_eager_autograd() and not own["scale"].requires_grad
        if type(x.layer) is not Operation or not is_frozen or input.is_nested:
            return x.layer(input, self.forward(stored, own, ctx), bias)
        output = _Unpacking.apply(input, stored[0], self, own, ctx)  # type: ignore[no-untyped-call]
        return output if bias is None else output + bias.to(output.dtype)  # type: ignore[no-any-return]

    def _tiles(self, codes: Tensor, own: Tensors, ctx: Context) -> Iterator[Tensor]:
        """The weight as (out, in), some outputs at a time."""
        if self.per == "tensor":
            weight = self.forward((codes,), own, ctx)
            yield weight.mT if ctx.layout.out_dim else weight
            return
        inputs = ctx.shape[ctx.layout.in_dim]
        size = inputs if self.per == "channel" else min(self.per, inputs)
        height = max(_TILE // inputs, 1) if codes.is_cpu else len(codes)
        for start in range(0, len(codes), height):
            tile = self._values(codes, own, size, slice(start, start + height))
            yield tile.flatten(1)[:, :inputs]


class _Unpacking(torch.autograd.Function):
    """A linear layer that keeps the codes for backward, where autograd would keep the weight."""

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, codes: Tensor, link: Packed, own: Tensors, place: Context
    ) -> Tensor:
        ctx.link, ctx.names, ctx.place = link, list(own), place
        ctx.save_for_backward(codes, *own.values())
        parts = [functional.linear(input, tile) for tile in link._tiles(codes, own, place)]
        return torch.cat(parts, -1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        codes, *own = ctx.saved_tensors
        rows, total, start = gradient.reshape(-1, gradient.shape[-1]), None, 0
        for tile in ctx.link._tiles(codes, dict(zip(ctx.names, own, strict=True)), ctx.place):
            part = widen(rows[:, start : start + len(tile)] @ tile.to(gradient.dtype))
            total, start = part if total is None else total + part, start + len(tile)
        assert total is not None
        return total.reshape(*gradient.shape[:-1], total.shape[-1]), None, None, None, None
