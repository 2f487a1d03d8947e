"""A replica that holds the weights of one call, ready to run."""

from functools import partial
from typing import Any

import torch
from torch import nn
from torch.func import functional_call

from .._base.protocol import Tensors
from .._modules.replica.rebinding import Purpose
from .._modules.replica.replica import Replica
from .._modules.survey import Survey
from .._weights.plan import Plan
from .attributes import Attributes
from .extension import Extension
from .modes import expected_modes, set_modes
from .options import CallOptions
from .remat import recompute_blocks, recomputed_modules
from .state import CallState
from .transformed import call_transformed
from .trial import watch_first_call
from .weights import CallWeights
from .writes import find_writes


class Stage:
    """Does all that comes before the forward.

    Attributes:
        twins: The replica's modules.
        state: The copies that the forward may write.
        attributes: What else the replica holds. A compiled call has none.
        mode: What may decide which code runs.
    """

    def __init__(
        self,
        plan: Plan,
        tensors: Tensors,
        options: CallOptions,
        arguments: Any,
        purpose: Purpose = "call",
        extension: Extension | None = None,
    ) -> None:
        survey, is_eager = plan.survey, not torch.compiler.is_compiling()
        self._options, self._extension = options, extension or Extension()
        is_training = survey.modules[0].training if options.training is None else options.training
        self.mode = options.method, is_training, torch.is_grad_enabled()
        if (
            is_eager
            and purpose == "call"
            and survey.cached(calls_that_write_no_tensor).get(self.mode)
        ):
            purpose = "later call"

        # 1. Plan: the module says what it may write and what it recomputes.
        writes = find_writes(survey, options.method, plan.chains, options.training is not None)
        recomputed = recomputed_modules(survey, options.remat)
        tensors = self._extension.originals(tensors, writes.parameters)
        for _ in range(2):  # Again if the module's own `train()` gives other modes than last time.
            # 2. Derive each weight, or defer it to its layer.
            modes = expected_modes(survey, options.training)
            weights = CallWeights(plan, tensors, options, modes, writes.parameters, recomputed)
            self._extension.replace_weights(weights)

            # 3. Copy the buffers, and the parameters that the forward may write.
            state = CallState(weights, writes, arguments)

            # 4. Seat it all in a replica.
            replica = Replica(survey, weights.seated() | state.copies, options.training, purpose)
            weights.prepare(replica.modules)
            state.watch(replica.modules)
            if set_modes(state, options.training, modes):
                break
        self._extension.prepare(replica.modules)
        recompute_blocks(survey, replica.modules, options.remat)
        self._replica, self.twins, self.state = replica, replica.modules, state
        if is_eager:
            self.attributes = Attributes(survey, self.twins, replica.copies)

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Return the replica's output. Each line wraps the one before it."""
        forward = partial(self._extension.run, self._forward, args, kwargs)
        forward = partial(watch_first_call, forward, self.state, self.mode, (args, kwargs))
        forward = partial(self.state.weights.run, forward)
        return self._replica.run(forward)

    def _forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run on the derived weights.

        The replica holds these tensors already, so it keeps them for a checkpoint's recomputation.
        """
        state, method = self.state, self._options.method
        target, prefix = self.twins[0], ""
        tensors = state.weights.built_by_path() | state.by_path()
        for path in state.survey.dotted:  # `functional_call` would take it for a submodule's.
            tensors.pop(path, None)
        if method is not None:
            target, prefix = _Method(target, method), "module."
            tensors = {prefix + path: tensor for path, tensor in tensors.items()}
        call = partial(functional_call, target, tensors, tie_weights=False)
        given = list(tensors)
        output = call_transformed(self.twins, call, args, kwargs)
        state.note_rebound({path[len(prefix) :]: tensors.get(path) for path in given})
        return output


def calls_that_write_no_tensor(survey: Survey) -> dict[Any, bool]:
    """Return, by mode, whether the calls so far have left all plain tensors alone."""
    return {}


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
