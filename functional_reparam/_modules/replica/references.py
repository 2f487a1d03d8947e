"""Finding what leads back to a module tree.

A bound method, a partial, a closure or a list of layers that still pointed at the user's module
would run that module's own weights.
"""

import functools
import logging
import weakref
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from types import (
    BuiltinMethodType,
    CellType,
    FunctionType,
    MethodType,
    ModuleType,
)
from typing import Any

import torch
from torch import Tensor

from ..._base.code import global_names
from ..._base.torch_private import view_base

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device})
SEQUENCES = (list, tuple, set, frozenset, deque)
_PLAIN = frozenset({dict, OrderedDict, set, list, tuple})
_OPAQUE = (type, ModuleType, logging.Logger, Tensor)
# How many objects and functions deep the search goes. Containers do not count.
_DEPTH = 6


class References:
    """The objects reachable from `roots` that lead to one of `targets`.

    Attributes:
        leading: Those objects by id.
        tensors: The other tensors that were met on the way.
    """

    def __init__(self, roots: Iterable[object], targets: Iterable[int]) -> None:
        self.targets = set(targets)
        self.leading: dict[int, object] = {}
        self.tensors: list[Tensor] = []
        seen: dict[int, object] = {}
        parents: dict[int, list[object]] = {}
        queue = deque((root, 0) for root in {id(root): root for root in roots}.values())
        while queue:
            value, depth = queue.popleft()
            if id(value) in seen or id(value) in self.targets:
                continue
            seen[id(value)] = value
            if type(value) in weakref.ProxyTypes and target_of_proxy(value) is None:
                continue
            if isinstance(value, Tensor):
                self.tensors.append(value)
            if not isinstance(value, (dict, *SEQUENCES, CellType)):
                depth += 1
            if depth <= _DEPTH:
                for part in _parts(value):
                    is_empty = type(part) in _PLAIN and not part and id(part) not in self.targets
                    if type(part) not in ATOMS and not is_empty:
                        parents.setdefault(id(part), []).append(value)
                        queue.append((part, depth))
        pending = [key for key in parents if key in self.targets]
        while pending:
            for parent in parents.get(pending.pop(), ()):
                if id(parent) not in self.leading:
                    self.leading[id(parent)] = parent
                    pending.append(id(parent))

    def leads_back(self, value: object) -> bool:
        """Return whether `value` is a target or leads to one."""
        return id(value) in self.leading or id(value) in self.targets

    def viewed_targets(self) -> Iterator[int]:
        """Return the targets of which some other tensor is a view."""
        bases = (id(view_base(tensor)) for tensor in self.tensors)
        return (base for base in bases if base in self.targets)


def _parts(value: object) -> Iterable[object]:
    if type(value) is dict or type(value) is tuple:  # The commonest, before the slower tests.
        return objects_in(value)
    if isinstance(value, weakref.ProxyTypes):
        return (target_of_proxy(value),)
    if isinstance(value, (dict, *SEQUENCES)):
        return objects_in(value)
    if isinstance(value, BuiltinMethodType):
        return (value.__self__,)
    if isinstance(value, _OPAQUE):
        return ()
    if isinstance(value, MethodType):
        return (value.__self__, value.__func__)
    if isinstance(value, functools.partial):
        return (value.func, value.args, value.keywords)
    if isinstance(value, FunctionType):
        cells = value.__closure__ or ()
        return (*cells, value.__defaults__, value.__kwdefaults__, *globals_read(value).values())
    if isinstance(value, CellType):
        try:
            return (value.cell_contents,)
        except ValueError:
            return ()
    if isinstance(value, weakref.ref):
        return (value(),)
    attributes = getattr(value, "__dict__", None)
    return (attributes if type(attributes) is dict else None, *slots_of(value).values())


def objects_in(container: Any) -> list[Any]:
    """Return a container's keys and items, or nothing if all are atoms, as in a vocabulary."""
    held = [*container, *container.values()] if isinstance(container, dict) else list(container)
    return [] if ATOMS.issuperset(map(type, held)) else held


def target_of_proxy(proxy: Any) -> object:
    """Return what a weak proxy stands for, or None if it is gone."""
    try:
        return proxy.__repr__.__self__
    except (ReferenceError, TypeError, AttributeError):
        return None


def slots_of(value: object) -> dict[str, object]:
    """Return the attributes that an object keeps in `__slots__`."""
    names = getattr(type(value), "__slots__", ())
    return {
        name: getattr(value, name) for name in names if name[:2] != "__" and hasattr(value, name)
    }


def globals_read(function: FunctionType) -> dict[str, object]:
    """Return the globals that a function reads, less other files' functions, which lead into
    libraries.
    """
    scope = function.__globals__
    read = {name: scope.get(name) for name in global_names(function.__code__)}
    return {
        name: value
        for name, value in read.items()
        if not isinstance(value, FunctionType) or value.__globals__ is scope
    }
