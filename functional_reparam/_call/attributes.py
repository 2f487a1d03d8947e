"""What a forward stores in plain attributes, which go with its replica."""

from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate, chain, pairwise
from operator import is_
from typing import Any

import numpy
import torch
from torch import Tensor

from .._base import torch_private as private
from .._base.objects import contents, leaves_of
from .._base.tensors import is_same, tensors_in
from .._base.torch_private import CHILDREN, PARAMETERS
from .._modules.layers import is_stock
from .._modules.replica.owning import Place
from .._modules.replica.rebinding import NOT_ATTRIBUTES, Copy
from .._modules.survey import Survey
from .comparing import is_alike

_ABSENT = object()
_MEMBERS = PARAMETERS, CHILDREN
_IGNORED = NOT_ATTRIBUTES - {"training"}


class Attributes:
    """The attributes of a replica's modules before the call, and what its objects then hold."""

    def __init__(self, survey: Survey, twins: list[Any], copies: list[Copy]) -> None:
        self.survey, self.twins = survey, twins
        self._custom = survey.cached(custom_modules)
        self._states: list[Any] = list(map(vars, twins))
        self._states += [self._states[i][kind] for i in self._custom for kind in _MEMBERS]
        # In flat lists, since a copy of each dict would keep the garbage collector busy.
        self._sizes, self._values = list(map(len, self._states)), list(self._all(dict.values))
        self._keys = list(self._all(dict.keys))
        self._copies = [
            (each, _record_of(each.new)) for each in copies if each.place[1] not in _IGNORED
        ]

    def _all(self, view: Callable[[Any], Iterable[Any]]) -> Iterable[Any]:
        return chain.from_iterable(map(view, self._states))

    def touched(self) -> list[Place]:
        """Return the attributes that hold another object than before, at any depth."""
        found = [each.place for each, record in self._copies if _has_moved(each, record)]
        has_same_sizes = list(map(len, self._states)) == self._sizes
        if not (has_same_sizes and all(map(is_, self._all(dict.values), self._values))):
            found += self._assigned()
        return list(dict.fromkeys(found))

    def _assigned(self) -> Iterator[Place]:
        indices = [*range(len(self.twins)), *[i for i in self._custom for _ in _MEMBERS]]
        spans = pairwise(accumulate(self._sizes, initial=0))
        for index, now, (start, end) in zip(indices, self._states, spans, strict=True):
            values = self._values[start:end]
            if len(now) != len(values) or not all(map(is_, dict.values(now), values)):
                old = dict(zip(self._keys[start:end], values, strict=True))
                for key in [*old, *now]:
                    is_new = dict.get(now, key, _ABSENT) is not old.get(key, _ABSENT)
                    if is_new and self._is_attribute(index, key):
                        yield index, key

    def _is_attribute(self, index: int, key: str) -> bool:
        """Return False for torch's bookkeeping and ours, and for what the originals hold."""
        is_our_share = key == "momentum" and getattr(self.survey.modules[index], key, 0) is None
        is_original = self.survey.paths[index] + key in self.survey.aliases
        return not (is_our_share or is_original or key in _IGNORED)

    def has_changed(self, place: Place) -> bool:
        """Return whether a touched attribute differs from the module's own in value too."""
        return not is_alike(value_at(self.survey.modules, place), value_at(self.twins, place))

    def has_written_a_tensor(self) -> bool:
        """Return whether a plain tensor was written in place. Raise if it was the module's own."""
        tensors = [pair for pair in self._copies if isinstance(pair[0].new, Tensor)]
        written = [each for each, record in tensors if _has_moved(each, record)]
        for each in written:
            if each.new is each.old:
                raise RuntimeError(
                    f"The forward wrote into the module's own {self.name(each.place)!r}, which no "
                    "earlier call did. Make it a buffer."
                )
        return bool(written)

    def name(self, place: Place) -> str:
        return self.survey.paths[place[0]] + place[1]

    def stored_terms(self, places: list[Place]) -> dict[Place, set[Any]]:
        """Return the autograd nodes of the numbers that these attributes hold."""
        terms = {}
        for place in places if torch.is_grad_enabled() else ():
            value = value_at(self.twins, place)
            numbers = [x for x in leaves_of(value) if isinstance(x, Tensor) and not x.ndim]
            one_for_each_sample = [x for x in tensors_in(value) if x.ndim == 1]
            if nodes := _nodes_of(numbers + one_for_each_sample):
                terms[place] = nodes
        return terms

    def refuse_lost_terms(self, terms: dict[Place, set[Any]], output: object) -> None:
        """Raise for a number with a gradient that the output does not use."""
        graph = _nodes_of(x for x in leaves_of(output) if isinstance(x, Tensor)) if terms else set()
        pending = list(graph)
        while pending:
            found = {child for child, _ in pending.pop().next_functions} - graph - {None}
            graph |= found
            pending += found
        for place, nodes in terms.items():
            if not nodes <= graph:
                name = self.name(place)
                raise RuntimeError(
                    f"The forward leaves a loss term in {name!r}, but fr.reparametrize does not "
                    "change the module, so nothing could read it. Return it from forward, or use "
                    f"fr.as_module. If it is only a record, pass discard={name!r}."
                )


def custom_modules(survey: Survey) -> list[int]:
    """Return the modules that are not of one of torch's own classes."""
    return [index for index, module in enumerate(survey.modules) if not is_stock(type(module))]


def value_at(modules: list[Any], place: Place) -> Any:
    state, key = vars(modules[place[0]]), place[1]
    held = next((each for each in (state, state[PARAMETERS], state[CHILDREN]) if key in each), None)
    return getattr(type(modules[place[0]]), key, _ABSENT) if held is None else dict.get(held, key)


def _record_of(copy: Any) -> Any:
    if isinstance(copy, Tensor):
        return private.run_without_function_modes(private.version, copy)
    return None if type(copy) is numpy.ndarray else contents(copy)


def _has_moved(copy: Copy, record: Any) -> bool:
    if isinstance(copy.new, Tensor):
        return _is_written(copy.old, copy.new, record)
    if record is None:
        return not is_alike(copy.old, copy.new)
    now = contents(copy.new)
    return len(now) != len(record) or not all(map(is_, now, record))


@private.hidden
def _is_written(old: Tensor, new: Tensor, version: int) -> bool:
    """Compare values too where that is no wait, since a write through `.data` moves no counter."""
    if private.version(new) != version:
        return True
    can_compare = new is not old and type(new) is Tensor and new.is_cpu and private.has_values(new)
    return can_compare and not is_same(old, new)


def _nodes_of(tensors: Iterable[Tensor]) -> set[Any]:
    with private.without_function_modes():
        layers = [layer for tensor in tensors for layer in private.wrappers(tensor)]
        return {layer.grad_fn for layer in layers} - {None}
