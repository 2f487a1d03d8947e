"""Running each row of a batch with the adapters of its own member."""

import contextlib
import functools
from collections.abc import Callable, Generator, Hashable
from types import GeneratorType
from typing import Any

import torch
from torch import Tensor

from ..._base import torch_private as private
from ..._base.product import Product
from ..._base.protocol import Context, Tensors
from ..._modules.operations import Convolution
from ..._weights.chain import Chain
from ..._weights.deferred.acting import composed
from ..._weights.deferred.readers import Absent
from ..._weights.deferred.weight import Deferred
from ..._weights.derive import Derivation
from ..._weights.plan import Plan
from .by_member import ByMember, Unseated, by_row, cut
from .members import find_adapted, member_keys, no_weight, stacked_keys
from .memory import for_compiler, remembered
from .places import Place, Places, RowTracer, refusal


class MixedBatch:
    """The part of one call that follows `rows=`.

    Args:
        plan: The checked plan.
        tensors: All originals.
        index: One member for each row, or -1 for none.
        written: The tensors that the forward may write.
        kind: All of the call that the places may depend on.

    Attributes:
        tensors: The originals from which the call derives its weights.
        places: Where the rows lie in each layer's input. They last for a recomputation.
    """

    def __init__(
        self, plan: Plan, tensors: Tensors, index: Tensor, written: tuple[str, ...], kind: Hashable
    ) -> None:
        self.kind = kind
        self.index, self.count, self.survey = index, len(index), plan.survey
        self.chosen: list[int] | None = None
        if private.has_values(index) and not private.batch_levels(index):
            with private.untransformed():
                self.chosen = private.unwrapped(index).tolist()
        self.has_base = self.chosen is None or -1 in self.chosen
        self.stacks = {key: tensors[key] for key in stacked_keys(plan, tensors)}
        self.adapted = plan.fact(find_adapted, tuple(self.stacks), self.has_base, written)
        self.tensors = tensors | {key: tensors[key][0] for key in self.adapted.built_keys}
        self.places: Places = {}
        self._builds: dict[str, tuple[Tensors, Context]] = {}
        self._tracer: RowTracer | None = None
        self._forget: Callable[[], Any] = lambda: None

    def take_over(self, weights: Derivation) -> None:
        """Have the derived weights follow the rows. Call it before they are seated."""
        for name in self.adapted.acting:
            weight = weights.values[name]
            if not isinstance(weight, Deferred):
                raise ValueError(no_weight(weights.plan.chains[name]))
            weights.values[name] = _ByRow(weight, self)
        for chain in [chain for chains in self.adapted.built.values() for chain in chains]:
            given = weights.given(chain)
            self._builds[chain.name] = {k: given[k] for k in chain.reads}, weights.context(chain)
            like = given[chain.inputs[0]]
            weights.values[chain.name] = Unseated(chain.shape, like, no_weight(chain))  # type: ignore[assignment]

    def prepare(self, twins: list[Any]) -> None:
        """Have the layers whose weights are built run once for each member."""
        for index, chains in self.adapted.built.items():
            sources = [(chain, *self._builds[chain.name]) for chain in chains]
            vars(twins[index])["forward"] = ByMember(self, twins[index], sources)

    def run(self, forward: Callable[..., Any], twins: list[Any], args: Any, kwargs: Any) -> Any:
        """Return `forward(args, kwargs)`. The first call of its kind is traced for the places."""
        if not private.has_values(next(iter(self.stacks.values()))):
            self.places = for_compiler(self.survey.modules[0], self.kind) or {}
            return forward(args, kwargs)
        names = {*self.adapted.acting, *(own[0].name for own in self.adapted.built.values())}
        known, kind = remembered(self.survey), self.kind
        places = known.get(kind, {})
        if {name for name, _ in places} == names:  # Other data may reach a layer that was skipped.
            self.places, self._forget = places, lambda: known.pop(kind, None)
            return forward(args, kwargs)
        tracer = RowTracer(self.count, self.places)
        traced = functools.partial(self._trace, tracer, twins)
        output = traced(forward, *tracer.mark((args, kwargs)))
        if isinstance(output, GeneratorType):
            return _each_step(output, traced)
        if not tracer.is_routed:
            known[kind] = self.places
        return output

    def _trace(self, tracer: RowTracer, twins: list[Any], *call: Any) -> Any:
        with contextlib.ExitStack() as undo:
            undo.callback(setattr, self, "_tracer", None)
            self._tracer = tracer
            if any(map(private.is_compile_wrapper, twins)):
                undo.enter_context(torch.compiler.set_stance("force_eager"))
            for twin in [twins[i] for i in self.adapted.other_linear]:
                state = vars(twin)
                if "forward" in state:
                    undo.callback(state.update, forward=state["forward"])
                else:
                    undo.callback(state.pop, "forward")
                state["forward"] = functools.partial(tracer.linear, twin.forward)
            return tracer.run(*call)

    def in_place(
        self, name: str, x: Tensor, leading: int, run: Callable[[Place], Tensor]
    ) -> Tensor:
        """Return `run` of the place that the rows have in a layer's input."""
        if self._tracer is not None:
            return self._tracer.layer(name, x, leading, run)
        place = self.places.get((name, tuple(x.shape)))
        if place is None and x.is_meta:
            place = Place(repeat="new" if len(x) % self.count else "")  # No number can be wrong.
        return run(place or self._like_before(name, x))

    def _like_before(self, name: str, x: Tensor) -> Place:
        """Return the place for a new shape, as a longer generation brings, if all others agree."""
        seen = {
            (place, len(shape), shape[place.dim : place.dim + 1])
            for (other, shape), place in self.places.items()
            if other == name
        }
        for place, _, _ in seen:
            if seen == {(place, x.ndim, tuple(x.shape[place.dim : place.dim + 1]))}:
                return place
        self._forget()
        raise refusal(
            name,
            f"its layer gets an input of shape {tuple(x.shape)}, which the traced call did not "
            "give it. The next call is traced again",
        )

    def act(self, weight: Deferred, x: Product, input: Tensor, bias: Tensor | None) -> Tensor:
        """Run the base on the whole batch, and the adapters row by row under `vmap`."""
        chain, given, ctx = weight.chain, weight.given, weight.ctx
        links = chain.links[weight.start :]
        first = next(i for i, link in enumerate(links) if member_keys(chain, link))
        base, adapters = composed(chain, links[:first], x, given, ctx), links[first:]
        keys = [key for link in adapters for key in member_keys(chain, link)]
        others = {key: given[key] for link in adapters for key in link.keys.values()}
        stacks = {k: (self.stacks if k in self.adapted.built_keys else given)[k] for k in keys}

        def one_row(members: Tensors, input: Tensor, plain: Tensor) -> Tensor:
            known = _Known(base, input, bias, plain)
            return composed(chain, adapters, known, others | members, ctx)(input, bias)

        def run(place: Place) -> Tensor:
            inputs, plain = (place.split(t, self.count) for t in (input, base(input, bias)))
            index = self.index.to(plain.device)
            if not self.has_base:
                members = {key: stack.index_select(0, index) for key, stack in stacks.items()}
                return place.join(_each_row(one_row, x, members, inputs, plain))
            # A row without adapters runs a member that is in use, and no gradient leaves it.
            used = torch.where(index < 0, index.max(), index).clamp(min=0)
            members = {key: cut(stack[used], index >= 0) for key, stack in stacks.items()}
            members = {key: value.where(index.max() >= 0, 1) for key, value in members.items()}
            adapted = _each_row(
                one_row, x, members, cut(inputs, index >= 0), cut(plain, index >= 0)
            )
            return place.join(torch.where(by_row(index >= 0, plain), adapted, plain))

        return self.in_place(chain.name, input, input.ndim - _features(chain), run)


class _ByRow(Deferred):
    """A weight whose adapters differ from row to row, so that it can only act."""

    def __init__(self, weight: Deferred, batch: MixedBatch) -> None:
        super().__init__(weight.chain, weight.given, weight.ctx, weight.start, weight.x)
        self.batch = batch

    def with_inputs(self, given: Tensors, x: Any) -> Deferred:
        return _ByRow(super().with_inputs(given, x), self.batch)

    def product(self, x: Product) -> Callable[[Tensor, Tensor | None], Tensor]:
        return functools.partial(self.batch.act, self, x)

    def build(self) -> Tensor:
        raise RuntimeError(no_weight(self.chain))

    def read(self) -> Absent:
        return self.absent(no_weight(self.chain))


def _each_step(steps: Generator[Any, Any, Any], traced: Callable[..., Any]) -> Any:
    """Trace the code of a generator, which runs after its call has returned."""
    sent = None
    with contextlib.closing(steps):
        while True:
            try:
                value = traced(steps.send, sent)
            except StopIteration as end:
                return end.value
            sent = yield value


def _features(chain: Chain) -> int:
    """Count the last dimensions of a layer's input that make up one input to its weight."""
    return 0 if chain.layout.lookup else len(chain.shape) - 1


def _each_row(
    one_row: Callable[..., Tensor], x: Product, members: Tensors, inputs: Tensor, plain: Tensor
) -> Tensor:
    # Under vmap, autocast casts only some of a convolution's arguments.
    if isinstance(x.layer, Convolution) and torch.is_autocast_enabled(plain.device.type):
        own = [{key: value[row] for key, value in members.items()} for row in range(len(plain))]
        return torch.stack(list(map(one_row, own, inputs, plain)))
    return torch.func.vmap(one_row, randomness="different")(members, inputs, plain)


class _Known(Product):
    """The base, whose output for one input has been computed already."""

    def __init__(self, base: Product, input: Tensor, bias: Tensor | None, output: Tensor) -> None:
        self.layer, self.base = base.layer, base
        self.input, self.bias, self.output = input, bias, output

    def __call__(self, input: Tensor, bias: Tensor | None = None) -> Tensor:
        return self.output if input is self.input and bias is self.bias else self.base(input, bias)

    def build(self) -> Tensor:
        return self.base.build()
