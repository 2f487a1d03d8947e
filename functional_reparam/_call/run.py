"""One call: originals, then derived weights, then a replica, then output and updates."""

from functools import partial
from typing import Any

from torch import nn
from torch.func import functional_call

from .._base.protocol import Tensors
from .._modules.replica.replica import Replica
from .._weights.plan import Plan
from .extension import Extension
from .guards import Guard
from .options import CallOptions
from .remat import recompute_blocks, recomputed_modules
from .state import CallState
from .transformed import call_transformed
from .trial import watch_first_call
from .weights import CallWeights
from .writes import find_writes


def run_call(
    plan: Plan,
    tensors: Tensors,
    options: CallOptions,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    extension: Extension | None = None,
) -> tuple[Any, Tensors]:
    """Call the module on checked originals. Return its output, and the originals that change."""
    survey, arguments = plan.survey, (args, kwargs)
    extension = Extension() if extension is None else extension
    guard = Guard(survey, tensors, arguments)

    # 1. Plan: the chains are known, and the module says what it may write and what it recomputes.
    writes = find_writes(survey, options.method, plan.chains)
    recomputed = recomputed_modules(survey, options.remat)

    # 2. Derive each weight, or defer it to its layer.
    tensors = extension.originals(tensors, writes.parameters)
    weights = CallWeights(plan, tensors, options, writes.parameters, recomputed)
    extension.replace_weights(weights)

    # 3. Copy the buffers, and the parameters that the forward may write.
    state = CallState(weights, writes, arguments)

    # 4. Seat it all in a replica.
    replica = Replica(survey, weights.seated() | state.copies, options.training)
    weights.prepare(replica.modules)
    extension.prepare(replica.modules)
    recompute_blocks(survey, replica.modules, options.remat)
    state.watch(replica.modules)

    # 5. Run the replica. Each line wraps the one before it.
    innermost = partial(_forward, replica.modules, weights, state, options.method)
    forward = partial(extension.run, innermost, args, kwargs)
    forward = partial(watch_first_call, forward, state, options.method)
    forward = partial(weights.run, forward)
    output = replica.run(forward)

    # 6. Refuse what would be wrong in silence, and return what changed.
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
    call = partial(functional_call, target, tensors, tie_weights=False)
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
