"""Attention from plain operators."""

from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..._base import torch_private as private
from ..._base.tensors import tensors_in
from .contract import StandIn
from .derivatives import has_only_one_gradient
from .draws import dropout, must_order_draws


def _is_needed(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    *args: Any,
    **kwargs: Any,
) -> bool:
    """Return False where the fused kernels will do. They draw numbers that nothing can repeat."""
    if dropout_p and must_order_draws():
        return True
    return not has_only_one_gradient(tensors_in((query, key, value, attn_mask)))


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    if attn_mask is not None:
        if attn_mask.dtype == torch.bool:
            attn_mask = torch.where(attn_mask, 0.0, -torch.inf).to(query.dtype)
        if is_causal:  # The fused kernels take both, and the plain one only one.
            sizes = query.shape[-2], key.shape[-2]
            is_later = torch.ones(sizes, dtype=torch.bool, device=query.device).triu(1)
            attn_mask, is_causal = torch.where(is_later, -torch.inf, attn_mask), False
        # The kernel adds the mask to the scores in place, so they must be batched wherever it is.
        query = query + attn_mask.new_zeros((), dtype=query.dtype)
    if not (dropout_p and must_order_draws()):
        arguments = query, key, value, attn_mask, dropout_p, is_causal
        return private.composite_attention(*arguments, **options)[0]
    # Given values of no width, the kernel computes the weights alone.
    arguments = query, key, value[..., :0], attn_mask, 0.0, is_causal
    weights = private.composite_attention(*arguments, **options)[1]
    if options.get("enable_gqa"):
        value = value.repeat_interleave(query.shape[-3] // value.shape[-3], -3)
    return dropout(weights, dropout_p) @ value


def open_multi_head_attention(*args: Any, **kwargs: Any) -> Any:
    """Run a copy of torch's function that does not hand itself to the mode once more."""
    whole: Any = functional.multi_head_attention_forward
    scope = whole.__globals__ | {"has_torch_function": lambda tensors: False}
    return FunctionType(whole.__code__, scope, None, whole.__defaults__)(*args, **kwargs)


REPLACEMENTS: dict[Any, StandIn] = {
    functional.scaled_dot_product_attention: StandIn(_attention, _is_needed),
    private.MASK_IS_LEFT_ALIGNED: StandIn(lambda *args: False, is_checked=False),
}
