"""Masks: fixed ones for pruning, and random ones for dropout."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from .._base.protocol import Context, Field, Tensors, Traits, Transform
from .._base.tensors import or_one
from .._base.torch_private import (
    BEFORE_2_13,
    JOIN,
    MULTIPLY_EACH,
    SPLIT_LIKE,
    in_torch_func,
    is_jit_tracing,
    is_plain_autograd,
    on_stacks,
)

# Below this many entries, a second buffer costs less than a Python autograd function does.
_LARGE = 64 * 1024


@dataclass(frozen=True)
class Mask(Transform):
    """`W = X ⊙ M`. The mask `<tensor>_mask` starts as all True; `fr.prune` computes others.

    A real-valued mask may stand under that key at any time, and the weight is differentiable in it.

    Attributes:
        real: Start with a mask of ones in the weight's dtype, which `init(trainable=...)` can name.
        from_zeros: Start with the entries that are zero pruned, as for a model that was pruned
            and then folded.

    Examples:
        >>> params, buffers = fr.init(nn.Linear(2, 1), {"weight": fr.Mask()})
        >>> buffers
        {'weight_mask': tensor([[True, True]])}
    """

    real: bool = field(default=False, kw_only=True)
    from_zeros: bool = field(default=False, kw_only=True)

    stackable = True
    traits = Traits(deterministic=True, entrywise=True, mask="mask")

    def fields(self, ctx: Context) -> dict[str, Field]:
        return {"mask": Field(ctx.shape, "fixed")}

    def init(self, weight: Tensor, ctx: Context) -> tuple[Tensor, Tensors]:
        dtype = weight.real.dtype if self.real else torch.bool
        mask = (weight != 0).to(dtype) if self.from_zeros else torch.ones_like(weight, dtype=dtype)
        return weight, {"mask": mask}

    def right_inverse(self, weight: Tensor, own: Tensors, ctx: Context) -> tuple[Tensor, Tensors]:
        mask = own["mask"]
        return weight if mask.dtype == torch.bool else weight / or_one(mask.to(weight.dtype)), own

    def forward(self, x: Tensor, own: Tensors, ctx: Context) -> Tensor:
        return _masked(x, own["mask"])

    def forward_many(self, xs: list[Tensor], owns: list[Tensors]) -> Sequence[Tensor] | None:
        masks = [own["mask"] for own in owns]
        kinds = {(x.dtype, x.device, mask.dtype) for x, mask in zip(xs, masks, strict=True)}
        if len(kinds) > 1 or masks[0].dtype != torch.bool:
            return None
        numbers = SPLIT_LIKE(_from_bytes(JOIN(masks), xs[0].dtype), masks)
        return _MaskEach.apply(numbers, *xs)  # type: ignore[no-any-return, no-untyped-call]


class _MaskEach(torch.autograd.Function):
    """One node for many weights. It frees nothing in backward, and leaves None as None."""

    @staticmethod
    def forward(ctx: Any, masks: list[Tensor], *xs: Tensor) -> Any:
        ctx.masks, weights = masks, MULTIPLY_EACH(xs, masks)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*compress(weights, [not x.requires_grad for x in xs]))
        return weights

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        if not any(g is None for g in gradients) and is_plain_autograd(*gradients[:1]):  # type: ignore[arg-type]
            return None, *MULTIPLY_EACH(gradients, ctx.masks)  # type: ignore[arg-type]
        return None, *[g if g is None else g * m for g, m in zip(gradients, ctx.masks, strict=True)]


def _masked(x: Tensor, mask: Tensor) -> Tensor:
    if mask.dtype != torch.bool:
        return x * mask.to(x.dtype)
    if x.numel() >= _LARGE and is_plain_autograd(x, mask) and x.stride() == mask.stride():
        return _MaskInOneBuffer.apply(x, mask)  # type: ignore[no-any-return, no-untyped-call]
    if x.numel() >= _LARGE // 4 and x.is_cpu and (stack := on_stacks(_masked, x, mask)) is not None:
        return stack
    return x * _as_numbers(mask, x.dtype)


def _as_numbers(mask: Tensor, dtype: torch.dtype) -> Tensor:
    if not torch.compiler.is_compiling():
        return mask.to(dtype) if is_jit_tracing() else _from_bytes(mask, dtype)
    is_large = type(mask) is Tensor and mask.device.type == "cpu" and mask.numel() >= _LARGE
    if is_large and not torch.compiler.is_exporting():
        return _from_bytes_unfused(mask, dtype)  # type: ignore[no-any-return]
    return mask.to(dtype)


def _from_bytes(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """Convert through bytes, which torch on a CPU does several times faster than from bools."""
    can_view = not (BEFORE_2_13 and in_torch_func())  # vmap had no rule for it.
    return (mask.view(torch.uint8) if can_view else mask.to(torch.uint8)).to(dtype)


# The compiler's own CPU kernels read bools ten times slower still, so it may not look inside this.
_from_bytes_unfused = torch.library.custom_op(
    "functional_reparam::mask_as_numbers", _from_bytes, mutates_args=()
)
_from_bytes_unfused.register_fake(lambda mask, dtype: mask.to(dtype))
_from_bytes_unfused.register_vmap(
    lambda info, dims, mask, dtype: (_from_bytes_unfused(mask, dtype), dims[0])
)


class _MaskInOneBuffer(torch.autograd.Function):
    """Multiplies inside the converted mask, and keeps only the bool mask for backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, mask: Tensor) -> Tensor:
        ctx.save_for_backward(mask)
        return _from_bytes(mask, x.dtype).mul_(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _masked(gradient, *ctx.saved_tensors), None


@dataclass(frozen=True)
class Dropout(Transform):
    """In training, `W = X ⊙ B / (1 − p)` with one Bernoulli draw `B` a call; otherwise `W = X`.

    This is DropConnect (Wan et al. 2013), and on a recurrent matrix the weight dropping of
    Merity et al. 2018.

    Attributes:
        p: The probability that an entry is dropped.

    Examples:
        >>> gru, transforms = nn.GRU(4, 8), {"weight_hh_l0": fr.Dropout(0.5)}
        >>> net = fr.reparametrize(gru, fr.init(gru, transforms), transforms)
        >>> output, state = net(torch.ones(3, 4))
    """

    p: float

    traits = Traits(entrywise=True)

    def __post_init__(self) -> None:
        if isinstance(self.p, bool) or not isinstance(self.p, (int, float)) or not 0 <= self.p <= 1:
            raise ValueError(f"Dropout's p must be a probability from 0 to 1, not {self.p!r}.")

    def forward(self, x: Tensor, own: Tensors, ctx: Context) -> Tensor:
        if not ctx.training or self.p == 0:
            return x
        # Half precision has too few values below 1 to meet p.
        kept = ctx.rand(ctx.shape, torch.empty((), dtype=torch.float32, device=x.device)) >= self.p
        return x * kept.to(x.dtype) * (1 / (1 - self.p) if self.p < 1 else 0)
