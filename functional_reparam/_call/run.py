"""One call: originals, then derived weights, then a replica, then output and updates."""

import functools
from typing import Any

import torch
from torch import nn
from torch.func import functional_call

from .._base.protocol import Tensors
from .._modules.replica.replica import Replica
from .._samples.rows.batch import MixedBatch
from .._weights.plan import Plan
from .guards import Guard
from .options import Options
from .remat import checkpointing, named_blocks, recompute_blocks
from .state import CallState
from .transformed import call_transformed
from .trial import on_trial
from .weights import CallWeights
from .writes import find_writes


def run(
    plan: Plan, tensors: Tensors, options: Options, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, Tensors]:
    """Call the module on checked originals. Return its output, and the originals that change."""
    arguments = args, kwargs
    guard = Guard(plan.survey, tensors, arguments)
    writes = find_writes(plan.survey, options.method, plan.chains)
    is_eager = not torch.compiler.is_compiling()
    named = plan.survey.fact(named_blocks, options.remat) if options.remat and is_eager else []
    blocks = [plan.survey.modules[i] for i in named] + checkpointing(plan.survey.modules * is_eager)
    mixed = None
    if options.rows is not None:
        kind = options.kind_of_call(plan.survey.modules[0], arguments)
        mixed = MixedBatch(plan, tensors, options.rows, tuple(writes.parameters), kind)
        tensors = mixed.tensors
    weights = CallWeights(plan, tensors, options, writes.parameters, blocks)
    if mixed is not None:
        mixed.take_over(weights)
    state = CallState(weights, writes, arguments)

    replica = Replica(plan.survey, weights.seated() | state.copies, options.training)
    weights.prepare(replica.modules)
    if mixed is not None:
        mixed.prepare(replica.modules)
    recompute_blocks(replica.modules, named)
    state.watch(replica.modules)

    def forward() -> Any:
        call = functools.partial(_forward, replica.modules, weights, state, options.method)
        return call(*arguments) if mixed is None else mixed.run(call, replica.modules, *arguments)

    output = replica.run(lambda: weights.run(lambda: on_trial(forward, state, options.method)))
    return guard.check(output, replica.modules), state.updates(options)


def _forward(
    twins: list[Any],
    weights: CallWeights,
    state: CallState,
    method: str | None,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """Run the replica on the derived weights, and leave in `state` what became of each buffer.

    The replica holds these tensors already, so it keeps them for a checkpoint's recomputation.
    """
    target, tensors, prefix = twins[0], weights.built_by_path() | state.by_path(), ""
    if method is not None:
        target, prefix = _Method(target, method), "module."
        tensors = {prefix + path: tensor for path, tensor in tensors.items()}
    call = functools.partial(functional_call, target, tensors, tie_weights=False)
    output = call_transformed(twins, call, args, kwargs)
    state.carried = {path: tensors.get(prefix + path) for path in state.carried}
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
