"""`training=` for a module with a `train()` of its own, which may keep some layers frozen."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._base import torch_private as private
from .._modules.replica.caches import overriding_train
from .._modules.replica.replica import hollow_copy
from .._modules.survey import Survey
from ..func._stand_ins.accessors import SET_REQUIRES_GRAD
from ..func._stand_ins.mode import in_mode
from .state import CallState


def expected_modes(survey: Survey, training: bool | None) -> Sequence[bool] | bool | None:
    """Return the mode of each module, or one for all, or None for their own.

    Weights are derived before there is a replica, so this is what its `train()` did last time.
    """
    if training is None or not survey.cached(overriding_train):
        return training
    if torch.compiler.is_compiling():
        return _train_a_copy(survey.modules[0], training)[0]
    return survey.cached(_last_modes).get(training, [training] * len(survey.modules))


def _last_modes(survey: Survey) -> dict[bool, list[bool]]:
    return {}


@private.constant_while_tracing
def _train_a_copy(module: nn.Module, training: bool) -> tuple[tuple[bool, ...], tuple[str, ...]]:
    """Return the modes that `train()` gives, and the parameters that it freezes."""
    survey = Survey(hollow_copy(module))
    frozen = _train(survey.modules[0], training)
    names = [name for name, slot in survey.slots.items() if id(slot.tensor) in frozen]
    return tuple(each.training for each in survey.modules), tuple(names)


def _train(module: nn.Module, training: bool) -> set[int]:
    """Run `train()`, and return the ids of the tensors that it wants to have no gradient."""
    freezing = _Freezing()
    in_mode(freezing, lambda: module.train(training))
    return {key for key, learns in freezing.learns.items() if not learns}


def set_modes(state: CallState, training: bool | None, expected: Any) -> bool:
    """Run the replica's own `train()`, if it has one. Return whether it gave the expected modes."""
    if training is None or isinstance(expected, bool):
        return True
    survey, twins = state.survey, state.twins
    if torch.compiler.is_compiling():
        for twin, mode in zip(twins, expected, strict=True):
            twin.__dict__["training"] = mode
        state.begin_after_train(_train_a_copy(survey.modules[0], training)[1])
        return True
    for twin, module in zip(twins, survey.modules, strict=True):
        twin.__dict__["training"] = module.training
    frozen = _train(twins[0], training)
    state.begin_after_train([n for n in survey.slots if frozen and id(state.held(n)) in frozen])
    modes = survey.cached(_last_modes)[training] = [twin.training for twin in twins]
    return bool(modes == expected)


class _Freezing(TorchFunctionMode):
    """Notes each change of `requires_grad` in place of making it, as the tensors are the user's."""

    def __init__(self) -> None:
        self.learns: dict[int, bool] = {}

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func not in (SET_REQUIRES_GRAD, Tensor.requires_grad_):
            return func(*args, **(kwargs or {}))
        self.learns[id(args[0])] = [*args[1:], *(kwargs or {}).values(), True][0]
        return args[0] if func is Tensor.requires_grad_ else None
