"""The plain values that a module's code may branch on, which a compiled call cannot watch."""

import inspect
from collections.abc import Iterator
from types import CellType, FunctionType
from typing import Any

from torch import nn

from ..._base.objects import ATOMS
from ..._modules.layers import is_stock
from ..._modules.replica.bytecode import reading_of
from ..._modules.replica.references import parts_of


def hash_of_settings(module: nn.Module) -> int:
    """Return a hash of the plain values in the modules, their helpers, classes and globals."""
    holders: dict[int, Any] = {}
    for each in module.modules():
        classes = [cls for cls in type(each).__mro__[:-1] if not is_stock(cls)]
        for value in (each, *vars(each).values(), *classes):
            if hasattr(value, "__dict__"):
                holders[id(value)] = value
    values = [value for holder in holders.values() for value in vars(holder).values()]
    seen: set[FunctionType] = set()
    for function in [value for value in values if isinstance(value, FunctionType)]:
        values += _values_read_by(function, seen)
    return hash(repr(list(filter(_is_plain, values))))


def _values_read_by(function: FunctionType, seen: set[FunctionType]) -> Iterator[Any]:
    """Yield a function's globals and closure, with the attributes and items that it names."""
    if function in seen:
        return
    seen.add(function)
    names = reading_of(function).names
    keys = [key for key in function.__code__.co_consts if isinstance(key, str)]
    for part in parts_of(function):
        for value in parts_of(part) if isinstance(part, CellType) else [part]:
            if isinstance(value, FunctionType):
                yield from _values_read_by(value, seen)
            elif isinstance(value, dict):
                yield from map(value.get, keys)
            elif _is_plain(value):
                yield value
            else:
                yield from [inspect.getattr_static(value, name, None) for name in names]


def _is_plain(value: object) -> bool:
    if type(value) is tuple or type(value) is list:
        return set(map(type, value)) <= ATOMS
    return type(value) in ATOMS
