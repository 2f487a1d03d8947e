"""Telling a cache from state, the first time that a call changes a plain attribute.

A module that lasts runs twice, and its second run is compared with one that has lost the attribute.
The first run has other values, or a running maximum would pass for a cache. All runs are on sealed
replicas and copies of the arguments, so no hook, callback, cache or generator sees them.
"""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base import torch_private as private
from .._base.draws import Draws
from .._base.objects import copy_data, kind_of
from .._base.protocol import Tensors
from .._base.torch_private import BUFFERS, NON_PERSISTENT
from .._modules.replica.owning import Place
from .._modules.replica.rebuilding import sealed_copy
from .._modules.survey import tensor_dict
from .._weights.plan import Plan
from .attributes import value_at
from .comparing import is_alike
from .options import CallOptions
from .stage import Stage, find_method


class Verdict(NamedTuple):
    """What a rehearsal has found.

    Attributes:
        state: The attributes whose loss changes the next run.
        caches: The module's tensors that are made anew along with an attribute, and go with it.
    """

    state: list[Place]
    caches: list[str]


def rehearse(
    plan: Plan, tensors: Tensors, options: CallOptions, arguments: Any, changed: list[Place]
) -> Verdict:
    """Judge the `changed` attributes, given the arguments as they were before the call."""
    options = dataclasses.replace(options, generator=None, lazy=False, remat=())
    devices = {tensor.device for tensor in tensors.values()}

    def judge() -> Verdict:
        originals = {key: _plain(tensor) for key, tensor in tensors.items()}
        start = Draws(devices, hosts=True)
        try:
            return _Rehearsal(plan, originals, options, arguments, changed, start).verdict()
        finally:
            start.only(start.moved()).rewind()

    return _apart(judge, devices)


class _Rehearsal:
    def __init__(
        self,
        plan: Plan,
        tensors: Tensors,
        options: CallOptions,
        arguments: Any,
        changed: list[Place],
        start: Draws,
    ) -> None:
        self.plan, self.tensors, self.options = plan, tensors, options
        self.arguments, self.changed, self.start = arguments, changed, start

    def verdict(self) -> Verdict:
        for vary in (_spread, _halved):  # The module may refuse such values.
            with contextlib.suppress(Exception):
                return self._after_a_run_on(vary)
        return self._after_a_run_on(lambda tensor: tensor)

    def _after_a_run_on(self, vary: Callable[[Tensor], Tensor]) -> Verdict:
        lasting = self._stage({})
        self._run(lasting, vary)
        kept, self.between = _state_of(lasting), Draws(self.start.states)
        self.lasting, self.expected = lasting, (self._run(lasting), _state_of(lasting))
        # As in dynamic RoPE, a buffer may be made anew along with an attribute that says so.
        caches = [n for n in self._unsaved() if is_alike(kept[n], self.expected[1][n], True)]
        lost = self._lost({name: kept[name] for name in kept if name not in caches})
        # As in RWKV, so may weights that are rescaled once. To keep those alone would be wrong.
        written = [name for name in kept if self.plan.survey.slots[name].kind != BUFFERS]
        both = [*caches, *written]
        if lost and written and not self._lost({n: kept[n] for n in kept if n not in both}):
            return Verdict([], both)
        return Verdict(lost or self._lost_in_eval_mode(caches), caches)

    def _unsaved(self) -> list[str]:
        """Return the non-persistent buffers of the modules that have a changed attribute."""
        survey = self.plan.survey
        paths = [
            survey.paths[index] + name
            for index in dict(self.changed)
            for name in sorted(vars(survey.modules[index])[NON_PERSISTENT])
        ]
        return [survey.aliases[path].name for path in paths if path in survey.aliases]

    def _lost(self, state: Tensors) -> list[Place]:
        """Return the attributes to blame, if a run that has only this state differs."""
        fresh = self._stage(state)
        self.between.rewind()
        found = self._run(fresh), _state_of(fresh)
        touched = fresh.attributes.touched()  # A layer may be left out at random.
        apart = [
            place
            for place in self.changed
            if place in touched
            and not is_alike(
                value_at(self.lasting.twins, place), value_at(fresh.twins, place), True
            )
        ]
        return apart or ([] if is_alike(self.expected, found, True) else self.changed)

    def _lost_in_eval_mode(self, caches: list[str]) -> list[Place]:
        """Find what training only records, and evaluation reads."""
        if not any(twin.training for twin in self.lasting.twins):
            return []
        fresh = self._stage({n: each for n, each in self.expected[1].items() if n not in caches})
        outputs = []
        for stage in (self.lasting, fresh):
            self.between.rewind()
            for twin in stage.twins:
                twin.training = False
            try:
                outputs.append(self._run(stage))
            except Exception as error:  # It may want other arguments then.
                outputs.append(type(error).__name__)
        return [] if is_alike(outputs[0], outputs[1], True) else self.changed

    def _stage(self, state: Tensors) -> Stage:
        self.start.rewind()  # For the same random weights.
        stage = Stage(self.plan, self.tensors, self.options, (), "sealed")
        for name, tensor in state.items():
            for index, kind, attribute in self.plan.survey.slots[name].sites.values():
                tensor_dict(stage.twins[index], kind)[attribute] = tensor.clone()
        return stage

    def _run(self, stage: Stage, vary: Callable[[Tensor], Tensor] | None = None) -> Any:
        def copied(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return sealed_copy(value)
            plain = _plain(value)
            is_real = plain.is_floating_point() and plain.layout == torch.strided and plain.numel()
            other = (vary(plain) if vary and is_real else plain).detach().clone()
            return other.requires_grad_().clone() if plain.requires_grad else other

        args, kwargs = copy_data(self.arguments, copied, {})
        method = find_method(stage.twins[0], self.options.method or "__call__")
        return copy_data(method(*args, **kwargs), _detached, {})


def _state_of(stage: Stage) -> Tensors:
    """Return the buffers, and the parameters that the forward may write, as they are now."""
    slots = stage.state.survey.slots.items()
    names = [name for name, slot in slots if slot.kind == BUFFERS or name in stage.state.copies]
    held = {name: stage.state.held(name) for name in names}
    return {name: x.detach().clone() for name, x in held.items() if isinstance(x, Tensor)}


def _detached(value: Any) -> Any:
    return value.detach().clone() if kind_of(type(value)) == "tensor" else value


def _plain(tensor: Tensor) -> Tensor:
    """Return the first member's values, as a leaf that needs a gradient if the tensor does."""
    if private.unwrapped(tensor) is tensor and not tensor.requires_grad:
        return tensor
    values = private.values_by_member(tensor)
    values = values[(0,) * len(private.batch_levels(tensor))].detach()
    return values.requires_grad_(bool(private.gradient_levels(tensor)))


def _spread(tensor: Tensor) -> Tensor:
    """Return values with another mean, that reach beyond the old ones on both sides."""
    steps = torch.arange(tensor.numel(), device=tensor.device).view(tensor.shape)
    size = 1 + tensor.abs().nan_to_num(0, 0, 0).max().clamp(max=1e3)
    return tensor + size * (3 * (2.4 * steps).cos() + 0.5).to(tensor.dtype)


def _halved(tensor: Tensor) -> Tensor:
    return tensor / 2


def _apart(function: Callable[[], Verdict], devices: set[torch.device]) -> Verdict:
    """Run in a thread of its own, which no transform, mode or checkpoint of this one reaches."""
    settings = [
        torch.device(torch.get_default_device()) if private.has_default_device() else None,
        *[
            torch.autocast(kind, torch.get_autocast_dtype(kind), cache_enabled=False)
            for kind in {device.type for device in devices} - {"meta"}
            if torch.is_autocast_enabled(kind)
        ],
    ]
    is_inference, has_gradients = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
    kind = torch.accelerator.current_accelerator()
    streams = [torch.accelerator.current_stream(d) for d in devices if kind and d.type == kind.type]

    def run() -> Verdict:
        for stream in streams:
            torch.accelerator.set_stream(stream)
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.inference_mode(is_inference))
            stack.enter_context(torch.set_grad_enabled(has_gradients))
            for setting in filter(None, settings):
                stack.enter_context(setting)
            return function()

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(contextvars.copy_context().run, run).result()
