"""The value that a weight has where it is read: in a call, outside one, or in a recomputation."""

import functools
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn

from .._base import torch_private as private
from .._base.draws import Draws
from .._base.protocol import Context, Memo, Tensors
from .._base.tensors import differs
from .._modules.unsupported import PART
from .._weights.deferred.backward import autograd_scope, recomputed_in_backward
from .._weights.deferred.readers import WriteCheck, as_temporary
from .._weights.deferred.weight import Deferred, Value
from .._weights.stacking import find_stacks, has_forward_many
from ._frames import (
    WAITING,
    Call,
    Calls,
    FirstUse,
    Frame,
    ModuleState,
    current_frame,
    recomputed,
)
from ._sites import Site
from ._writes import WrittenInCall, as_writable


@private.never_traced
def read(calls: Calls, site: Site, reader: nn.Module) -> Value:
    """Return the value that a weight has for the code that is running."""
    frame, weight = current_frame(calls), site.weight
    if frame is None and not private.in_backward():
        return _read_outside_call(calls, site, reader)
    key, scope = (weight.chain.name, site.training(reader)), autograd_scope()
    if frame is not None and weight.written and frame.scope[0] is scope[0]:
        scope = frame.scope  # What is written under no_grad must be there for the next reader.
    cache = frame.cache if frame is not None and frame.scope == scope else None
    if cache is not None and key in cache:
        return cache[key]  # type: ignore[no-any-return]
    if cache is not None and site in cache:
        early, given, versions = cache.pop(site)
        now = [site.stored(reader, name) for name in site.stores]
        if all(map(is_, now, given)) and private.versions(given) == versions:
            cache[key] = early
            return early  # type: ignore[no-any-return]
    if weight.written:
        with torch.set_grad_enabled(scope[1]):
            value = _derive(calls, frame, site, reader)
        _refuse_second_copy(frame, key, value)
        if frame is not None and frame.cache is not None and not private.in_backward():
            assert isinstance(value, Tensor)
            with private.without_dispatch_modes():
                written = WrittenInCall(site, reader, value, value.detach().clone())
            frame.call.written.setdefault(key[0], written)
    else:
        value = _derive(calls, frame, site, reader)
    _report_gradient(calls, key[0], value)
    if frame is not None and frame.cache is None and not weight.is_buffer:  # Outside a forward.
        built = value.read() if isinstance(value, Deferred) else value
        return as_writable(built, site, reader, site.varies(reader))  # type: ignore[no-any-return]
    if frame is not None and isinstance(value, Deferred):
        frame.call.deferred.append(value)
    elif frame is not None and weight.is_buffer and isinstance(value, Tensor):
        value = as_temporary(value)
        frame.call.buffers.append(WriteCheck(key[0], value))
    if cache is not None:
        cache[key] = value
    return value


@private.never_traced
def derive_ahead(part: ModuleState, root: nn.Module, cache: Memo) -> None:
    """Derive small weights in one go. A reader takes one only if its originals are unchanged."""
    if part.groups is None:
        parts = [(m, getattr(m, PART, None)) for m in list(root.modules())[1:]]
        sites = [(m, s) for m, p in parts if p and p.calls is part.calls for s in p.sites.values()]
        places = {
            s.weight.chain: (m, s) for m, s in sites if s.weight.may_be_lazy and not s.weight.acting
        }
        groups = find_stacks(filter(has_forward_many, places))
        by_name = {chain.name: place for chain, place in places.items()}
        part.groups = [(group, [by_name[name] for name in group.names]) for group in groups]
    for group, members in part.groups:
        given = [{key: site.stored(reader, key) for key in site.stores} for reader, site in members]
        tensors: Any = {key: tensor for each in given for key, tensor in each.items()}
        weights, _ = group.derive(tensors, group.chain.context()) or ({}, {})
        for (_, site), own, weight in zip(members, given, weights.values(), strict=False):
            cache[site] = weight, own.values(), private.versions(own.values())


def _report_gradient(calls: Calls, name: str, value: Value) -> None:
    if calls.on_gradient is not None:
        built = value if isinstance(value, Tensor) else value.x
        if getattr(built, "grad_fn", None) is not None:
            built.register_hook(functools.partial(calls.on_gradient, name))


def _read_outside_call(calls: Calls, site: Site, reader: nn.Module) -> Tensor:
    """Return the weight with no draw and no change of state."""
    return as_writable(_derive_outside_call(calls, site, reader, {}), site, reader)  # type: ignore[no-any-return]


def _derive_outside_call(calls: Calls, site: Site, reader: nn.Module, known: Tensors) -> Tensor:
    given, chain = site.stored_tensors(reader), site.weight.chain
    for key, (module, source) in site.upstream(reader).items():
        given[key] = (
            known[key] if key in known else _derive_outside_call(calls, source, module, known)
        )
    training = site.training(reader) and not (site.weight.acting or site.varies(reader))
    value = site.derive(given, chain.context(training))[0]
    _report_gradient(calls, chain.name, value)
    known[chain.name] = value.build() if isinstance(value, Deferred) else value
    return known[chain.name]


def _refuse_second_copy(frame: Frame | None, key: tuple[str, bool], value: Value) -> None:
    """Raise if an enclosing frame holds the weight, and the forward has written that one."""
    while frame is not None:
        earlier = None if frame.cache is None else frame.cache.get(key)
        if isinstance(earlier, Tensor) and isinstance(value, Tensor):
            with private.without_dispatch_modes():
                is_lost = differs(earlier, value)
            if is_lost:
                raise RuntimeError(
                    f"The forward writes the derived {key[0]!r}, but a checkpoint, sharded block "
                    "or no_grad call derives it anew. Make the write a link of its chain."
                )
        frame = frame.parent


def _derive(calls: Calls, frame: Frame | None, site: Site, reader: nn.Module) -> Value:
    given, varies = site.given(reader), site.varies(reader)
    for key, (module, source) in site.upstream(reader).items() if site.sources else ():
        if source.weight.written:  # As in the callable, it has its value from before the write.
            given[key] = _derive(calls, frame, source, module)  # type: ignore[assignment]
    draws_late = calls.generator is not None and site.weight.acting  # As an adapter's dropout does.
    call = None if frame is None else frame.call
    if varies or draws_late:
        call = call or recomputed(calls, None)
    if call is not None and call.buffers_before:
        given |= {key: value for key, value in call.buffers_before.items() if key in given}

    def context(memo: Memo | None) -> Context:
        return site.weight.chain.context(site.training(reader), calls.generator, memo)

    if call is not None and (varies or draws_late):
        calls.await_recomputation(call)
    if varies and (call is None or (private.in_backward() and torch.is_grad_enabled())):
        return _in_backward(call, site, reader, given, context(None if call is None else call.memo))
    if varies:
        assert call is not None
        first = _first_use(call, site, given, context(None))
        ctx, fixed = context(first.memo), {k: t for k, t in given.items() if k not in site.state}
        again = functools.partial(first.repeat, site, given, ctx)
        return _derive_again_in_backward(
            site, lambda: first.derive(site, reader, given, ctx), fixed, again
        )
    # A recipe for backward keeps its context, whose memo must therefore hold no weight.
    memo = None if frame is None or frame.cache is None else frame.cache.setdefault("memo", {})
    ctx = context(call.memo if call and draws_late else memo)
    if calls.lazy and calls.on_gradient is None and not private.in_torch_func():
        return site.derive(given, ctx, lazy=True)[0]
    return _derive_again_in_backward(site, lambda: site.derive(given, ctx)[0], given)


def _derive_again_in_backward(site: Site, derive: Any, fixed: Tensors, again: Any = None) -> Value:
    """Derive a weight that backward may derive again, unless the forward will change it."""
    is_kept = site.weight.written or not site.weight.start
    return derive() if is_kept else recomputed_in_backward(derive, fixed, again)  # type: ignore[no-any-return]


def _first_use(call: Call, site: Site, given: Tensors, ctx: Context) -> FirstUse:
    """Return the call's record of a weight.

    A method that steps an optimizer then gets a new one.
    """
    key = (ctx.name, ctx.training)
    versions = private.versions([t for name, t in given.items() if name not in site.state])
    first = call.uses.get(key)
    if first is None or (call.entry[1] != "forward" and first.versions != versions):
        if first is not None and first.memo is call.memo:
            call.memo = {}
        with private.without_dispatch_modes():
            state = {name: given[name].clone() for name in site.state}
        draws = Draws([given[site.weight.chain.inputs[0]].device, ctx.generator])
        first = call.uses[key] = FirstUse(state, draws, versions, call.memo)
    return first


def _in_backward(
    call: Call | None, site: Site, reader: nn.Module, given: Tensors, ctx: Context
) -> Value:
    if call is not None and (ctx.name, ctx.training) in call.uses:
        return call.uses[ctx.name, ctx.training].repeat(site, given, ctx)
    if call is not None and call.is_whole and not site.state and ctx.generator is None:
        # The checkpoint has rewound the generators.
        return _first_use(call, site, given, ctx).derive(site, reader, given, ctx)
    before = Draws([given[site.weight.chain.inputs[0]].device, ctx.generator])
    value, updates = site.derive(given, ctx)
    if not (updates or before.torch_drew()):
        return value
    raise RuntimeError(
        f"Activation checkpointing is recomputing {ctx.name!r}, but the state or random draw that "
        f"{site.weight.chain} used is gone, so the gradient would be wrong. Checkpoint inside the "
        f"module and not around it, and run backward within {WAITING} calls."
    )
