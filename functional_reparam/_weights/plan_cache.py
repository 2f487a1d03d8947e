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

from .._base.dicts import Originals, Transforms, flatten
from .._base.protocol import Tensors
from .._base.torch_private import BUFFERS, CHILDREN, PARAMETERS, parametrize_is_caching
from .._modules.survey import Slot, holder
from .foreign.adapt import FunctionTransform, ModuleTransform
from .plan import Plan, bind
from .stacking import find_stacks

_MEMBERS = itemgetter(PARAMETERS, BUFFERS, CHILDREN)
_SHAPE, _IS_META = attrgetter("shape"), attrgetter("is_meta")
_TENSOR_TYPES = frozenset({Tensor, nn.Parameter})


def cached_plan(
    module: nn.Module, originals: Originals, transforms: Transforms, strict: bool
) -> tuple[Plan, Tensors]:
    """`bind`, with the plan from the cache where it still holds."""
    if torch.compiler.is_compiling() or not isinstance(module, nn.Module):
        return bind(module, originals, transforms, strict)
    cached = _CACHE.get(module)
    plan = None if cached is None or parametrize_is_caching() else cached.current(transforms)
    if cached is not None and plan is not None:
        tensors = flatten(originals)
        return plan, tensors if cached.fits(tensors) else plan.check(tensors, strict)
    plan, tensors = bind(module, originals, transforms, strict)
    plan.stacks = find_stacks(plan.chains)
    if _can_cache(plan, transforms):
        _CACHE[module] = CachedPlan(plan, transforms)
    return plan, tensors


def check_early(
    module: nn.Module, originals: Originals, transforms: Transforms, strict: bool
) -> None:
    """Raise as `bind` would. A change to the module since its last use is left for the call."""
    if not torch.compiler.is_compiling() and isinstance(module, nn.Module):
        cached = _CACHE.get(module)
        if cached is not None and cached.is_for(transforms) and cached.fits(flatten(originals)):
            return
    cached_plan(module, originals, transforms, strict)


def _can_cache(plan: Plan, transforms: Transforms) -> bool:
    """Not what can change unseen, and not functions, which may hold the module."""
    links = [link.transform for each in plan.chains.values() for link in each.links]
    return not (
        any(isinstance(link, (FunctionTransform, ModuleTransform)) for link in links)
        or any(isinstance(value, list) for value in transforms.values())
        or plan.survey.has_adopted
    )


def _fingerprint(modules: list[Any]) -> tuple[list[Any], ...]:
    """All that a plan depends on. The loops run in C, several times faster than a survey."""
    members = list(chain.from_iterable(map(_MEMBERS, map(vars, modules))))
    tensors = chain.from_iterable(map(dict.values, members[0::3] + members[1::3]))
    return (
        list(map(type, modules)),
        list(map(len, members)),
        list(chain.from_iterable(members)),
        list(map(id, chain.from_iterable(map(dict.values, members)))),
        [tensor.shape for tensor in tensors if tensor is not None],
    )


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
        self.modules = list(map(weakref.ref, plan.survey.modules))
        self.fingerprint = _fingerprint(plan.survey.modules)
        self.plan = _with_modules(plan, [])
        survey = self.plan.survey
        survey.slots = {name: _WeakSlot(slot, self.modules) for name, slot in survey.slots.items()}
        survey.aliases = {name: survey.slots[slot.name] for name, slot in survey.aliases.items()}
        survey.by_id = {}

    def is_for(self, transforms: Transforms) -> bool:
        same_names = isinstance(transforms, dict) and list(transforms) == self.names
        return same_names and all(map(is_, transforms.values(), self.links))

    def fits(self, tensors: Tensors) -> bool:
        """True for the usual originals, complete and real. `Plan.check` judges all others."""
        if tensors.keys() != self.plan.shapes.keys():
            return False
        values = list(map(tensors.get, self.plan.shapes))
        if not _TENSOR_TYPES.issuperset(map(type, values)) or any(map(_IS_META, values)):
            return False
        return list(map(_SHAPE, values)) == list(self.plan.shapes.values())

    def current(self, transforms: Transforms) -> Plan | None:
        if not self.is_for(transforms):
            return None
        modules: list[Any] = list(map(call, self.modules))
        if None in modules or _fingerprint(modules) != self.fingerprint:
            return None
        return _with_modules(self.plan, modules)


def _with_modules(plan: Plan, modules: list[nn.Module]) -> Plan:
    plan = copy.copy(plan)
    plan.survey = copy.copy(plan.survey)
    plan.survey.modules = modules
    return plan


_CACHE: weakref.WeakKeyDictionary[nn.Module, CachedPlan] = weakref.WeakKeyDictionary()
