"""Stand-ins, used only under `torch.func`, for fused kernels that its transforms cannot enter."""

import traceback
from collections.abc import Callable
from types import FunctionType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from .._base import torch_private as private
from .._modules.layers import is_stock
from .._modules.survey import Survey
from . import recurrent

_Result = TypeVar("_Result")
_FUSED = (nn.RNNBase, nn.RNNCellBase, nn.MultiheadAttention, nn.Embedding, nn.EmbeddingBag)


def with_composable_kernels(
    survey: Survey, call: Callable[..., _Result], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> _Result:
    """Run `call(args, kwargs)`, with the stand-ins if `torch.func` is running and may need them."""
    if torch.compiler.is_compiling() or not private.in_torch_func():
        return call(args, kwargs)
    if all(is_stock(type(m)) and not isinstance(m, _FUSED) for m in survey.modules):
        return call(args, kwargs)
    args = tuple(map(recurrent.with_plain_sizes, args))
    kwargs = {key: recurrent.with_plain_sizes(value) for key, value in kwargs.items()}
    mode = _Composable()
    # The second drop covers an interrupt that lands just before the first.
    try:
        try:
            mode.__enter__()  # type: ignore[no-untyped-call]
            return call(args, kwargs)
        except KeyboardInterrupt as interrupt:
            # torch may have been about to put the mode back, and would when its frames are freed.
            traceback.clear_frames(interrupt.__traceback__)
            raise
        finally:
            private.drop_mode(mode)
    finally:
        private.drop_mode(mode)


class _Composable(TorchFunctionMode):
    """A mode is private to its thread, and it also turns off torch's attention fast path."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return _REPLACEMENTS.get(func, func)(*args, **(kwargs or {}))


def _fused_attention_serves() -> bool:
    """The fused kernels have one reverse derivative, no forward one and on CPU no batching."""
    return private.torch_func_stack() == ["Grad"]


def _attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, *a: Any, **k: Any
) -> Tensor:
    if _fused_attention_serves():
        return functional.scaled_dot_product_attention(query, key, value, attn_mask, *a, **k)
    device = query.device.type
    if device != "meta" and torch.is_autocast_enabled(device) and query.dtype != torch.float64:
        query, key, value = (t.to(torch.get_autocast_dtype(device)) for t in (query, key, value))
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, -torch.inf).to(query.dtype)
    if attn_mask is not None:
        # The kernel adds the mask to the scores in place, so they must be batched wherever it is.
        query = query + attn_mask.new_zeros((), dtype=query.dtype)
    return private.composite_attention(query, key, value, attn_mask, *a, **k)


def _embedding(lookup: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def renormalised(input: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        max_norm = kwargs.pop("max_norm", None)
        if max_norm is not None:
            rows = weight.detach()
            norms = torch.linalg.vector_norm(rows, kwargs.get("norm_type", 2.0), 1, keepdim=True)
            used = torch.zeros_like(norms, dtype=torch.bool).index_fill(
                0, input.flatten().long(), True
            )
            scale = torch.where(used & (norms > max_norm), max_norm / (norms + 1e-7), 1.0)
            # In place, as torch does it, so that a tied output layer sees the change.
            rows.mul_(scale)
        return lookup(input, weight, *args, **kwargs)

    return renormalised


def _multi_head_attention(*args: Any, **kwargs: Any) -> Any:
    """A mode is off inside a function that it intercepts, so run a copy that calls the stand-in."""
    fused: Any = functional.multi_head_attention_forward
    scope = fused.__globals__ | {"scaled_dot_product_attention": _attention}
    return FunctionType(fused.__code__, scope, None, fused.__defaults__)(*args, **kwargs)


_REPLACEMENTS: dict[Any, Callable[..., Any]] = recurrent.REPLACEMENTS | {
    functional.scaled_dot_product_attention: _attention,
    functional.multi_head_attention_forward: _multi_head_attention,
    private.MASK_IS_LEFT_ALIGNED: lambda *args: False,
    functional.embedding: _embedding(functional.embedding),
    functional.embedding_bag: _embedding(functional.embedding_bag),
}
