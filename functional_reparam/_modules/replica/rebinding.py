"""Giving a replica its own objects, and pointing its attributes and hooks at itself."""

import copy
import functools
from collections.abc import Callable, Mapping
from types import FunctionType, MethodType
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy
from torch import Tensor

from ..._base import torch_private as private
from ..._base.objects import ATOMS, blank, fill, is_mutable, kind_of, objects_in
from ..._base.torch_private import BOOKKEEPING, HOOKS
from ..layers import is_stock
from ..survey import Survey
from .collectors import Collectors
from .owning import Owned, Place, TensorCopies, recorders
from .rebuilding import Rebinder
from .references import References

# What a replica is for. One for a "call" shares the user's recorders, and so does a "later call",
# which shares large tensors too. A "sealed" one shares nothing that can be copied, so that nobody
# sees it run. A "lasting" one is an independent ordinary module.
Purpose: TypeAlias = Literal["call", "later call", "sealed", "lasting"]
NOT_ATTRIBUTES = BOOKKEEPING | {private.RNN_WEIGHTS, private.RNN_WEIGHT_REFS, private.COMPILED_CALL}
# Backward hooks run after the call, when only the user's own objects are of any use to them.
_REBOUND_HOOKS = [key for key in HOOKS if key not in private.BACKWARD_HOOKS]


class Copy(NamedTuple):
    """A replica's stand-in for an object, and the attribute that leads to it."""

    place: Place
    old: Any
    new: Any


def rebind(
    survey: Survey, twins: list[Any], tensors: Mapping[str, Any], purpose: Purpose
) -> tuple[list[Copy], Collectors | None]:
    """Return the copies that the replica has got, and what passes its records on to the user."""
    search, lasting = Search(survey, purpose), purpose == "lasting"
    owned, references, names = search.owned, search.references, search.names
    if not (search.attributes or references.leading):
        return [], None
    stand_ins: dict[int, Any] = dict(zip(survey.index_of, twins, strict=True))
    tensor_copies = TensorCopies(survey, purpose == "later call")
    for key, old in owned.objects.items():
        if isinstance(old, Tensor):
            stand_ins[key] = tensor_copies.copy(old, owned.places[key])
        else:
            stand_ins[key] = old.copy() if type(old) is numpy.ndarray else blank(old)

    def replacement(key: int) -> object:
        value = stand_ins[key] if key in stand_ins else tensors[names[key]]
        return value if key in stand_ins or isinstance(value, Tensor) else value.read()

    rebinder = Rebinder(
        references, replacement, _deep_copier(references.tensors) if lasting else None
    )
    filled = [old for old in owned.objects.values() if is_mutable(old)]
    # Helpers come first, since a dict may hash them by their attributes.
    for old in sorted(filled, key=lambda old: kind_of(type(old)) != "helper"):
        fill(stand_ins[id(old)], old, rebinder)
    for index, attribute, value in search.attributes:
        if lasting or references.leads_back(value):
            twins[index].__dict__[attribute] = rebinder(value)
    for index, function in search.forwards if references.leading else ():
        if references.leads_back(function):
            twin = twins[index]
            twin.__dict__["forward"] = MethodType(rebinder(function), twin)
    copies = [
        Copy(place, owned.objects[key], stand_ins[key]) for key, place in owned.places.items()
    ]
    if purpose in ("lasting", "sealed") or rebinder.collectors.is_empty():
        return copies, None
    rebinder.collectors.begin(list(stand_ins.values()), [*survey.modules, *owned.objects.values()])
    return copies, rebinder.collectors


class Search:
    """The attributes of a tree that a copy cannot simply share, and where they lead."""

    def __init__(self, survey: Survey, purpose: Purpose = "call") -> None:
        modules, (places, custom) = survey.modules, survey.cached(_places)
        held = [(index, key, modules[index].__dict__[key]) for index, key in places]
        # Most are a tuple of numbers, or one of a module's empty containers of hooks.
        self.attributes = [
            (index, key, value)
            for index, key, value in held
            if (objects_in(value) if type(value) is tuple else key not in BOOKKEEPING or value)
        ]
        self.names = names = dict(zip(map(id, survey.tensors()), survey.slots, strict=True))
        hooks = [h for _, key, each in self.attributes if key in BOOKKEEPING for h in each.values()]
        kept = recorders(hooks) if purpose != "sealed" else ()
        self.owned = owned = Owned({*survey.index_of, *names, *kept}, purpose != "lasting")
        for index, key, value in self.attributes:
            if id(value) not in owned.objects:
                owned.add(value, (index, key))
        forwards = [(index, type(modules[index]).forward) for index in custom]
        self.forwards = [(index, f) for index, f in forwards if isinstance(f, FunctionType)]
        roots = owned.others + [function for _, function in self.forwards]
        targets = [*survey.index_of, *names, *owned.objects]
        self.references = References(roots, targets, takes_all=purpose == "sealed")
        for tensor in (*self.references.tensors, *owned.objects.values()):
            if isinstance(tensor, Tensor) and id(private.view_base(tensor)) in names:
                name = names[id(private.view_base(tensor))]
                raise ValueError(
                    f"{survey.title} keeps a view of {name!r}, which would hold the module's own "
                    "values and get no gradient. Take the view inside forward."
                )


def _places(survey: Survey) -> tuple[list[Place], list[int]]:
    """Return the attributes that are no atoms, and the modules that run a forward of the user's."""
    places, custom = [], []
    for index, module in enumerate(survey.modules):
        state = module.__dict__
        if not private.is_compile_wrapper(module):
            keys = [
                key for key in state if key not in NOT_ATTRIBUTES and type(state[key]) not in ATOMS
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
