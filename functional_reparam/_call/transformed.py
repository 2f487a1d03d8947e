"""Running a module under `torch.func` or in forward mode."""

import traceback
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import nn
from torch.utils import checkpoint

from .._base import torch_private as private
from .._modules.layers import is_stock
from ..func._stand_ins.mode import PlainNorms, with_stand_ins
from ..func._stand_ins.recurrent import with_plain_sizes

_Result = TypeVar("_Result")
# torch's layers that run an operator which has a stand-in.
_NEED_STAND_INS = (
    *(nn.RNNBase, nn.RNNCellBase, nn.MultiheadAttention, nn.Embedding, nn.EmbeddingBag),
    *(nn.LayerNorm, private.NORM_LAYER, private.LOSS, nn.Hardsigmoid, nn.GLU, nn.RReLU),
)
_HOOKS = private.FORWARD_HOOKS, private.FORWARD_PRE_HOOKS, *private.BACKWARD_HOOKS
_USE_VMAP = (
    "The module fails under torch's vmap. Use fr.func.vmap in its place, which takes the same "
    "arguments and runs whatever a Python loop would."
)
_USE_EAGER = (
    "The module {}, which torch.func cannot enter. Wrap the function that calls it in "
    "fr.func.eager, with the originals as arguments, or differentiate with backward()."
)
_USE_BUFFER = (
    "The module writes into an argument or a plain tensor attribute, which torch.func forbids. "
    "Have it write a copy, or make the attribute a buffer."
)
_BATCHING_ERRORS = ("vmap", "Batching rule", "broadcast shape", "require gradient", "retain_grad")
# By words of torch's own error, what the module does.
_ONLY_EAGER = {
    "setup_context": "uses an autograd.Function without setup_context",
    "saved tensor hooks": "uses saved-tensor hooks",
    "`.data`": "writes to .data",
    "accessing `data`": "uses .data",
    "that doesn't have storage": "hands a tensor to numpy or to an extension",
    "numpy() on Tensor": "hands a tensor to numpy",
    "do not have strides": "uses a compressed sparse matrix",
    "do not have is_contiguous": "uses a compressed sparse matrix",
    "does not require grad": "runs autograd in its forward",
    "backward() called inside": "runs autograd in its forward",
}


def call_transformed(
    modules: Iterable[Any],
    call: Callable[..., _Result],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> _Result:
    """Run `call(args, kwargs)`. Under a transform, use the stand-ins and explain torch's errors."""
    if not (private.in_torch_func() or private.in_forward_mode()):
        return call(args, kwargs)
    if torch.compiler.is_compiling():
        if not any([_may_need_stand_ins(module) for module in modules]):
            return call(args, kwargs)
        with PlainNorms():
            return call(args, kwargs)
    try:
        if not (private.is_any_autocast_on() or any(map(_may_need_stand_ins, modules))):
            return call(args, kwargs)
        args = tuple(map(with_plain_sizes, args))
        kwargs = {key: with_plain_sizes(value) for key, value in kwargs.items()}
        return with_stand_ins(lambda: call(args, kwargs))
    except RuntimeError as error:
        way_out = _way_out(error)
        if way_out is None or "fr.func." in str(error):
            raise
        raise RuntimeError(f"{way_out}\ntorch said: {error}") from error


def _may_need_stand_ins(module: nn.Module) -> bool:
    state = module.__dict__
    has_hooks = any([bool(state[key]) for key in _HOOKS])
    return has_hooks or not is_stock(type(module)) or isinstance(module, _NEED_STAND_INS)


def _way_out(error: RuntimeError) -> str | None:
    """Return advice for an error of torch's that `fr.func` solves."""
    text, stack = str(error), private.torch_func_stack()
    if "mutate a captured Tensor" in text:
        return _USE_BUFFER
    cause = next((cause for words, cause in _ONLY_EAGER.items() if words in text), None)
    is_batching = any(words in text for words in _BATCHING_ERRORS)
    if cause is None:
        return _USE_VMAP if "Vmap" in stack and is_batching and "random" not in text else None
    if set(stack) == {"Vmap"}:  # A loop is all that it takes.
        return _USE_VMAP
    if "Vmap" in stack and "storage" in text:  # As after `tolist`.
        return f"{_USE_VMAP} Should that fail too: {_USE_EAGER.format(cause)}"
    frames = traceback.extract_tb(error.__traceback__)
    if any(frame.filename == checkpoint.__file__ for frame in frames):
        cause = "uses activation checkpointing"
    return _USE_EAGER.format(cause) if stack else None
