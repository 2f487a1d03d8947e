"""The part of rebinding that dynamo can trace. The search itself runs outside the trace."""

import functools
from collections import OrderedDict
from collections.abc import Mapping
from types import FunctionType, MethodType
from typing import Any

from torch import Tensor, nn

from ..._base import torch_private as private
from ..._base.torch_private import BOOKKEEPING, BUFFERS
from ..survey import Survey
from .bytecode import methods_named, reached_methods
from .rebinding import MUTABLE, Search
from .references import objects_in


def rebind_traced(survey: Survey, twins: list[Any], tensors: Mapping[str, Any]) -> None:
    """Do what `rebind` does, and raise for what dynamo cannot rebuild."""
    refusal, attributes = _traceable_references(survey.modules[0])
    if refusal:
        raise RuntimeError(refusal)
    stand_ins = {key: twins[index] for key, index in survey.index_of.items()}
    for name, slot in survey.slots.items():
        stand_ins[id(slot.tensor)] = tensors[name]
    copied: dict[int, Any] = {}
    for index, key, group in attributes:
        if group not in copied:
            copied[group] = _traced(survey.modules[index].__dict__[key], stand_ins)
        twins[index].__dict__[key] = copied[group]
    # Dynamo knows a function's closure and globals only if it was reached from a real class.
    for index, name in _methods_in_use(survey.modules[0]):
        method = getattr(type(survey.modules[index]), name)
        twins[index].__dict__[name] = functools.partial(method, twins[index])
    for twin in twins:
        if twin.__dict__[BUFFERS] and type(twin).register_buffer is nn.Module.register_buffer:
            twin.__dict__["register_buffer"] = _RegisterBuffer(twin)


@private.constant_while_tracing
def _methods_in_use(module: nn.Module) -> tuple[tuple[int, str], ...]:
    modules = Survey(module).modules
    names = {
        name for _, code in reached_methods(map(type, modules), ["forward"]) for name in code.names
    }
    return tuple(
        (index, name)
        for index, each in enumerate(modules)
        for name in sorted({"forward", *names} - vars(each).keys())
        if [type(method) for method in methods_named(type(each), name)[:1]] == [FunctionType]
        if name[:2] != "__"
    )


@private.constant_while_tracing
def _traceable_references(module: nn.Module) -> tuple[str, tuple[tuple[int, str, int], ...]]:
    """Return a refusal or "", and the attributes to rebuild. One object keeps one group number."""
    survey = Survey(module)
    search = Search(survey)
    references = search.references

    def is_traceable(value: object, depth: int = 0) -> bool:
        if isinstance(value, (nn.Module, Tensor)):
            return id(value) not in references.leading
        if not references.leads_back(value):
            return True
        if depth and id(value) in search.containers:
            return False
        if isinstance(value, MethodType):
            parts = [value.__self__] if not references.leads_back(value.__func__) else None
        elif type(value) is functools.partial:
            parts = [value.func, *value.args, *value.keywords.values()]
        elif type(value) in (dict, OrderedDict, list, tuple, set):
            parts = objects_in(value)
        elif type(value) in MUTABLE and not any(map(references.leads_back, objects_in(value))):
            parts = []
        else:
            parts = None
        return parts is not None and depth < 8 and all(is_traceable(p, depth + 1) for p in parts)

    groups: dict[int, int] = {}
    attributes = []
    for index, key, value in search.attributes + [(i, "forward", f) for i, f in search.forwards]:
        if "state_dict" in key and key in BOOKKEEPING:
            continue
        if not is_traceable(value):
            return (
                f"{survey.paths[index] + key!r} refers back to {survey.title} through a closure, a "
                "global or a helper object, which torch.compile cannot redirect to the derived "
                "weights. Use a bound method or a hook's own module argument, or do not compile.",
                (),
            )
        if references.leads_back(value) or isinstance(value, Tensor):
            attributes.append((index, key, groups.setdefault(id(value), len(groups))))
    return "", tuple(attributes)


def _traced(value: Any, stand_ins: dict[int, Any]) -> Any:
    if isinstance(value, (nn.Module, Tensor)):
        return stand_ins.get(id(value), value)
    if isinstance(value, MethodType) and isinstance(value.__self__, nn.Module):
        return functools.partial(value.__func__, _traced(value.__self__, stand_ins))
    if isinstance(value, functools.partial):
        func, args = _traced(value.func, stand_ins), _traced(value.args, stand_ins)
        return functools.partial(func, *args, **_traced(value.keywords, stand_ins))
    if type(value) in (dict, OrderedDict):
        pairs = [(_traced(k, stand_ins), _traced(v, stand_ins)) for k, v in value.items()]
        return type(value)(pairs)
    if type(value) in (list, tuple, set):
        return type(value)([_traced(item, stand_ins) for item in value])
    return value.copy() if type(value) in MUTABLE else value


class _RegisterBuffer:
    """Assigning to a buffer reads `register_buffer.__func__`, which dynamo fails on in a copy."""

    def __init__(self, module: nn.Module) -> None:
        self.__func__, self.module = nn.Module.register_buffer, module

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        self.__func__(self.module, *args, **kwargs)
