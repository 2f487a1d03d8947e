"""What a stand-in is, and holding it to the contract of its operator.

Torch's own operator runs once for each kind of call, on one member. That checks the arguments, and
shows the dtypes and the order of memory that the results must have.
"""

import contextlib
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..._base import torch_private as private
from ..._base.autocast import without_autocast
from ..._base.draws import Draws
from ..._base.tensors import is_inexact, tensors_in
from ..._base.writes import written_by
from .style import is_transformed

_MOST_KINDS = 4096
_Form = tuple[torch.dtype, tuple[int, ...]]  # A dtype, and the dimensions from slowest to fastest.
_FORMS: dict[Hashable, list[_Form]] = {}


def under_any_transform(*args: Any, **kwargs: Any) -> bool:
    return is_transformed()


@dataclass(frozen=True)
class StandIn:
    """What runs in place of one of torch's functions.

    Attributes:
        plain: Takes the function's arguments.
        is_needed: Takes them too, and says whether torch's own would be wrong or missing.
        is_checked: Whether torch's own checks the arguments, and decides dtypes and strides.
        casts: Whether, under autocast, `plain` gets the tensors in the dtype of the result and runs
            without autocast. That is what autocast does to torch's own.
    """

    plain: Callable[..., Any]
    is_needed: Callable[..., bool] = under_any_transform
    is_checked: bool = True
    casts: bool = True

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not self.is_checked:
            return self.plain(*args, **kwargs)
        tensors = list(tensors_in((args, kwargs)))
        if not tensors or any(each.is_nested or each.layout != torch.strided for each in tensors):
            return func(*args, **kwargs)
        if not private.has_values(tensors[0]):
            return self.plain(*args, **kwargs)
        forms, device = _forms_of_results(func, args, kwargs), tensors[0].device.type
        if self.casts and torch.is_autocast_enabled(device):
            args, kwargs = _cast((args, kwargs), forms[0][0])
            result = without_autocast(device, lambda: self.plain(*args, **kwargs))
        else:
            result = self.plain(*args, **kwargs)
        if isinstance(result, Tensor):
            return _in_form(result, forms[0])
        return type(result)([_in_form(*pair) for pair in zip(result, forms, strict=True)])


def _cast(arguments: Any, result: torch.dtype) -> Any:
    """Cast as autocast does, which leaves double precision alone."""
    dtype = result.to_real() if result.is_complex else result
    if not dtype.is_floating_point or dtype == torch.float64:
        return arguments

    def cast(x: Tensor) -> Tensor:
        return x.to(dtype) if x.is_floating_point() and x.dtype != torch.float64 else x

    return private.pytree.tree_map_only(Tensor, cast, arguments)


def _in_form(result: Tensor, form: _Form) -> Tensor:
    dtype, order = form
    if result.dtype != dtype and is_inexact(result):
        result = result.to(dtype)
    return in_order(result, order)


def order_of(tensor: Tensor) -> tuple[int, ...]:
    """Return the dimensions by their strides, the largest first."""
    dims = range(tensor.ndim)
    if tensor.is_contiguous():
        return tuple(dims)
    return tuple(sorted(dims, key=lambda dim: -tensor.stride()[dim]))


def in_order(tensor: Tensor, order: tuple[int, ...]) -> Tensor:
    """Return a tensor whose memory has this order of dimensions."""
    if list(order) == sorted(order):
        return tensor.contiguous()
    back = sorted(range(len(order)), key=order.__getitem__)
    return tensor.permute(order).contiguous().permute(back)


def _forms_of_results(func: Any, args: Any, kwargs: dict[str, Any]) -> list[_Form]:
    device = next(tensors_in((args, kwargs))).device.type
    autocast = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
    kind = func, autocast, _describe(args), _describe(list(kwargs.items()))
    forms = _FORMS.get(kind)
    if forms is None:
        if len(_FORMS) > _MOST_KINDS:
            _FORMS.clear()
        forms = _FORMS[kind] = _run_on_one_member(func, args, kwargs)
    return forms


def _describe(value: Any) -> Hashable:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.device
    if isinstance(value, (list, tuple)):
        return tuple(map(_describe, value))
    return value if isinstance(value, Hashable) else None


@private.hidden
def _run_on_one_member(func: Any, args: Any, kwargs: dict[str, Any]) -> list[_Form]:
    written = set(map(id, written_by(func, args, kwargs)))

    def first_member(tensor: Tensor) -> Tensor:
        values = private.values_by_member(tensor)
        member = values[(0,) * (values.ndim - tensor.ndim)]
        return member.clone() if id(tensor) in written else member

    args, kwargs = private.pytree.tree_map_only(Tensor, first_member, (args, kwargs))
    draws = Draws({tensor.device for tensor in tensors_in((args, kwargs))})
    with contextlib.ExitStack() as undo:
        undo.callback(lambda: draws.only(draws.moved()).rewind())
        results = func(*args, **kwargs)
    return [(result.dtype, order_of(result)) for result in tensors_in(results)]


def require(holds: Tensor, message: str) -> None:
    """Raise for values that torch's kernel refuses, in any member."""
    if private.has_values(holds) and private.any_in_batch(~holds):
        raise RuntimeError(message)
