"""Adapters: a few trainable tensors over a weight that may stay frozen."""

import math
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from .._base.errors import require_choice, require_count
from .._base.layout import Layout
from .._base.protocol import Context, Field, Tensors, Transform
from .._base.rows import from_rows, rows_shape, to_rows, transposed
from .._base.tensors import or_one, squared, widen
from .._base.torch_private import in_torch_func


@dataclass(frozen=True)
class _Factors(Transform):
    """What LoRA and DoRA share: the options, the two factors, and the sum `X + s B A`."""

    rank: int
    alpha: float | None = None
    rank_stabilized: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        require_count(self, "rank")
        require_choice(self, "rank_stabilized", (False, True))
        if self.alpha is None:
            object.__setattr__(self, "alpha", self.rank)
        elif isinstance(self.alpha, bool) or not (
            isinstance(self.alpha, (int, float)) and -math.inf < self.alpha < math.inf
        ):
            raise ValueError(
                f"{type(self).__name__}'s alpha must be a finite number, not {self.alpha!r}."
            )

    @property
    def scaling(self) -> float:
        """`s`, the number that multiplies `B A`."""
        assert self.alpha is not None
        return self.alpha / (math.sqrt(self.rank) if self.rank_stabilized else self.rank)

    def fields(self, ctx: Context) -> dict[str, Field]:
        _require_dimensions(self, ctx, 2)
        outputs, inputs = rows_shape(ctx.shape, ctx.layout)
        return {
            "lora_A": Field((self.rank, inputs), "trainable"),
            "lora_B": Field((outputs, self.rank), "trainable"),
        }

    def init(self, weight: Tensor, ctx: Context) -> tuple[Tensor, Tensors]:
        like = _adapter_like(self, weight, ctx)
        outputs, inputs = rows_shape(ctx.shape, ctx.layout)
        a, b = like.new_zeros(self.rank, inputs), like.new_zeros(outputs, self.rank)
        if ctx.layout.lookup:  # With a random A, padding and unseen tokens would move with B.
            b = b + ctx.randn(b.shape, like.real)
        else:
            a = a + (2 * ctx.rand(a.shape, like.real) - 1) / math.sqrt(max(inputs, 1))
        return weight, {"lora_A": a, "lora_B": b}

    def right_inverse(self, weight: Tensor, own: Tensors, ctx: Context) -> tuple[Tensor, Tensors]:
        rows = _add_product(weight, own["lora_A"], own["lora_B"], -self.scaling, ctx)
        return from_rows(rows, ctx.shape, ctx.layout).to(weight.dtype), own

    def _add_to_output(self, output: Tensor, own: Tensors, input: Tensor) -> Tensor:
        """`output + s · input Aᵀ Bᵀ`, in the wider of the output's and the factors' dtypes."""
        a, b = own["lora_A"], own["lora_B"]
        if not input.dtype == a.dtype == b.dtype:
            input, a, b = _promoted(input, a, b)
        hidden, scaling = functional.linear(input, a), self.scaling
        # One fused operator saves two passes, but vmap takes it apart into more than it replaces.
        if output.dtype == b.dtype and not (output.is_nested or in_torch_func()):
            if output.ndim == 2:
                return torch.addmm(output, hidden, b.mT, alpha=scaling)
            flat = output.reshape(-1, b.shape[0]), hidden.reshape(-1, self.rank)
            return torch.addmm(*flat, b.mT, alpha=scaling).view_as(output)
        # Scaling costs least here, where there are only `rank` columns.
        return output + functional.linear(hidden if scaling == 1 else hidden * scaling, b)


@dataclass(frozen=True)
class LoRA(_Factors):
    """`W = X + s B A`, with `s = alpha / rank` (Hu et al. 2021).

    `<tensor>_lora_A` is (rank, in) and `<tensor>_lora_B` is (out, rank) in every layout; a
    convolution's kernel counts as part of its input. `A` starts uniform within `±1 / √in` and `B`
    as zeros, so the weight starts unchanged; on an embedding `A` is zeros and `B` normal. The
    factors are trainable even where `X` is frozen, and start in float32 over a half-precision `X`.

    As the last link on a linear layer it applies the factors to the activations, and `W` is built
    only for code that reads it. `fr.assign` keeps the factors and solves for `X`.

    Attributes:
        rank: The inner size of `B A`.
        alpha: The numerator of `s`, by default the rank.
        rank_stabilized: Use `s = alpha / √rank` (Kalajdzievski 2023).

    Examples:
        >>> layer = nn.Linear(6, 4).requires_grad_(False)
        >>> params, buffers = fr.init(layer, {"weight": fr.LoRA(2, alpha=4)})
        >>> {key: tuple(value.shape) for key, value in params.items()}
        {'weight_lora_A': (2, 6), 'weight_lora_B': (4, 2)}
    """

    def forward(self, x: Tensor, own: Tensors, ctx: Context) -> Tensor:
        rows = _add_product(x, own["lora_A"], own["lora_B"], self.scaling, ctx)
        return from_rows(rows, ctx.shape, ctx.layout).to(x.dtype)

    def linear(
        self, x: Tensor, own: Tensors, ctx: Context, input: Tensor, bias: Tensor | None
    ) -> Tensor:
        base = functional.linear(input, x.mT if ctx.layout.out_dim else x, bias)
        output = self._add_to_output(base, own, input)
        return output if output.dtype == base.dtype else output.to(base.dtype)


@dataclass(frozen=True)
class DoRA(_Factors):
    """`W = m · V / ‖V‖` with `V = X + s B A`, and one norm for each output (Liu et al. 2024).

    The factors and `s` are those of `LoRA`. `m` is `<tensor>_magnitude`, of shape (out,), and
    starts as `‖X‖`. An output whose weights are all zero at `init` stays zero.

    Attributes:
        rank: The inner size of `B A`.
        alpha: The numerator of `s`, by default the rank.
        rank_stabilized: Use `s = alpha / √rank`.
        detach_norm: Treat `‖V‖` as a constant in derivatives, as the paper and peft do. False
            gives the exact derivative.

    Examples:
        >>> layer = nn.Linear(6, 4).requires_grad_(False)
        >>> params, buffers = fr.init(layer, {"weight": fr.DoRA(2)})
        >>> list(params)
        ['weight_lora_A', 'weight_lora_B', 'weight_magnitude']
    """

    detach_norm: bool = field(default=True, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice(self, "detach_norm", (False, True))

    def fields(self, ctx: Context) -> dict[str, Field]:
        factors = super().fields(ctx)
        return factors | {"magnitude": Field(rows_shape(ctx.shape, ctx.layout)[:1], "trainable")}

    def init(self, weight: Tensor, ctx: Context) -> tuple[Tensor, Tensors]:
        _, own = super().init(weight, ctx)
        # Summed just as in `forward`, so that the first gain is exactly one.
        rows = _add_product(weight, own["lora_A"], own["lora_B"], self.scaling, ctx)
        return weight, own | {"magnitude": squared(rows).sum(-1).sqrt()}

    def right_inverse(self, weight: Tensor, own: Tensors, ctx: Context) -> tuple[Tensor, Tensors]:
        x, _ = super().right_inverse(weight, own, ctx)
        magnitude = squared(to_rows(weight, ctx.layout)).sum(-1).sqrt()
        return x, own | {"magnitude": magnitude.to(own["magnitude"].dtype)}

    def forward(self, x: Tensor, own: Tensors, ctx: Context) -> Tensor:
        rows = _add_product(x, own["lora_A"], own["lora_B"], self.scaling, ctx)
        gain = own["magnitude"] / _norm(rows.detach() if self.detach_norm else rows)
        return from_rows(rows * gain[:, None], ctx.shape, ctx.layout).to(x.dtype)

    def linear(
        self, x: Tensor, own: Tensors, ctx: Context, input: Tensor, bias: Tensor | None
    ) -> Tensor:
        base = functional.linear(input, x.mT if ctx.layout.out_dim else x)
        device = x.device.type
        if device != "meta" and torch.is_autocast_enabled(device):
            with torch.autocast(device, enabled=False):
                gain = self._gain(x, own, ctx)
        else:
            gain = self._gain(x, own, ctx)
        output = self._add_to_output(base, own, input) * gain
        return (output if bias is None else output + bias).to(base.dtype)

    def _gain(self, x: Tensor, own: Tensors, ctx: Context) -> Tensor:
        # Expanding the square would spare this matrix, but cancels badly where X is near −s B A.
        a, b = own["lora_A"], own["lora_B"]
        if self.detach_norm:
            x, a, b = x.detach(), a.detach(), b.detach()
        return own["magnitude"] / _norm(_add_product(x, a, b, self.scaling, ctx))


@dataclass(frozen=True)
class IA3(Transform):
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

    def __post_init__(self) -> None:
        require_choice(self, "dim", ("out", "in"))

    def fields(self, ctx: Context) -> dict[str, Field]:
        _require_dimensions(self, ctx, 1 if self.dim == "out" else 2)
        return {"ia3_l": Field(rows_shape(ctx.shape, self._layout(ctx))[:1], "trainable")}

    def init(self, weight: Tensor, ctx: Context) -> tuple[Tensor, Tensors]:
        like = _adapter_like(self, weight, ctx)
        return weight, {"ia3_l": like.new_ones(rows_shape(ctx.shape, self._layout(ctx))[:1])}

    def right_inverse(self, weight: Tensor, own: Tensors, ctx: Context) -> tuple[Tensor, Tensors]:
        layout = self._layout(ctx)
        rows = to_rows(weight, layout) / or_one(own["ia3_l"])[:, None]
        return from_rows(rows, ctx.shape, layout).to(weight.dtype), own

    def forward(self, x: Tensor, own: Tensors, ctx: Context) -> Tensor:
        layout = self._layout(ctx)
        return from_rows(to_rows(x, layout) * own["ia3_l"][:, None], ctx.shape, layout).to(x.dtype)

    def linear(
        self, x: Tensor, own: Tensors, ctx: Context, input: Tensor, bias: Tensor | None
    ) -> Tensor:
        matrix = x.mT if ctx.layout.out_dim else x
        if self.dim == "in":
            return functional.linear((input * own["ia3_l"]).to(input.dtype), matrix, bias)
        base = functional.linear(input, matrix)
        output = base * own["ia3_l"]
        return (output if bias is None else output + bias).to(base.dtype)

    def _layout(self, ctx: Context) -> Layout:
        return ctx.layout if self.dim == "out" else transposed(ctx.layout)


def _add_product(x: Tensor, a: Tensor, b: Tensor, scaling: float, ctx: Context) -> Tensor:
    """`X + scaling · B A` with one row for each output, in the widest of their dtypes."""
    x, a, b = _promoted(x, a, b)
    b = b if scaling == 1 else b * scaling
    if len(ctx.shape) == 2 and ctx.layout.out_dim == 1 and ctx.layout.groups == 1:
        return torch.addmm(x, a.mT, b.mT).mT  # In the memory order of X.
    return torch.addmm(to_rows(x, ctx.layout), b, a)


def _promoted(x: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    dtype = torch.promote_types(x.dtype, torch.promote_types(a.dtype, b.dtype))
    return x.to(dtype), a.to(dtype), b.to(dtype)


def _norm(rows: Tensor) -> Tensor:
    return or_one(squared(rows).sum(-1)).sqrt()


def _adapter_like(owner: Transform, weight: Tensor, ctx: Context) -> Tensor:
    """A tensor with the dtype and device that an adapter of this weight starts in."""
    if not (weight.is_floating_point() or weight.is_complex()):
        raise ValueError(
            f"{type(owner).__name__} needs a floating-point or complex weight, but {ctx.name!r} "
            f"is {weight.dtype}."
        )
    return widen(weight.new_zeros(()))


def _require_dimensions(owner: Transform, ctx: Context, least: int) -> None:
    if len(ctx.shape) < least:
        raise ValueError(
            f"{owner!r} needs a tensor of {least} or more dimensions, but {ctx.name!r} has shape "
            f"{ctx.shape}. Select the layers' weights only, as fr.select(types=...) can."
        )
