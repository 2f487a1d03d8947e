"""Which parameters a forward writes in place, and so must get as a copy.

Copying every parameter on every call would double a model's memory. Autograd lets code write a
parameter only through `.data`, `.detach()` or under `no_grad`, so the code is read for those
spellings. A wrong guess costs a copy; a missed write is reported after the call.
"""

import dis
import functools
import inspect
import itertools
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType
from typing import Any

from torch import nn

from . import _torch_private as private
from ._names import Survey
from ._sealed import is_stock

_EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)
_FUNCTIONS = (FunctionType, MethodType, functools.partial)
_ALL = frozenset({"parameters", "named_parameters"})


def written_parameters(survey: Survey, sealed: bool = False) -> set[str]:
    """The first names of the parameters that the module may write."""
    written: set[str] = set()
    if sealed and not any(issubclass(cls, _EMBEDDINGS) for cls in set(map(type, survey.modules))):
        return written
    for module in survey.modules:
        names = _names_written(module)
        if names:
            inside = {survey.index_of[id(child)] for child in module.modules()}
            written |= {
                slot.name
                for slot in survey.slots.values()
                for owner, kind, attribute in slot.sites.values()
                if owner in inside and kind != private.BUFFERS
                if attribute in names or not _ALL.isdisjoint(names)
            }
    return written


@private.constant_while_tracing
def written_while_tracing(module: nn.Module) -> tuple[str, ...]:
    """`written_parameters`, run outside dynamo's trace."""
    return tuple(sorted(written_parameters(Survey(module))))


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
        names |= _written_by(function)[0]
    return names


@functools.lru_cache(maxsize=1024)
def _written_by_class(cls: type) -> frozenset[str]:
    """What `forward` writes, with the methods that it mentions."""
    methods = [vars(base) for base in cls.__mro__[:-1] if not is_stock(base)]
    written: frozenset[str] = frozenset()
    pending, seen = ["forward"], {"forward"}
    while pending:
        name = pending.pop()
        for function in (scope[name] for scope in methods if name in scope):
            names, mentioned = _written_by(function)
            written |= names
            pending += mentioned - seen
            seen |= mentioned
    return written


def _written_by(function: Any) -> tuple[frozenset[str], frozenset[str]]:
    """The attribute names that a callable may write, and all that it mentions."""
    while isinstance(function, functools.partial):
        function = function.func
    function = getattr(function, "__func__", function)
    if not isinstance(function, FunctionType):
        function = getattr(type(function), "__call__", None)  # noqa: B004
        if not isinstance(function, FunctionType):
            return frozenset(), frozenset()
    decorated = function.__code__.co_name == "decorate_context"  # As by @torch.no_grad().
    code = getattr(inspect.unwrap(function), "__code__", function.__code__)
    return _read(code, decorated)


@functools.lru_cache(maxsize=4096)
def _read(code: CodeType, no_grad: bool) -> tuple[frozenset[str], frozenset[str]]:
    steps = list(_instructions(code))
    mentioned = frozenset(step.argval for step in steps if step.opcode in dis.hasname)
    if no_grad or "no_grad" in mentioned:
        return mentioned, mentioned
    names = [step.argval if step.opcode in dis.hasname else "" for step in steps]
    written = {before for before, after in itertools.pairwise(names) if _opens_a_write(after)}
    return frozenset(written - {""}) | (mentioned & _ALL if written else frozenset()), mentioned


def _opens_a_write(name: str) -> bool:
    return name in ("data", "detach") or (name.endswith("_") and not name.endswith("__"))


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    # `a.data *= b` has a COPY between the two names.
    yield from (s for s in dis.get_instructions(code) if s.opname not in ("COPY", "EXTENDED_ARG"))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)
