"""The weights of one call: deriving them, and seating them in its replica."""

import functools
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._base import torch_private as private
from .._base.protocol import Tensors
from .._base.torch_private import PARAMETERS
from .._modules.operations import operation_of
from .._weights.deferred.backward import recomputing_weights
from .._weights.deferred.weight import Deferred, replay_in_backward, run_layer
from .._weights.derive import Derivation, weights_of
from .._weights.plan import Plan
from .options import CallOptions


class CallWeights(Derivation):
    """What the chains give for one call. `values` has every tensor of the module.

    Args:
        plan: The checked plan.
        tensors: All originals.
        options: The callable's options.
        modes: The mode of each module, or one for all, or None for their own.
        written: The tensors that the forward may write, which must be built.
        blocks: The submodules that are recomputed, and so derive their weights themselves.
    """

    def __init__(
        self,
        plan: Plan,
        tensors: Tensors,
        options: CallOptions,
        modes: Sequence[bool] | bool | None,
        written: Collection[str],
        blocks: list[nn.Module],
    ) -> None:
        super().__init__(plan, tensors, modes, options.generator)
        eager = not torch.compiler.is_compiling()
        self._is_lazy = options.lazy and eager and not private.in_torch_func()
        self._inside = {plan.survey.index_of[id(m)] for block in blocks for m in block.modules()}
        if eager and plan.stacks and not (options.lazy or blocks) and private.is_eager_autograd():
            self._derive_stacks(written)
        if eager and options.generator is not None:  # For a checkpoint around the whole call.
            replay_in_backward(options.generator, [], self._derive_rest, written)
        else:
            self._derive_rest(written)
        self.values = {**tensors, **self.values}

    def _derive_stacks(self, written: Collection[str]) -> None:
        for stack in self.plan.stacks:
            modes = set(map(self.mode_of, stack.names))
            is_plain = not written or not any(name in written for name in stack.names)
            if is_plain and len(modes) == 1:
                weights, state = stack.derive(self.tensors, self.context(stack.chain)) or ({}, {})
                self.values.update(weights)
                self.state.update(state)

    def _derive_rest(self, written: Collection[str]) -> None:
        for name, weight in self.plan.cached(weights_of, tuple(written)).items():
            if name not in self.values:
                self.derive(weight, self._is_lazy or self.plan.owners[name] in self._inside)

    def built_by_path(self) -> Tensors:
        """Return the derived parameters that are not deferred, under each of their names."""
        values, paths = self.values, self.plan.cached(_derived_paths)
        return {path: values[name] for path, name in paths if isinstance(values[name], Tensor)}  # type: ignore[misc]

    def seated(self) -> dict[str, Any]:
        """Return what a replica holds, by first name."""
        if not torch.compiler.is_dynamo_compiling():
            return self.values
        # The compiler drops a weight that nothing reads.
        return {k: v.read() if isinstance(v, Deferred) else v for k, v in self.values.items()}

    def prepare(self, twins: list[Any]) -> None:
        """Prepare the modules of a replica that hold a deferred weight."""
        survey, tracing = self.plan.survey, torch.compiler.is_dynamo_compiling()
        values = map(self.values.__getitem__, self.plan.chains)
        self._deferred = [value for value in values if isinstance(value, Deferred)]
        for weight in self._deferred:
            for index, _, _ in survey.slots[weight.chain.name].sites.values():
                state = twins[index].__dict__
                if not tracing and type(state[PARAMETERS]) is not BuiltOnRead:
                    state[PARAMETERS] = BuiltOnRead(state[PARAMETERS])
                    state[private.APPLY] = functools.partial(_cast, weakref.ref(twins[index]))
                if weight.start < len(weight.chain.links):
                    operation = operation_of(survey.modules[index])
                    if operation is not None:
                        state["forward"] = _ActingForward(weight, operation, state[PARAMETERS])

    def run(self, forward: Callable[[], Any]) -> Any:
        """Run the forward, and refuse it if it wrote into a deferred weight."""
        output = recomputing_weights(forward) if self._is_lazy else forward()
        for weight in self._deferred:
            weight.refuse_lost_write()
        return output


def _derived_paths(plan: Plan) -> list[tuple[str, str]]:
    survey = plan.survey
    return [
        (survey.paths[index] + attribute, name)
        for name in plan.chains
        for index, kind, attribute in survey.slots[name].sites.values()
        if kind != private.BUFFERS  # Those come with the state.
    ]


def _cast(weak: Any, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
    """Do what `layer.to(...)` does, without a write into a deferred weight or an original."""
    layer = weak()
    for child in layer.children() if recurse else ():
        getattr(child, private.APPLY)(convert)
    for held in (vars(layer)[PARAMETERS], vars(layer)[private.BUFFERS]):
        for name, value in list(dict.items(held)):
            like = value.absent("") if isinstance(value, Deferred) else value
            probe = None if like is None else torch.empty(0, dtype=like.dtype, device=like.device)
            if probe is not None and (convert(probe).dtype, convert(probe).device) != (
                probe.dtype,
                probe.device,
            ):
                held[name] = convert(value.build() if isinstance(value, Deferred) else value)
    return layer


class _ActingForward:
    """Holds the layer's parameters but not the layer, so that no cycle keeps weights alive."""

    def __init__(self, weight: Deferred, operation: Any, parameters: dict[str, Any]) -> None:
        self.weight, self.operation, self.parameters = weight, operation, parameters
        self.seated = dict.get(parameters, "weight")

    @property
    def __func__(self) -> Callable[..., Tensor]:  # For a hook that wraps the layer's method.
        return lambda layer, *args, **kwargs: self(*args, **kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        held: Any = dict.get(self.parameters, "weight")  # A hook may have replaced it.
        weight = self.weight if held is self.seated else held
        return run_layer(weight, self.operation, self.parameters.get("bias"), *args, **kwargs)


class BuiltOnRead(dict[str, Any]):
    """A layer's parameters, some of which are built only when code reads them."""

    def __getitem__(self, name: str) -> Any:
        value = dict.__getitem__(self, name)
        return value.read() if isinstance(value, Deferred) else value

    def __iter__(self) -> Any:  # Without this, dict(self) would bypass __getitem__.
        return super().__iter__()

    def get(self, name: str, default: Any = None) -> Any:
        value = dict.get(self, name, default)
        return value.read() if isinstance(value, Deferred) else value

    def items(self) -> Any:
        return [(name, self[name]) for name in self]

    def values(self) -> Any:
        return [self[name] for name in self]

    def copy(self) -> dict[str, Any]:
        return dict(self.items())
