"""Structural copies of a module tree: new module objects that hold the tensors they are given.

`torch.func.functional_call` on the user's module would swap tensors into it and out again, which
other threads, interrupts and recomputed checkpoints can all see. A replica is private to one call
and keeps its tensors for as long as autograd needs it.
"""

import copy
import weakref
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..._base import torch_private as private
from ..._base.objects import is_mutable
from ..._base.torch_private import (
    BUFFERS,
    CHILDREN,
    FORWARD_HOOKS,
    FORWARD_PRE_HOOKS,
    HOOKS,
    NON_PERSISTENT,
    PARAMETERS,
)
from ..survey import Survey
from .caches import emptied_caches, overriding_train
from .collectors import Collectors
from .rebinding import Copy, Purpose, rebind
from .rebinding_traced import rebind_traced

_AFTER_BACKWARD, _BEFORE_BACKWARD = private.BACKWARD_HOOKS


class Replica:
    """A copy of the surveyed tree that holds `tensors`, which are keyed by first name.

    Args:
        survey: The tree to copy.
        tensors: One value for each of its slots. A value that is no tensor has a `read` for one.
        training: The mode of every copy, or None to keep each module's own.
        purpose: What it is for, which decides what it shares.
        empties_caches: Whether to empty those that the module's own `train()` would.

    Attributes:
        modules: The copies, in the survey's order.
        copies: The objects that they have of their own.
    """

    def __init__(
        self,
        survey: Survey,
        tensors: Mapping[str, Any],
        training: bool | None = None,
        purpose: Purpose = "call",
        empties_caches: bool = True,
    ) -> None:
        lasting = purpose == "lasting"
        self.copies: list[Copy] = []
        self._collectors: Collectors | None = None
        self.modules = twins = _copies(survey, training, lasting)
        for name, index, kind, attribute in survey.cached(_seats):
            state = twins[index].__dict__
            (state[kind] if kind else state)[attribute] = tensors[name]
        if torch.compiler.is_dynamo_compiling():
            rebind_traced(survey, self.modules, tensors)
        else:
            self.copies, self._collectors = rebind(survey, self.modules, tensors, purpose)
            for index in survey.cached(overriding_train) if empties_caches else ():
                self._empty_caches(survey, index)
        for index in survey.cached(_holding_references):
            if isinstance(twins[index], nn.RNNBase):
                _refresh_rnn(twins[index], lasting)
            elif isinstance(twins[index], torch.fx.GraphModule):
                if (
                    purpose in ("lasting", "sealed") or training is not None
                ):  # Its `train()` may compile it anew.
                    _give_own_class(twins[index])
            else:
                is_plain = not (private.in_torch_func() or torch.compiler.is_compiling())
                private.rewrap_compiled(twins[index], survey.modules[index], lasting or is_plain)

    def _empty_caches(self, survey: Survey, index: int) -> None:
        for key, value in emptied_caches(survey, index, hollow_copy).items():
            self.modules[index].__dict__[key] = value
            self.copies = [each for each in self.copies if each.place != (index, key)]
            self.copies += [Copy((index, key), value, value)] if is_mutable(value) else []

    def run(self, forward: Callable[[], Any]) -> Any:
        """Run a call of the copies, and hand what it collects to the user's own collectors."""
        return forward() if self._collectors is None else self._collectors.collecting(forward)


def _seats(survey: Survey) -> list[tuple[str, int, str, str]]:
    return [(name, *site) for name, slot in survey.slots.items() for site in slot.sites.values()]


def _holding_references(survey: Survey) -> list[int]:
    layers = enumerate(survey.modules)
    kinds = nn.RNNBase, torch.fx.GraphModule
    return [i for i, m in layers if isinstance(m, kinds) or private.is_compile_wrapper(m)]


def _copies(survey: Survey, training: bool | None, lasting: bool) -> list[Any]:
    """Return new module objects, linked as the old ones are. They still hold the old tensors."""
    twins: list[Any] = [object.__new__(type(module)) for module in survey.modules]
    index_of, is_traced = survey.index_of, torch.compiler.is_dynamo_compiling()
    # A dozen containers for each module would keep the garbage collector busy.
    shared = None if is_traced or lasting else _shared_containers()
    for module, twin in zip(survey.modules, twins, strict=True):
        old = module.__dict__
        if shared is None or any(private.HOOKS_OF(old)):
            state = twin.__dict__
            state.update(old)
            state.update({key: old[key].copy() if old[key] else OrderedDict() for key in HOOKS})
        else:
            object.__setattr__(twin, "__dict__", state := old | shared)
            state[FORWARD_HOOKS], state[FORWARD_PRE_HOOKS] = OrderedDict(), OrderedDict()
            state[_AFTER_BACKWARD], state[_BEFORE_BACKWARD] = OrderedDict(), OrderedDict()
        state[PARAMETERS], state[BUFFERS] = {**old[PARAMETERS]}, {**old[BUFFERS]}
        state[NON_PERSISTENT], state[CHILDREN] = set(old[NON_PERSISTENT]), {}
        for name, child in old[CHILDREN].items() if old[CHILDREN] else ():
            state[CHILDREN][name] = None if child is None else twins[index_of[id(child)]]
        if training is not None:
            state["training"] = training
        if private.COMPILED_CALL in old:
            state[private.COMPILED_CALL] = None
    return twins


def _shared_containers() -> dict[str, Any]:
    """Return what one call's modules can share: flags that go by a hook's id, and idle hooks."""
    return {key: _StateDictHooks() if "state_dict" in key else OrderedDict() for key in HOOKS}


class _StateDictHooks(OrderedDict[int, Any]):
    def values(self) -> Any:
        if self:
            raise RuntimeError("A forward cannot register a state-dict hook and then run it.")
        return ()

    items = values


def _refresh_rnn(rnn: nn.RNNBase, lasting: bool) -> None:
    state = rnn.__dict__
    weights = [getattr(rnn, name, None) for name in state[private.RNN_NAMES]]
    # cuDNN views each weight as one column.
    state[private.RNN_WEIGHTS] = [w if w is None or lasting else w.contiguous() for w in weights]
    state[private.RNN_WEIGHT_REFS] = [None if w is None else weakref.ref(w) for w in weights]
    if not lasting:
        state["flatten_parameters"] = _leave_storage_alone


def _give_own_class(module: torch.fx.GraphModule) -> None:
    """Part a `GraphModule` from the user's, since `recompile` writes into its class."""
    cls = type(module)
    module.__class__ = type(cls.__name__, cls.__bases__, {"__module__": cls.__module__})
    vars(module).pop("forward", None)
    graphs = {name: each for name, each in vars(module).items() if isinstance(each, torch.fx.Graph)}
    vars(module).update(copy.deepcopy(graphs))
    module.graph = module.graph  # It takes the copy for its own, and compiles it.


def _leave_storage_alone() -> None:
    """Stand in for `flatten_parameters`, which on CUDA re-points its tensors' storage."""


def copy_module(survey: Survey, convert: Callable[[str, Tensor], Tensor]) -> nn.Module:
    """Return an independent ordinary module that holds `convert(name, tensor)` for each tensor."""
    tensors = {}
    for name, slot in survey.slots.items():
        tensors[name] = convert(name, slot.tensor)
    return Replica(survey, tensors, purpose="lasting").modules[0]  # type: ignore[no-any-return]


def hollow_copy(module: nn.Module) -> nn.Module:
    """Return a sealed copy whose tensors have no values, to see what a method does to it."""
    survey = Survey(module)
    with private.without_modes_or_transforms():
        tensors = {n: torch.empty_like(s.tensor, device="meta") for n, s in survey.slots.items()}
    return Replica(survey, tensors, None, "sealed", empties_caches=False).modules[0]  # type: ignore[no-any-return]
