"""Weight norm through torch's fused CPU kernels, which are right to first order only."""

from typing import Any

import torch
from torch import Tensor

from .._base.torch_private import WEIGHT_NORM, WEIGHT_NORM_BACKWARD, is_plain_autograd


def fused_weight_norm(x: Tensor, magnitude: Tensor) -> Tensor | None:
    """Normalise each slice along the magnitude's trailing dimensions of size one, or decline."""
    if not (is_plain_autograd(x, magnitude) and x.is_contiguous() and magnitude.is_contiguous()):
        return None
    if x.dtype != magnitude.dtype or x.dtype not in (torch.float32, torch.float64) or not x.numel():
        return None
    weight, norms = _FusedWeightNorm.apply(x, magnitude)  # type: ignore[no-untyped-call]
    return weight if norms.all() else None  # The kernel turns a slice of zeros into NaN.


def _rows(tensor: Tensor, magnitude: Tensor) -> Tensor:
    return tensor if tensor.ndim == 2 else tensor.reshape(magnitude.numel(), -1)


class _FusedWeightNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, magnitude: Tensor) -> tuple[Tensor, Tensor]:
        weight, norms = WEIGHT_NORM(_rows(x, magnitude), _rows(magnitude, magnitude), 0)
        ctx.save_for_backward(x, magnitude, norms)
        ctx.mark_non_differentiable(norms)
        ctx.set_materialize_grads(False)
        # Detached, because autograd forbids later writes to a view that a function returns.
        return weight if x.ndim == 2 else weight.view_as(x).detach(), norms

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        if gradient is None:
            return None, None
        x, magnitude, norms = ctx.saved_tensors
        rows, gains, pull = (_rows(tensor, magnitude) for tensor in (x, magnitude, gradient))
        if torch.is_grad_enabled() or not is_plain_autograd(gradient):
            # This backward will itself be differentiated or batched.
            norms = rows.square().sum(-1, keepdim=True).sqrt()
            along = (pull * rows).sum(-1, keepdim=True) / norms
            across = gains / norms * (pull - rows * (along / norms))
        else:
            across, along = WEIGHT_NORM_BACKWARD(pull.contiguous(), rows, gains, norms, 0)
        return (across, along) if x.ndim == 2 else (across.view_as(x), along.view_as(magnitude))
