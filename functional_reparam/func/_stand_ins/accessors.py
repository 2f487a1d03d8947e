"""What Python can ask autograd about a tensor, answered as a loop would answer it."""

from typing import Any

from torch import Tensor

from ..._base import torch_private as private
from ..._base.writes import GET_DATA
from .contract import StandIn

GET_REQUIRES_GRAD: Any = Tensor.requires_grad.__get__  # type: ignore[attr-defined]
SET_REQUIRES_GRAD: Any = Tensor.requires_grad.__set__  # type: ignore[attr-defined]
_GET_IS_LEAF: Any = Tensor.is_leaf.__get__  # type: ignore[attr-defined]


def _requires_grad_(tensor: Tensor, requires_grad: bool = True) -> Tensor:
    """Set `requires_grad` also under torch.func, which refuses that."""
    if not (requires_grad and private.refuses_requires_grad()):
        return tensor.requires_grad_(requires_grad)
    if private.unwrapped(tensor) is tensor:
        with private.outside_torch_func():
            tensor.requires_grad_()
    return tensor


def _data(tensor: Tensor) -> Tensor:
    """Return `.data` as a constant to all running transforms, and not just to the innermost."""
    return tensor.data.detach() if private.in_torch_func() else tensor.data


def _below_batching(getter: Any) -> Any:
    """Return a getter that looks through a batched tensor, which itself never needs a gradient."""
    return lambda tensor: getter(private.without_batching(tensor))


def _grad_fn(tensor: Tensor) -> Any:
    below = private.without_batching(tensor)
    if below is not tensor and below.grad_fn is not None:
        raise RuntimeError("Under vmap all members have one grad_fn, which is not a member's own.")
    return tensor.grad_fn


_PLAIN = {
    Tensor.grad_fn.__get__: _grad_fn,  # type: ignore[union-attr]
    Tensor.requires_grad_: _requires_grad_,
    GET_DATA: _data,
    **{getter: _below_batching(getter) for getter in (GET_REQUIRES_GRAD, _GET_IS_LEAF)},
}
REPLACEMENTS = {func: StandIn(plain, is_checked=False) for func, plain in _PLAIN.items()}
