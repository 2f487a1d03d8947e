"""A weight that need not be built, together with what its layer does with it."""

import torch
from torch import Tensor
from torch.nn import functional

from .layout import Layout
from .tensors import decoded
from .torch_private import in_torch_func

# Below this many outputs, a pass over them costs less than the reshaping that would save it.
_SMALL = 1 << 14


class Operation:
    """What a linear layer does with a weight. Subclasses say the same of other layers."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout

    def __call__(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return functional.linear(input, weight.mT if self.layout.out_dim else weight, bias)

    def add_low_rank(
        self, output: Tensor, input: Tensor, a: Tensor, b: Tensor, scaling: float
    ) -> Tensor:
        """Add what the weight `scaling · b a` gives, in the widest of the dtypes."""
        if not input.dtype == a.dtype == b.dtype:
            input, a, b = in_common_dtype(input, a, b)
        hidden = functional.linear(input, a)
        # One fused operator saves two passes, but vmap takes it apart into more than it replaces.
        if output.dtype == b.dtype and not (output.is_nested or in_torch_func()):
            if output.ndim == 2:
                return torch.addmm(output, hidden, b.mT, alpha=scaling)
            if not torch.compiler.is_compiling() and output.numel() < _SMALL:
                return torch.add(output, functional.linear(hidden, b), alpha=scaling)
            flat = output.reshape(-1, b.shape[0]), hidden.reshape(-1, len(a))
            return torch.addmm(*flat, b.mT, alpha=scaling).view_as(output)
        # Scaling costs least here, where there are only `rank` columns.
        return output + functional.linear(hidden if scaling == 1 else hidden * scaling, b)

    def low_rank(self, input: Tensor, a: Tensor, b: Tensor, gain: Tensor | float) -> Tensor:
        """Return what the weight `b diag(gain) a` gives, in the widest of the dtypes."""
        input, a, b = in_common_dtype(input, a, b)
        return functional.linear((functional.linear(input, a) * gain).to(b.dtype), b)

    def per_output(self, vector: Tensor) -> Tensor:
        """Shape one number for each output so that it broadcasts over the layer's result."""
        return vector

    def scale_inputs(
        self, x: "Product", gain: Tensor, input: Tensor, bias: Tensor | None
    ) -> Tensor:
        """Apply `x` with the weights of each input multiplied by its gain."""
        return x((input * self.per_output(gain)).to(input.dtype), bias)

    def scale_outputs(self, output: Tensor, gain: Tensor, bias: Tensor | None) -> Tensor:
        """Multiply each output by its gain, and then add the bias."""
        output = output * self.per_output(gain)
        return output if bias is None else output + self.per_output(bias)

    def finish(self, output: Tensor, input: Tensor) -> Tensor:
        """Give the result of all links the derivatives that the layer would give it."""
        return output


class Product:
    """The input of a link that acts on its layer's input: the weight so far.

    Attributes:
        layer: What the layer does with a weight.
    """

    def __init__(self, layer: Operation, x: Tensor) -> None:
        self.layer, self._x = layer, x

    def __call__(self, input: Tensor, bias: Tensor | None = None) -> Tensor:
        """Return what the layer gives if it holds this weight and this bias."""
        return self.layer(input, decoded(self._x) if self.layer.layout.out_dim else self._x, bias)

    def build(self) -> Tensor:
        """Return what the link's `forward` would be given."""
        return decoded(self._x)  # type: ignore[no-any-return]


def in_common_dtype(x: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return all three tensors in the widest of their dtypes."""
    dtype = torch.promote_types(x.dtype, torch.promote_types(a.dtype, b.dtype))
    return x.to(dtype), a.to(dtype), b.to(dtype)
