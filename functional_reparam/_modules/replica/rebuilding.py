"""Rebuilding what leads back to a module tree, so that it leads to a copy.

Only what does lead back is rebuilt, so that most collectors stay the user's own objects.
"""

import copy
import functools
import weakref
from collections.abc import Callable
from types import BuiltinMethodType, CellType, FunctionType, MethodType
from typing import Any

from torch import Tensor

from ..._base.code import assigns_globals
from ..._base.objects import blank, fill, items_of_tuple, kind_of, like_tuple
from .collectors import Collectors
from .references import GENERATORS, References, globals_read, parts_of, target_of_proxy


class Rebinder:
    """Rebuilds what leads back, with each target replaced.

    Args:
        references: What leads back.
        replacement: Gives the stand-in for a target's id.
        other: Applied to data that does not lead back. The default shares it.

    Attributes:
        collectors: The rebuilt objects in which code can store something.
    """

    def __init__(
        self,
        references: References,
        replacement: Callable[[int], object],
        other: Callable[[Any], Any] | None = None,
    ) -> None:
        self._references, self._replacement, self._other = references, replacement, other
        self._rebuilt: dict[int, Any] = {}
        self._scopes: dict[int, dict[str, Any]] = {}
        self.collectors = Collectors()

    def __call__(self, value: Any) -> Any:
        if self._other is not None and not self._references.leads_back(value):
            return self._other(value)
        return self._shared(value)

    def _shared(self, value: Any) -> Any:
        key = id(value)
        if key in self._references.targets:
            return self._replacement(key)
        if key not in self._references.leading:
            return value
        if key not in self._rebuilt:
            self._rebuilt[key] = self._rebuild(value)
            self.collectors.stands_for(self._rebuilt[key], value)
        return self._rebuilt[key]

    def _rebuild(self, value: Any) -> Any:
        # Whatever can be part of a cycle is recorded before its parts are rebuilt.
        if isinstance(value, weakref.ProxyTypes):
            return weakref.proxy(self._shared(target_of_proxy(value)))
        if isinstance(value, weakref.WeakMethod):
            return weakref.WeakMethod(self._rebuild(value()))
        if isinstance(value, weakref.ref):
            return weakref.ref(self._shared(value()))
        if isinstance(value, (tuple, frozenset)):
            return like_tuple(value, list(map(self, items_of_tuple(value))))
        if isinstance(value, MethodType):
            return MethodType(self._shared(value.__func__), self._shared(value.__self__))
        if isinstance(value, BuiltinMethodType):
            return getattr(self._shared(value.__self__), value.__name__)
        if isinstance(value, functools.partial):
            bound = type(value)(self._shared(value.func), *self(value.args), **self(value.keywords))
            vars(bound).update(vars(value))
            return bound
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, CellType):
            cell = self._rebuilt[id(value)] = CellType()
            for held in parts_of(value):  # It may be empty.
                cell.cell_contents = self._shared(held)
            return cell
        if isinstance(value, Tensor):  # Like the next two, only for a sealed copy.
            return value.detach().clone()
        if isinstance(value, GENERATORS) or kind_of(type(value)) == "array":
            return copy.deepcopy(value)
        return self._helper(value)

    def _helper(self, old: Any) -> Any:
        try:
            new = self._rebuilt[id(old)] = blank(old)
        except TypeError:
            raise TypeError(
                f"The module holds a {type(old).__name__} that refers back to it and cannot be "
                "redirected, so it would run the module's own weights. Make it a method."
            ) from None
        fill(new, old, self)
        return new

    def _function(self, old: FunctionType) -> FunctionType:
        leading = {k: v for k, v in globals_read(old).items() if self._references.leads_back(v)}
        is_apart = leading or (self._references.takes_all and assigns_globals(old.__code__))
        scope = self._scope(old.__globals__) if is_apart else old.__globals__
        cells = tuple(map(self._shared, old.__closure__ or ()))
        if id(old) in self._rebuilt:  # One of its cells holds the function itself.
            return self._rebuilt[id(old)]  # type: ignore[no-any-return]
        new = self._rebuilt[id(old)] = FunctionType(old.__code__, scope, closure=cells)
        scope.update({name: self._shared(value) for name, value in leading.items()})
        new.__defaults__ = self._shared(old.__defaults__)
        new.__kwdefaults__ = self._shared(old.__kwdefaults__)
        vars(new).update(vars(old))
        return new

    def _scope(self, old: dict[str, Any]) -> dict[str, Any]:
        if id(old) not in self._scopes:
            self._scopes[id(old)] = dict(old)
            self.collectors.stands_for(self._scopes[id(old)], old)
        return self._scopes[id(old)]


def sealed_copy(value: Any) -> Any:
    """Return a copy of a callback, say, that shares nothing which can be copied."""
    return Rebinder(References([value], (), takes_all=True), lambda key: None)(value)
