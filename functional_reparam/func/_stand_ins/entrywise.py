"""Activations that lack a derivative, with the signatures of torch's own."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..._base.tensors import widen
from .contract import StandIn
from .draws import must_order_draws
from .style import is_transformed


def _hardsigmoid(input: Tensor) -> Tensor:
    """Compute it with a second derivative, which torch's kernel lacks."""
    if not input.is_floating_point():
        return functional.hardsigmoid(input)  # It raises.
    return functional.hardtanh(widen(input) / 6 + 0.5, 0, 1).to(input.dtype)


def _glu(input: Tensor, dim: int = -1) -> Tensor:
    value, gate = torch.unflatten(input, dim, (2, -1)).unbind(dim % input.ndim)
    return value * gate.sigmoid()


def _rrelu(input: Tensor, lower: float, upper: float, training: bool) -> Tensor:
    if lower > upper:
        raise RuntimeError(f"rrelu's lower bound, {lower}, is above its upper bound, {upper}.")
    if not training:
        return functional.leaky_relu(input, (lower + upper) / 2)
    shares = torch.rand(input.shape, dtype=input.dtype, device=input.device)
    return torch.where(input > 0, input, input * (lower + (upper - lower) * shares))


def _rrelu_is_needed(*args: Any, **kwargs: Any) -> bool:
    return is_transformed() or must_order_draws()  # Torch's draws for the negative entries only.


def _or_in_place(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Add `inplace=` as a copy. Some kernels that work in place fail in nested forward mode."""

    def either(input: Tensor, *args: Any, inplace: bool = False, **kwargs: Any) -> Tensor:
        if not inplace:
            return function(input, *args, **kwargs)
        return input.copy_(function(input.clone(), *args, **kwargs))

    return either


REPLACEMENTS: dict[Any, StandIn] = {
    functional.hardsigmoid: StandIn(_or_in_place(_hardsigmoid), is_checked=False),
    functional.rrelu: StandIn(_or_in_place(_rrelu), _rrelu_is_needed, is_checked=False),
    functional.glu: StandIn(_glu),
}
