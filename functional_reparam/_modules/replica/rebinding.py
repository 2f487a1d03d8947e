"""Pointing the attributes and hooks of a replica at the replica, not at the user's module."""

import copy
import functools
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from types import FunctionType, MethodType
from typing import Any

from torch import Tensor

from ..._base import torch_private as private
from ..._base.torch_private import BOOKKEEPING, HOOKS
from ..layers import is_stock
from ..survey import Survey
from .collectors import Collectors
from .rebuilding import Rebinder, fill
from .references import ATOMS, References, objects_in

MUTABLE = (dict, OrderedDict, defaultdict, Counter, list, set, deque)
_NOT_ATTRIBUTES = BOOKKEEPING | {
    private.RNN_WEIGHTS,
    private.RNN_WEIGHT_REFS,
    private.COMPILED_CALL,
}
# Backward hooks run after the call, when only the user's own objects are of any use to them.
_REBOUND_HOOKS = [key for key in HOOKS if key not in private.BACKWARD_HOOKS]


def rebind(
    survey: Survey, twins: list[Any], tensors: Mapping[str, Any], lasting: bool
) -> Collectors | None:
    """Give the copies their own containers, and point their references at the copied tree."""
    search = Search(survey)
    if not (search.attributes or search.references.leading):
        return None
    stand_ins: dict[int, Any] = {key: copy.copy(old) for key, old in search.containers.items()}
    stand_ins.update(zip(survey.index_of, twins, strict=True))
    names = search.names

    def replacement(key: int) -> object:
        value = stand_ins[key] if key in stand_ins else tensors[names[key]]
        return value if key in stand_ins or isinstance(value, Tensor) else value.read()

    other = _deep_copier(search.references.tensors) if lasting else None
    rebinder = Rebinder(search.references, replacement, other)
    for key, old in search.containers.items():
        if objects_in(old):
            fill(stand_ins[key], old, rebinder)
    for index, attribute, value in search.attributes:
        if lasting or search.references.leads_back(value):
            twins[index].__dict__[attribute] = rebinder(value)
    for index, function in search.forwards if search.references.leading else ():
        if search.references.leads_back(function):
            twin = twins[index]
            twin.__dict__["forward"] = MethodType(rebinder(function), twin)
    if lasting or not search.references.leading:
        return None
    rebinder.collectors.begin(twins, survey.modules)
    return rebinder.collectors


class Search:
    """The attributes of a tree that a copy cannot simply share, and where they lead."""

    def __init__(self, survey: Survey) -> None:
        modules, (places, custom) = survey.modules, survey.cached(_places)
        held = [(index, key, modules[index].__dict__[key]) for index, key in places]
        # Most are a tuple of numbers, or one of a module's empty containers of hooks.
        self.attributes = [
            (index, key, value)
            for index, key, value in held
            if (objects_in(value) if type(value) is tuple else key not in BOOKKEEPING or value)
        ]
        roots = [value for _, _, value in self.attributes]
        self.containers = {id(value): value for value in roots if type(value) in MUTABLE}
        forwards = [(index, type(modules[index]).forward) for index in custom]
        self.forwards = [(index, f) for index, f in forwards if isinstance(f, FunctionType)]
        roots += [function for _, function in self.forwards]
        for container in self.containers.values():
            roots += objects_in(container)
        self.names = names = dict(zip(map(id, survey.tensors()), survey.slots, strict=True))
        self.references = References(roots, [*survey.index_of, *names, *self.containers])
        for key in self.references.viewed_targets():
            if key in names:
                raise ValueError(
                    f"{survey.title} keeps a view of {names[key]!r}, which would hold the module's "
                    "own values and get no gradient. Take the view inside forward."
                )


def _places(survey: Survey) -> tuple[list[tuple[int, str]], list[int]]:
    """Return the attributes that are no atoms, and the modules that run a forward of the user's."""
    places, custom = [], []
    for index, module in enumerate(survey.modules):
        state = module.__dict__
        if not private.is_compile_wrapper(module):
            keys = [
                key for key in state if key not in _NOT_ATTRIBUTES and type(state[key]) not in ATOMS
            ]
            if any(private.HOOKS_OF(state)):
                keys += _REBOUND_HOOKS
            places += [(index, key) for key in keys]
            if not is_stock(type(module)) and "forward" not in state:
                custom.append(index)
    return places, custom


def _deep_copier(tensors: list[Tensor]) -> Callable[[Any], Any]:
    # deepcopy refuses tensors that are not leaves, such as one that an earlier forward left behind.
    memo = {id(tensor): tensor.detach().clone() for tensor in tensors if not tensor.is_leaf}
    return functools.partial(copy.deepcopy, memo=memo)
