"""The plain values that a module's code may branch on, which a compiled call cannot watch."""

import inspect
import weakref
from collections.abc import Iterator
from types import CellType, FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn

from ..._base.objects import ATOMS
from ..._modules.replica.bytecode import methods_named, plain_function, reading_of
from ..._modules.replica.references import parts_of

_DEEPEST = 4  # Levels of containers and helper objects.
_LARGEST = 256  # In a larger container, only the plain values count, and not nested ones.
_NO_DATA = (type, FunctionType, ModuleType, nn.Module, Tensor)
_OF_EVERY_MODULE = vars(nn.Module()).keys() - {"training"}


def hash_of_settings(module: nn.Module, method: str | None) -> int:
    """Return a hash of the plain values in the modules, and in what their code reads besides."""
    modules = list(module.modules())
    held = [v for each in modules for k, v in vars(each).items() if k not in _OF_EVERY_MODULE]
    classes = list(dict.fromkeys(map(type, modules)))
    entries = ["forward", *(method or "").split(".")]
    values = held + _read_by_code(classes, entries, held)
    seen: set[int] = set()
    return hash(repr([atom for value in values for atom in _atoms_in(value, _DEEPEST, seen)]))


def _read_by_code(classes: list[type], entries: list[str], held: list[Any]) -> list[Any]:
    """Return the class attributes, globals and closures that these methods lead to."""
    names, found = set(entries), []
    pending = [each for cls in classes for name in entries for each in methods_named(cls, name)]
    pending += [value for value in held if type(value) is FunctionType]
    seen: set[FunctionType] = set()
    while pending:
        value = pending.pop()
        function = None if _is_proxy(value) else plain_function(value)
        if function is None:
            found.append(value)
        elif function not in seen:
            seen.add(function)
            mentioned = sorted(reading_of(function).names)
            pending += _outside_of(inspect.unwrap(function), mentioned)
            for name in [name for name in mentioned if name not in names]:
                pending += [each for cls in classes for each in methods_named(cls, name)]
            names.update(mentioned)
    return found


def _outside_of(function: FunctionType, names: list[str]) -> Iterator[Any]:
    """Yield a function's globals and closure. Of an object, yield the attributes that it names."""
    for part in parts_of(function):
        for value in parts_of(part) if type(part) is CellType else [part]:
            if (
                _is_proxy(value)
                or isinstance(value, FunctionType)
                or not hasattr(value, "__dict__")
            ):
                yield value
            else:
                yield from [each for each in map(vars(value).get, names) if _is_named_data(each)]


def _is_data(value: object) -> bool:
    return not (_is_proxy(value) or isinstance(value, _NO_DATA))


def _is_named_data(value: object) -> bool:
    """Return False for a library's functions too, which would lead through all of its code."""
    return _is_data(value) and not callable(value)


def _is_proxy(value: object) -> bool:
    """Return whether it is a weak proxy, which raises at any question once its object is gone."""
    return type(value) in weakref.ProxyTypes


def _atoms_in(value: Any, depth: int, seen: set[int]) -> Iterator[Any]:
    if type(value) in ATOMS:
        yield value
    elif depth and _is_data(value) and id(value) not in seen:
        seen.add(id(value))
        if isinstance(value, dict):
            parts = [*value, *value.values()]
        elif isinstance(value, (list, tuple, set, frozenset)):
            parts = list(value)
        else:
            parts = list(getattr(value, "__dict__", {}).values())
        yield len(parts)
        deeper = depth - 1 if len(parts) <= _LARGEST else 0
        for part in parts:
            yield from _atoms_in(part, deeper, seen)
