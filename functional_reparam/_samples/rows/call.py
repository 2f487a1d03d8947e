"""A call with `rows=`: on a known route if it can be, and else traced."""

import contextlib
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..._base import torch_private as private
from ..._base.draws import Draws
from ..._base.objects import ATOMS
from ..._base.protocol import Tensors
from ..._base.tensors import tensors_in
from ..._call import CallOptions, run_call
from ..._weights.plan import Plan
from .batch import MixedBatch
from .locators import Locator, NewRoute, Remembered, Traced
from .members import Choice
from .memory import Memory, memory_for, places_for_compiler, signature
from .settings import hash_of_settings

_Result = tuple[Any, Tensors]


def can_compile(module: nn.Module, options: CallOptions, rows: Tensor, arguments: object) -> bool:
    """Return whether an eager call has found the places for a graph of this call."""
    kind = _kind_of_call(module, options, rows, arguments)
    return places_for_compiler(module, options.method, kind) is not None


def run_by_row(
    plan: Plan,
    tensors: Tensors,
    options: CallOptions,
    rows: Tensor,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> _Result:
    """Do what `run_call` does, with the adapters of member `rows[i]` for row i."""
    call = _Call(plan, tensors, options, rows, (args, kwargs))
    # A graph may break where the module branches on a value, and then the given places prove
    # nothing. Dynamo cannot resume inside a `try`, so it runs this whole function eagerly then.
    try:
        return _run_on_given_places(call) if torch.compiler.is_compiling() else _run_eagerly(call)
    finally:
        pass


@dataclass
class _Call:
    plan: Plan
    tensors: Tensors
    options: CallOptions
    rows: Tensor
    arguments: tuple[tuple[Any, ...], dict[str, Any]]

    @property
    def module(self) -> nn.Module:
        return self.plan.survey.modules[0]

    def kind(self) -> Hashable:
        return _kind_of_call(self.module, self.options, self.rows, self.arguments)

    def run(self, locator: Locator) -> _Result:
        batch = MixedBatch(self.plan, Choice(self.plan, self.tensors, self.rows), locator)
        return run_call(self.plan, self.tensors, self.options, *self.arguments, batch)


def _kind_of_call(
    module: nn.Module, options: CallOptions, rows: Tensor, arguments: object
) -> Hashable:
    parts = options.method, options.training, module.training, rows, arguments
    return private.run_without_function_modes(signature, parts)


def _run_on_given_places(call: _Call) -> _Result:
    places = places_for_compiler(call.module, call.options.method, call.kind())
    return call.run(Locator(len(call.rows), places or {}))


@private.never_traced
def _run_eagerly(call: _Call) -> _Result:
    if not private.has_values(next(iter(call.tensors.values()))):
        return _run_on_given_places(call)
    memory, kind = memory_for(call.plan.survey), call.kind()
    setting = kind, torch.is_grad_enabled(), *private.torch_func_stack()
    may_repeat = _is_plain(call.arguments) and not _has_hooks(call.plan.survey.modules)
    is_expected = may_repeat and memory.expects_known_route(setting)
    if is_expected and (result := _run_on_known_route(call, setting, memory)) is not None:
        return result

    traced = Traced(len(call.rows), setting)
    result = call.run(traced)
    settings = hash_of_settings(call.module, call.options.method)
    memory.add_for_compiler((kind, settings), traced.places if traced.is_reusable else None)
    if traced.route.has_changed_arguments():
        memory.distrust(setting)
    elif traced.is_reusable and may_repeat:
        if traced.route.digest in memory.ends and not is_expected:
            memory.count_route(setting, was_known=True)
        memory.add_route(setting, traced.by_route, traced.route.digest)
    return result


def _run_on_known_route(call: _Call, setting: Hashable, memory: Memory) -> _Result | None:
    """Return the call's result. If its route is new, undo its draws and return None."""
    remembered = Remembered(len(call.rows), setting, memory)
    devices = {tensor.device for tensor in tensors_in((call.arguments, call.tensors))}
    draws = Draws([*devices, call.options.generator], hosts=True)
    with contextlib.suppress(NewRoute):
        result = call.run(remembered)
        memory.count_route(setting, was_known=True)
        return result
    if remembered.route.has_changed_arguments():
        memory.distrust(setting)
        raise RuntimeError(
            "With rows, a call that takes a new branch starts again, to see where its layers get "
            "the rows. But this one had already changed one of its arguments. Call it again with a "
            "fresh copy, and it will be followed from its start."
        )
    memory.count_route(setting, was_known=False)
    draws.rewind()
    return None


def _is_plain(value: object) -> bool:
    """Return whether arguments hold no object, such as a cache, that would notice a second run."""
    if isinstance(value, Mapping):
        return all(map(_is_plain, value.values()))
    if isinstance(value, (list, tuple)):
        return all(map(_is_plain, value))
    return isinstance(value, Tensor) or type(value) in ATOMS


def _has_hooks(modules: list[nn.Module]) -> bool:
    """Return whether a hook would notice a second run."""
    states = map(vars, modules)
    return any(state[private.FORWARD_HOOKS] or state[private.FORWARD_PRE_HOOKS] for state in states)
