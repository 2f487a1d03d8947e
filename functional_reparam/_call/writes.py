"""Which parameters a forward may write in place, and so must get as a copy.

Copying every parameter on every call would double a model's memory. So the rule is: a function
that changes anything in place, and gets past autograd or calls a helper that does, gets copies of
all parameters that it names. A frozen parameter needs no way past autograd. A wrong guess costs a
copy. What the rule misses, `trial.py` sees in the first call, and a guard reports in later ones.
"""

import functools
from collections.abc import Iterator
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import torch
from torch import nn

from .._base import torch_private as private
from .._base.code import cached_by_class
from .._base.torch_private import CHILDREN, PARAMETERS
from .._modules.layers import is_stock
from .._modules.replica.bytecode import Reading, methods_named, reached_methods, reading_of
from .._modules.survey import Survey

_EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)
_FUNCTIONS = frozenset({FunctionType, MethodType, functools.partial})
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential, nn.ParameterList, nn.ParameterDict)
_ALL = frozenset({"parameters", "named_parameters"})
_ANY_CHILD = _ALL | {
    "getattr",
    "get_submodule",
    "modules",
    "named_modules",
    "children",
    "named_children",
}
_STATISTICS = frozenset(
    {"running_mean", "running_var", "num_batches_tracked", "buffers", "named_buffers"}
)


class Code(NamedTuple):
    """What the code of one module names.

    Attributes:
        written: In functions that write.
        mutated: In those that change anything in place.
        names: In any function.
    """

    written: frozenset[str] = frozenset()
    mutated: frozenset[str] = frozenset()
    names: frozenset[str] = frozenset()

    def merged(self, other: "Code") -> "Code":
        return Code(*map(frozenset.union, self, other))


class Writes(NamedTuple):
    """What a call may write.

    Attributes:
        parameters: By first name, each with the indices of its writers.
        statistics: Whether any code but their own layers names running statistics.
    """

    parameters: dict[str, list[int]]
    statistics: bool


def find_writes(
    survey: Survey, method: str | None = None, derived: Any = (), sets_mode: bool = False
) -> Writes:
    """Read the code that a call reaches. `derived` holds the names that have a chain."""
    method = f"{method or ''}.train" if sets_mode else method
    if torch.compiler.is_dynamo_compiling():  # It runs `_while_tracing` outside its trace.
        names, statistics = _while_tracing(survey.modules[0], method, tuple(derived))
        return Writes({name: [] for name in names}, statistics)
    written: dict[str, list[int]] = {name: [] for name in sorted(survey.cached(seen_writes))}
    suspects, statistics = survey.cached(_suspects, method)
    for index, code in suspects:
        code = _with_instance(code, survey.modules[index])
        statistics = statistics or not _STATISTICS.isdisjoint(code.names)
        if code.mutated:
            for name in dict.fromkeys(_named(survey, index, code, derived)):
                written.setdefault(name, []).append(index)
    return Writes(written, statistics)


def seen_writes(survey: Survey) -> set[str]:
    """Return the parameters that a first call was seen to write. The survey caches this set."""
    return set()


@private.constant_while_tracing
def _while_tracing(module: nn.Module, method: str | None, derived: Any) -> tuple[Any, bool]:
    found = find_writes(Survey(module), method, derived)
    return tuple(sorted(found.parameters)), found.statistics


@private.constant_while_tracing
def mutated_names(module: nn.Module) -> tuple[str, ...]:
    """Return all names in those functions of a tree that change something in place."""
    survey = Survey(module)
    codes = [_with_instance(code, survey.modules[i]) for i, code in _suspects(survey, None)[0]]
    return tuple(sorted({name for code in codes for name in code.mutated}))


def _named(survey: Survey, index: int, code: Code, derived: Any) -> Iterator[str]:
    """Yield the parameters that the code of one module can reach by the names that it uses."""
    is_all, any_child = not _ALL.isdisjoint(code.written), not _ANY_CHILD.isdisjoint(code.names)
    pending, seen = [(survey.modules[index], False)], {index}
    while pending:
        module, is_named_list = pending.pop()
        path, state = survey.paths[survey.index_of[id(module)]], module.__dict__
        attributes = [
            *state[PARAMETERS],
            *(code.written & state.keys() if survey.has_adopted else ()),
        ]
        for attribute in attributes:
            slot = survey.aliases.get(path + attribute)
            if slot is not None and (
                is_all
                or is_named_list
                or attribute in code.written
                or (attribute in code.mutated and not slot.learns and slot.name not in derived)
            ):
                yield slot.name
        for name, child in state[CHILDREN].items():
            is_reached = any_child or name in code.names or isinstance(module, _CONTAINERS)
            if is_reached and child is not None and survey.index_of[id(child)] not in seen:
                seen.add(survey.index_of[id(child)])
                pending.append((child, name in code.written and isinstance(child, _CONTAINERS[3:])))


def _with_instance(code: Code, module: nn.Module) -> Code:
    """Add the hooks, the functions that are attributes, and what torch's own layers write."""
    state = module.__dict__
    functions = []
    if state[private.FORWARD_PRE_HOOKS] or state[private.FORWARD_HOOKS]:
        functions += [
            *state[private.FORWARD_PRE_HOOKS].values(),
            *state[private.FORWARD_HOOKS].values(),
        ]
    if "forward" in state or (code.names and not _FUNCTIONS.isdisjoint(map(type, state.values()))):
        functions += [value for value in state.values() if type(value) in _FUNCTIONS]
    if state.get("max_norm") is not None and isinstance(module, _EMBEDDINGS):
        code = code.merged(Code(*[frozenset({"weight"})] * 3))
    for function in functions:
        code = code.merged(_code_of(reading_of(function), type(module)))
    return code


def _suspects(survey: Survey, method: str | None) -> tuple[list[tuple[int, Code]], bool]:
    """Return the modules that may write, with their code, and whether any names statistics."""
    by_class, statistics = _of_classes(set(map(type, survey.modules)), method)
    suspects = [
        (index, by_class[type(module)])
        for index, module in enumerate(survey.modules)
        if by_class[type(module)].mutated
        or isinstance(module, _EMBEDDINGS)
        or any(private.HOOKS_OF(vars(module)))
        or any(map(callable, vars(module).values()))
    ]
    return suspects, statistics or any(_STATISTICS & code.names for code in by_class.values())


def _of_classes(classes: set[type], method: str | None) -> tuple[dict[type, Code], bool]:
    """Return each class's `forward` with the methods that it mentions, and those that others call.

    In the latter only writes through `.data` count, as the others are reported after the call.
    Guessing them would copy a whole model for `generate`, which runs under `no_grad`.
    """
    found = {cls: Code() if is_stock(cls) else _of_forward(cls) for cls in classes}
    statistics = False
    for cls, reading in reached_methods(classes, ["forward", *(method or "").split(".")]):
        statistics = statistics or not _STATISTICS.isdisjoint(reading.names)
        if reading.writes and "data" in reading.names:
            found[cls] = found[cls].merged(Code(*[reading.names] * 3))
    return found, statistics


@cached_by_class
def _of_forward(cls: type) -> Code:
    codes = [_code_of(reading, cls) for _, reading in reached_methods([cls], ["forward"])]
    return functools.reduce(Code.merged, codes, Code(names=frozenset({"forward"})))


def _code_of(reading: Reading, cls: type) -> Code:
    methods = [
        method for name in reading.names - {"forward"} for method in methods_named(cls, name)
    ]
    helpers = [reading_of(helper) for helper in (*reading.helpers, *methods)]
    writes = reading.writes or any(helper.writes for helper in helpers)
    mutates = writes or reading.mutates or any(helper.mutates for helper in helpers)
    # A helper that is handed the module names its parameters itself.
    outside = [helper for helper in helpers[: len(reading.helpers)] if helper.mutates]
    names = reading.names.union(*(helper.names for helper in outside))
    return Code(names if writes else frozenset(), names if mutates else frozenset(), names)
