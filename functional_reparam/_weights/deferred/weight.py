"""The one deferred weight of both shells, and the layer's forward that goes with it."""

import weakref
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias, TypeVar

import torch
from torch import Tensor

from ..._base import torch_private as private
from ..._base.draws import Draws
from ..._base.product import Operation, Product
from ..._base.protocol import Context, Tensors
from ..._base.torch_kernels import LazyTensor
from ..chain import Chain
from .acting import as_product
from .backward import PLAIN, autograd_scope, recomputed_in_backward
from .readers import Absent, ReadLate, WriteCheck, as_temporary, dtype_of

_Result = TypeVar("_Result")


class Deferred:
    """A weight in one call, whose links from `start` on have not run.

    Each reader gets a weight of its own: one built under `no_grad` would have no gradient for the
    next, and a recomputed checkpoint must repeat the operations of its first run. Only a weight
    that its reader still holds is used again, by the layer too, since that reader may ask for its
    gradient, as an adjoint solver does.

    Args:
        chain: The chain.
        given: What its links are given.
        ctx: Its context.
        start: The position of the first link that acts on the layer's input.
        x: That link's input, or None to derive it whenever it is needed.
    """

    _held: Callable[[], Tensor | None] | None = None
    _check: WriteCheck | None = None
    _may_hold, _has_acted = True, False

    def __init__(
        self, chain: Chain, given: Mapping[str, Tensor], ctx: Context, start: int, x: Any = None
    ) -> None:
        self.chain, self.given, self.ctx, self.start, self.x = chain, given, ctx, start, x

    def inputs(self) -> tuple[Tensors, Any]:
        """Return all tensors that the weight is made of."""
        return {key: self.given[key] for key in self.chain.reads}, self.x

    def with_inputs(self, given: Tensors, x: Any) -> "Deferred":
        """Return this weight, made of other such tensors."""
        return Deferred(self.chain, given, self.ctx, self.start, x)

    def apply(self, operation: Operation, input: Tensor, bias: Tensor | None) -> Tensor:
        """Return what the layer's operation gives with this weight."""
        if not torch.compiler.is_compiling():
            if self._check is not None and (held := self._reuse()) is not None:
                return operation(input, held, bias)
            self._may_hold, self._has_acted = False, True
            if self.ctx.generator is not None:
                starts: list[Draws] = self.ctx.once(("draws", self.chain.name), list)
                return replay_in_backward(
                    self.ctx.generator, starts, self._act, operation, input, bias
                )
        return self._act(operation, input, bias)

    def _act(self, operation: Operation, input: Tensor, bias: Tensor | None) -> Tensor:
        x = Product(operation, self._derive(self.start) if self.x is None else self.x)
        return self.product(x)(input, bias)

    def product(self, x: Product) -> Callable[[Tensor, Tensor | None], Tensor]:
        """Return what the layer does when the links that have not run are given `x`."""
        return as_product(self.chain, self.chain.links[self.start :], x, self.given, self.ctx)

    def _derive(self, stop: int | None) -> Tensor:
        chain, read, ctx = self.chain, self.inputs()[0], self.ctx
        return recomputed_in_backward(lambda: chain.build(read, ctx, stop)[0], read)

    def build(self) -> Tensor:
        """Return the weight, or raise if there is none."""
        if self.x is None:
            return self._derive(None)
        x = Product(Operation(self.chain.layout), self.x)
        return as_product(
            self.chain, self.chain.links[self.start :], x, self.given, self.ctx
        ).build()

    def read(self) -> Any:
        """Return the weight for code that reads it, or an `Absent`."""
        for link in self.chain.links[self.start :]:
            if not link.transform.has_weight(self.ctx):
                return self.absent(self.chain.no_weight(link.transform))
        if torch.compiler.is_compiling():
            return self.build()
        if (held := self._reuse()) is not None:
            return held
        if isinstance(self.x, tuple) and private.is_eager_autograd():  # It may be far smaller.
            given = self.inputs()[0]
            learns = torch.is_grad_enabled() and any(t.requires_grad for t in given.values())
            if not learns and (dtype := dtype_of(self.chain, given)) is not None:
                return LazyTensor(self.chain.shape, dtype, self.x[0].device, self._build_for_reader)
        return self._build_for_reader()

    def _build_for_reader(self) -> Tensor:
        weight = as_temporary(self.build())
        self._check = WriteCheck(self.chain.name, weight)
        if private.in_torch_func() or private.in_backward() or autograd_scope() != PLAIN:
            self._may_hold = self._may_hold and not weight.requires_grad
        elif weight.requires_grad and self._may_hold:
            self._held = weakref.ref(weight)
        elif weight.requires_grad and self._has_acted:
            weight = weight.as_subclass(ReadLate)
            weight.title = repr(self.chain.name)
        return weight

    def absent(self, reason: str) -> Absent:
        """Return a stand-in that has this weight's shape and dtype, and refuses all else."""
        tensors = [self.given[key] for key in self.chain.reads]
        if isinstance(self.x, Tensor):
            tensors.insert(0, self.x)
        like = next((tensor for tensor in tensors if tensor.is_floating_point()), tensors[0])
        return Absent(self.chain.shape, like, reason)

    def _reuse(self) -> Tensor | None:
        """Return the weight that a reader holds.

        It is then kept, so that every later use agrees.
        """
        held = None if self._held is None else self._held()
        self._held = None if held is None else lambda: held
        self.refuse_lost_write()
        return held

    def refuse_lost_write(self) -> None:
        """Raise if code wrote into a weight that was built for it alone."""
        if self._check is not None and self._held is None and self._check.has_changed():
            raise RuntimeError(
                f"The forward wrote into {self.chain.name!r} in place, but that weight is built "
                "anew for each reader, so the write would be lost. End its chain with torch.clone, "
                "and leave out lazy=True."
            )


Value: TypeAlias = Tensor | Deferred


def run_layer(
    weight: Value,
    operation: Any,
    bias: Tensor | None,
    /,
    input: Any = None,
    output_size: list[int] | None = None,
    *,
    x: Any = None,  # What transformers' Conv1D calls its input.
) -> Tensor:
    """Do what a layer's own `forward` would with the arguments after `bias`."""
    input = x if input is None else input
    if output_size is not None:
        operation = operation.sized(input, output_size)
    if isinstance(weight, Deferred):
        return operation.finish(weight.apply(operation, input, bias), input)  # type: ignore[no-any-return]
    return operation.finish(operation(input, weight, bias), input)  # type: ignore[no-any-return]


def replay_in_backward(
    generator: torch.Generator, starts: list[Draws], function: Callable[..., _Result], *args: Any
) -> _Result:
    """Run `function`, and in backward repeat its draw from a generator that no checkpoint rewinds.

    `starts` gains the generator's state before each first run that draws.
    """
    before, is_repeat = Draws([generator]), private.in_backward()
    if is_repeat and len(starts) > 1:
        raise RuntimeError(_drawn_again(len(starts)))
    if is_repeat and starts:
        return starts[0].replay(lambda: function(*args))
    try:
        return function(*args)
    finally:  # A checkpoint ends its recomputation by raising.
        if before.torch_drew():
            if is_repeat:
                before.rewind()
                raise RuntimeError(_drawn_again(0))
            starts.append(before)


def _drawn_again(count: int) -> str:
    times = f", and the call drew from the explicit generator {count} times" if count else ""
    return (
        "Activation checkpointing is recomputing a random weight, but it does not rewind an "
        f"explicit generator{times}. The gradient would belong to other random numbers. Pass "
        "generator=None, or checkpoint inside the module and run each such layer once."
    )
