"""Masks: fixed ones for pruning, and random ones for dropout."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from .._protocol import Context, Field, Tensors, Transform


@dataclass(frozen=True)
class Mask(Transform):
    """`W = X ⊙ M`. The mask `<tensor>_mask` starts as all True; `fr.prune` computes others.

    A real-valued mask may stand under that key at any time, and the weight is differentiable in it.

    Attributes:
        real: Start with a mask of ones in the weight's dtype, which `init(trainable=...)` can name.

    Example:
        >>> params, buffers = fr.init(nn.Linear(2, 1), {"weight": fr.Mask()})
        >>> buffers
        {'weight_mask': tensor([[True, True]])}
    """

    real: bool = field(default=False, kw_only=True)

    stackable = True

    def fields(self, ctx: Context) -> dict[str, Field]:
        return {"mask": Field(ctx.shape, "fixed")}

    def init(self, weight: Tensor, ctx: Context) -> tuple[Tensor, Tensors]:
        dtype = weight.real.dtype if self.real else torch.bool
        return weight, {"mask": torch.ones_like(weight, dtype=dtype)}

    def forward(self, x: Tensor, own: Tensors, ctx: Context) -> Tensor:
        return x * own["mask"].to(x.dtype)


@dataclass(frozen=True)
class Dropout(Transform):
    """In training, `W = X ⊙ B / (1 − p)` with one Bernoulli draw `B` a call; otherwise `W = X`.

    This is DropConnect (Wan et al. 2013), and on a recurrent matrix the weight dropping of
    Merity et al. 2018.

    Attributes:
        p: The probability that an entry is dropped.

    Example:
        >>> gru, transforms = nn.GRU(4, 8), {"weight_hh_l0": fr.Dropout(0.5)}
        >>> net = fr.reparametrize(gru, fr.init(gru, transforms), transforms)
        >>> output, state = net(torch.ones(3, 4))
    """

    p: float

    def __post_init__(self) -> None:
        if isinstance(self.p, bool) or not isinstance(self.p, (int, float)) or not 0 <= self.p <= 1:
            raise ValueError(f"Dropout's p must be a probability from 0 to 1, not {self.p!r}.")

    def forward(self, x: Tensor, own: Tensors, ctx: Context) -> Tensor:
        if not ctx.training or self.p == 0:
            return x
        # Half precision has too few values below 1 to meet p.
        kept = ctx.rand(ctx.shape, torch.empty((), dtype=torch.float32, device=x.device)) >= self.p
        return x * kept.to(x.dtype) * (1 / (1 - self.p) if self.p < 1 else 0)
