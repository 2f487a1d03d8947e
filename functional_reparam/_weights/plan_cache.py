"""Reusing a module's last plan for as long as its structure and the transforms stay the same.

Users rebuild the callable at every step, and making a plan costs as much as a small model's
forward. What is remembered holds no module and no tensor, and is checked against the module anew
each time.
"""

import copy
import weakref
from itertools import chain
from operator import attrgetter, call, is_, itemgetter
from typing import Any

import torch
from torch import Tensor, nn

from .._base.dicts import Transforms
from .._base.protocol import Tensors
from .._base.torch_private import BUFFERS, CHILDREN, PARAMETERS, parametrize_is_caching
from .._modules.survey import Slot, holder
from .checking import plainly_fit
from .plan import Plan
from .stacking import find_stacks

_MEMBERS = itemgetter(PARAMETERS, BUFFERS, CHILDREN)
_SHAPE = attrgetter("shape")


def surely_fits(module: nn.Module, transforms: Transforms, tensors: Tensors) -> bool:
    """Whether the module's last plan takes these. A change to it since is left for the call."""
    if torch.compiler.is_compiling() or not isinstance(module, nn.Module):
        return False
    cached = _CACHE.get(module)
    return (
        cached is not None
        and cached.is_for(transforms)
        and plainly_fit(cached.plan.shapes, tensors)
    )


def cached_plan(module: nn.Module, transforms: Transforms, stored: Tensors) -> Plan:
    """The plan, from the cache where it still holds."""
    if torch.compiler.is_compiling() or not isinstance(module, nn.Module):
        return Plan(module, transforms, stored)
    cached = _CACHE.get(module)
    is_known = cached is not None and cached.is_for(transforms) and not parametrize_is_caching()
    if cached is not None and is_known and (plan := cached.current()) is not None:
        return plan
    plan = Plan(module, transforms, stored)
    plan.stacks = find_stacks(plan.chains)
    if _can_cache(plan, transforms):
        _CACHE[module] = CachedPlan(plan, transforms)
    return plan


def _can_cache(plan: Plan, transforms: Transforms) -> bool:
    return not (
        any(link.transform._holds_code for each in plan.ordered.values() for link in each.links)
        or any(isinstance(value, list) for value in transforms.values())
        or plan.survey.has_adopted
    )


def _settings(links: list[Any]) -> list[Any]:
    """The hyperparameters of the links, which a class that is not frozen may change."""
    return [value for link in links for value in link.__dict__.values()]


def _fingerprint(modules: list[Any]) -> tuple[tuple[list[Any], ...], list[Tensor]]:
    """All that a plan depends on, and the tensors.

    The loops run in C, several times faster than a survey.
    """
    members = list(chain.from_iterable(map(_MEMBERS, map(vars, modules))))
    held = chain.from_iterable(map(dict.values, members[0::3] + members[1::3]))
    tensors = [tensor for tensor in held if tensor is not None]
    return (
        list(map(type, modules)),
        list(map(len, members)),
        list(chain.from_iterable(members)),
        list(map(id, chain.from_iterable(map(dict.values, members)))),
        list(map(_SHAPE, tensors)),
    ), tensors


class _WeakSlot(Slot):
    __slots__ = ("_attribute", "_owner")

    def __init__(self, slot: Slot, modules: list[weakref.ref[nn.Module]]) -> None:
        self.name, self.kind, self.sites = slot.name, slot.kind, slot.sites
        index, _, self._attribute = slot.sites[slot.name]
        self._owner: Any = modules[index]

    @property
    def tensor(self) -> Tensor:  # type: ignore[override]
        return holder(self._owner(), self.kind)[self._attribute]  # type: ignore[no-any-return]


class CachedPlan:
    def __init__(self, plan: Plan, transforms: Transforms) -> None:
        self.names, self.links = list(transforms), list(transforms.values())
        links = (link.transform for each in plan.ordered.values() for link in each.links)
        self.distinct = list({id(link): link for link in links}.values())
        self.settings = _settings(self.distinct)
        self.modules = list(map(weakref.ref, plan.survey.modules))
        self.fingerprint, tensors = _fingerprint(plan.survey.modules)
        position_of = {id(tensor): position for position, tensor in enumerate(tensors)}
        self.positions = [position_of[id(tensor)] for tensor in plan.survey.tensors()]
        self.plan = _with_modules(plan, [])
        survey = self.plan.survey
        survey.slots = {name: _WeakSlot(slot, self.modules) for name, slot in survey.slots.items()}
        survey.aliases = {name: survey.slots[slot.name] for name, slot in survey.aliases.items()}
        survey.by_id = {}

    def is_for(self, transforms: Transforms) -> bool:
        same_names = isinstance(transforms, dict) and list(transforms) == self.names
        if not (same_names and all(map(is_, transforms.values(), self.links))):
            return False
        now = _settings(self.distinct)
        return len(now) == len(self.settings) and all(map(is_, now, self.settings))

    def current(self) -> Plan | None:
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


_CACHE: weakref.WeakKeyDictionary[nn.Module, CachedPlan] = weakref.WeakKeyDictionary()
