"""Remembering the places that traced calls have found, since tracing is slow."""

import operator
import weakref
from collections.abc import Hashable, Mapping
from typing import Any

from torch import Tensor, nn

from ..._base.tensors import tensors_in
from ..._base.torch_private import constant_while_tracing
from ..._modules.survey import Survey
from .places import Place, Places
from .settings import hash_of_settings

_MOST_KINDS, _MOST_PLACES = 1024, 200_000  # For one module.
_MOST_CREDIT = 4


class Memory:
    """What is known of a module's calls, for as long as its structure stays the same.

    Attributes:
        places: By the hash of the route up to a layer, the place of the rows in its input.
        ends: The hash of each whole route that was traced.
    """

    def __init__(self) -> None:
        self.places: dict[int, Place] = {}
        self.ends: set[int] = set()
        self._credit: dict[Hashable, int] = {}
        # By kind of call and the module's settings. None where two traces disagree.
        self._for_compiler: dict[Hashable, Places | None] = {}

    def expects_known_route(self, kind: Hashable) -> bool:
        """Return whether to try a call without tracing. If the route is new, it runs twice."""
        return self._credit.get(kind, 0) > 0

    def count_route(self, kind: Hashable, was_known: bool) -> None:
        """Note whether a call has kept to a known route."""
        credit = self._credit.get(kind, 0) + (1 if was_known else -1)
        self._credit[kind] = min(max(credit, 0), _MOST_CREDIT)

    def distrust(self, kind: Hashable) -> None:
        """Have the next call of this kind traced."""
        self._credit[kind] = 0

    def add_route(self, kind: Hashable, places: dict[int, Place], end: int) -> None:
        """Keep what a traced call has found."""
        if len(self._credit) > _MOST_KINDS or len(self.places) > _MOST_PLACES:
            for known in (self.places, self.ends, self._credit):
                known.clear()
        self.places.update(places)
        self.ends.add(end)
        self._credit.setdefault(kind, 2)

    def add_for_compiler(self, key: Hashable, places: Places | None) -> None:
        """Keep places by the shapes of the layers' inputs, which is all that a graph can use."""
        if len(self._for_compiler) > _MOST_KINDS:
            self._for_compiler.clear()
        known = self._for_compiler.get(key, {})
        if known is None or places is None or any(known.get(k, p) != p for k, p in places.items()):
            self._for_compiler[key] = None
        else:
            self._for_compiler[key] = known | places

    def for_compiler(self, key: Hashable) -> Places | None:
        """Return those places. If there are none, have the next eager calls traced."""
        places = self._for_compiler.get(key)
        if places is None:
            self._credit.clear()
        return places


# What each module's last eager call knew. A survey remembers nothing while it is compiled.
_LATEST: weakref.WeakKeyDictionary[nn.Module, Memory] = weakref.WeakKeyDictionary()


def _new_memory(survey: Survey) -> Memory:
    return Memory()


def memory_for(survey: Survey) -> Memory:
    memory = _LATEST[survey.modules[0]] = survey.cached(_new_memory)
    return memory


def places_for_compiler(module: nn.Module, method: str | None, kind: Hashable) -> Places | None:
    """Return the places that an eager call of this kind has found, if there was one."""
    found = _as_constants(module, method, kind)
    return None if found is None else {key: Place(*place) for key, place in found}


@constant_while_tracing
def _as_constants(module: nn.Module, method: str | None, kind: Hashable) -> tuple[Any, ...] | None:
    memory = _LATEST.get(module)
    key = kind, hash_of_settings(module, method)
    places = None if memory is None else memory.for_compiler(key)
    return None if places is None else tuple((key, tuple(place)) for key, place in places.items())


def signature(value: Any) -> Hashable:
    """Return the shapes and plain values in a call's arguments and options."""
    if isinstance(value, Tensor):
        return tuple([operator.index(size) for size in value.shape])  # A compiler fixes each.
    if isinstance(value, Mapping):
        return tuple([(str(key), signature(item)) for key, item in value.items()])
    if isinstance(value, (list, tuple)):
        return tuple([signature(item) for item in value])
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    shapes = [tuple(tensor.shape) for tensor in tensors_in(value)]
    return type(value).__name__, tuple(shapes)
