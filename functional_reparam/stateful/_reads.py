"""The value that a weight has where it is read: in a call, outside one, or in a recomputation."""

import functools

import torch
from torch import Tensor, nn

from .._base.protocol import Tensors
from .._base.tensors import differs
from .._base.torch_private import (
    backward_pass,
    has_values,
    is_eager_autograd,
    never_traced,
    saving_hook,
    unobserved,
    version,
)
from .._weights.derive import Value, changes_state
from .._weights.lean import PLAIN, Lean, region_now
from .._weights.random import random_state, same_random_state
from ._frames import WAITING, Call, Calls, Frame, current, recomputed, take_back
from ._sites import Draw, Site


@never_traced
def read(calls: Calls, site: Site, reader: nn.Module) -> Value:
    """The value that a weight has for the code that is running."""
    frame, weight = current(calls), site.weight
    key = (weight.chain.name, site.training(reader))
    region = region_now()
    if frame is not None and weight.written and frame.region[0] is region[0]:
        region = frame.region  # What is written under no_grad must be there for the next reader.
    cache = frame.cache if frame is not None and frame.region == region else None
    if cache is not None and key in cache:
        return cache[key]  # type: ignore[no-any-return]
    if weight.written:
        with torch.set_grad_enabled(region[1]):
            value = _derive(calls, frame, site, reader)
    elif frame is not None and region == PLAIN and isinstance(hook := saving_hook(), Lean):
        value = _derive_lean(hook, calls, frame, site, reader)
    else:
        value = _derive(calls, frame, site, reader)
    built = value if isinstance(value, Tensor) else value.x
    if calls.on_gradient is not None and getattr(built, "grad_fn", None) is not None:
        built.register_hook(functools.partial(calls.on_gradient, key[0]))
    if frame is None and backward_pass() == -1 and is_eager_autograd():
        value = _lend(calls, site, reader, value)
    if weight.written:
        _refuse_lost_write(frame, key, value)
    if cache is not None:
        cache[key] = value
    if weight.is_buffer and frame is not None and isinstance(value, Tensor):
        frame.call.buffers.append((key[0], value, version(value)))
    return value


def _lend(calls: Calls, site: Site, reader: nn.Module, value: Value) -> Tensor:
    """Remember a weight that is read outside any call, to notice a write into it."""
    take_back(calls)
    weight: Tensor = value if isinstance(value, Tensor) else value()
    is_plain = type(weight) is Tensor and has_values(weight) and weight.layout == torch.strided
    if is_plain and not any(weight is tensor for tensor in site.originals(reader)):
        with unobserved():
            calls.lent = site.weight.chain.name, weight.detach(), weight.detach().clone()
    return weight


def _refuse_lost_write(frame: Frame | None, key: tuple[str, bool], value: Value) -> None:
    while frame is not None:
        earlier = None if frame.cache is None else frame.cache.get(key)
        if isinstance(earlier, Tensor) and isinstance(value, Tensor):
            with unobserved():
                is_lost = differs(earlier, value)
            if is_lost:
                raise RuntimeError(
                    f"The forward writes the derived {key[0]!r}, but a checkpoint, sharded block "
                    "or no_grad call derives it anew. Make the write a link of its chain."
                )
        frame = frame.parent


def _derive(calls: Calls, frame: Frame | None, site: Site, reader: nn.Module) -> Value:
    tensors = site.tensors(reader)
    if not site.varies(reader):
        if frame is None:  # Outside a call an adapter's dropout does not count.
            is_outside = site.weight.acting and backward_pass() == -1
            return site.weight.derive(tensors, site.training(reader) and not is_outside)[0]
        return site.weight.derive(tensors, site.training(reader), frame.cache)[0]
    if backward_pass() != -1 and torch.is_grad_enabled():
        return _in_backward(calls, frame, site, reader, tensors)
    if frame is None:
        return site.weight.derive(tensors, False)[0]
    return _in_forward(calls, frame.call, site, reader, tensors)


def _derive_lean(lean: Lean, calls: Calls, frame: Frame, site: Site, reader: nn.Module) -> Value:
    weight, tensors, training = site.weight, site.tensors(reader), site.training(reader)
    draw = _draw(frame.call, site, reader, tensors) if site.varies(reader) else None

    def again() -> Value:
        if draw is None:
            return weight.derive(tensors, training)[0]
        return draw.repeat(weight, tensors, training)

    def first() -> Value:
        return again() if draw is None else draw.use(site, reader, tensors)

    fixed = {key: t for key, t in tensors.items() if draw is None or key not in weight.state}
    return lean.derive(first, again, fixed)


def _draw(call: Call, site: Site, reader: nn.Module, tensors: Tensors) -> Draw:
    """The call's draw for a weight. A method that steps an optimizer then gets a new one."""
    weight = site.weight
    key = (weight.chain.name, site.training(reader))
    versions = [version(tensor) for name, tensor in tensors.items() if name not in weight.state]
    draw = call.draws.get(key)
    if draw is None or (call.entry[1] != "forward" and draw.versions != versions):
        if draw is not None and draw.memo is call.memo:
            call.memo = {}
        with unobserved():
            state = {name: tensors[name].clone() for name in weight.state}
        random = random_state(tensors[weight.chain.inputs[0]].device)
        draw = call.draws[key] = Draw(state, random, versions, call.memo)
    return draw


def _in_forward(calls: Calls, call: Call, site: Site, reader: nn.Module, tensors: Tensors) -> Value:
    hook, has_gradients = region_now()
    may_be_recomputed = hook is not None or (call.is_plain and not has_gradients)
    if may_be_recomputed and call not in calls.waiting:
        calls.waiting.append(call)
    return _draw(call, site, reader, tensors).use(site, reader, tensors)


def _in_backward(
    calls: Calls, frame: Frame | None, site: Site, reader: nn.Module, tensors: Tensors
) -> Value:
    weight, training = site.weight, site.training(reader)
    call = recomputed(calls, None) if frame is None else frame.call
    if call is not None:
        draw = call.draws.get((weight.chain.name, training))
        if draw is not None:
            return draw.repeat(weight, tensors, training)
        if call.is_whole and not weight.state:  # The checkpoint has rewound the generators.
            return _in_forward(calls, call, site, reader, tensors)
    device = tensors[weight.chain.inputs[0]].device
    before = random_state(device)
    value, updates = weight.derive(tensors, training)
    if not changes_state(weight.chain, tensors, updates) and same_random_state(
        before, random_state(device)
    ):
        return value
    raise RuntimeError(
        f"Activation checkpointing is recomputing {weight.chain.name!r}, but the state or random "
        f"draw that {weight.chain} used is gone, so the gradient would be wrong. Checkpoint inside "
        f"the module and not around it, and run backward within {WAITING} calls."
    )
