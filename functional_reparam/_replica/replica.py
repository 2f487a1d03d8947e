"""Structural copies of a module tree: new module objects that hold the tensors they are given.

`torch.func.functional_call` on the user's module would swap tensors into it and out again, which
other threads, interrupts and recomputed checkpoints can all see. A replica is private to one call
and keeps its tensors for as long as autograd needs it.
"""

import contextlib
import weakref
from collections import OrderedDict
from collections.abc import Callable, Mapping
from itertools import chain
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from .._base import torch_private as private
from .._base.torch_private import BUFFERS, CHILDREN, HOOKS, NON_PERSISTENT, PARAMETERS
from .._modules.survey import Survey
from .collectors import Collectors
from .rebinding import HOOKS_OF, rebind
from .rebinding_traced import rebind_traced

# For each module, an empty container for each of those that torch keeps in it.
Blanks: TypeAlias = list[dict[str, Any]]


class Replica:
    """A copy of the surveyed tree that holds `tensors`, which are keyed by first name.

    Args:
        survey: The tree to copy.
        tensors: One value for each of its slots. A value that is no tensor is called to get one.
        training: The mode of every copy, or None to keep each module's own.
        lasting: Make an independent ordinary module, with all other attributes deep-copied.
        spares: Where replicas of this tree leave the empty containers that they have not used.

    Attributes:
        modules: The copies, in the survey's order.
    """

    def __init__(
        self,
        survey: Survey,
        tensors: Mapping[str, Any],
        training: bool | None = None,
        lasting: bool = False,
        spares: list[Blanks] | None = None,
    ) -> None:
        self._collectors: Collectors | None = None
        self._spares, self._blanks = spares, _take_blanks(spares, len(survey.modules))
        self.modules = _copies(survey, training, self._blanks)
        for name, slot in survey.slots.items():
            for index, kind, attribute in slot.sites.values():
                state = self.modules[index].__dict__
                (state[kind] if kind else state)[attribute] = tensors[name]
        if torch.compiler.is_dynamo_compiling():
            rebind_traced(survey, self.modules, tensors)
        else:
            self._collectors = rebind(survey, self.modules, tensors, lasting)
        if torch.compiler.is_compiling() or any(
            map(_keeps_references, set(map(type, survey.modules)))
        ):
            self._refresh(survey, lasting)

    def _refresh(self, survey: Survey, lasting: bool) -> None:
        for module, twin in zip(survey.modules, self.modules, strict=True):
            if isinstance(module, nn.RNNBase):
                _refresh_rnn(twin, lasting)
            elif private.is_compile_wrapper(module):
                transformed = private.in_torch_func() or torch.compiler.is_compiling()
                private.rewrap_compiled(twin, module, compiled=lasting or not transformed)

    def run(self, forward: Callable[[], Any]) -> Any:
        """Run a call of the copies, and hand what it collects to the user's own collectors."""
        output = forward() if self._collectors is None else self._collectors.collecting(forward)
        if (
            self._spares is not None
            and not self._spares
            and not torch.compiler.is_compiling()
            and _are_empty(self._blanks)
        ):
            self._spares.append(self._blanks)
        return output


def _keeps_references(cls: type) -> bool:
    return issubclass(cls, nn.RNNBase) or cls.__name__ == private.COMPILE_WRAPPER


def _take_blanks(spares: list[Blanks] | None, count: int) -> Blanks:
    """Making a dozen empty dicts for each module would cost more than all the rest of a replica.

    Those of an earlier replica serve again if they are still empty. Only one call has them at a
    time.
    """
    if spares:
        with contextlib.suppress(IndexError):  # Another thread was faster.
            if _are_empty(blanks := spares.pop()):
                return blanks
    return [
        {BUFFERS: {}, CHILDREN: {}, NON_PERSISTENT: set()} | {key: OrderedDict() for key in HOOKS}
        for _ in range(count)
    ]


def _are_empty(blanks: Blanks) -> bool:
    return not any(chain.from_iterable(map(dict.values, blanks)))


def _copies(survey: Survey, training: bool | None, blanks: Blanks) -> list[Any]:
    """New module objects, linked as the old ones are. They still hold the old tensors."""
    twins: list[Any] = [object.__new__(type(module)) for module in survey.modules]
    index_of, is_traced = survey.index_of, torch.compiler.is_dynamo_compiling()
    for module, twin, blank in zip(survey.modules, twins, blanks, strict=True):
        old, state = module.__dict__, twin.__dict__
        state.update(old)
        state.update(blank)
        state[PARAMETERS] = old[PARAMETERS].copy()
        if old[BUFFERS] or old[NON_PERSISTENT]:
            state[BUFFERS], state[NON_PERSISTENT] = old[BUFFERS].copy(), set(old[NON_PERSISTENT])
        if old[CHILDREN]:
            state[CHILDREN] = {
                name: None if child is None else twins[index_of[id(child)]]
                for name, child in old[CHILDREN].items()
            }
        if is_traced or any(HOOKS_OF(old)):
            state.update({key: old[key].copy() for key in HOOKS if old[key]})
        if training is not None:
            state["training"] = training
        if private.COMPILED_CALL in old:
            state[private.COMPILED_CALL] = None
    return twins


def _refresh_rnn(rnn: nn.RNNBase, lasting: bool) -> None:
    state = rnn.__dict__
    weights = [getattr(rnn, name, None) for name in state[private.RNN_NAMES]]
    # cuDNN views each weight as one column.
    state[private.RNN_WEIGHTS] = [w if w is None or lasting else w.contiguous() for w in weights]
    state[private.RNN_WEIGHT_REFS] = [None if w is None else weakref.ref(w) for w in weights]
    if not lasting:
        state["flatten_parameters"] = _leave_storage_alone


def _leave_storage_alone() -> None:
    """Stands in for `flatten_parameters`, which on CUDA re-points its tensors' storage."""


def copy_module(survey: Survey, convert: Callable[[str, Tensor], Tensor]) -> nn.Module:
    """An independent ordinary module that holds `convert(name, tensor)` for each tensor."""
    tensors = {}
    for name, slot in survey.slots.items():
        tensors[name] = convert(name, slot.tensor)
    return Replica(survey, tensors, lasting=True).modules[0]  # type: ignore[no-any-return]
