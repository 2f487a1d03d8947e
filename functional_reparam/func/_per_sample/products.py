"""The operators whose gradient in their weight is a product of two factors."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional


class Pair(NamedTuple):
    """For each member, the matrix `leftᵀ right`.

    Attributes:
        left: Of shape (members, tokens, rows). A lookup has the rows' numbers, (members, tokens).
        right: Of shape (members, tokens, columns).
    """

    left: Tensor
    right: Tensor

    @property
    def is_lookup(self) -> bool:
        return self.left.ndim == 2


class Product(NamedTuple):
    """One call of such an operator.

    Attributes:
        input: What the weight acts on.
        weight: The weight.
        bias: What is added to the result, in a shape that broadcasts.
        call: The function and its arguments for this weight, without the bias.
        pair: Gives the weight's gradient from all members' inputs and output gradients.
    """

    input: Tensor
    weight: Tensor
    bias: Tensor | None
    call: Callable[[Tensor], tuple[Any, tuple[Any, ...]]]
    pair: Callable[[Tensor, Tensor], Pair]


def product_of(func: Any, args: Any, kwargs: dict[str, Any]) -> Product | None:
    """Return a call as a product, or None."""
    read = _READERS.get(func)
    try:
        return None if read is None else read(*args, **kwargs)
    except TypeError:  # It has an option such as `out=`.
        return None


def _tokens(stack: Tensor) -> Tensor:
    return stack.reshape(len(stack), -1, stack.shape[-1])


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Product | None:
    def pair(inputs: Tensor, gradients: Tensor) -> Pair:
        return Pair(_tokens(gradients), _tokens(inputs))

    product = Product(input, weight, bias, lambda w: (functional.linear, (input, w)), pair)
    return product if weight.ndim == 2 else None


def _matmul(input: Tensor, other: Tensor, bias: Tensor | None = None) -> Product | None:
    if other.ndim == 2 and other.requires_grad:

        def pair(inputs: Tensor, gradients: Tensor) -> Pair:
            return Pair(_tokens(inputs), _tokens(gradients))

        return Product(input, other, bias, lambda w: (torch.matmul, (input, w)), pair)

    def pair_of_columns(inputs: Tensor, gradients: Tensor) -> Pair:
        return Pair(*[_tokens(x if x.ndim == 2 else x.mT) for x in (gradients, inputs)])

    product = Product(other, input, bias, lambda w: (torch.matmul, (w, other)), pair_of_columns)
    return product if input.ndim == 2 else None


def _mm(input: Tensor, mat2: Tensor, bias: Tensor | None = None) -> Product | None:
    return _matmul(input, mat2, bias) if input.ndim == mat2.ndim == 2 else None


def _embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Product | None:
    if max_norm is not None or scale_grad_by_freq or sparse or weight.ndim != 2:
        return None
    pair = functools.partial(_lookups, len(weight), padding_idx)
    return Product(
        input, weight, None, lambda w: (functional.embedding, (input, w, padding_idx)), pair
    )


def _rows(weight: Tensor, index: Any) -> Product | None:
    if not (isinstance(index, Tensor) and index.dtype == torch.long and weight.ndim == 2):
        return None
    pair = functools.partial(_lookups, len(weight), None)
    return Product(index, weight, None, lambda w: (Tensor.__getitem__, (w, index)), pair)


def _lookups(count: int, padding: int | None, tokens: Tensor, gradients: Tensor) -> Pair:
    rows = tokens.reshape(len(tokens), -1).to(gradients.device, torch.long) % count
    gradients = _tokens(gradients)
    if padding is not None:
        gradients = gradients.masked_fill((rows == padding % count)[..., None], 0)
    return Pair(rows, gradients)


def _convolution(
    func: Any,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Product | None:
    window = _Window(weight.shape[2:], stride, padding, dilation)

    def pair(inputs: Tensor, gradients: Tensor) -> Pair:
        return Pair(*window.pixels_and_patches(gradients, inputs))

    def call(w: Tensor) -> tuple[Any, tuple[Any, ...]]:
        return func, (input, w, None, stride, padding, dilation)

    return Product(input, weight, window.by_channel(bias), call, pair) if groups == 1 else None


def _transposed_convolution(
    func: Any,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Product | None:
    window = _Window(weight.shape[2:], stride, padding, dilation)

    def pair(inputs: Tensor, gradients: Tensor) -> Pair:
        return Pair(*window.pixels_and_patches(inputs, gradients))

    def call(w: Tensor) -> tuple[Any, tuple[Any, ...]]:
        return func, (input, w, None, stride, padding, output_padding, 1, dilation)

    return Product(input, weight, window.by_channel(bias), call, pair) if groups == 1 else None


class _Window(NamedTuple):
    """How a convolution's kernel moves over an image of any number of dimensions."""

    kernel: torch.Size
    stride: Any
    padding: Any
    dilation: Any

    def by_channel(self, bias: Tensor | None) -> Tensor | None:
        return None if bias is None else bias.view(-1, *[1] * len(self.kernel))

    def _for_each_dimension(self, setting: Any) -> list[int]:
        values = list(setting) if isinstance(setting, (list, tuple)) else [setting]
        return values * len(self.kernel) if len(values) == 1 else values

    def pixels_and_patches(self, pixels: Tensor, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the channels at each place of the kernel, and the patch that it covers there."""
        members, count = len(pixels), len(self.kernel)
        pixels, images = (x.reshape(-1, *x.shape[-count - 1 :]) for x in (pixels, images))
        steps, gaps = map(self._for_each_dimension, (self.stride, self.dilation))
        spans = [(size - 1) * gap + 1 for size, gap in zip(self.kernel, gaps, strict=True)]
        if self.padding == "same":
            margins = [((span - 1) // 2, span // 2) for span in spans]
        else:
            sizes = self._for_each_dimension(0 if self.padding == "valid" else self.padding)
            margins = [(size, size) for size in sizes]
        patches = functional.pad(images, [side for both in margins[::-1] for side in both])
        for dim, (span, step, gap) in enumerate(zip(spans, steps, gaps, strict=True), start=2):
            patches = patches.unfold(dim, span, step)[..., ::gap].narrow(dim, 0, pixels.shape[dim])
        patches = patches.movedim(1, count + 1)
        width = images.shape[1] * math.prod(self.kernel)
        return (
            pixels.movedim(1, -1).reshape(members, -1, pixels.shape[1]),
            patches.reshape(members, -1, width),
        )


_READERS: dict[Any, Callable[..., Product | None]] = {
    functional.linear: _linear,
    functional.embedding: _embedding,
    Tensor.__getitem__: _rows,
    **dict.fromkeys([torch.matmul, Tensor.matmul, Tensor.__matmul__], lambda a, b: _matmul(a, b)),
    **dict.fromkeys([torch.mm, Tensor.mm], lambda a, b: _mm(a, b)),
    **dict.fromkeys([torch.addmm, Tensor.addmm], lambda bias, a, b: _mm(a, b, bias)),
    **{f: functools.partial(_convolution, f) for f in (torch.conv1d, torch.conv2d, torch.conv3d)},
    **{
        f: functools.partial(_transposed_convolution, f)
        for f in (torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d)
    },
}
