"""What a function's bytecode says about the attributes that it reads and writes."""

import dis
import functools
import inspect
from collections.abc import Iterable, Iterator
from itertools import pairwise
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from ..layers import is_stock

METADATA = ("dtype", "device", "shape", "size", "ndim", "dim", "numel", "requires_grad")
_PAST_AUTOGRAD = frozenset({"data", "detach", "init"})
_NO_GRAD = frozenset({"no_grad", "inference_mode", "set_grad_enabled"})
_NOISE = ("COPY", "EXTENDED_ARG", "PUSH_NULL", "PRECALL", "TO_BOOL", "NOT_TAKEN")


class Reading(NamedTuple):
    """One function.

    Attributes:
        names: The attributes and globals that it mentions, unless only to ask a shape or dtype.
        mutates: Whether it has any in-place operation.
        writes: Whether it has one, and gets past autograd with `.data`, `.detach()` or `no_grad`.
        helpers: The functions that it names, in its own file or another, other than torch's.
    """

    names: frozenset[str] = frozenset()
    mutates: bool = False
    writes: bool = False
    helpers: tuple[FunctionType, ...] = ()


def plain_function(function: Any) -> FunctionType | None:
    """Return the Python function behind a method, a partial, a property or a callable object."""
    while isinstance(function, functools.partial):
        function = function.func
    function = getattr(function, "__func__", getattr(function, "fget", function))
    if not isinstance(function, FunctionType):
        function = getattr(type(function), "__call__", None)  # noqa: B004
    return function if isinstance(function, FunctionType) else None


def reading_of(function: Any) -> Reading:
    outer = plain_function(function)
    if outer is None:
        return Reading()
    inner = plain_function(inspect.unwrap(outer)) or outer
    found = _read(inner.__code__, outer.__code__.co_name == "decorate_context")  # @no_grad()
    named = [inner.__globals__.get(name) for name in found.names]
    files = [vars(each) for each in named if isinstance(each, ModuleType)]
    named += [file.get(name) for file in files for name in found.names]
    helpers = [f for f in named if isinstance(f, FunctionType)]
    return found._replace(helpers=tuple(f for f in helpers if not _is_torch(f)))


def _is_torch(function: FunctionType) -> bool:
    return (function.__module__ or "").partition(".")[0] == "torch"


def methods_named(cls: type, name: str) -> list[Any]:
    """Return what a class and its bases, other than torch's, define under a name."""
    return [vars(b)[name] for b in cls.__mro__[:-1] if name in vars(b) and not is_stock(b)]


def reached_methods(classes: Iterable[type], entries: list[str]) -> Iterator[tuple[type, Reading]]:
    """Yield the methods with these names, and those that they mention in turn."""
    scopes = [(c, vars(base)) for c in classes for base in c.__mro__[:-1] if not is_stock(base)]
    pending, seen = list(entries), {*entries, "__init__"}
    while pending:
        name = pending.pop()
        for cls, scope in scopes:
            if name in scope:
                found = reading_of(scope[name])
                yield cls, found
                pending += found.names - seen
                seen |= found.names


def names_in_use(classes: Iterable[type], method: str | None = None) -> set[str]:
    """Return what `forward` and `method` mention, with the methods that they lead to."""
    readings = reached_methods(classes, ["forward", *(method or "").split(".")])
    return {name for _, reading in readings for name in reading.names}


@functools.lru_cache(maxsize=4096)
def _read(code: CodeType, no_grad: bool) -> Reading:
    names: set[str] = set()
    mutates = mutates_in_with = False
    for each in with_inner(code):
        steps = steps_of(each)
        blocks = [e for e in dis.Bytecode(each).exception_entries if e.lasti]  # type: ignore[attr-defined]
        for step, after in pairwise([*steps, steps[-1]]):
            if step.opcode in dis.hasname and after.argval not in METADATA:
                names.add(step.argval)
            if _mutates(step):
                mutates = True
                mutates_in_with |= any(e.start <= step.offset < e.end for e in blocks)
        mutates |= any(type(const) is tuple and "out" in const for const in each.co_consts)
    is_past = no_grad or bool(names & _PAST_AUTOGRAD)
    writes = (mutates and is_past) or (mutates_in_with and bool(names & _NO_GRAD))
    return Reading(frozenset(names), mutates, writes)


def _mutates(step: dis.Instruction) -> bool:
    if step.opname in ("STORE_SUBSCR", "STORE_SLICE"):
        return True
    if step.opname == "BINARY_OP":
        return step.argrepr.endswith("=")
    if step.opname == "STORE_ATTR":
        return bool(step.argval == "data")
    name = step.argval if step.opcode in dis.hasname else ""
    return name.endswith("_") and not name.endswith("__") and name != "requires_grad_"


def steps_of(code: CodeType) -> list[dis.Instruction]:
    """Return the instructions that say something. Python's versions differ in the others."""
    return [step for step in dis.get_instructions(code) if step.opname not in _NOISE]


def with_inner(code: CodeType) -> Iterator[CodeType]:
    """Yield this code, and that of the functions and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from with_inner(constant)
