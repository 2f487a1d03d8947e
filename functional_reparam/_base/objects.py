"""Copying Python's containers and plain objects, without running any of their own code."""

import enum
import io
import logging
import queue
import socket
import sys
import threading
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from types import MemberDescriptorType, SimpleNamespace
from typing import Any, Literal, TypeAlias

import numpy
import torch
from torch import Tensor, nn

from .code import cached_by_class

Kind: TypeAlias = Literal["container", "tuple", "helper", "tensor", "array", "live", "opaque"]
ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device})
_CONTAINERS = OrderedDict, defaultdict, dict, list, set, deque
# Whoever holds one of these acts on the world outside, and a copy of it would not.
_LIVE = (
    *(type(threading.Lock()), type(threading.RLock()), threading.Thread, queue.SimpleQueue),
    *(io.IOBase, socket.socket, torch.optim.Optimizer, torch.utils.data.DataLoader, torch.fx.Graph),
)
MOST_OBJECTS = 2000
_WRITTEN_IN_C = 1 << 8  # A flag of a class.


@cached_by_class
def kind_of(cls: type) -> Kind:
    """Return how to copy an instance. A helper has all its state in its attributes."""
    if issubclass(cls, Tensor):
        return "tensor" if cls is Tensor else "opaque"
    if issubclass(cls, _LIVE):
        return "live"
    if issubclass(cls, (tuple, frozenset)):
        return "tuple"
    if cls in _CONTAINERS or cls is numpy.ndarray or cls is SimpleNamespace:
        return "container" if cls in _CONTAINERS else "array" if cls is numpy.ndarray else "helper"
    is_kept = issubclass(cls, (nn.Module, logging.Logger, enum.Enum, type))
    has_instances = any(type(value) is cls for value in vars(cls).values())  # As constants.
    if is_kept or has_instances or cls.__flags__ & _WRITTEN_IN_C or hasattr(cls, "__del__"):
        return "opaque"
    if issubclass(cls, _CONTAINERS):
        return "container"
    return "helper" if cls.__new__ is object.__new__ else "opaque"


def is_mutable(value: object) -> bool:
    return kind_of(type(value)) in ("container", "helper")


def is_singleton(helper: object) -> bool:
    """Return whether an object is a global of its class's library, and so known by identity."""
    scope = getattr(sys.modules.get(type(helper).__module__), "__dict__", {})
    return any(scope.get(name) is helper for name in _instance_names(type(helper)))


@cached_by_class
def _instance_names(cls: type) -> list[str]:
    scope = getattr(sys.modules.get(cls.__module__), "__dict__", {})
    names = [name for name, value in list(scope.items()) if type(value) is cls]
    return names if cls.__module__ != "__main__" else []


@cached_by_class
def _slot_names(cls: type) -> list[str]:
    slotted = [vars(base) for base in cls.__mro__ if "__slots__" in vars(base)]
    return [
        name
        for scope in slotted
        for name, value in scope.items()
        if type(value) is MemberDescriptorType
    ]


def slots_of(value: object) -> dict[str, Any]:
    """Return the attributes that an object keeps in `__slots__`."""
    found = {}
    for name in _slot_names(type(value)):
        try:
            found[name] = object.__getattribute__(value, name)
        except AttributeError:
            continue
    return found


def dict_of(value: object) -> dict[str, Any]:
    """Return an object's own dict of attributes, or an empty one."""
    has_one = type(value).__dictoffset__ != 0
    return object.__getattribute__(value, "__dict__") if has_one else {}


def _base_of(container: object) -> Any:
    return next((base for base in _CONTAINERS if issubclass(type(container), base)), None)


def contents(value: Any) -> list[Any]:
    """Return all that a container, tuple or helper holds: keys, items and attributes."""
    cls = type(value)
    if cls is dict:
        return [*value, *value.values()]
    if cls is list or cls is tuple:
        return [*value]
    base = _base_of(value) or next((b for b in (tuple, frozenset) if issubclass(cls, b)), None)
    found = [] if base is None else [*base.__iter__(value)]
    found += dict.values(value) if issubclass(cls, dict) else ()
    for attributes in (dict_of(value), slots_of(value)):
        found += [*attributes, *attributes.values()] if attributes is not value else ()
    return found


def objects_in(value: Any) -> list[Any]:
    """Return the `contents` that are no atoms."""
    held = contents(value)
    return [] if ATOMS.issuperset(map(type, held)) else [x for x in held if type(x) not in ATOMS]


def blank(old: Any) -> Any:
    """Return an empty container or helper of the same class."""
    cls, base = type(old), _base_of(old)
    if base is None:
        return SimpleNamespace() if cls is SimpleNamespace else object.__new__(cls)
    new = base.__new__(cls)
    if base is deque:
        deque.__init__(new, (), old.maxlen)
    elif base is defaultdict:
        new.default_factory = old.default_factory
    return new


def fill(new: Any, old: Any, convert: Callable[[Any], Any]) -> None:
    """Give a `blank` the contents of `old`, with all but the atoms converted."""

    def each(value: Any) -> Any:
        return value if type(value) in ATOMS else convert(value)

    base = _base_of(old)
    if base in (dict, defaultdict):
        dict.update(new, [(each(key), each(item)) for key, item in dict.items(old)])
    elif base is OrderedDict:
        for key, item in [(each(key), each(item)) for key, item in OrderedDict.items(old)]:
            OrderedDict.__setitem__(new, key, item)
    elif base is not None:
        (set.update if base is set else base.extend)(new, map(each, base.__iter__(old)))
    attributes = dict_of(old)
    if attributes is old:  # A dict whose items are its attributes.
        object.__setattr__(new, "__dict__", new)
    elif attributes:
        dict_of(new).update({name: each(value) for name, value in attributes.items()})
    for name, value in slots_of(old).items():
        object.__setattr__(new, name, each(value))


def like_tuple(old: Any, items: list[Any]) -> Any:
    """Return a tuple or a frozenset of the same class, with these items."""
    if issubclass(type(old), frozenset):
        return frozenset.__new__(type(old), items)
    if type(old).__flags__ & _WRITTEN_IN_C or hasattr(old, "n_fields"):
        return type(old)(items)
    new = tuple.__new__(type(old), items)
    dict_of(new).update(dict_of(old))
    return new


def items_of_tuple(value: Any) -> list[Any]:
    return [*(tuple if issubclass(type(value), tuple) else frozenset).__iter__(value)]


def copy_data(value: Any, convert: Callable[[Any], Any], made: dict[int, Any]) -> Any:
    """Return a value in new containers and helpers, with `convert` applied to all else in it."""
    if type(value) in ATOMS:
        return value
    if id(value) not in made:
        kind = kind_of(type(value))
        if kind == "tuple":
            items = [copy_data(item, convert, made) for item in items_of_tuple(value)]
            made[id(value)] = like_tuple(value, items)
        elif kind == "container" or (kind == "helper" and data_of_helper(value, ()) is not None):
            made[id(value)] = blank(value)
            fill(made[id(value)], value, lambda part: copy_data(part, convert, made))
        else:
            made[id(value)] = convert(value)
    return made[id(value)]


def leaves_of(value: Any) -> list[Any]:
    """Return the objects in a value's containers and helpers, such as its tensors."""
    leaves: list[Any] = []
    pending, seen = [value], {id(value)}
    while pending and len(seen) <= MOST_OBJECTS:
        value = pending.pop()
        if kind_of(type(value)) not in ("container", "tuple", "helper"):
            leaves.append(value)
            continue
        parts = {id(part): part for part in objects_in(value) if id(part) not in seen}
        seen.update(parts)
        pending += parts.values()
    return leaves


def data_of_helper(helper: object, known: Any) -> list[Any] | None:
    """Return a helper and all objects under it whose ids are not `known`, or None to share it.

    One that holds something live is a service, such as a trainer or a writer of logs. One with very
    many objects is a store, such as a dataset.
    """
    if is_singleton(helper):
        return None
    found, seen = [helper], {id(helper)}
    for value in found:
        kind = kind_of(type(value))
        if kind == "live" or len(found) > MOST_OBJECTS:
            return None
        if kind in ("container", "tuple") or (kind == "helper" and not is_singleton(value)):
            for part in objects_in(value):
                if id(part) not in seen and id(part) not in known:
                    seen.add(id(part))
                    found.append(part)
    return found
