"""An adapter whose matrices are fixed, random and shared by all layers."""

import math
from dataclasses import dataclass, field

from torch import Tensor

from .._base.errors import require_count, require_number
from .._base.layout import member_of
from .._base.product import Product
from .._base.protocol import Context, Field, Tensors, Traits, shared_key
from .._base.rows import from_rows, rows_shape
from ._adapter import Adapter, add_product, require_dimensions, require_dropout


@dataclass(frozen=True)
class VeRA(Adapter):
    """`W = X + diag(b) B diag(d) A`, in which only `b` and `d` train (Kopiczko et al. 2024).

    `A` and `B` are drawn once and shared by all layers, under the keys `vera_A` and `vera_B`. They
    are as large as the largest layer needs, and each layer uses their first rows and columns.
    `d` is `<tensor>_vera_lambda_d`, and `b` is `<tensor>_vera_lambda_b`, which starts as zeros.

    Attributes:
        rank: The inner size of `B A`.
        initial_d: The first value of all entries of `d`.
        dropout: As for `LoRA`.

    Examples:
        >>> model = nn.Sequential(nn.Linear(6, 4), nn.Linear(4, 8)).requires_grad_(False)
        >>> params, buffers = fr.init(model, dict.fromkeys(["0.weight", "1.weight"], fr.VeRA(3)))
        >>> sum(map(torch.numel, params.values())), buffers["vera_A"].shape, buffers["vera_B"].shape
        (18, torch.Size([3, 6]), torch.Size([8, 3]))
    """

    rank: int
    initial_d: float = field(default=0.1, kw_only=True)
    dropout: float = field(default=0.0, kw_only=True)

    traits = Traits(deterministic=True, uses_layout=True, shared=("vera_A", "vera_B"), peers=True)

    def __post_init__(self) -> None:
        require_count(self, "rank")
        require_number(self, "initial_d", least=-math.inf)
        require_dropout(self.dropout, self)

    @property
    def _dropout(self) -> float:
        return self.dropout

    def fields(self, ctx: Context) -> dict[str, Field]:
        require_dimensions(self, ctx, 2)
        self._require_input(ctx)
        return {
            "vera_lambda_d": Field((self.rank,), "trainable"),
            "vera_lambda_b": Field(rows_shape(ctx.shape, ctx.layout)[:1], "trainable"),
            "vera_A": Field(None, "fixed"),
            "vera_B": Field(None, "fixed"),
        }

    def init(self, weight: Tensor, ctx: Context) -> tuple[Tensor, Tensors]:
        like, own = self._like(weight, ctx), rows_shape(ctx.shape, ctx.layout)
        sizes = [(self.rank, *own)] + [
            (peer.transform.rank, *rows_shape(*member_of(peer.shape, peer.layout)))
            for peer in ctx.peers()
            if isinstance(peer.transform, VeRA) and len(peer.shape) > 1
            if any(shared_key(peer.transform, f) == shared_key(self, f) for f in VeRA.traits.shared)
        ]
        rank, outputs, inputs = map(max, zip(*sizes, strict=True))

        def drawn(rows: int, columns: int) -> Tensor:
            uniform = 2 * ctx.rand((rows, columns), like.real) - 1
            return (uniform * math.sqrt(6 / max(columns, 1))).to(like.dtype)

        return weight, {
            "vera_lambda_d": like.new_full((self.rank,), self.initial_d),
            "vera_lambda_b": like.new_zeros(own[0]),
            "vera_A": drawn(rank, inputs),
            "vera_B": drawn(outputs, rank),
        }

    def right_inverse(self, weight: Tensor, own: Tensors, ctx: Context) -> tuple[Tensor, Tensors]:
        rows = add_product(weight, *self._factors(own, ctx), -1, ctx)
        return from_rows(rows, ctx.shape, ctx.layout).to(weight.dtype), own

    def forward(self, x: Tensor, own: Tensors, ctx: Context) -> Tensor:
        rows = add_product(x, *self._factors(own, ctx), 1, ctx)
        return from_rows(rows, ctx.shape, ctx.layout).to(x.dtype)

    def on_input(
        self, x: Product, own: Tensors, ctx: Context, input: Tensor, bias: Tensor | None
    ) -> Tensor:
        # The two vectors scale activations, so that per-sample gradients build no matrix.
        base, (a, b) = x(input, bias), self._matrices(own, ctx)
        update = x.layer.low_rank(self._dropped(input, ctx), a, b, own["vera_lambda_d"])
        return (base + x.layer.scale_outputs(update, own["vera_lambda_b"], None)).to(base.dtype)

    def _matrices(self, own: Tensors, ctx: Context) -> tuple[Tensor, Tensor]:
        outputs, inputs = rows_shape(ctx.shape, ctx.layout)
        a, b = own["vera_A"], own["vera_B"]
        if a.ndim == b.ndim == 2:
            a, b = a[: self.rank, :inputs], b[:outputs, : self.rank]
        if (a.shape, b.shape) != ((self.rank, inputs), (outputs, self.rank)):
            raise ValueError(
                f"{self!r} on {ctx.name!r} needs shared matrices of at least {(self.rank, inputs)} "
                f"and {(outputs, self.rank)}, but they are {tuple(own['vera_A'].shape)} and "
                f"{tuple(own['vera_B'].shape)}. Give this link a name= for matrices of its own."
            )
        return a, b

    def _factors(self, own: Tensors, ctx: Context) -> tuple[Tensor, Tensor]:
        a, b = self._matrices(own, ctx)
        return own["vera_lambda_d"][:, None] * a, own["vera_lambda_b"][:, None] * b
