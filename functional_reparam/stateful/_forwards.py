"""What runs when a stateful module is called, or one of its weights is read."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._base.torch_private import (
    BUFFERS,
    PARAMETERS,
    break_graph,
    in_backward,
    in_torch_func,
    is_eager_autograd,
    is_sharded,
)
from .._call.changes import assert_unchanged
from .._call.remat import CHECKPOINT, as_checkpoint, checkpointing_modules, recomputed, seats_of
from .._call.transformed import call_transformed
from .._modules.operations import operation_of
from .._modules.unsupported import PART
from .._weights.deferred.backward import recomputing_weights
from .._weights.deferred.weight import Value, run_layer
from ._frames import Calls, Frame, ModuleState, can_reuse_callers_frame, in_frame
from ._reads import derive_ahead, read
from ._sites import Site
from ._writes import cannot_store_message

# Where a module's own `forward` attribute moves, as it would hide the class's.
OWN_FORWARD = "_reparam_forward"
_NEEDS_A_CALL = (
    "A part of an fr.as_module result with random, stateful or written weights cannot be one "
    "graph. Compile the whole module, or allow graph breaks."
)


def as_call(function: Callable[..., Any], name: str, model: Callable[..., Any]) -> Any:
    """Return `function` inside a frame, with the signature of `model`."""

    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        part = getattr(self, PART)
        if part is None:  # Made by the class, as a slice of a Sequential is.
            return model(self, *args, **kwargs)
        calls = part.calls
        if torch.compiler.is_compiling():
            once = [] if calls.traced is not None else _derived_once(self, calls)
            if not once:
                return function(self, *args, **kwargs)
            if part.is_root and not any([s.is_sharded(m) for m, s in once]):
                # A graph cannot remember a draw from inside a checkpoint, so all come first.
                try:
                    calls.traced = {}
                    values: list[Any] = [_traced(calls, site, reader) for reader, site in once]
                    written = [
                        (site.weight.chain.name, value, value.detach().clone())
                        for (_, site), value in zip(once, values, strict=True)
                        if site.weight.written
                    ]
                    output = function(self, *args, **kwargs)
                    for key, value, before in written:
                        assert_unchanged(before, value.detach(), cannot_store_message(key))
                    return output
                finally:
                    calls.traced = None
            break_graph(_NEEDS_A_CALL)
        elif not part.is_root and name == "forward" and can_reuse_callers_frame(calls, self):
            return function(self, *args, **kwargs)
        call = functools.partial(_run, part, self, name, function, (args, kwargs))
        return in_frame(part, self, name, call)

    # Dynamo limits the recompilations of each code object, so classes must not share one.
    method.__code__ = method.__code__.replace(co_name=name)
    return functools.update_wrapper(method, model, updated=())


def _run(
    part: ModuleState, module: nn.Module, name: str, function: Any, arguments: Any, frame: Frame
) -> Any:
    """Run a method. A lazy call and a sharded block keep their weights out of autograd."""

    def call() -> Any:
        modules = module.modules() if frame.starts_call else ()
        return call_transformed(modules, lambda a, k: function(module, *a, **k), *arguments)

    if frame.starts_call and (blocks := checkpointing_modules(module.modules())):
        return _with_recomputed_blocks(blocks, call)
    is_block = name == "forward" and not part.is_root and is_sharded(module)
    is_lazy = frame.starts_call and part.calls.lazy and not in_torch_func()
    is_plain = frame.starts_call and frame.call.is_whole and frame.call.is_plain and not is_lazy
    if is_plain and frame.cache is not None and is_eager_autograd() and not part.calls.on_gradient:
        derive_ahead(part, module, frame.cache)
    is_sparing = part.builds and (is_block or is_lazy) and not in_backward()
    return recomputing_weights(call) if is_sparing else call()


def _with_recomputed_blocks(blocks: list[nn.Module], call: Callable[[], Any]) -> Any:
    """Make transformers' checkpoints use `fr.func.remat` during a call."""
    before = [vars(block)[CHECKPOINT] for block in blocks]
    try:
        for block in blocks:
            vars(block)[CHECKPOINT] = as_checkpoint(block, _recompute)
        return call()
    finally:
        for block, function in zip(blocks, before, strict=True):
            vars(block)[CHECKPOINT] = function


def _recompute(block: nn.Module, function: Any, args: Any, kwargs: Any) -> Any:
    """Recompute a block as a call of its own, given the weights that may be derived only once."""
    seats = seats_of(block, PARAMETERS) + seats_of(block, BUFFERS)
    part = getattr(block, PART, None)
    if part is None:
        return recomputed(seats, lambda f, a, k: f(*a, **k), function, args, kwargs)
    once = {
        (site.weight.chain.name, site.training(reader)): read(part.calls, site, reader)
        for reader, site in _derived_once(block, part.calls)
    }
    for reader in block.modules():
        for site in getattr(getattr(reader, PART, None), "sites", {}).values():
            seats += [each.seat(m, key) for m, each in site.lineage(reader) for key in each.stores]

    def run(function: Any, args: Any, kwargs: Any) -> Any:
        def with_weights(frame: Frame) -> Any:
            frame.cache = dict(once)
            return function(*args, **kwargs)

        return in_frame(part, block, "forward", with_weights)

    return recomputed(seats + [(once, key) for key in once], run, function, args, kwargs)  # type: ignore[misc]


def _derived_once(module: nn.Module, calls: Calls) -> list[tuple[nn.Module, Site]]:
    found = []
    for reader in module.modules():
        part = getattr(reader, PART, None)
        if part is not None and part.calls is calls:
            found += [
                (reader, site) for site in part.sites.values() if site.must_derive_once(reader)
            ]
    return found


def _traced(calls: Calls, site: Site, reader: nn.Module) -> Value:
    values, key = calls.traced, (site.weight.chain.name,)
    assert values is not None
    if key not in values:
        ctx = site.weight.chain.context(site.training(reader), calls.generator, values)
        values[key] = site.advance(reader, site.given(reader), ctx)
    return values[key]  # type: ignore[no-any-return]


def value_of(module: nn.Module, attribute: str) -> Value:
    part = getattr(module, PART)
    site: Site = part.sites[attribute]
    if not site.weight.chain.links:
        return site.stored_tensors(module)[site.weight.chain.name]
    if torch.compiler.is_compiling():
        if not site.must_derive_once(module):
            ctx = site.weight.chain.context(site.training(module), part.calls.generator)
            return site.derive(site.given(module), ctx)[0]
        if part.calls.traced is not None:
            return _traced(part.calls, site, module)
    return read(part.calls, site, module)


def own_forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(self, OWN_FORWARD)(*args, **kwargs)


def acting_forward(base: type) -> Callable[..., Tensor]:
    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Tensor:
        weight, operation = value_of(self, "weight"), operation_of(self, base)
        if operation is None:  # Its settings have changed since.
            return base.forward(self, *args, **kwargs)  # type: ignore[attr-defined, no-any-return]
        return run_layer(weight, operation, getattr(self, "bias", None), *args, **kwargs)

    return forward
