"""Recomputing submodules in backward, for `remat=` and for transformers' own switch."""

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from .._base import torch_private as private
from .._base.errors import suggest
from .._base.globs import matches
from .._base.torch_private import BUFFERS, PARAMETERS
from .._modules.survey import Survey
from .._weights.deferred.weight import Deferred
from ..func import remat

Seat = tuple[dict[str, Any], str]  # A module's dict of tensors, and a name in it.
# What a module of transformers calls to checkpoint its work, if its flag is set.
_FLAG, CHECKPOINT = "gradient_checkpointing", "_gradient_checkpointing_func"


def named_blocks(survey: Survey, patterns: tuple[str, ...], option: str = "remat") -> list[int]:
    """Return the indices of the outermost submodules that fit a glob and have a forward."""
    runs = {
        path[:-1]: index
        for path, index in survey.by_path.items()
        if path and type(survey.modules[index]).forward is not nn.Module.forward
    }
    for pattern in patterns:
        if not any(matches(path, [pattern]) for path in runs):
            hint = suggest(pattern, runs)
            if f"{pattern}." in survey.by_path:
                hint = f" For each one that it holds, write '{pattern}.*'."
            raise ValueError(
                f"{option}={pattern!r} matches no submodule of {survey.title} with a forward.{hint}"
            )
    found = [path for path in runs if matches(path, patterns)]
    outermost = [p for p in found if not any(p.startswith(f"{other}.") for other in found)]
    return list(dict.fromkeys(runs[path] for path in outermost))


def checkpointing_modules(modules: Iterable[Any]) -> list[nn.Module]:
    """Return, under `torch.func`, the modules in which transformers' checkpointing is on."""
    if not private.in_torch_func():
        return []
    return [m for m in modules if m.__dict__.get(_FLAG) is True and CHECKPOINT in m.__dict__]


def recomputed_modules(survey: Survey, patterns: tuple[str, ...]) -> list[nn.Module]:
    """Return the submodules that backward runs again. A compiler decides that for itself."""
    if torch.compiler.is_compiling():
        return []
    named = survey.cached(named_blocks, patterns) if patterns else []
    return [survey.modules[index] for index in named] + checkpointing_modules(survey.modules)


def seats_of(block: nn.Module, kind: str) -> list[Seat]:
    return [(vars(m)[kind], name) for m in block.modules() for name in vars(m)[kind]]


def as_checkpoint(block: nn.Module, recompute: Callable[..., Any]) -> Callable[..., Any]:
    """Return a `CHECKPOINT` for this module, from a function of the module, a call and its
    arguments.
    """
    weak: Any = weakref.ref(block)  # A cycle would keep the derived weights alive.

    def checkpoint(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # What a hook collects inside would have no gradient, as the logits of a router need.
        if any(vars(m)[private.FORWARD_HOOKS] for m in list(weak().modules())[1:]):
            return function(*args, **kwargs)
        return recompute(weak(), function, args, kwargs)

    return checkpoint


def recompute_blocks(survey: Survey, twins: list[Any], patterns: tuple[str, ...]) -> None:
    """Have a replica recompute the blocks that the globs or transformers name."""
    for twin in checkpointing_modules(twins):
        if torch.compiler.is_compiling():  # A compiler decides for itself what to keep.
            twin.__dict__[_FLAG] = False
        else:
            vars(twin)[CHECKPOINT] = as_checkpoint(twin, _with_state)
    if not patterns or torch.compiler.is_compiling():
        return
    for index in survey.cached(named_blocks, patterns):
        twin = twins[index]
        own = vars(twin).get("forward")
        vars(twin)["forward"] = functools.partial(_forward, weakref.ref(twin), own)


def _forward(weak: Any, own: Callable[..., Any] | None, /, *args: Any, **kwargs: Any) -> Any:
    block = weak()
    forward = own or type(block).forward.__get__(block)
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return _with_state(block, lambda *a, **k: forward(*a, **k), args, kwargs)  # It is no argument.


def _with_state(block: nn.Module, function: Any, args: Any, kwargs: Any) -> Any:
    """Recompute a block of a replica. Each run writes copies of its buffers, and one counts."""
    buffers = [seat for seat in seats_of(block, BUFFERS) if seat[0][seat[1]] is not None]

    def run(function: Any, args: Any, kwargs: Any) -> Any:
        copies = {id(held[name]): held[name].clone() for held, name in buffers}
        for held, name in buffers:
            held[name] = copies[id(held[name])]
        output = function(*args, **kwargs)
        after = [held[name] for held, name in buffers]
        return output, after, [tensor.requires_grad for tensor in after]

    seats = seats_of(block, PARAMETERS) + buffers
    output, after, learns = recomputed(seats, run, function, args, kwargs)
    for (held, name), tensor, keeps_gradient in zip(buffers, after, learns, strict=True):
        held[name] = tensor if keeps_gradient else tensor.detach()
    return output


def recomputed(seats: list[Seat], function: Callable[..., Any], *args: Any) -> Any:
    """Run `function` under `fr.func.remat`, with all that the seats hold among its arguments.

    A deferred weight passes what it is derived from, and so is derived inside.
    """
    values = [dict.get(*seat) for seat in seats]
    inputs = [value.inputs() if isinstance(value, Deferred) else value for value in values]
    deferred = [value if isinstance(value, Deferred) else None for value in values]

    def seated(inputs: list[Any], *args: Any) -> Any:
        before = [dict.get(*seat) for seat in seats]
        try:
            for (held, name), weight, given in zip(seats, deferred, inputs, strict=True):
                held[name] = given if weight is None else weight.with_inputs(*given)
            return function(*args)
        finally:
            for (held, name), value in zip(seats, before, strict=True):
                held[name] = value

    return remat(seated)(inputs, *args)
