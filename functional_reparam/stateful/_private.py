"""The private torch names that only `as_module` needs, each with the reason."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])

# Rebuilds an RNN's cache of its weights, which would then outlive their call.
RNN_REFRESH = "_init_flat_weights"
# What torch's checkpoint and compile wrappers add to the names of the tensors inside them.
WRAPPER_NAMES = ("_checkpoint_wrapped_module", "_orig_mod")
# The parts of torch that turn a key of `named_parameters` back into its tensor with getattr.
_BOOKKEEPERS = (
    "torch.nn.modules.module",
    "torch.nn.utils._named_member_accessor",
    "torch.distributed.",
    "torch.export.",
    "torch._export.",
    "torch._dynamo.",
    "torch.fx.",
)


def asked_by_bookkeeper() -> bool:
    """Whether the calling property is read by code that wants the stored tensor."""
    frame = sys._getframe(2)
    while frame.f_code.co_name == "__getattr__" and frame.f_back is not None:
        frame = frame.f_back  # A wrapper, such as torch.compile's, asks for somebody else.
    return str(frame.f_globals.get("__name__")).startswith(_BOOKKEEPERS)


def never_traced(function: _Function) -> _Function:
    """`torch.compiler.disable`, which imports dynamo only when the function first runs."""
    return torch._disable_dynamo(function)  # type: ignore[attr-defined, return-value]


def break_graph(reason: str) -> None:
    """End dynamo's graph here. Under `fullgraph=True` the reason goes into the error."""
    torch._dynamo.graph_break(msg=reason)


def saving_hook() -> object:
    """The hook that now packs tensors for backward, or None. Each checkpoint has its own."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return None if hooks is None else hooks[0]


def unobserved() -> AbstractContextManager[Any]:
    """Hide bookkeeping from selective checkpointing, which matches two runs op by op."""
    return torch._C._DisableTorchDispatch()


def backward_pass() -> int:
    """The number of the backward pass that is running this code, or -1."""
    return torch._C._current_graph_task_id()


def running_node() -> Any:
    """The autograd node for whose sake a checkpoint is being recomputed."""
    return torch._C._current_autograd_node()


def is_dtensor(tensor: object) -> bool:
    """Whether a tensor is spread over ranks. Importing DTensor only to ask would be slow."""
    package = sys.modules.get("torch.distributed.tensor")
    return package is not None and isinstance(tensor, package.DTensor)
