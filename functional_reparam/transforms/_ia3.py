"""An adapter that scales a layer's outputs or inputs."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from .._base.errors import require_choice
from .._base.layout import Layout
from .._base.product import Product
from .._base.protocol import Context, Field, Tensors, Traits
from .._base.rows import from_rows, rows_shape, to_rows, transposed
from .._base.tensors import or_one
from ._adapter import Adapter, require_dimensions


@dataclass(frozen=True)
class IA3(Adapter):
    """`W = diag(l) X`, or `X diag(l)`: a gain for each output, or each input (Liu et al. 2022).

    `l` is `<tensor>_ia3_l`. It starts as ones, is trainable even where `X` is frozen, and is
    float32 over a half-precision `X`. The layer's bias is another tensor, and is not scaled.

    Attributes:
        dim: `"out"` as the paper has it for keys and values, or `"in"` as for the last layer of a
            feed-forward block.

    Examples:
        >>> layer = nn.Linear(3, 2).requires_grad_(False)
        >>> params, buffers = fr.init(layer, {"weight": fr.IA3("in")}, requires_grad=False)
        >>> params
        {'weight_ia3_l': tensor([1., 1., 1.])}
    """

    dim: Literal["out", "in"] = "out"

    traits = Traits(deterministic=True, entrywise=True, uses_layout=True)

    def __post_init__(self) -> None:
        require_choice(self, "dim", ("out", "in"))

    def fields(self, ctx: Context) -> dict[str, Field]:
        require_dimensions(self, ctx, 1 if self.dim == "out" else 2)
        return {"ia3_l": Field(rows_shape(ctx.shape, self._layout(ctx))[:1], "trainable")}

    def init(self, weight: Tensor, ctx: Context) -> tuple[Tensor, Tensors]:
        like = self._like(weight, ctx)
        return weight, {"ia3_l": like.new_ones(rows_shape(ctx.shape, self._layout(ctx))[:1])}

    def right_inverse(self, weight: Tensor, own: Tensors, ctx: Context) -> tuple[Tensor, Tensors]:
        layout = self._layout(ctx)
        rows = to_rows(weight, layout) / or_one(own["ia3_l"])[:, None]
        return from_rows(rows, ctx.shape, layout).to(weight.dtype), own

    def forward(self, x: Tensor, own: Tensors, ctx: Context) -> Tensor:
        layout = self._layout(ctx)
        return from_rows(to_rows(x, layout) * own["ia3_l"][:, None], ctx.shape, layout).to(x.dtype)

    def on_input(
        self, x: Product, own: Tensors, ctx: Context, input: Tensor, bias: Tensor | None
    ) -> Tensor:
        if self.dim == "in":
            return x.layer.scale_inputs(x, own["ia3_l"], input, bias)
        base = x(input)
        return x.layer.scale_outputs(base, own["ia3_l"], bias).to(base.dtype)

    def _layout(self, ctx: Context) -> Layout:
        return ctx.layout if self.dim == "out" else transposed(ctx.layout)
