"""The layers that are known to do nothing with their weight but multiply by it."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .._base import torch_private as private
from .._base.code import cached_by_class
from .._base.layout import IN_OUT, LOOKUP, OUT_IN
from .._base.product import Operation, Product, in_common_dtype
from .._base.rows import from_rows
from ..func._stand_ins.embeddings import without_gradient
from .layers import CONVOLUTIONS, is_conv1d, layout_of

LINEAR = (Operation(OUT_IN), Operation(IN_OUT))


def operation_of(layer: Any, cls: type | None = None) -> Operation | None:
    """Return what a layer does with its `weight`, or None if its class may do anything else."""
    cls = cls or type(layer)
    if cls is nn.Linear:
        return LINEAR[0]
    place = _stock_place(cls) if torch.compiler.is_compiling() else _cached_stock_place(cls)
    if place is None:
        return None
    stock = cls.__mro__[place]
    if stock is nn.Embedding:
        has_extras = layer.max_norm is not None or layer.scale_grad_by_freq or layer.sparse
        return None if has_extras else Lookup(layer.padding_idx)
    if issubclass(stock, CONVOLUTIONS):
        return Convolution(layer)
    return LINEAR[0 if stock is nn.Linear else 1]


def _stock_place(cls: Any) -> int | None:
    """Return where in the MRO the known layer is whose forward a class keeps."""
    for place, base in enumerate(cls.__mro__):
        if base in (nn.Linear, nn.Embedding, *CONVOLUTIONS) or is_conv1d(base):
            methods = ["forward", private.CONVOLVE] if base in CONVOLUTIONS else ["forward"]
            same = [getattr(cls, name) is getattr(base, name) for name in methods]
            return place if all(same) else None
    return None


_cached_stock_place = cached_by_class(_stock_place)


class _NotFused(Operation):
    def add_low_rank(
        self, output: Tensor, input: Tensor, a: Tensor, b: Tensor, scaling: float
    ) -> Tensor:
        return output + self.low_rank(input, a, b, scaling)


class Convolution(_NotFused):
    """A convolution of any dimension, grouped or transposed. It reads the layer's settings only."""

    def __init__(self, layer: Any, output_padding: list[int] | None = None) -> None:
        super().__init__(layout_of(layer, "weight", 3))
        self.layer, self.dims = layer, len(layer.kernel_size)
        self.output_padding = layer.output_padding if output_padding is None else output_padding

    def sized(self, input: Tensor, output_size: list[int] | None) -> "Convolution":
        """Return this transposed convolution for one call of the layer."""
        return Convolution(self.layer, private.output_padding(self.layer, input, output_size))

    def __call__(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        layer = self.layer
        if not layer.transposed:
            return getattr(layer, private.CONVOLVE)(input, weight, bias)  # type: ignore[no-any-return]
        settings = layer.stride, layer.padding, self.output_padding, layer.groups, layer.dilation
        convolve = getattr(functional, f"conv_transpose{self.dims}d")
        return convolve(input, weight, bias, *settings)  # type: ignore[no-any-return]

    def low_rank(self, input: Tensor, a: Tensor, b: Tensor, gain: Tensor | float) -> Tensor:
        input, a, b = in_common_dtype(input, a, b)
        groups, rank, inputs = self.layout.groups, len(a), self.layer.in_channels
        channels = (inputs, rank) if self.layer.transposed else (groups * rank, inputs // groups)
        kernel = from_rows(a.repeat(groups, 1), (*channels, *self.layer.kernel_size), self.layout)
        mixture = (b * gain).to(b.dtype).reshape(*b.shape, *[1] * self.dims)
        mix = getattr(functional, f"conv{self.dims}d")
        return mix(self(input, kernel, None), mixture, groups=groups)  # type: ignore[no-any-return]

    def per_output(self, vector: Tensor) -> Tensor:
        return vector.reshape(-1, *[1] * self.dims)


class Lookup(_NotFused):
    """An embedding."""

    def __init__(self, padding: int | None) -> None:
        super().__init__(LOOKUP)
        self.padding = padding

    def __call__(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return functional.embedding(input, weight)

    def low_rank(self, input: Tensor, a: Tensor, b: Tensor, gain: Tensor | float) -> Tensor:
        hidden, _, b = in_common_dtype(functional.embedding(input, a.mT) * gain, b, b)
        return functional.linear(hidden, b)

    def scale_inputs(self, x: Product, gain: Tensor, input: Tensor, bias: Tensor | None) -> Tensor:
        output = x(input)
        return (output * functional.embedding(input, gain[:, None])).to(output.dtype)

    def finish(self, output: Tensor, input: Tensor) -> Tensor:
        if self.padding is None:
            return output
        return torch.where((input == self.padding)[..., None], without_gradient(output), output)
