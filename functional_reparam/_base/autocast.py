"""Deriving weights at their own precision inside an autocast region."""

import functools
from collections.abc import Callable, Iterable
from typing import TypeVar

import torch
from torch import Tensor

from .torch_private import is_any_autocast_on

_Result = TypeVar("_Result")


def without_autocast(device_type: str, function: Callable[[], _Result]) -> _Result:
    """Run `function` with autocast off. Autocast then casts a derived weight like any other."""
    if device_type == "meta" or not torch.is_autocast_enabled(device_type):
        return function()
    if torch.compiler.is_compiling():
        with torch.autocast(device_type, enabled=False):
            return function()
    # The second restore covers an interrupt that lands just before the first.
    try:
        try:
            torch.set_autocast_enabled(device_type, False)
            return function()
        finally:
            torch.set_autocast_enabled(device_type, True)
    finally:
        torch.set_autocast_enabled(device_type, True)


def outside_autocast(tensors: Iterable[Tensor], function: Callable[[], _Result]) -> _Result:
    """Run `function` without autocast on the devices of these tensors."""
    for kind in {tensor.device.type for tensor in tensors} if is_any_autocast_on() else ():
        function = functools.partial(without_autocast, kind, function)
    return function()
