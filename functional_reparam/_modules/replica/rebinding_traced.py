"""The part of rebinding that dynamo can trace. The search itself runs outside the trace."""

import functools
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Mapping
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any

from torch import Tensor, nn

from ..._base import torch_private as private
from ..._base.objects import ATOMS, kind_of, objects_in
from ..._base.torch_private import BOOKKEEPING, BUFFERS
from ..survey import Survey
from .bytecode import methods_named, names_in_use
from .rebinding import Search
from .references import References

_COPIED = dict, OrderedDict, list, tuple, set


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
    names = names_in_use(map(type, modules))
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
        if not references.leads_back(value) or kind_of(type(value)) == "array":
            return True
        if isinstance(value, MethodType):
            is_bound = isinstance(value.__self__, nn.Module)
            parts = (
                [value.__self__] if is_bound and not references.leads_back(value.__func__) else None
            )
        elif type(value) is functools.partial:
            parts = [value.func, *value.args, *value.keywords.values()]
        elif type(value) in _COPIED or (
            id(value) in search.owned.objects and is_helper(type(value))
        ):
            parts = objects_in(value)
        else:
            parts = None
        if parts is None:  # It can stay as it is, unless it leads to the module itself.
            return not References([value], [*survey.index_of, *search.names]).leads_back(value)
        return depth < 8 and all(is_traceable(part, depth + 1) for part in parts)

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
    if type(value) in ATOMS:
        return value
    if isinstance(value, (nn.Module, Tensor)):
        is_plain = type(value) is Tensor and id(value) not in stand_ins
        return value.clone() if is_plain else stand_ins.get(id(value), value)  # type: ignore[operator]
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
    if not is_helper(type(value)):
        return value.copy() if type(value) in (defaultdict, Counter, deque) else value
    new = object.__new__(type(value))
    new.__dict__.update({name: _traced(part, stand_ins) for name, part in value.__dict__.items()})
    return new


@private.constant_while_tracing
def is_helper(cls: type) -> bool:
    """Return whether a trace can copy such an object, by its `__dict__` alone."""
    is_plain = kind_of(cls) == "helper" and cls is not SimpleNamespace
    return is_plain and not hasattr(cls, "__slots__") and "__call__" not in dir(cls)


class _RegisterBuffer:
    """Assigning to a buffer reads `register_buffer.__func__`, which dynamo fails on in a copy."""

    def __init__(self, module: nn.Module) -> None:
        self.__func__, self.module = nn.Module.register_buffer, module

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        self.__func__(self.module, *args, **kwargs)
