"""Finding what leads back to a module tree, and rebuilding it to lead to a copy.

A bound method, a partial, a closure or a list of layers that still pointed at the user's module
would run that module's own weights. Only what does lead back is rebuilt, so that a hook's collector
stays the user's own object.
"""

import copy
import dis
import functools
import logging
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FunctionType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import torch
from torch import Tensor

from ._torch_private import view_base

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device})
SEQUENCES = (list, tuple, set, frozenset, deque)
_OPAQUE = (type, ModuleType, logging.Logger, Tensor)
# How many objects and functions deep the search goes. Containers do not count.
_DEPTH = 6


class References:
    """The objects reachable from `roots` that lead to one of `targets`.

    Attributes:
        leading: Those objects by id.
        tensors: The other tensors that were met on the way.
    """

    def __init__(self, roots: Iterable[object], targets: Iterable[int]) -> None:
        self.targets = set(targets)
        self.leading: dict[int, object] = {}
        self.tensors: list[Tensor] = []
        seen: dict[int, object] = {}
        parents: dict[int, list[object]] = {}
        queue = deque((root, 0) for root in roots)
        while queue:
            value, depth = queue.popleft()
            if id(value) in seen or id(value) in self.targets:
                continue
            seen[id(value)] = value
            if type(value) in weakref.ProxyTypes and _behind(value) is None:
                continue
            if isinstance(value, Tensor):
                self.tensors.append(value)
            depth += not isinstance(value, (dict, *SEQUENCES, CellType))
            if depth <= _DEPTH:
                for part in _parts(value):
                    if type(part) not in ATOMS:
                        parents.setdefault(id(part), []).append(value)
                        queue.append((part, depth))
        pending = [key for key in parents if key in self.targets]
        while pending:
            for parent in parents.get(pending.pop(), ()):
                if id(parent) not in self.leading:
                    self.leading[id(parent)] = parent
                    pending.append(id(parent))

    def leads_back(self, value: object) -> bool:
        """Whether `value` is a target or leads to one."""
        return id(value) in self.leading or id(value) in self.targets

    def viewed_targets(self) -> Iterator[int]:
        """The targets of which some other tensor is a view."""
        bases = (id(view_base(tensor)) for tensor in self.tensors)
        return (base for base in bases if base in self.targets)


def _parts(value: object) -> Iterable[object]:
    if isinstance(value, weakref.ProxyTypes):
        return (_behind(value),)
    if isinstance(value, (dict, *SEQUENCES)):
        return objects_in(value)
    if isinstance(value, BuiltinMethodType):
        return (value.__self__,)
    if isinstance(value, _OPAQUE):
        return ()
    if isinstance(value, MethodType):
        return (value.__self__, value.__func__)
    if isinstance(value, functools.partial):
        return (value.func, value.args, value.keywords)
    if isinstance(value, FunctionType):
        cells = value.__closure__ or ()
        return (*cells, value.__defaults__, value.__kwdefaults__, *_globals_read(value).values())
    if isinstance(value, CellType):
        try:
            return (value.cell_contents,)
        except ValueError:
            return ()
    if isinstance(value, weakref.ref):
        return (value(),)
    attributes = getattr(value, "__dict__", None)
    return (attributes if type(attributes) is dict else None, *_slots(value).values())


def _contents(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def objects_in(container: Any) -> list[Any]:
    """A container's keys and items, or nothing if all are atoms, as in a vocabulary."""
    contents = _contents(container)
    return [] if ATOMS.issuperset(map(type, contents)) else contents


def _behind(proxy: Any) -> object:
    try:
        return proxy.__repr__.__self__
    except (ReferenceError, TypeError, AttributeError):
        return None


def _slots(value: object) -> dict[str, object]:
    names = getattr(type(value), "__slots__", ())
    return {
        name: getattr(value, name) for name in names if name[:2] != "__" and hasattr(value, name)
    }


def _globals_read(function: FunctionType) -> dict[str, object]:
    """The globals that a function reads, less other files' functions, which lead into libraries."""
    scope = function.__globals__
    read = {name: scope.get(name) for name in _global_names(function.__code__)}
    return {
        name: value
        for name, value in read.items()
        if not isinstance(value, FunctionType) or value.__globals__ is scope
    }


@functools.lru_cache(maxsize=4096)
def _global_names(code: CodeType) -> frozenset[str]:
    names = {step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"}
    inner = [_global_names(const) for const in code.co_consts if isinstance(const, CodeType)]
    return frozenset(names).union(*inner)


class Rebinder:
    """Rebuilds what leads back, with each target replaced.

    Args:
        references: What leads back.
        replacement: Gives the stand-in for a target's id.
        other: Applied to data that does not lead back. The default shares it.
    """

    def __init__(
        self,
        references: References,
        replacement: Callable[[int], object],
        other: Callable[[Any], Any] | None = None,
    ) -> None:
        self._references, self._replacement, self._other = references, replacement, other
        self._rebuilt: dict[int, Any] = {}
        self._filled: list[tuple[Any, Any, list[Any]]] = []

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
        return self._rebuilt[key]

    def _rebuild(self, value: Any) -> Any:
        # Whatever can be part of a cycle is recorded before its parts are rebuilt.
        if isinstance(value, weakref.ProxyTypes):
            return weakref.proxy(self._shared(_behind(value)))
        if isinstance(value, weakref.WeakMethod):
            return weakref.WeakMethod(self._rebuild(value()))
        if isinstance(value, weakref.ref):
            return weakref.ref(self._shared(value()))
        if isinstance(value, (tuple, frozenset)):
            return getattr(value, "_make", type(value))(map(self, value))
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
            cell.cell_contents = self._shared(value.cell_contents)
            return cell
        if isinstance(value, (dict, *SEQUENCES)):
            container = self._rebuilt[id(value)] = copy.copy(value)
            self._fill(container, value)
            return container
        return self._helper(value)

    def _fill(self, container: Any, original: Any) -> None:
        fill(container, original, self)
        self._filled.append((original, container, _contents(container)))

    def _helper(self, old: Any) -> Any:
        try:
            new = SimpleNamespace() if type(old) is SimpleNamespace else object.__new__(type(old))
        except TypeError:
            raise TypeError(
                f"The module holds a {type(old).__name__} that refers back to it and cannot be "
                "redirected, so it would run the module's own weights. Make it a method."
            ) from None
        self._rebuilt[id(old)] = new
        for name, part in _slots(old).items():
            object.__setattr__(new, name, self(part))
        if hasattr(old, "__dict__"):
            self._fill(vars(new), vars(old))
        return new

    def _function(self, old: FunctionType) -> FunctionType:
        leading = {k: v for k, v in _globals_read(old).items() if self._references.leads_back(v)}
        scope = dict(old.__globals__) if leading else old.__globals__
        cells = tuple(map(self._shared, old.__closure__ or ()))
        if id(old) in self._rebuilt:  # One of its cells holds the function itself.
            return self._rebuilt[id(old)]  # type: ignore[no-any-return]
        new = self._rebuilt[id(old)] = FunctionType(old.__code__, scope, closure=cells)
        scope.update({name: self._shared(value) for name, value in leading.items()})
        new.__defaults__ = self._shared(old.__defaults__)
        new.__kwdefaults__ = self._shared(old.__kwdefaults__)
        vars(new).update(vars(old))
        return new

    def write_back(self, originals: dict[int, object]) -> None:
        """Pass on what a call stored in a rebuilt collector. `originals` undoes `replacement`."""
        back = originals | {id(v): self._references.leading[k] for k, v in self._rebuilt.items()}
        for original, container, before in self._filled:
            if list(map(id, _contents(container))) != list(map(id, before)):
                fill(original, container, lambda item: back.get(id(item), item))


def fill(target: Any, source: Any, convert: Callable[[Any], Any]) -> None:
    """Replace the contents of a mutable container with the converted contents of another."""
    if isinstance(source, dict):
        pairs = [(convert(key), convert(item)) for key, item in source.items()]
        target.clear()
        for key, item in pairs:
            target[key] = item
    else:
        items = [convert(item) for item in source]
        target.clear()
        (target.update if isinstance(target, set) else target.extend)(items)
