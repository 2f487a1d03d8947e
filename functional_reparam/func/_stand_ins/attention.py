"""Attention from plain operators."""

from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..._base import torch_private as private
from ..._base.tensors import tensors_in


def _fused_kernel_serves(*tensors: Tensor | None) -> bool:
    """Return whether the fused kernels will do. They have one reverse derivative and no other."""
    is_reverse = private.torch_func_stack() in ([], ["Grad"]) and not private.in_forward_mode()
    return is_reverse and private.at_most_first_order(tensors_in(tensors))


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    # A fused kernel draws other numbers, so a recomputation could not repeat its dropout.
    if not dropout_p and _fused_kernel_serves(query, key, value, attn_mask):
        fused = functional.scaled_dot_product_attention
        return fused(query, key, value, attn_mask, dropout_p, *args, **kwargs)
    device = query.device.type
    if device != "meta" and torch.is_autocast_enabled(device) and query.dtype != torch.float64:
        query, key, value = (t.to(torch.get_autocast_dtype(device)) for t in (query, key, value))
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, -torch.inf).to(query.dtype)
    if attn_mask is not None:
        # The kernel adds the mask to the scores in place, so they must be batched wherever it is.
        query = query + attn_mask.new_zeros((), dtype=query.dtype)
    return private.composite_attention(query, key, value, attn_mask, dropout_p, *args, **kwargs)


def attention_with(names: dict[str, Any], /, *args: Any, **kwargs: Any) -> Any:
    """Run a copy of torch's multi-head attention, in which these global names are replaced."""
    fused: Any = functional.multi_head_attention_forward
    scope = fused.__globals__ | names
    return FunctionType(fused.__code__, scope, None, fused.__defaults__)(*args, **kwargs)


REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    functional.scaled_dot_product_attention: _attention,
    # A mode is off inside a function that it intercepts.
    functional.multi_head_attention_forward: partial(
        attention_with, {"scaled_dot_product_attention": _attention}
    ),
    private.MASK_IS_LEFT_ALIGNED: lambda *args: False,
}
