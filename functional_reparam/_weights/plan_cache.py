"""Remembering what is known of a module for as long as its structure stays the same.

Users rebuild the callable at every step, and making a plan costs as much as a small model's
forward. What is remembered holds no module, tensor, class of a module or function of the user's,
and is checked against the module anew each time.
"""

import copy
import dataclasses
import weakref
from itertools import chain
from operator import attrgetter, call, is_, itemgetter, methodcaller
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from .._base import torch_private as private
from .._base.dicts import Transforms
from .._base.objects import ATOMS
from .._base.protocol import Tensors
from .._base.torch_private import BUFFERS, CHILDREN, PARAMETERS
from .._modules.survey import Slot, tensor_dict
from .checking import have_exact_shapes
from .plan import Plan
from .stacking import find_stacks

_MEMBERS = itemgetter(PARAMETERS, BUFFERS, CHILDREN)
_VALUES = methodcaller("values")  # An offloading library puts other mappings there.
_SHAPE = attrgetter("shape")


def fits_last_plan(module: nn.Module, transforms: Transforms, tensors: Tensors) -> bool:
    """Return whether the module's last plan takes these.

    A change to it since is left for the call.
    """
    if torch.compiler.is_compiling() or not isinstance(module, nn.Module):
        return False
    known = _CACHE.get(module)
    return (
        known is not None
        and known.is_for(transforms)
        and have_exact_shapes(known.plan.shapes, tensors)
    )


def cached_plan(module: nn.Module, transforms: Transforms, stored: Tensors) -> Plan:
    """Return the plan, from the cache where it still holds."""
    if torch.compiler.is_compiling() or not isinstance(module, nn.Module):
        return Plan(module, transforms, stored)
    known = _CACHE.get(module)
    plan = None if known is None or private.parametrize_is_caching() else known.current()
    if known is not None and plan is not None and known.is_for(transforms):
        return plan
    earlier, plan = plan, Plan(module, transforms, stored)
    plan.stacks = find_stacks(plan.chains.values())
    if earlier is not None and list(earlier.survey.slots) == list(plan.survey.slots):
        plan.survey.facts = earlier.survey.facts
    else:
        known = None
    if known is None or _is_data(plan, transforms):
        _CACHE[module] = _Known(plan, transforms)
    return plan


def _is_data(plan: Plan, transforms: Transforms) -> bool:
    """Return whether the transforms can neither change unseen nor lead to a model."""
    return not plan.survey.has_adopted and all(map(_is_plain, transforms.values()))


def _is_plain(value: Any) -> bool:
    if type(value) in (tuple, dict):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    if not dataclasses.is_dataclass(value) or isinstance(value, type):
        return type(value) in ATOMS
    # A class that is defined in a function may close over a model.
    methods = [
        m for c in type(value).__mro__ if "<locals>" in c.__qualname__ for m in vars(c).values()
    ]
    codes = [method.__code__ for method in methods if isinstance(method, FunctionType)]
    closed = {name for code in codes if code.co_name[:2] != "__" for name in code.co_freevars}
    return closed <= {"__class__"} and _is_plain(getattr(value, "__dict__", None))


def _settings(links: list[Any]) -> list[Any]:
    """Return the hyperparameters of the links, which a class that is not frozen may change."""
    return [value for link in links for value in link.__dict__.values()]


def _fingerprint(modules: list[Any]) -> tuple[tuple[list[Any], ...], list[Tensor]]:
    """Return all that a plan and the facts depend on, and the tensors.

    The loops run in C, several times faster than a survey.
    """
    states: list[Any] = list(map(vars, modules))
    members = list(chain.from_iterable(map(_MEMBERS, states)))
    held = list(chain.from_iterable(map(_VALUES, filter(None, members[0::3] + members[1::3]))))
    children = chain.from_iterable(map(dict.values, filter(None, members[2::3])))
    tensors = [tensor for tensor in held if tensor is not None]
    values: Any = chain.from_iterable(map(dict.values, states))
    return (
        list(map(len, members + states)),
        list(chain.from_iterable(members + states)),
        list(map(id, chain(held, children))),
        list(map(any, map(private.HOOKS_OF, states))),
        list(map(_SHAPE, tensors)),
        [
            hash(tuple(map(type, chain(modules, values))))
        ],  # The classes themselves must not be kept.
    ), tensors


class _WeakSlot(Slot):
    __slots__ = ("_attribute", "_owner")

    def __init__(self, slot: Slot, modules: list[weakref.ref[nn.Module]]) -> None:
        self.name, self.kind, self.sites = slot.name, slot.kind, slot.sites
        index, _, self._attribute = slot.sites[slot.name]
        self._owner: Any = modules[index]

    @property
    def tensor(self) -> Tensor:  # type: ignore[override]
        return tensor_dict(self._owner(), self.kind)[self._attribute]  # type: ignore[no-any-return]


class _Known:
    """A module's survey and facts, and its last plan if the transforms are plain data."""

    def __init__(self, plan: Plan, transforms: Transforms) -> None:
        self.modules = list(map(weakref.ref, plan.survey.modules))
        self.fingerprint, tensors = _fingerprint(plan.survey.modules)
        position_of = {id(tensor): position for position, tensor in enumerate(tensors)}
        self.positions = [position_of.get(id(tensor), 0) for tensor in plan.survey.tensors()]
        self.names: list[str] | None = None
        self.plan = _with_modules(plan, [])
        survey = self.plan.survey
        survey.slots = {name: _WeakSlot(slot, self.modules) for name, slot in survey.slots.items()}
        survey.aliases = {name: survey.slots[slot.name] for name, slot in survey.aliases.items()}
        survey.by_id = {}
        if not _is_data(plan, transforms):
            self.plan.__dict__, self.positions = {"survey": survey}, []
            return
        self.names, self.links = list(transforms), list(transforms.values())
        links = (link.transform for each in plan.ordered.values() for link in each.links)
        self.distinct = list({id(link): link for link in links}.values())
        self.settings = _settings(self.distinct)

    def is_for(self, transforms: Transforms) -> bool:
        same_names = isinstance(transforms, dict) and list(transforms) == self.names
        if not (same_names and all(map(is_, transforms.values(), self.links))):
            return False
        now = _settings(self.distinct)
        return len(now) == len(self.settings) and all(map(is_, now, self.settings))

    def current(self) -> Plan | None:
        """Return the plan on the module's present tensors, or None if its structure has changed."""
        modules: list[Any] = list(map(call, self.modules))
        if None in modules:
            return None
        fingerprint, tensors = _fingerprint(modules)
        if fingerprint != self.fingerprint:
            return None
        plan = _with_modules(self.plan, modules)
        plan.survey.known_tensors = list(map(tensors.__getitem__, self.positions))
        return plan


def _with_modules(plan: Plan, modules: list[nn.Module]) -> Plan:
    plan = copy.copy(plan)
    plan.survey = copy.copy(plan.survey)
    plan.survey.modules = modules
    return plan


_CACHE: weakref.WeakKeyDictionary[nn.Module, _Known] = weakref.WeakKeyDictionary()
