"""Low-rank adapters."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from .._base.autocast import without_autocast
from .._base.errors import require_choice, require_count
from .._base.layout import Layout
from .._base.product import Product
from .._base.protocol import Context, Field, Tensors, Traits
from .._base.rows import from_rows, rows_shape, to_rows
from .._base.tensors import or_one, squared
from ._adapter import Adapter, add_product, require_dimensions, require_dropout
from ._shared import require_decomposable


@dataclass(frozen=True)
class _Factors(Adapter):
    """What LoRA and DoRA share: the options, the two factors, and the sum `X + s B A`."""

    rank: int
    alpha: float | None = None
    rank_stabilized: bool = field(default=False, kw_only=True)
    dropout: float = field(default=0.0, kw_only=True)

    def __post_init__(self) -> None:
        require_count(self, "rank")
        require_dropout(self.dropout, self)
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
    def _dropout(self) -> float:
        return self.dropout

    @property
    def scaling(self) -> float:
        """`s`, the number that multiplies `B A`."""
        assert self.alpha is not None
        return self.alpha / (math.sqrt(self.rank) if self.rank_stabilized else self.rank)

    def fields(self, ctx: Context) -> dict[str, Field]:
        require_dimensions(self, ctx, 2)
        self._require_input(ctx)
        outputs, inputs = rows_shape(ctx.shape, ctx.layout)
        return {
            "lora_A": Field((self.rank, inputs), "trainable"),
            "lora_B": Field((outputs, self.rank), "trainable"),
        }

    def init(self, weight: Tensor, ctx: Context) -> tuple[Tensor, Tensors]:
        like = self._like(weight, ctx)
        outputs, inputs = rows_shape(ctx.shape, ctx.layout)
        a, b = like.new_zeros(self.rank, inputs), like.new_zeros(outputs, self.rank)
        if ctx.layout.lookup:  # With a random A, padding and unseen tokens would move with B.
            b = b + ctx.randn(b.shape, like.real)
        else:
            a = a + (2 * ctx.rand(a.shape, like.real) - 1) / math.sqrt(max(inputs, 1))
        return weight, {"lora_A": a, "lora_B": b}

    def right_inverse(self, weight: Tensor, own: Tensors, ctx: Context) -> tuple[Tensor, Tensors]:
        rows = add_product(weight, own["lora_A"], own["lora_B"], -self.scaling, ctx)
        return from_rows(rows, ctx.shape, ctx.layout).to(weight.dtype), own

    def _add_to(self, output: Tensor, x: Product, own: Tensors, input: Tensor) -> Tensor:
        return x.layer.add_low_rank(output, input, own["lora_A"], own["lora_B"], self.scaling)


@dataclass(frozen=True, init=False)
class LoRA(_Factors):
    """`W = X + s B A`, with `s = alpha / rank` (Hu et al. 2021).

    `<tensor>_lora_A` is (rank, in) and `<tensor>_lora_B` is (out, rank) in every layout; a
    convolution's kernel counts as part of its input. `A` starts uniform within `±1 / √in` and `B`
    as zeros, so the weight starts unchanged; on an embedding `A` is zeros and `B` normal. The
    factors are trainable even where `X` is frozen, and start in float32 over a half-precision `X`.

    At the end of a chain on a linear, convolution or embedding layer it applies the factors to the
    activations, and `W` is built only for code that reads it. `fr.assign` keeps the factors and
    solves for `X`.

    Attributes:
        rank: The inner size of `B A`.
        alpha: The numerator of `s`, by default the rank.
        rank_stabilized: Use `s = alpha / √rank` (Kalajdzievski 2023).
        dropout: In training, the probability that an entry of the adapter's input is dropped. No
            weight does that, so it is an error where one must be built.
        start: What `init=` sets. `"pissa"` starts `s B A` as the weight's best approximation of
            that rank, and `X` as the rest (Meng et al. 2024).

    Examples:
        >>> layer = nn.Linear(6, 4).requires_grad_(False)
        >>> params, buffers = fr.init(layer, {"weight": fr.LoRA(2, alpha=4)})
        >>> {key: tuple(value.shape) for key, value in params.items()}
        {'weight_lora_A': (2, 6), 'weight_lora_B': (4, 2)}
    """

    # The argument is `init`, which as an attribute would hide the method of that name.
    start: Literal["zeros", "pissa"] = field(default="zeros", kw_only=True)

    traits = Traits(deterministic=True, entrywise=True, uses_layout=True)

    def __init__(
        self,
        rank: int,
        alpha: float | None = None,
        dropout: float = 0.0,
        init: Literal["zeros", "pissa"] = "zeros",
        *,
        name: str | None = None,
        layout: Layout | None = None,
        share: str | Mapping[str, str] | None = None,
        rank_stabilized: bool = False,
        start: Literal["zeros", "pissa"] = "zeros",
    ) -> None:
        vars(self).update(name=name, layout=layout, share=share, rank=rank, alpha=alpha)
        vars(self).update(rank_stabilized=rank_stabilized, dropout=dropout)
        vars(self).update(start=start if init == "zeros" else init)
        if self.start not in ("zeros", "pissa"):
            raise ValueError(f"LoRA's init must be 'zeros' or 'pissa', not {self.start!r}.")
        self.__post_init__()

    def init(self, weight: Tensor, ctx: Context) -> tuple[Tensor, Tensors]:
        if self.start != "pissa":
            return super().init(weight, ctx)
        require_decomposable(self, weight, ctx)
        rows = to_rows(weight, ctx.layout).to(self._like(weight, ctx).dtype)
        if self.rank > min(rows.shape) or self.scaling <= 0:
            raise ValueError(
                f"{self!r} needs a positive alpha, and a rank of at most {min(rows.shape)} for "
                f"{ctx.name!r}."
            )
        u, values, vh = torch.linalg.svd(rows, full_matrices=False)
        roots = (values[: self.rank] / self.scaling).sqrt()
        own = {"lora_A": roots[:, None] * vh[: self.rank], "lora_B": u[:, : self.rank] * roots}
        return self.right_inverse(weight, own, ctx)

    def forward(self, x: Tensor, own: Tensors, ctx: Context) -> Tensor:
        rows = add_product(x, own["lora_A"], own["lora_B"], self.scaling, ctx)
        return from_rows(rows, ctx.shape, ctx.layout).to(x.dtype)

    def on_input(
        self, x: Product, own: Tensors, ctx: Context, input: Tensor, bias: Tensor | None
    ) -> Tensor:
        base = x(input, bias)
        output = self._add_to(base, x, own, self._dropped(input, ctx))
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
        dropout: As for `LoRA`. All that the adapter changes is computed from the dropped input.
        detach_norm: Treat `‖V‖` as a constant in derivatives, as the paper and peft do. False
            gives the exact derivative.

    Examples:
        >>> layer = nn.Linear(6, 4).requires_grad_(False)
        >>> params, buffers = fr.init(layer, {"weight": fr.DoRA(2)})
        >>> list(params)
        ['weight_lora_A', 'weight_lora_B', 'weight_magnitude']
    """

    detach_norm: bool = field(default=True, kw_only=True)

    traits = Adapter.traits

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice(self, "detach_norm", (False, True))

    def fields(self, ctx: Context) -> dict[str, Field]:
        factors = super().fields(ctx)
        return factors | {"magnitude": Field(rows_shape(ctx.shape, ctx.layout)[:1], "trainable")}

    def init(self, weight: Tensor, ctx: Context) -> tuple[Tensor, Tensors]:
        _, own = super().init(weight, ctx)
        # Summed just as in `forward`, so that the first gain is exactly one.
        rows = add_product(weight, own["lora_A"], own["lora_B"], self.scaling, ctx)
        return weight, own | {"magnitude": squared(rows).sum(-1).sqrt()}

    def right_inverse(self, weight: Tensor, own: Tensors, ctx: Context) -> tuple[Tensor, Tensors]:
        x, _ = super().right_inverse(weight, own, ctx)
        magnitude = squared(to_rows(weight, ctx.layout)).sum(-1).sqrt()
        return x, own | {"magnitude": magnitude.to(own["magnitude"].dtype)}

    def forward(self, x: Tensor, own: Tensors, ctx: Context) -> Tensor:
        rows = add_product(x, own["lora_A"], own["lora_B"], self.scaling, ctx)
        gain = own["magnitude"] / _norm(rows.detach() if self.detach_norm else rows)
        return from_rows(rows * gain[:, None], ctx.shape, ctx.layout).to(x.dtype)

    def on_input(
        self, x: Product, own: Tensors, ctx: Context, input: Tensor, bias: Tensor | None
    ) -> Tensor:
        dropped = self._dropped(input, ctx)
        base, weight = x(dropped), x.build()
        gain = without_autocast(weight.device.type, lambda: self._gain(weight, own, ctx))
        output = x.layer.scale_outputs(self._add_to(base, x, own, dropped), gain, bias)
        return (output if dropped is input else output + x(input - dropped)).to(base.dtype)

    def _gain(self, x: Tensor, own: Tensors, ctx: Context) -> Tensor:
        # Expanding the square would spare this matrix, but cancels badly where X is near −s B A.
        a, b = own["lora_A"], own["lora_B"]
        if self.detach_norm:
            x, a, b = x.detach(), a.detach(), b.detach()
        return own["magnitude"] / _norm(add_product(x, a, b, self.scaling, ctx))


def _norm(rows: Tensor) -> Tensor:
    return or_one(squared(rows).sum(-1)).sqrt()
