"""Remembering the places that a traced call has found, for later calls of its kind."""

import operator
import weakref
from collections.abc import Hashable, Mapping
from typing import Any

from torch import Tensor, nn

from ..._base.tensors import tensors_in
from ..._base.torch_private import constant_while_tracing
from ..._modules.survey import Survey
from .places import Place, Places

_MOST_KINDS = 1024  # For one module.
# What each module's last eager call knew. A survey remembers nothing while it is compiled.
_LATEST: weakref.WeakKeyDictionary[nn.Module, dict[Hashable, Places]] = weakref.WeakKeyDictionary()


def _nothing(survey: Survey) -> dict[Hashable, Places]:
    return {}


def remembered(survey: Survey) -> dict[Hashable, Places]:
    """Return the places by kind of call, for as long as the module's structure stays the same."""
    known = _LATEST[survey.modules[0]] = survey.fact(_nothing)
    if len(known) > _MOST_KINDS:
        known.clear()
    return known


def for_compiler(module: nn.Module, kind: Hashable) -> Places | None:
    """Return the places that an eager call of this kind has found, if there was one."""
    found = _as_constants(module, kind)
    return None if found is None else {key: Place(*place) for key, place in found}


@constant_while_tracing
def _as_constants(module: nn.Module, kind: Hashable) -> tuple[Any, ...] | None:
    places = _LATEST.get(module, {}).get(kind)
    return None if places is None else tuple((key, tuple(place)) for key, place in places.items())


def signature(value: Any) -> Hashable:
    """Return all that the places may depend on, of a call's arguments and options."""
    if isinstance(value, Tensor):
        return tuple([operator.index(size) for size in value.shape])  # A compiler fixes each.
    if isinstance(value, Mapping):
        return tuple([(str(key), signature(item)) for key, item in value.items()])
    if isinstance(value, (list, tuple)):
        return tuple([signature(item) for item in value])
    if value is None or isinstance(value, (bool, int, str)):
        return value
    shapes = [tuple(tensor.shape) for tensor in tensors_in(value)]
    return type(value).__name__, tuple(shapes)
