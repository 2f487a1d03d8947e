"""Structural copies of a module tree: new module objects that hold the tensors they are given.

`torch.func.functional_call` on the user's module would swap tensors into it and out again, which
other threads, interrupts and recomputed checkpoints can all see. A replica is private to one call
and keeps its tensors for as long as autograd needs it.
"""

import weakref
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._base import torch_private as private
from .._base.torch_private import BUFFERS, CHILDREN, HOOKS, NON_PERSISTENT, PARAMETERS
from .._modules.survey import Survey, holder
from .collectors import Collectors
from .rebinding import rebind
from .rebinding_traced import rebind_traced


class Replica:
    """A copy of the surveyed tree that holds `tensors`, which are keyed by first name.

    Args:
        survey: The tree to copy.
        tensors: One value for each of its slots. A value that is no tensor is called to get one.
        training: The mode of every copy, or None to keep each module's own.
        lasting: Make an independent ordinary module, with all other attributes deep-copied.

    Attributes:
        modules: The copies, in the survey's order.
    """

    def __init__(
        self,
        survey: Survey,
        tensors: Mapping[str, Any],
        training: bool | None = None,
        lasting: bool = False,
    ) -> None:
        self._collectors: Collectors | None = None
        self.modules = _copies(survey, training)
        for name, slot in survey.slots.items():
            for index, kind, attribute in slot.sites.values():
                holder(self.modules[index], kind)[attribute] = tensors[name]
        if torch.compiler.is_dynamo_compiling():
            rebind_traced(survey, self.modules, tensors)
        else:
            self._collectors = rebind(survey, self.modules, tensors, lasting)
        for module, twin in zip(survey.modules, self.modules, strict=True):
            if isinstance(module, nn.RNNBase):
                _refresh_rnn(twin, lasting)
            elif private.is_compile_wrapper(module):
                transformed = private.in_torch_func() or torch.compiler.is_compiling()
                private.rewrap_compiled(twin, module, compiled=lasting or not transformed)

    def run(self, forward: Callable[[], Any]) -> Any:
        """Run a call of the copies, and hand what it collects to the user's own collectors."""
        return forward() if self._collectors is None else self._collectors.collecting(forward)


def _copies(survey: Survey, training: bool | None) -> list[Any]:
    """New module objects, linked as the old ones are. They still hold the old tensors."""
    twins: list[Any] = []
    parents = []
    for module in survey.modules:
        old = module.__dict__
        twin = object.__new__(type(module))
        twins.append(twin)
        state = twin.__dict__
        state.update(old)
        state[PARAMETERS], state[BUFFERS] = old[PARAMETERS].copy(), old[BUFFERS].copy()
        if old[CHILDREN]:
            parents.append(state)
        if training is not None:
            state["training"] = training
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
