"""Finding what leads back to a module tree.

A bound method, a partial, a closure or a list of layers that still pointed at the user's module
would run that module's own weights.
"""

import functools
import logging
import random
import weakref
from collections import OrderedDict, deque
from collections.abc import Iterable
from types import (
    BuiltinMethodType,
    CellType,
    FunctionType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy
import torch
from torch import Tensor

from ..._base.code import global_names
from ..._base.objects import ATOMS, data_of_helper, kind_of, objects_in, slots_of

SEQUENCES = (list, tuple, set, frozenset, deque)
GENERATORS = torch.Generator, random.Random, numpy.random.Generator, numpy.random.RandomState
_CODE = CellType, FunctionType, MethodType, functools.partial
_PLAIN = frozenset({dict, OrderedDict, set, list, tuple})
_OPAQUE = (type, ModuleType, logging.Logger, Tensor, torch.fx.Graph)
# How many objects and functions deep the search goes. Containers do not count.
_DEPTH = 6


class References:
    """The objects reachable from `roots` that lead to one of `targets`.

    With `takes_all`, every object that can be copied counts as one that does.

    Attributes:
        leading: Those objects by id.
        tensors: The other tensors that were met on the way.
    """

    def __init__(
        self, roots: Iterable[object], targets: Iterable[int], takes_all: bool = False
    ) -> None:
        self.targets, self.takes_all = set(targets), takes_all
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
                for part in parts_of(value):
                    is_empty = type(part) in _PLAIN and not (
                        part or takes_all or id(part) in self.targets
                    )
                    if type(part) not in ATOMS and not is_empty:
                        parents.setdefault(id(part), []).append(value)
                        queue.append((part, depth))
        if takes_all:
            self.leading = {key: value for key, value in seen.items() if _can_copy(value)}
        pending = [key for key in parents if self._leads_back(key)]
        while pending:
            for parent in parents.get(pending.pop(), ()):
                if id(parent) not in self.leading:
                    self.leading[id(parent)] = parent
                    pending.append(id(parent))

    def leads_back(self, value: object) -> bool:
        """Return whether `value` is a target or leads to one."""
        return self._leads_back(id(value))

    def _leads_back(self, key: int) -> bool:
        return key in self.leading or key in self.targets


def _can_copy(value: object) -> bool:
    kind = kind_of(type(value))
    if kind == "helper":
        return data_of_helper(value, ()) is not None
    return kind in ("container", "tensor", "array") or issubclass(type(value), _CODE + GENERATORS)


def parts_of(value: object) -> Iterable[object]:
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


def target_of_proxy(proxy: Any) -> object:
    """Return what a weak proxy stands for, or None if it is gone."""
    try:
        return proxy.__repr__.__self__
    except (ReferenceError, TypeError, AttributeError):
        return None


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
