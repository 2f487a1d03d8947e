"""Autocast under `vmap`, which takes an operator apart before autocast sees it."""

from typing import Any

from ..._base import torch_private as private
from ..._base.tensors import tensors_in
from .contract import StandIn

# Functions whose operator has another name.
_OPERATORS = {
    "__matmul__": "matmul",
    "__rmatmul__": "matmul",
    "cross_entropy": "cross_entropy_loss",
    "grid_sample": "grid_sampler",
}
# Under vmap these become a matrix product, which autocast would cast.
_BECOME_PRODUCTS = {"dot", "vdot", "mv", "addmv", "bilinear"}


def autocast_stand_in(func: Any) -> StandIn | None:
    """Return the function itself as a stand-in, if autocast may treat it otherwise under `vmap`."""
    name = getattr(func, "__name__", "")
    if name in _BECOME_PRODUCTS or private.has_autocast_rule(_OPERATORS.get(name, name)):
        return StandIn(func, _is_batched_under_autocast)
    return None


def _is_batched_under_autocast(*args: Any, **kwargs: Any) -> bool:
    if not private.is_any_autocast_on() or "out" in kwargs:
        return False
    return any(map(private.batch_levels, tensors_in((args, kwargs))))
