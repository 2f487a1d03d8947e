"""Stand-ins, under `torch.func` and in forward mode, for fused kernels that fail or err there."""

import traceback
from collections import OrderedDict
from collections.abc import Callable, Iterable
from functools import partial
from types import FunctionType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint

from .._base import torch_private as private
from .._base.tensors import tensors_in
from .._modules.layers import is_stock
from . import norms, recurrent

_Result = TypeVar("_Result")
_FUSED = (
    *(nn.RNNBase, nn.RNNCellBase, nn.MultiheadAttention, nn.Embedding, nn.EmbeddingBag),
    *(nn.LayerNorm, private.NORM_LAYER, nn.Hardsigmoid, nn.GLU),
)
# How torch refuses the two kinds of checkpoint under its transforms.
_NO_CHECKPOINTS = ("saved tensor hooks", "setup_context")
# transformers' switch comes with a hook that calls requires_grad_(), which torch.func refuses.
_INPUT_HOOK = "make_inputs_require_grads"
_PLAIN_NORMS = tuple(norms.PLAIN.items())


def with_composable_kernels(
    modules: Iterable[Any],
    call: Callable[..., _Result],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> _Result:
    """Run `call(args, kwargs)`, with the stand-ins if a transform is running that may need them."""
    if not (private.in_torch_func() or private.in_forward_mode()):
        return call(args, kwargs)
    if all([is_stock(type(m)) and not isinstance(m, _FUSED) for m in modules]):  # noqa: C419
        return call(args, kwargs)
    if torch.compiler.is_compiling():
        return _traced(call, args, kwargs)
    try:
        return _eager(call, args, kwargs)
    except RuntimeError as error:
        if _is_from_checkpointing(error):
            raise RuntimeError(
                "The module uses activation checkpointing, which torch.func cannot enter. Turn it "
                "off, or differentiate with backward(). For per-sample gradients, use rows=."
            ) from error
        raise


def _is_from_checkpointing(error: RuntimeError) -> bool:
    frames = traceback.extract_tb(error.__traceback__)
    is_inside = any(frame.filename == checkpoint.__file__ for frame in frames)
    is_refusal = is_inside and any(words in str(error) for words in _NO_CHECKPOINTS)
    return is_refusal or any(frame.name == _INPUT_HOOK for frame in frames)


def without_checkpoints(twins: list[Any]) -> None:
    """Under `torch.func`, turn off the checkpoints that have transformers' switch."""
    if not private.in_torch_func():
        return
    states = [twin.__dict__ for twin in twins]
    switched = [state for state in states if state.get("gradient_checkpointing") is True]
    for state in switched:
        state["gradient_checkpointing"] = False
    for state in states if switched else ():
        state[private.FORWARD_HOOKS] = OrderedDict(
            (key, hook)
            for key, hook in state[private.FORWARD_HOOKS].items()
            if getattr(hook, "__name__", None) != _INPUT_HOOK
        )


def _traced(call: Callable[..., _Result], args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Result:
    with _PlainNorms():
        return call(args, kwargs)


class _PlainNorms(TorchFunctionMode):
    """A compiler cannot ask how many derivatives follow, and fuses plain operators anyway."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        for fused, plain in _PLAIN_NORMS:
            if func is fused:
                return plain(*args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))


def _eager(call: Callable[..., _Result], args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Result:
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


def _fused_attention_serves(*tensors: Tensor | None) -> bool:
    """The fused kernels have one reverse derivative, no forward one and on CPU no batching."""
    is_reverse = private.torch_func_stack() == ["Grad"] and not private.in_forward_mode()
    return is_reverse and private.at_most_first_order(tensors_in(tensors))


def _attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, *a: Any, **k: Any
) -> Tensor:
    if _fused_attention_serves(query, key, value, attn_mask):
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


def _hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    """torch's has no second derivative, and nor has its `glu` in forward mode."""
    output = functional.hardtanh(input / 6 + 0.5, 0, 1)
    return input.copy_(output) if inplace else output


def _glu(input: Tensor, dim: int = -1) -> Tensor:
    value, gate = torch.unflatten(input, dim, (2, -1)).unbind(dim % input.ndim)
    return value * gate.sigmoid()


def attention_with(names: dict[str, Any], /, *args: Any, **kwargs: Any) -> Any:
    """Run a copy of torch's multi-head attention, in which these global names are replaced."""
    fused: Any = functional.multi_head_attention_forward
    scope = fused.__globals__ | names
    return FunctionType(fused.__code__, scope, None, fused.__defaults__)(*args, **kwargs)


_REPLACEMENTS: dict[Any, Callable[..., Any]] = (
    recurrent.REPLACEMENTS
    | norms.REPLACEMENTS
    | {
        functional.scaled_dot_product_attention: _attention,
        # A mode is off inside a function that it intercepts.
        functional.multi_head_attention_forward: partial(
            attention_with, {"scaled_dot_product_attention": _attention}
        ),
        private.MASK_IS_LEFT_ALIGNED: lambda *args: False,
        functional.hardsigmoid: _hardsigmoid,
        functional.glu: _glu,
        functional.embedding: _embedding(functional.embedding),
        functional.embedding_bag: _embedding(functional.embedding_bag),
    }
)
