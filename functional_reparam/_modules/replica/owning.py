"""Which of the objects that a module holds a replica gets copies of."""

import functools
from collections.abc import Container, Iterable
from types import FunctionType, MethodType
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ..._base import torch_private as private
from ..._base.objects import data_of_helper, is_singleton, kind_of, objects_in
from ..survey import Survey
from .references import parts_of

Place: TypeAlias = tuple[int, str]  # A module's index, and the name of one of its attributes.


class Owned:
    """The containers, helpers, plain tensors and arrays under a tree's attributes.

    Args:
        known: The ids of the tree's modules and tensors, and of the user's own recorders.
        is_deep: False takes only the containers that are attributes themselves.

    Attributes:
        objects: Each by its id.
        places: By id, the first attribute that leads to each.
        others: What they hold and a replica does not own, such as functions.
    """

    def __init__(self, known: Container[int], is_deep: bool) -> None:
        self.objects: dict[int, Any] = {}
        self.places: dict[int, Place] = {}
        self.others: list[Any] = []
        self._known, self._is_deep = known, is_deep
        self._seen: set[int] = set()

    def add(self, value: Any, place: Place) -> None:
        """Take all that can be copied under one attribute."""
        if not self._is_deep:
            is_container = kind_of(type(value)) == "container"
            self.objects |= {id(value): value} if is_container else {}
            self.others += objects_in(value) if is_container else [value]
            return
        pending = [value]
        while pending:
            value = pending.pop()
            if id(value) in self._seen:
                continue
            kind = kind_of(type(value))
            if kind == "helper" and id(value) not in self._known:
                found = data_of_helper(value, self._known)
                for part in found or ():
                    self._take(part, place)
                self.others += () if found else [value]
                self._seen.add(id(value))
            else:
                self._take(value, place)
                pending += objects_in(value) if kind in ("container", "tuple") else ()

    def _take(self, value: Any, place: Place) -> None:
        key, kind = id(value), kind_of(type(value))
        self._seen.add(key)
        is_data = kind in ("container", "tensor", "array")
        if key not in self._known and (is_data or (kind == "helper" and not is_singleton(value))):
            self.objects[key] = value
            self.places.setdefault(key, place)
        elif kind != "tuple" or objects_in(value):
            self.others.append(value)


def recorders(hooks: Iterable[Any]) -> set[int]:
    """Return the ids of the helpers that hooks belong to or close over. They stay the user's."""
    found: set[int] = set()
    pending, seen = list(hooks), set()
    while pending:
        value = pending.pop()
        if id(value) not in seen:
            seen.add(id(value))
            if kind_of(type(value)) == "helper":
                found.add(id(value))
            elif isinstance(value, MethodType):
                pending.append(value.__self__)
            elif isinstance(value, FunctionType):
                pending += [part for cell in value.__closure__ or () for part in parts_of(cell)]
            elif isinstance(value, functools.partial):
                pending += [value.func, *value.args, *value.keywords.values()]
    return found


class Stale(Tensor):
    """Stands for a tensor that was computed from the module's own weights before the call."""

    message: str

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.contiguous:  # A recurrent layer lists its weights before a hook runs.
            return args[0]
        with private.plain_tensors():
            result = func(*args, **(kwargs or {}))
        is_question = func.__name__ in ("__get__", "size", "dim", "numel", "__len__", "__hash__")
        if is_question and not isinstance(result, Tensor):
            return result
        leaves = private.pytree.tree_leaves((args, kwargs))
        raise RuntimeError(next(each for each in leaves if isinstance(each, cls)).message)


class TensorCopies:
    """Makes a replica's plain tensors.

    Args:
        survey: The tree.
        shares_large: Do not copy large ones, because a call has been seen to write none.
    """

    _LARGE = 2**16

    def __init__(self, survey: Survey, shares_large: bool) -> None:
        self._survey, self._shares_large = survey, shares_large

    @functools.cached_property
    def _parameters(self) -> dict[int, str]:
        """Their names, by their memory."""
        slots = self._survey.slots.items()
        return {private.memory_of(s.tensor): n for n, s in slots if s.kind == private.PARAMETERS}

    @private.hidden
    def copy(self, tensor: Tensor, place: Place) -> Tensor:
        source = self._source_of(tensor)
        if source is not None:
            stale = tensor.detach().as_subclass(Stale)
            stale.message = (
                f"The forward reads {self._survey.paths[place[0]] + place[1]!r}, which was made "
                f"from the module's own {source!r} before this call, and so ignores the originals. "
                "Compute it inside forward, or empty that cache."
            )
            return stale
        is_shared = tensor.requires_grad or private.unwrapped(tensor) is not tensor
        if is_shared or (self._shares_large and tensor.numel() > self._LARGE):
            return tensor
        with torch.inference_mode(False):
            return tensor.clone()

    def _source_of(self, tensor: Tensor) -> str | None:
        """Return a parameter that a tensor shares memory with, or has a graph to."""
        if tensor.numel() and private.memory_of(tensor) in self._parameters:
            return self._parameters[private.memory_of(tensor)]
        pending: list[Any] = [tensor.grad_fn]
        seen = {None}
        while pending:
            node = pending.pop()
            if node not in seen:
                seen.add(node)
                pending += [child for child, _ in node.next_functions]
                memory = private.memory_of(node.variable) if hasattr(node, "variable") else None
                if memory in self._parameters:
                    return self._parameters[memory]
        return None
