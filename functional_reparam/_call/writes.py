"""Which parameters a forward writes in place, and so must get as a copy.

Copying every parameter on every call would double a model's memory. Autograd lets code write a
parameter only through `.data`, `.detach()` or under `no_grad`, so the code is read for those
spellings. A wrong guess costs a copy; a missed write is reported after the call.
"""

import dis
import functools
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

from torch import nn

from .._base import torch_private as private
from .._modules.layers import is_stock
from .._modules.survey import Survey

_EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)
_FUNCTIONS = (FunctionType, MethodType, functools.partial)
_ALL = frozenset({"parameters", "named_parameters"})


def written_parameters(
    survey: Survey, method: str | None = None, sealed: bool = False
) -> dict[str, list[int]]:
    """The parameters that a call may write, by first name, each with its writers' indices."""
    written: dict[str, list[int]] = {}
    classes = frozenset(map(type, survey.modules))
    if sealed and not any(issubclass(cls, _EMBEDDINGS) for cls in classes):
        return written
    elsewhere = _written_from_outside(classes, method)
    for index, module in enumerate(survey.modules):
        names = _names_written(module) | elsewhere[type(module)]
        if names:
            inside = {survey.index_of[id(child)] for child in module.modules()}
            for slot in survey.slots.values():
                if any(
                    attribute in names or not _ALL.isdisjoint(names)
                    for owner, kind, attribute in slot.sites.values()
                    if owner in inside and kind != private.BUFFERS
                ):
                    written.setdefault(slot.name, []).append(index)
    return written


@private.constant_while_tracing
def written_while_tracing(module: nn.Module, method: str | None) -> tuple[str, ...]:
    """`written_parameters`, run outside dynamo's trace."""
    return tuple(sorted(written_parameters(Survey(module), method)))


def _names_written(module: nn.Module) -> frozenset[str]:
    state = module.__dict__
    names: frozenset[str] = frozenset()
    if isinstance(module, _EMBEDDINGS) and module.max_norm is not None:
        names = frozenset({"weight"})
    if not is_stock(type(module)):
        names |= _written_by_class(type(module))  # type: ignore[arg-type]
        functions = [value for value in state.values() if isinstance(value, _FUNCTIONS)]
    else:
        functions = [state["forward"]] if "forward" in state else []
    if state[private.FORWARD_PRE_HOOKS] or state[private.FORWARD_HOOKS]:
        functions += [
            *state[private.FORWARD_PRE_HOOKS].values(),
            *state[private.FORWARD_HOOKS].values(),
        ]
    for function in functions:
        names |= _reading_of(function).written
    return names


@functools.lru_cache(maxsize=1024)
def _written_by_class(cls: type) -> frozenset[str]:
    """What `forward` writes, with the methods that it mentions."""
    return frozenset().union(*(found.written for _, found in _reached([cls], ["forward"])))


@functools.lru_cache(maxsize=256)
def _written_from_outside(classes: frozenset[type], method: str | None) -> dict[type, set[str]]:
    """What each class writes through `.data`, in any method that the call mentions.

    Other writes in these methods are reported after the call. Guessing them would copy a whole
    model for `generate`, which runs under `no_grad`.
    """
    written: dict[type, set[str]] = {cls: set() for cls in classes}
    for cls, found in _reached(classes, ["forward", *(method or "").split(".")]):
        written[cls] |= found.through_data
    return written


class _Reading(NamedTuple):
    """The attribute names in one function's code."""

    written: frozenset[str] = frozenset()
    through_data: frozenset[str] = frozenset()
    mentioned: frozenset[str] = frozenset()


def _reached(classes: Iterable[type], pending: list[str]) -> Iterator[tuple[type, _Reading]]:
    """The methods with these names, and those that they mention in turn."""
    scopes = [(c, vars(base)) for c in classes for base in c.__mro__[:-1] if not is_stock(base)]
    seen = {*pending, "__init__"}
    while pending:
        name = pending.pop()
        for cls, scope in scopes:
            if name in scope:
                found = _reading_of(scope[name])
                yield cls, found
                pending += found.mentioned - seen
                seen |= found.mentioned


def _reading_of(function: Any) -> _Reading:
    while isinstance(function, functools.partial):
        function = function.func
    function = getattr(function, "__func__", function)
    if not isinstance(function, FunctionType):
        function = getattr(type(function), "__call__", None)  # noqa: B004
        if not isinstance(function, FunctionType):
            return _Reading()
    decorated = function.__code__.co_name == "decorate_context"  # As by @torch.no_grad().
    code = getattr(inspect.unwrap(function), "__code__", function.__code__)
    return _read(code, decorated)


@functools.lru_cache(maxsize=4096)
def _read(code: CodeType, no_grad: bool) -> _Reading:
    names = [step.argval if step.opcode in dis.hasname else "" for step in _instructions(code)]
    mentioned = frozenset(names) - {""}

    def followed_by(test: Callable[[str], bool]) -> frozenset[str]:
        found = {before for before, after in itertools.pairwise(names) if test(after)}
        return frozenset(found - {""}) | (mentioned & _ALL if found else frozenset())

    written = mentioned if no_grad or "no_grad" in mentioned else followed_by(_opens_a_write)
    return _Reading(written, followed_by("data".__eq__), mentioned)


def _opens_a_write(name: str) -> bool:
    return name in ("data", "detach") or (name.endswith("_") and not name.endswith("__"))


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    # `a.data *= b` has a COPY between the two names.
    yield from (s for s in dis.get_instructions(code) if s.opname not in ("COPY", "EXTENDED_ARG"))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)
