"""One call: originals, then derived weights, then a replica, then output and updates."""

import functools
from typing import Any

import torch
from torch import nn
from torch.func import functional_call

from .._base.protocol import Tensors
from .._replica.replica import Replica
from .._weights.plan import Plan
from .guards import Guard
from .options import Options
from .state import CallState
from .transformed import call_transformed, without_checkpoints
from .weights import CallWeights
from .writes import Writes, find_writes, writes_while_tracing


def run(
    plan: Plan, tensors: Tensors, options: Options, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, Tensors]:
    """Call the module on checked originals. Return its output, and the originals that change."""
    arguments = args, kwargs
    guard = Guard(plan.survey, tensors, arguments)
    writes = _read_code(plan, options.method)
    weights = CallWeights(plan, tensors, options, writes.parameters, arguments)
    state = CallState(weights, writes, arguments)

    replica = Replica(
        plan.survey, weights.seated() | state.copies, options.training, spares=plan.spares
    )
    weights.prepare(replica.modules)
    state.watch(replica.modules)

    forward = functools.partial(
        _forward, replica.modules, state.carried, options.method, *arguments
    )
    output = replica.run(weights.around(forward))
    return guard.check(output, replica.modules), state.updates(options)


def _read_code(plan: Plan, method: str | None) -> Writes:
    if not torch.compiler.is_dynamo_compiling():
        return find_writes(plan.survey, method, plan.chains)
    names, statistics = writes_while_tracing(plan.survey.modules[0], method, tuple(plan.chains))
    return Writes({name: [] for name in names}, statistics)


def _forward(
    twins: list[Any],
    buffers: Tensors,
    method: str | None,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """Run the replica. `buffers` is left holding what the forward made of each buffer."""
    target, prefix = (twins[0], "") if method is None else (_Method(twins[0], method), "module.")
    carried = {prefix + path: tensor for path, tensor in buffers.items()}
    call = functools.partial(functional_call, target, carried, tie_weights=False)
    without_checkpoints(twins)
    output = call_transformed(twins, call, args, kwargs)
    for path in list(buffers):
        buffers[path] = carried.get(prefix + path)  # type: ignore[assignment]
    return output


class _Method(nn.Module):
    """Lets `functional_call`, which only calls modules, reach another method."""

    def __init__(self, module: nn.Module, method: str) -> None:
        super().__init__()
        self.module, self.method = module, method

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return find_method(self.module, self.method)(*args, **kwargs)


def find_method(module: nn.Module, method: str) -> Any:
    """Follow a dotted name. None if it leads nowhere."""
    target: Any = module
    for part in method.split("."):
        target = getattr(target, part, None)
    return target
