"""Small questions about tensors, and copies of them."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from . import torch_private as private
from .torch_private import has_values, is_differentiated


def is_inexact(tensor: Tensor) -> bool:
    """Return whether a tensor's dtype can have a gradient."""
    return tensor.is_floating_point() or tensor.is_complex()


def is_encoded(tensor: object) -> bool:
    """Return whether this is a subclass with a form of storage of its own, as torchao's tensors
    are.
    """
    if type(tensor) is Tensor or type(tensor) is nn.Parameter or not isinstance(tensor, Tensor):
        return False
    return type(tensor).dequantize is not Tensor.dequantize


def decoded(x: Any) -> Any:
    """Return an ordinary tensor for an encoded one. All else stays as it is."""
    return x.dequantize().to(x.dtype) if is_encoded(x) else x


def leaf_like(value: Tensor, old: Tensor) -> Tensor:
    """Make `value` a leaf with the `requires_grad` and Parameter-ness of `old`, without a copy."""
    requires_grad = old.requires_grad and is_inexact(value)
    if isinstance(old, nn.Parameter):
        return nn.Parameter(value.detach(), requires_grad)
    return value.detach().requires_grad_() if requires_grad else value.detach()


def has_graph(tensor: Tensor) -> bool:
    """Return whether a gradient is meant to pass through this tensor to what it was made of."""
    return is_differentiated(tensor) or (torch.is_grad_enabled() and tensor.grad_fn is not None)


def refuse_cut(tensor: Tensor, caller: str, where: str) -> None:
    """Raise where making a leaf would cut a gradient, of `torch.func` or of `backward()`."""
    refuse_differentiated(tensor, caller, where)
    if has_graph(tensor):
        raise RuntimeError(
            f"fr.{caller} works outside autograd, but {where} has a graph, so the gradient of what "
            "it was computed from would silently be lost. If that is meant, call it under "
            "torch.no_grad(). For a differentiable map, use optree.tree_map."
        )


def refuse_differentiated(tensor: Tensor, caller: str, where: str) -> None:
    """Raise where leaving autograd would turn a `torch.func` derivative into zeros."""
    if is_differentiated(tensor):
        raise RuntimeError(
            f"fr.{caller} works outside autograd, but torch.func is differentiating {where}, whose "
            "gradient would silently be zero. Call it before the transform, or use "
            "optree.tree_map for a differentiable map."
        )


def detached_copy(tensor: Tensor) -> Tensor:
    """Return a copy outside autograd with memory of its own. A matrix comes out contiguous."""
    if tensor.layout == torch.strided and tensor.ndim < 4 and not is_encoded(tensor):
        return tensor.detach().clone(memory_format=torch.contiguous_format)
    return tensor.detach().clone()


def differs(old: Tensor, new: Tensor) -> bool:
    """Return whether any entry differs, in any member of a `vmap` batch. NaN equals NaN."""
    old, new = decoded(old), decoded(new)
    if old.layout != torch.strided:
        return differs(old.to_dense(), new.to_dense())
    if not private.in_torch_func() and torch.equal(old, new):
        return False
    return private.any_in_batch(unequal(old, new))


def known_to_differ(one: Tensor, other: Tensor) -> bool:
    """Return whether two tensors of any shapes differ, and False if they cannot be read."""
    return one.shape != other.shape or (private.has_values(other) and differs(one, other))


def unequal(old: Tensor, new: Tensor) -> Tensor:
    return (old != new) & ((old == old) | (new == new))


def is_same(one: Tensor, other: Tensor) -> bool:
    """Return whether two tensors are known to hold the same values."""
    if (one.shape, one.dtype, one.device) != (other.shape, other.dtype, other.device):
        return False
    if len({Tensor if type(each) is nn.Parameter else type(each) for each in (one, other)}) > 1:
        return False
    return one is other or (has_values(one) and not differs(one, other))


def refuse_sharded(tensor: Tensor, function: str, key: str) -> None:
    """Raise for an original of which this rank holds only a part."""
    if private.is_dtensor(tensor):
        raise TypeError(
            f"originals[{key!r}] is a DTensor, but {function} needs whole tensors. Gather them on "
            "every rank, with full_tensor()."
        )


def require_plain(tensors: Mapping[str, Tensor], caller: str) -> None:
    """Raise for originals that `torch.func` is differentiating, or that are sharded."""
    for key, tensor in tensors.items():
        refuse_differentiated(tensor, caller, repr(key))
        refuse_sharded(tensor, caller, key)


def tensors_in(value: object) -> Iterator[Tensor]:
    """Yield the tensors among a call's arguments or in its output."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (Mapping, list, tuple)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        for field in dataclasses.fields(value):
            yield from tensors_in(getattr(value, field.name, None))


def widen(x: Tensor) -> Tensor:
    """Cast to at least single precision, which sums of squares and linear algebra need."""
    return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x


def squared(x: Tensor) -> Tensor:
    """Return |x|², smooth at zero also for complex numbers."""
    x = widen(x)
    return (x * x.conj()).real if x.is_complex() else x * x


def or_one(divisor: Tensor) -> Tensor:
    """Replace zeros by ones, so that zeros divide to zeros with finite derivatives."""
    return divisor + (divisor == 0)


def rounding_share(dtype: torch.dtype) -> float:
    """Return how far rounding can carry a singular value or an eigenvalue, as a share of the
    largest.
    """
    eps = torch.finfo(dtype).eps
    return eps if eps > 1e-4 else 64 * eps


def pieces(tensor: Tensor, most: int) -> Iterator[Tensor]:
    """Yield views of at most `most` entries, in row-major order. Equal shapes are cut alike."""
    if tensor.numel() <= most:
        if tensor.numel():
            yield tensor
        return
    rows = most // (tensor.numel() // len(tensor))
    for start in range(0, len(tensor), rows or 1):
        yield from pieces(tensor[start : start + rows] if rows else tensor[start], most)
