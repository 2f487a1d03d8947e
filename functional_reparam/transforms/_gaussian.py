"""Weights with a Gaussian posterior."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from .._base.errors import require_number
from .._base.protocol import Context, Field, Tensors, Traits, Transform
from .._base.tensors import widen


@dataclass(frozen=True)
class Gaussian(Transform):
    """In training, `W = X + σ ⊙ ε` with one normal draw `ε` a call; otherwise `W = X`.

    This is Bayes by backprop (Blundell et al. 2015). `log σ` is `<tensor>_log_std`. It is trainable
    even where `X` is frozen, and float32 over a half-precision `X`. The penalty is the divergence
    `KL(N(X, σ²) ‖ N(0, prior_std²))`, summed over all entries.

    Attributes:
        prior_std: The spread of the prior.
        initial_std: The first `σ`.

    Examples:
        >>> layer, transforms = nn.Linear(3, 2), {"weight": fr.Gaussian()}
        >>> originals = fr.init(layer, transforms)
        >>> sample = fr.derive(layer, originals, transforms, training=True)["weight"]
        >>> list(fr.penalties(layer, originals, transforms))
        ['weight']
    """

    prior_std: float = 1.0
    initial_std: float = field(default=0.01, kw_only=True)

    traits = Traits(entrywise=True, entry_fields=("log_std",))

    def __post_init__(self) -> None:
        require_number(self, "prior_std", above=0)
        require_number(self, "initial_std", above=0)

    def fields(self, ctx: Context) -> dict[str, Field]:
        return {"log_std": Field(ctx.shape, "trainable")}

    def init(self, weight: Tensor, ctx: Context) -> tuple[Tensor, Tensors]:
        if not weight.is_floating_point():
            raise ValueError(
                f"Gaussian needs a real floating-point weight, but {ctx.name!r} is {weight.dtype}."
            )
        return weight, {"log_std": torch.full_like(widen(weight), math.log(self.initial_std))}

    def forward(self, x: Tensor, own: Tensors, ctx: Context) -> Tensor:
        if not ctx.training:
            return x
        spread = own["log_std"].exp()
        return (x + spread * ctx.randn(ctx.shape, spread)).to(x.dtype)

    def penalty(self, x: Tensor, own: Tensors, ctx: Context) -> Tensor:
        log_ratio = widen(own["log_std"]) - math.log(self.prior_std)
        moment = (2 * log_ratio).exp() + (widen(x) / self.prior_std).square()
        return ((moment - 1) / 2 - log_ratio).sum()
