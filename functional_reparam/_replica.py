"""Structural copies of a module tree: new module objects that hold the tensors they are given.

`torch.func.functional_call` on the user's module would swap tensors into it and out again, which
other threads, interrupts and recomputed checkpoints can all see. A replica is private to one call
and keeps its tensors for as long as autograd needs it.
"""

import copy
import functools
import weakref
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from operator import itemgetter
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from . import _torch_private as private
from ._names import Survey, holder
from ._references import ATOMS, Rebinder, References, fill, objects_in
from ._sealed import is_stock as is_stock
from ._torch_private import BOOKKEEPING, BUFFERS, CHILDREN, HOOKS, NON_PERSISTENT, PARAMETERS

_MUTABLE = (dict, OrderedDict, defaultdict, Counter, list, set, deque)
_NOT_ATTRIBUTES = BOOKKEEPING | {
    private.RNN_WEIGHTS,
    private.RNN_WEIGHT_REFS,
    private.COMPILED_CALL,
}
_HOOKS_OF = itemgetter(*HOOKS)
# Backward hooks run after the call, when only the user's own objects are of any use to them.
_REBOUND_HOOKS = [key for key in HOOKS if key not in private.BACKWARD_HOOKS]


class Replica:
    """A copy of the surveyed tree that holds `tensors`, which are keyed by first name.

    Args:
        survey: The tree to copy.
        tensors: One value for each of its slots. A value that is no tensor is called to get one.
        training: The mode of every copy, or None to keep each module's own.
        lasting: Make an independent ordinary module, with all other attributes deep-copied.
        sealed: The tree `is_sealed`, so the copies may share its hook dicts and other attributes.

    Attributes:
        modules: The copies, in the survey's order.
        has_user_code: Whether anything but torch's own layers can run.
    """

    def __init__(
        self,
        survey: Survey,
        tensors: Mapping[str, Any],
        training: bool | None = None,
        lasting: bool = False,
        sealed: bool = False,
    ) -> None:
        self._survey = survey
        self._rebinder: Rebinder | None = None
        self.has_user_code = False
        self.modules = _copies(survey, training, sealed)
        for name, slot in survey.slots.items():
            for index, kind, attribute in slot.sites.values():
                holder(self.modules[index], kind)[attribute] = tensors[name]
        if sealed:
            return
        if torch.compiler.is_dynamo_compiling():
            self._rebind_traced(tensors)
        else:
            self._rebind(tensors, lasting)
        for module, twin in zip(survey.modules, self.modules, strict=True):
            if isinstance(module, nn.RNNBase):
                _refresh_rnn(twin, lasting)
            elif private.is_compile_wrapper(module):
                transformed = private.in_torch_func() or torch.compiler.is_compiling()
                private.rewrap_compiled(twin, module, compiled=lasting or not transformed)

    def _rebind(self, tensors: Mapping[str, Any], lasting: bool) -> None:
        search = _Search(self._survey)
        if not search.attributes and not search.forwards:
            return
        self.has_user_code = bool(search.forwards) or any(
            key in BOOKKEEPING or callable(value) for _, key, value in search.attributes
        )
        stand_ins: dict[int, Any] = {key: copy.copy(old) for key, old in search.containers.items()}
        stand_ins |= {key: self.modules[index] for key, index in self._survey.index_of.items()}
        names = {id(slot.tensor): name for name, slot in self._survey.slots.items()}

        def replacement(key: int) -> object:
            value = stand_ins[key] if key in stand_ins else tensors[names[key]]
            return value if key in stand_ins or isinstance(value, Tensor) else value()

        other = _deep_copier(search.references.tensors) if lasting else None
        rebind = self._rebinder = Rebinder(search.references, replacement, other)
        for key, old in search.containers.items():
            if objects_in(old):
                fill(stand_ins[key], old, rebind)
        for index, attribute, value in search.attributes:
            self.modules[index].__dict__[attribute] = rebind(value)
        for index, function in search.forwards:
            if search.references.leads_back(function):
                twin = self.modules[index]
                twin.__dict__["forward"] = MethodType(rebind(function), twin)

    def _rebind_traced(self, tensors: Mapping[str, Any]) -> None:
        """The part of `_rebind` that dynamo can trace. The search itself runs outside the trace."""
        refusal, attributes = _traceable_references(self._survey.modules[0])
        if refusal:
            raise RuntimeError(refusal)
        stand_ins = {key: self.modules[index] for key, index in self._survey.index_of.items()}
        for name, slot in self._survey.slots.items():
            stand_ins[id(slot.tensor)] = tensors[name]
        copied: dict[int, Any] = {}
        for index, key, group in attributes:
            if group not in copied:
                copied[group] = _traced(self._survey.modules[index].__dict__[key], stand_ins)
            self.modules[index].__dict__[key] = copied[group]
        for twin in self.modules:
            if twin.__dict__[BUFFERS] and type(twin).register_buffer is nn.Module.register_buffer:
                twin.__dict__["register_buffer"] = _RegisterBuffer(twin)

    def finish(self) -> None:
        """Hand what the call collected to the user's own collectors."""
        if self._rebinder is not None:
            pairs = zip(self.modules, self._survey.modules, strict=True)
            self._rebinder.write_back({id(twin): module for twin, module in pairs})


def _copies(survey: Survey, training: bool | None, sealed: bool) -> list[Any]:
    """New module objects, linked as the old ones are. They still hold the old tensors."""
    twins: list[Any] = []
    parents = []
    for module in survey.modules:
        old = module.__dict__
        if sealed and training is None and not (old[PARAMETERS] or old[BUFFERS] or old[CHILDREN]):
            twins.append(module)
            continue
        twin = object.__new__(type(module))
        twins.append(twin)
        state = twin.__dict__
        state.update(old)
        state[PARAMETERS], state[BUFFERS] = old[PARAMETERS].copy(), old[BUFFERS].copy()
        if old[CHILDREN]:
            parents.append(state)
        if training is not None:
            state["training"] = training
        if not sealed:
            state[CHILDREN], state[NON_PERSISTENT] = old[CHILDREN].copy(), set(old[NON_PERSISTENT])
            for key in HOOKS:
                state[key] = old[key].copy() if old[key] else OrderedDict()
            if private.COMPILED_CALL in old:
                state[private.COMPILED_CALL] = None
    for state in parents:
        state[CHILDREN] = {
            name: None if child is None else twins[survey.index_of[id(child)]]
            for name, child in state[CHILDREN].items()
        }
    return twins


class _Search:
    """The attributes of a tree that a copy cannot simply share, and where they lead."""

    def __init__(self, survey: Survey) -> None:
        self.attributes: list[tuple[int, str, Any]] = []
        self.containers: dict[int, Any] = {}
        self.forwards: list[tuple[int, FunctionType]] = []
        for index, module in enumerate(survey.modules):
            if not private.is_compile_wrapper(module):
                self._collect(index, module)
        roots = [value for _, _, value in self.attributes] + [f for _, f in self.forwards]
        for container in self.containers.values():
            roots += objects_in(container)
        names = {id(slot.tensor): name for name, slot in survey.slots.items()}
        self.references = References(roots, [*survey.index_of, *names, *self.containers])
        for key in self.references.viewed_targets():
            if key in names:
                raise ValueError(
                    f"{survey.title} keeps a view of {names[key]!r}, which would hold the module's "
                    "own values and get no gradient. Take the view inside forward."
                )

    def _collect(self, index: int, module: nn.Module) -> None:
        state = module.__dict__
        keys = [key for key in state.keys() - _NOT_ATTRIBUTES if type(state[key]) not in ATOMS]
        if any(_HOOKS_OF(state)):
            keys += [key for key in _REBOUND_HOOKS if state[key]]
        for key in keys:
            value = state[key]
            self.attributes.append((index, key, value))
            if type(value) in _MUTABLE:
                self.containers[id(value)] = value
        if not is_stock(type(module)) and "forward" not in module.__dict__:
            function = type(module).forward
            if isinstance(function, FunctionType):
                self.forwards.append((index, function))


@private.constant_while_tracing
def _traceable_references(module: nn.Module) -> tuple[str, tuple[tuple[int, str, int], ...]]:
    """A refusal or "", and the attributes to rebuild. One object keeps one group number."""
    survey = Survey(module)
    search = _Search(survey)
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
        elif type(value) in _MUTABLE and not any(map(references.leads_back, objects_in(value))):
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
    return value.copy() if type(value) in _MUTABLE else value


class _RegisterBuffer:
    """Assigning to a buffer reads `register_buffer.__func__`, which dynamo fails on in a copy."""

    def __init__(self, module: nn.Module) -> None:
        self.__func__, self.module = nn.Module.register_buffer, module

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        self.__func__(self.module, *args, **kwargs)


def _deep_copier(tensors: list[Tensor]) -> Callable[[Any], Any]:
    # deepcopy refuses tensors that are not leaves, such as one that an earlier forward left behind.
    memo = {id(tensor): tensor.detach().clone() for tensor in tensors if not tensor.is_leaf}
    return functools.partial(copy.deepcopy, memo=memo)


def _refresh_rnn(rnn: nn.RNNBase, lasting: bool) -> None:
    state = rnn.__dict__
    weights = [getattr(rnn, name, None) for name in state[private.RNN_NAMES]]
    state[private.RNN_WEIGHTS] = weights
    state[private.RNN_WEIGHT_REFS] = [None if w is None else weakref.ref(w) for w in weights]
    if lasting:
        rnn.flatten_parameters()
    else:
        state["flatten_parameters"] = _leave_storage_alone


def _leave_storage_alone() -> None:
    """Stands in for `flatten_parameters`, which on CUDA re-points its tensors' storage."""


def copy_module(survey: Survey, convert: Callable[[str, Tensor], Tensor]) -> nn.Module:
    """An independent ordinary module that holds `convert(name, tensor)` for each tensor."""
    tensors = {}
    for name, slot in survey.slots.items():
        tensors[name] = convert(name, slot.tensor)
    module: nn.Module = Replica(survey, tensors, lasting=True).modules[0]
    return module
