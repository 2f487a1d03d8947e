"""The weights of one call: deriving them, and seating them in its replica."""

import functools
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn

from .._base import torch_private as private
from .._base.product import Operation
from .._base.protocol import Tensors
from .._base.torch_private import PARAMETERS
from .._weights.acting import acting_links, run_layer
from .._weights.chain import Chain
from .._weights.derive import Derivation, varies
from .._weights.lean import Lean
from .._weights.plan import Plan
from .._weights.random import REDRAWN
from .._weights.rows import Rows, member_keys, require_batch_first
from .._weights.unbuilt import Unbuilt
from .options import Options


class CallWeights(Derivation):
    """What the chains give for one call. `values` has every tensor of the module.

    Args:
        plan: The checked plan.
        tensors: All originals.
        options: The callable's options.
        written: The tensors that the forward may write, which must be built.
        arguments: Those of the call.
    """

    def __init__(
        self,
        plan: Plan,
        tensors: Tensors,
        options: Options,
        written: Collection[str],
        arguments: object,
    ) -> None:
        super().__init__(plan, tensors, options.training, options.generator)
        eager = not torch.compiler.is_compiling()
        self._is_lazy = options.lazy and eager and not private.in_torch_func()
        self._unbuilt: list[Unbuilt] = []
        self._operations: dict[str, Operation] = {}
        self._rows = None
        if options.rows is not None:
            self._rows = Rows(options.rows, arguments if options.method is None else None)
        # A checkpoint around the whole call does not rewind an explicit generator.
        generator = options.generator if eager and private.in_backward() else None
        before = None if generator is None else generator.get_state()
        if eager and plan.stacks and not options.lazy and private.is_eager_autograd():
            self._derive_stacks(written)
        for name, chain in plan.ordered.items():
            if name not in self.values:
                self._derive(chain, name in written)
        if generator is not None and before is not None and not generator.get_state().equal(before):
            generator.set_state(before)
            raise RuntimeError(REDRAWN)
        for name in plan.survey.slots:
            if name not in self.values:
                self.values[name] = tensors[name]

    def _derive_stacks(self, written: Collection[str]) -> None:
        modules, owners = self.plan.survey.modules, self.plan.owners
        for stack in self.plan.stacks:
            modes = {modules[owners[name]].training for name in stack.names}
            is_plain = not written or not any(name in written for name in stack.names)
            if is_plain and (self.training is not None or len(modes) == 1):
                weights, state = stack.derive(self.tensors, self.context(stack.chain)) or ({}, {})
                self.values.update(weights)
                self.state.update(state)
                self.certain += state

    def _derive(self, chain: Chain, is_written: bool) -> None:
        plan, acting, operation = self.plan, 0, None
        slot = plan.survey.slots.get(chain.name)
        if slot is not None and not is_written:
            acting, operation = acting_links(
                chain, slot, plan.survey.modules[plan.owners[chain.name]]
            )
        start = len(chain.links) - acting
        if self._is_lazy and start and not is_written and self._can_wait(chain.name):
            given, ctx = self.given(chain), self.context(chain)
            if not varies(chain, given, ctx.training, acting):
                self.values[chain.name] = Unbuilt(chain, given, ctx, start)
        value = self.value(chain, acting) if self._rows is None else self._by_row(chain, acting)
        if isinstance(value, Unbuilt):
            self._unbuilt.append(value)
            if operation is not None and acting:
                self._operations[chain.name] = operation

    def _can_wait(self, name: str) -> bool:
        """Whether a tensor is built when it is read. A recurrent layer lists its own up front."""
        survey = self.plan.survey
        if name not in survey.slots or survey.slots[name].kind != PARAMETERS:
            return False
        layers = [survey.modules[site[0]] for site in survey.slots[name].sites.values()]
        return not any(isinstance(layer, nn.RNNBase) for layer in layers)

    def _by_row(self, chain: Chain, acting: int) -> Tensor | Unbuilt:
        assert self._rows is not None
        adapts = [bool(member_keys(chain, link)) for link in chain.links]
        if True not in adapts:
            return self.value(chain, acting)
        first = adapts.index(True)
        if first < len(adapts) - acting or False in adapts[first:]:
            raise ValueError(self._rows.no_weight(chain))
        require_batch_first(self.plan, chain.name)
        value: Any = self.value(chain, acting)
        value.rows = self._rows
        return value  # type: ignore[no-any-return]

    def seated(self) -> dict[str, Any]:
        """What a replica holds, by first name. A value that is no tensor is called to get one."""
        if not torch.compiler.is_dynamo_compiling():
            return dict(self.values)
        # The compiler drops a weight that nothing reads.
        return {k: v() if isinstance(v, Unbuilt) else v for k, v in self.values.items()}

    def prepare(self, twins: list[Any]) -> None:
        """Prepare the modules of a replica that hold a weight which is not built."""
        tracing = torch.compiler.is_dynamo_compiling()
        for weight in self._unbuilt:
            name = weight.chain.name
            for index, _, _ in () if tracing else self.plan.survey.slots[name].sites.values():
                state = twins[index].__dict__
                if type(state[PARAMETERS]) is not BuiltOnRead:
                    state[PARAMETERS] = BuiltOnRead(state[PARAMETERS])
        for weight in self._unbuilt:
            operation = self._operations.get(weight.chain.name)
            if operation is not None:
                state = twins[self.plan.owners[weight.chain.name]].__dict__
                state["forward"] = _Forward(weight, operation, state[PARAMETERS]).forward

    def around(self, forward: Callable[[], Any]) -> Callable[[], Any]:
        """The forward, inside whatever these weights need."""
        return functools.partial(self._lazily, forward) if self._is_lazy else forward

    def _lazily(self, forward: Callable[[], Any]) -> Any:
        # Another hook, such as a checkpoint's, keeps the weights out of memory in its own way.
        lean = Lean() if private.saving_hook() is None and torch.is_grad_enabled() else None
        try:
            output = forward()
        finally:
            if lean is not None:
                lean.close()
        for weight in self._unbuilt:
            weight.refuse_written()
        return output


class _Forward:
    """Holds the layer's parameters but not the layer, so that no cycle keeps weights alive."""

    def __init__(self, weight: Unbuilt, operation: Operation, parameters: dict[str, Any]) -> None:
        self.weight, self.operation, self.parameters = weight, operation, parameters
        self.seated = dict.get(parameters, "weight")

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        is_replaced = dict.get(self.parameters, "weight") is not self.seated  # As by a hook.
        weight = self.parameters["weight"] if is_replaced else self.weight
        return run_layer(
            weight, self.operation, self.parameters.get("bias"), *args, *kwargs.values()
        )


class BuiltOnRead(dict[str, Any]):
    """A layer's parameters, some of which are built only when code reads them."""

    def __getitem__(self, name: str) -> Any:
        value = dict.__getitem__(self, name)
        return value() if isinstance(value, Unbuilt) else value

    def __iter__(self) -> Any:  # Without this, dict(self) would bypass __getitem__.
        return super().__iter__()

    def get(self, name: str, default: Any = None) -> Any:
        value = dict.get(self, name, default)
        return value() if isinstance(value, Unbuilt) else value

    def items(self) -> Any:
        return [(name, self[name]) for name in self]

    def values(self) -> Any:
        return [self[name] for name in self]

    def copy(self) -> dict[str, Any]:
        return dict(self.items())
