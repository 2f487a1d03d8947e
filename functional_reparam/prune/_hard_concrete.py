"""Gates that learn to close, under a penalty on the number that stay open."""

import math
from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from .._base.errors import describe, require_number
from .._base.protocol import Context, Field, Tensors, Traits, Transform
from .._base.tensors import or_one, widen
from .._weights.keys import key_of
from ._patterns import Block, Channel, Grouping, grouping

# A gate is a sigmoid, stretched to this interval and then clipped to [0, 1].
_LOW, _HIGH = -0.1, 1.1


@dataclass(frozen=True)
class HardConcrete(Transform):
    """`W = X ⊙ z`, with gates `z` that can be exactly 0 or 1 (Louizos et al. 2018).

    In training, `z = clamp(1.2 · sigmoid((log α + logit u) / temperature) − 0.1, 0, 1)` with one
    uniform draw `u` a call. In eval mode it is `clamp(1.2 · sigmoid(log α) − 0.1, 0, 1)`. `log α`
    is the trainable `<tensor>_log_alpha`. The penalty is the expected number of entries kept.

    Tensors that `share=` their gates also share the draw, so that a weight and its bias lose a
    channel together.

    Attributes:
        pattern: None for a gate on each entry, or a `Channel` or `Block` for one on each group.
        temperature: Lower values bring the draws closer to 0 and 1.
        initial: The first `log α`. From 2.4 up the eval-mode gates start fully open.

    Examples:
        >>> gate = fr.prune.HardConcrete(fr.prune.Channel(), share="units")
        >>> params, _ = fr.init(nn.Linear(4, 3), {"weight": gate, "bias": gate})
        >>> {key: tuple(value.shape) for key, value in params.items()}
        {'weight': (3, 4), 'units_log_alpha': (3,), 'bias': (3,)}
    """

    pattern: Channel | Block | None = None
    _: KW_ONLY
    temperature: float = 2 / 3
    initial: float = 3.0

    traits = Traits(entrywise=True)

    def __post_init__(self) -> None:
        if self.pattern is not None and not isinstance(self.pattern, (Channel, Block)):
            raise TypeError(
                "HardConcrete's pattern must be None, fr.prune.Channel() or fr.prune.Block(...), "
                f"not {describe(self.pattern)}."
            )
        require_number(self, "temperature", above=0)
        require_number(self, "initial", least=-math.inf)

    def fields(self, ctx: Context) -> dict[str, Field]:
        return {"log_alpha": Field(self._shape(ctx), "trainable")}

    def init(self, weight: Tensor, ctx: Context) -> tuple[Tensor, Tensors]:
        log_alpha = widen(weight.real.new_full(self._shape(ctx), self.initial))
        return self.right_inverse(weight, {"log_alpha": log_alpha}, ctx)

    def right_inverse(self, weight: Tensor, own: Tensors, ctx: Context) -> tuple[Tensor, Tensors]:
        gates = self._spread(_stretched(widen(own["log_alpha"])), ctx)
        return (weight / or_one(gates)).to(weight.dtype), own

    def forward(self, x: Tensor, own: Tensors, ctx: Context) -> Tensor:
        logits = widen(own["log_alpha"])
        if ctx.training:
            # Every owner draws, so that a recomputed one uses up the same random numbers.
            drawn = ctx.rand(logits.shape, logits)
            noise = ctx.once(key_of(ctx.name, self, "log_alpha"), lambda: drawn)
            logits = (logits + noise.logit(1e-6)) / self.temperature
        return (x * self._spread(_stretched(logits), ctx)).to(x.dtype)

    def penalty(self, x: Tensor, own: Tensors, ctx: Context) -> Tensor:
        is_open = (widen(own["log_alpha"]) - self.temperature * math.log(-_LOW / _HIGH)).sigmoid()
        return is_open.sum() * (x.numel() // max(is_open.numel(), 1))

    def _now_kept(self, x: Tensor, own: Tensors, ctx: Context) -> Tensor:
        """Return the entries whose eval-mode gate is not closed."""
        return self._spread(_stretched(widen(own["log_alpha"])), ctx) > 0

    def _grouping(self, ctx: Context) -> Grouping | None:
        if self.pattern is None or (isinstance(self.pattern, Channel) and len(ctx.shape) == 1):
            return None
        return grouping(self.pattern, ctx.name, ctx.shape, ctx.layout)

    def _shape(self, ctx: Context) -> tuple[int, ...]:
        cut = self._grouping(ctx)
        if cut is None:
            return ctx.shape
        return (math.prod(cut.grid),) if isinstance(self.pattern, Channel) else cut.grid

    def _spread(self, gates: Tensor, ctx: Context) -> Tensor:
        cut = self._grouping(ctx)
        if cut is None:
            return gates
        size = math.prod(ctx.shape) // max(gates.numel(), 1)
        return cut.join(gates.reshape(*cut.grid, 1).expand(*cut.grid, size))


def _stretched(logits: Tensor) -> Tensor:
    return torch.clamp(logits.sigmoid() * (_HIGH - _LOW) + _LOW, 0, 1)
