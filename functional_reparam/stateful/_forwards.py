"""What runs when a stateful module is called, or one of its weights is read."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._base.protocol import Memo
from .._base.torch_private import (
    break_graph,
    is_eager_autograd,
)
from .._call.transformed import call_transformed
from .._modules.operations import operation_of
from .._modules.unsupported import PART
from .._weights.acting import run_layer
from .._weights.derive import Value
from ._frames import Calls, Frame, close_frame, continues, open_frame
from ._reads import read
from ._sites import Site

# Where a module's own `forward` attribute moves, as it would hide the class's.
OWN_FORWARD = "_reparam_forward"
_NEEDS_A_CALL = (
    "A part of an fr.as_module result with random, stateful or written weights cannot be one "
    "graph. Compile the whole module, or allow graph breaks."
)


def as_call(function: Callable[..., Any], name: str, model: Callable[..., Any]) -> Any:
    """`function` inside a frame, with the signature of `model`."""

    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        part = getattr(self, PART)
        if part is None:  # Made by the class, as a slice of a Sequential is.
            return model(self, *args, **kwargs)
        calls = part.calls
        if torch.compiler.is_compiling():
            unique = [] if calls.traced is not None else _unique(self, calls)
            if not unique:
                return function(self, *args, **kwargs)
            if part.is_root and not any([s.is_sharded(m) for m, s in unique]):  # noqa: C419
                # A graph cannot remember a draw from inside a checkpoint, so all come first.
                try:
                    calls.traced = {}
                    for reader, site in unique:
                        _traced(calls.traced, site, reader)
                    return function(self, *args, **kwargs)
                finally:
                    calls.traced = None
            break_graph(_NEEDS_A_CALL)
        elif not part.is_root and name == "forward" and continues(calls, self):
            return function(self, *args, **kwargs)
        frame = Frame()
        try:
            open_frame(frame, part, self, name)
            if frame.starts_call and not is_eager_autograd():
                return call_transformed(
                    self.modules(), lambda a, k: function(self, *a, **k), args, kwargs
                )
            return function(self, *args, **kwargs)
        finally:
            frame.is_open = False
            close_frame(frame, calls)

    # Dynamo limits the recompilations of each code object, so classes must not share one.
    method.__code__ = method.__code__.replace(co_name=name)
    return functools.update_wrapper(method, model, updated=())


def _unique(module: nn.Module, calls: Calls) -> list[tuple[nn.Module, Site]]:
    found = []
    for reader in module.modules():
        part = getattr(reader, PART, None)
        if part is not None and part.calls is calls:
            found += [(reader, site) for site in part.sites.values() if site.is_unique(reader)]
    return found


def _traced(values: Memo, site: Site, reader: nn.Module) -> Value:
    key = (site.weight.chain.name,)
    if key not in values:
        values[key] = site.advance(reader, site.tensors(reader), values)
    return values[key]  # type: ignore[no-any-return]


def value_of(module: nn.Module, attribute: str) -> Value:
    part = getattr(module, PART)
    site: Site = part.sites[attribute]
    if not site.weight.chain.links:
        return site.tensors(module)[site.weight.chain.name]
    if torch.compiler.is_compiling():
        if not site.is_unique(module):
            return site.weight.derive(site.tensors(module), site.training(module))[0]
        if part.calls.traced is not None:
            return _traced(part.calls.traced, site, module)
    return read(part.calls, site, module)


def own_forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(self, OWN_FORWARD)(*args, **kwargs)


def acting_forward(base: type) -> Callable[..., Tensor]:
    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Tensor:
        weight, operation = value_of(self, "weight"), operation_of(self, base)
        if operation is None:  # Its settings have changed since.
            return base.forward(self, *args, **kwargs)  # type: ignore[attr-defined, no-any-return]
        return run_layer(weight, operation, getattr(self, "bias", None), *args, *kwargs.values())

    return forward
