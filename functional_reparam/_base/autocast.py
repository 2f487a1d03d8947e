"""Deriving weights at their own precision inside an autocast region."""

from collections.abc import Callable
from typing import TypeVar

import torch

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
