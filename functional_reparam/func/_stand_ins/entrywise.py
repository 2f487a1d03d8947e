"""Activations, dropout and two accessors of autograd, with the signatures of torch's own."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..._base import torch_private as private


def _hardsigmoid(input: Tensor) -> Tensor:
    """Compute it with a second derivative, which torch's kernel lacks."""
    return functional.hardtanh(input / 6 + 0.5, 0, 1)


def _glu(input: Tensor, dim: int = -1) -> Tensor:
    value, gate = torch.unflatten(input, dim, (2, -1)).unbind(dim % input.ndim)
    return value * gate.sigmoid()


def _rrelu(input: Tensor, lower: float, upper: float, training: bool) -> Tensor:
    if not training:
        return functional.leaky_relu(input, (lower + upper) / 2)
    return torch.where(input > 0, input, input * (lower + (upper - lower) * torch.rand_like(input)))


def _or_in_place(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Add `inplace=` as a copy. Some kernels that work in place fail in nested forward mode."""

    def either(input: Tensor, *args: Any, inplace: bool = False, **kwargs: Any) -> Tensor:
        if not inplace:
            return function(input, *args, **kwargs)
        return input.copy_(function(input.clone(), *args, **kwargs))

    return either


def _dropout(fused: Callable[..., Tensor], input: Tensor, **kwargs: Any) -> Tensor:
    """Draw in row-major order as under `torch.func`, so that a recomputation there agrees."""
    if not kwargs["training"] or private.in_torch_func() or input.is_contiguous():
        return fused(input, **kwargs)
    output = fused(input.contiguous(), **kwargs | {"inplace": False})
    return input.copy_(output) if kwargs["inplace"] else output


def _requires_grad(tensor: Tensor, requires_grad: bool = True) -> Tensor:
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


REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    functional.hardsigmoid: _or_in_place(_hardsigmoid),
    functional.rrelu: _or_in_place(_rrelu),
    functional.glu: _glu,
    Tensor.requires_grad_: _requires_grad,
    Tensor.data.__get__: _data,  # type: ignore[attr-defined]
    **{f: functools.partial(_dropout, f) for f in (functional.dropout, functional.alpha_dropout)},
}
