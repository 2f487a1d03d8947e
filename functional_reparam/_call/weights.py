"""The weights of one call: deriving them, and seating them in its replica."""

import contextlib
from collections.abc import Container
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from .._base import torch_private as private
from .._base.protocol import Tensors
from .._weights.derive import derive_all
from .._weights.plan import Plan
from .options import Options


class CallWeights:
    """What the chains give for one call.

    Args:
        plan: The checked plan.
        tensors: All originals.
        options: The callable's options.
        written: The tensors that the forward may write, which must be built.
        stacked: Whether the plan's stacks may be used.

    Attributes:
        built: By first name, the tensors that are ready.
        state: By key, the next state of the transforms.
        certain: The keys in `state` that count as changed whatever their values.
    """

    def __init__(
        self, plan: Plan, tensors: Tensors, options: Options, written: Container[str], stacked: bool
    ) -> None:
        generator = options.generator
        recomputing = not torch.compiler.is_compiling() and private.in_backward()
        before = generator.get_state() if generator is not None and recomputing else None
        derived = derive_all(plan, tensors, options.training, generator, written, stacked)
        if generator is not None and before is not None:
            _refuse_redrawn(generator, before)
        self.built, self.state = derived.weights, derived.state
        self.certain = [key for key in derived.state if key not in derived.unsure]
        self._plan, self._deferred = plan, derived.deferred

    def values(self) -> dict[str, Any]:
        """What a replica holds, by first name. A value that is no tensor is called to get one."""
        # The compiler drops a weight that nothing reads.
        tracing = torch.compiler.is_dynamo_compiling()
        return self.built | {k: v() if tracing else v for k, v in self._deferred.items()}

    def seat(self, twins: list[Any]) -> None:
        """Prepare the modules of a replica that hold a weight which is not built."""
        for name, weight in self._deferred.items():
            weight.seat(twins[self._plan.owners[name]])

    def running(self) -> AbstractContextManager[Any]:
        """What the forward runs inside."""
        return contextlib.nullcontext()


def _refuse_redrawn(generator: torch.Generator, before: Tensor) -> None:
    """Raise if a recomputed checkpoint drew from a generator that nothing has rewound."""
    if not torch.equal(generator.get_state(), before):
        generator.set_state(before)
        raise RuntimeError(
            "Activation checkpointing is recomputing this call, but it does not rewind an explicit "
            "generator, so the gradient would belong to other random numbers. Pass generator=None, "
            "or checkpoint inside the module."
        )
