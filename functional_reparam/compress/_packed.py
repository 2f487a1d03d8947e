"""Quantized weights that are stored as their codes."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional

from .._base.product import Operation, Product
from .._base.protocol import Context, Field, Tensors, Traits, Transform
from .._base.rows import rows_shape, to_rows
from .._base.tensors import widen
from .._base.torch_private import is_eager_autograd, is_plain_autograd, versions
from .._weights.keys import key_of
from ..transforms import Quantize
from . import _packed_product as kernels
from ._bits import pack_bits, packed_length, take_bits, unpack_bits
from ._cache import remembered

# So many entries are unpacked at a time on a CPU, where they then stay in the cache.
_TILE = 1 << 20


@dataclass(frozen=True)
class Packed(Transform):
    """`W = scale · (codes − zero_point)`, stored in `bits` bits an entry. `pack` makes these.

    All its tensors are frozen: `<tensor>_codes` (bytes), `<tensor>_scale`, `<tensor>_zero_point` if
    it is affine, and `<tensor>_dtype`, one entry whose dtype is the weight's. A linear layer
    multiplies a few rows by the codes themselves on a CPU. Otherwise it unpacks them in pieces,
    and again in backward. An embedding unpacks only its tokens. It must be the first link of its
    chain.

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
    def _middle(self) -> int:
        """The code of zero in a symmetric grid."""
        return (1 << (self.bits - 1)) - 1

    @property
    def _zero_dtype(self) -> torch.dtype:
        return torch.uint8 if self.bits <= 8 else torch.int32

    @property
    def traits(self) -> Traits:
        by_output = self.per != "tensor"
        return Traits(deterministic=True, uses_layout=by_output, grid=by_output, ties=True)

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
        """Return the `(x, own)` for what `Quantize._levels` gives."""
        own = {"dtype": scale.new_ones(1, dtype=dtype), "scale": scale[..., 0]}
        if self.affine:
            own["zero_point"] = zero[..., 0].to(self._zero_dtype)
        return (pack_bits((levels + zero).flatten(1), self.bits),), own

    def forward(self, x: tuple[Tensor], own: Tensors, ctx: Context) -> Tensor:
        self._require_dtypes(x[0], own, ctx)
        grid = self._grid
        return grid._join(self._values(x[0], own, grid._sizes(ctx)[2], slice(None)), ctx)

    def _require_dtypes(self, codes: Tensor, own: Tensors, ctx: Context) -> None:
        found = {"codes": (codes, torch.uint8)}
        if self.affine:
            found["zero_point"] = own["zero_point"], self._zero_dtype
        for name, (tensor, dtype) in found.items():
            if tensor.dtype != dtype:
                raise ValueError(
                    f"{key_of(ctx.name, self, name)!r} must be {dtype}, as it was packed, but is "
                    f"{tensor.dtype}. Cast only the floating-point originals, as fr.to does."
                )

    def _codes(self, x: tuple[Tensor], ctx: Context) -> Tensor:
        """Return the codes as whole numbers from zero up, with a row for each channel."""
        _, groups, size = self._grid._sizes(ctx)
        return unpack_bits(x[0], self.bits, groups * size)

    def _values(self, codes: Tensor, own: Tensors, size: int, rows: slice | Tensor) -> Tensor:
        """Return some channels of the weight, as (channels, groups, size)."""
        groups = own["scale"].shape[1]
        levels = unpack_bits(codes[rows], self.bits, groups * size)
        return self._on_grid(levels.reshape(len(levels), groups, size), own, (rows, ..., None))

    def _on_grid(self, codes: Tensor, own: Tensors, index: Any) -> Tensor:
        """Return the values of unpacked codes, whose scales and zero points `index` picks."""
        scale = widen(own["scale"][index])
        levels = codes.to(scale.dtype)
        zero = own["zero_point"][index].to(scale.dtype) if self.affine else self._middle
        is_ours = is_eager_autograd() and not scale.requires_grad
        values = levels.sub_(zero).mul_(scale) if is_ours else (levels - zero) * scale
        return values.to(own["dtype"].dtype)

    def on_input(
        self, x: Product, own: Tensors, ctx: Context, input: Tensor, bias: Tensor | None
    ) -> Tensor:
        stored: Any = x.build()
        is_frozen = is_eager_autograd() and not own["scale"].requires_grad and not input.is_nested
        if is_frozen and x.layer.layout.lookup:
            return self._looked_up(input, stored[0], own, ctx)
        if not is_frozen or type(x.layer) is not Operation:
            return x.layer(input, self.forward(stored, own, ctx), bias)
        if input.requires_grad and torch.is_grad_enabled():
            output: Tensor = _Unpacking.apply(input, stored[0], self, own, ctx)  # type: ignore[no-untyped-call]
        else:  # An autograd function costs as much as a small product.
            output = self._linear(input, stored[0], own, ctx)
        return output if bias is None else output + bias.to(output.dtype)

    def _looked_up(self, input: Tensor, codes: Tensor, own: Tensors, ctx: Context) -> Tensor:
        """Return an embedding's output, from the codes of these tokens alone."""
        self._require_dtypes(codes, own, ctx)
        (count, width), size = ctx.shape, self._grid._sizes(ctx)[2]
        # This refuses what an embedding would, where an index would count from the end.
        every = torch.arange(count, device=codes.device)
        tokens = functional.embedding(input, every[:, None]).flatten()
        if self.per == "tensor":
            places = tokens[:, None] * width + torch.arange(width, device=codes.device)
            rows = self._on_grid(take_bits(codes, self.bits, places.flatten()), own, ...)
        elif ctx.layout.out_dim:
            picked = take_bits(codes, self.bits, tokens)
            rows = self._on_grid(picked, own, (..., tokens // size)).mT
        else:  # The grid of a tied head, whose channels are the tokens.
            rows = self._values(codes, own, size, tokens).flatten(1)[:, :width]
        return rows.reshape(*input.shape, width).contiguous()

    def _linear(self, input: Tensor, codes: Tensor, own: Tensors, ctx: Context) -> Tensor:
        """Return a linear layer's output: by a kernel for a few rows, and else tile by tile."""
        if kernels.can_take(input, ctx.shape[ctx.layout.in_dim], own["dtype"].dtype):
            # Like any weight, a kernel is found once for each call.
            key = "kernel", ctx.name, id(codes), *versions([codes, *own.values()])
            kernel = ctx.once(key, lambda: self._kernel(codes, own, ctx))
            if kernel is not None:
                return kernel(input)
        self._require_dtypes(codes, own, ctx)
        parts = [functional.linear(input, tile) for tile in self._tiles(codes, own, ctx)]
        return torch.cat(parts, -1) if len(parts) > 1 else parts[0]

    def _kernel(self, codes: Tensor, own: Tensors, ctx: Context) -> kernels.Kernel | None:
        self._require_dtypes(codes, own, ctx)
        outputs, inputs = rows_shape(ctx.shape, ctx.layout)
        size = inputs if isinstance(self.per, str) else min(self.per, inputs)
        tensors = [codes, *(tensor for name, tensor in own.items() if name != "dtype")]
        if not (kernels.pays(self.bits, size) and is_plain_autograd(*tensors)):
            return None

        def make() -> kernels.Kernel:
            scale = own["scale"].float().expand(outputs, -1)
            zero = own["zero_point"] if self.affine else scale.new_tensor(self._middle)
            zero, whole = zero.float().expand_as(scale), None
            if self.per == "tensor":
                whole = to_rows(self._codes((codes,), ctx).reshape(ctx.shape), ctx.layout)

            def part(rows: slice) -> kernels.Codes:
                found = self._codes((codes[rows],), ctx) if whole is None else whole[rows]
                return kernels.Codes(found[:, :inputs], scale[rows], zero[rows], self.bits, size)

            return kernels.kernel_for(part, outputs, inputs, own["dtype"].dtype)

        key = self.bits, self.per, ctx.shape, ctx.layout, own["dtype"].dtype
        return remembered(tensors, key, make)

    def _tiles(self, codes: Tensor, own: Tensors, ctx: Context) -> Iterator[Tensor]:
        """Yield the weight as (out, in), some outputs at a time."""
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
        return link._linear(input, codes, own, place).detach()  # A view could not be written.

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        codes, *own = ctx.saved_tensors
        rows, total, start = gradient.reshape(-1, gradient.shape[-1]), None, 0
        for tile in ctx.link._tiles(codes, dict(zip(ctx.names, own, strict=True)), ctx.place):
            part = widen(rows[:, start : start + len(tile)] @ tile.to(gradient.dtype))
            total, start = part if total is None else total + part, start + len(tile)
        assert total is not None
        return total.reshape(*gradient.shape[:-1], total.shape[-1]), None, None, None, None
