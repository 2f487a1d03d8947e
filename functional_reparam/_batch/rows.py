"""Running each row of a batch with the adapters of its own member."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._base import torch_private as private
from .._base.product import Product
from .._base.protocol import Context, Tensors
from .._modules.operations import Convolution, operation_of
from .._modules.survey import Survey
from .._weights.chain import Chain, Link
from .._weights.deferred.acting import composed
from .._weights.deferred.readers import Absent
from .._weights.deferred.rows import Rows, member_keys
from .._weights.derive import Derivation
from .._weights.plan import Plan
from .members import adapter_keys, find_adapted, stacked_keys
from .places import Place, Places, RowTracer, refusal, signature

_REMEMBERED = 1024  # Kinds of call, for one module.


def _remembered(survey: Survey) -> dict[Any, Places]:
    return {}


class MixedBatch:
    """The part of one call that follows `rows=`.

    Args:
        plan: The checked plan.
        tensors: All originals.
        index: One member for each row, or -1 for none.
        written: The tensors that the forward may write.

    Attributes:
        tensors: The originals from which the call derives its weights.
        places: Where the rows lie in each layer's input. They last for a recomputation.
    """

    def __init__(self, plan: Plan, tensors: Tensors, index: Tensor, written: tuple[str, ...]):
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
        self._tracer: RowTracer | None = None
        self._forget: Callable[[], Any] = lambda: None

    def take_over(self, weights: Derivation, rows: Any) -> None:
        """Have the derived weights follow the rows. Call it before they are seated."""
        rows.run, values = self._act, dict[str, Any](weights.values)
        self._builds = {}
        for name in self.adapted.acting:
            if isinstance(values[name], Tensor):
                raise ValueError(Rows.no_weight(weights.plan.chains[name]))
        for chain in [chain for chains in self.adapted.built.values() for chain in chains]:
            given = weights.given(chain)
            self._builds[chain.name] = {k: given[k] for k in chain.reads}, weights.context(chain)
            like = given[chain.inputs[0]]
            weights.values[chain.name] = _Unseated(chain.shape, like, Rows.no_weight(chain))  # type: ignore[assignment]

    def prepare(self, twins: list[Any]) -> None:
        """Have the layers whose weights are built run once for each member."""
        for index, chains in self.adapted.built.items():
            vars(twins[index])["forward"] = _ByMember(self, twins[index], chains)

    def run(
        self, forward: Callable[..., Any], mode: tuple[Any, ...], args: Any, kwargs: Any
    ) -> Any:
        """Return `forward(args, kwargs)`. The first such call is traced, to find the places."""
        if not private.has_values(next(iter(self.stacks.values()))):
            return forward(args, kwargs)
        names = (*self.adapted.acting, *(own[0].name for own in self.adapted.built.values()))
        known, key = self.survey.fact(_remembered), (names, mode, self.count)
        key += private.unseen(signature, (args, kwargs))
        if (places := known.get(key)) is not None:
            self.places, self._forget = places, lambda: known.pop(key, None)
            return forward(args, kwargs)
        tracer = self._tracer = RowTracer(self.count, self.places)
        try:
            output = tracer.run(forward, args, kwargs)
        finally:
            self._tracer = None
        if not tracer.is_routed and {name for name, _ in self.places} == set(names):
            if len(known) >= _REMEMBERED:
                known.clear()
            known[key] = self.places
        return output

    def in_place(
        self, name: str, x: Tensor, leading: int, run: Callable[[Place], Tensor]
    ) -> Tensor:
        """Return `run` of the place that the rows have in a layer's input."""
        if self._tracer is not None:
            return self._tracer.layer(name, x, leading, run)
        place = self.places.get((name, tuple(x.shape)))
        if place is None and not torch.compiler.is_compiling() and not private.has_values(x):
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

    def _act(
        self,
        chain: Chain,
        links: Sequence[Link],
        x: Product,
        given: Mapping[str, Tensor],
        ctx: Context,
        input: Tensor,
        bias: Tensor | None,
    ) -> Tensor:
        """Run the base on the whole batch, and the adapters row by row under `vmap`."""
        first = next(i for i, link in enumerate(links) if member_keys(chain, link))
        base, adapters = composed(chain, links[:first], x, given, ctx), links[first:]
        keys = [key for link in adapters for key in member_keys(chain, link)]
        others = {key: given[key] for link in adapters for key in link.keys.values()}
        stacks = {
            key: self.stacks[key] if key in self.adapted.built_keys else given[key] for key in keys
        }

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
            members = {key: _cut(stack[used], index) for key, stack in stacks.items()}
            members = {key: value.where(index.max() >= 0, 1) for key, value in members.items()}
            adapted = _each_row(one_row, x, members, _cut(inputs, index), _cut(plain, index))
            return place.join(torch.where(_by_row(index >= 0, plain), adapted, plain))

        return self.in_place(chain.name, input, input.ndim - _features(chain), run)

    def build(self, chain: Chain, member: int) -> Tensor:
        """Return one member's weight, or for -1 the weight without adapters."""
        given, ctx = self._builds[chain.name]
        if member >= 0:
            own = {key: self.stacks[key][member] for key in given if key in self.stacks}
            return chain.build(given | own, ctx)[0]
        stop = len(chain.links)
        while stop and adapter_keys(chain, chain.links[stop - 1]):
            stop -= 1
        return chain.build(given, ctx, stop)[0]


def _features(chain: Chain) -> int:
    """Count the last dimensions of a layer's input that make up one input to its weight."""
    return 0 if chain.layout.lookup else len(chain.shape) - 1


def _by_row(flags: Tensor, like: Tensor) -> Tensor:
    return flags.reshape(-1, *[1] * (like.ndim - 1))


def _cut(x: Tensor, index: Tensor) -> Tensor:
    """Return `x`, through which the rows without adapters pass no gradient."""
    is_followed = x.requires_grad or private.in_torch_func()
    return torch.where(_by_row(index >= 0, x), x, x.detach()) if is_followed else x


def _each_row(
    one_row: Callable[..., Tensor], x: Product, members: Tensors, inputs: Tensor, plain: Tensor
) -> Tensor:
    # Under vmap, autocast casts only some of a convolution's arguments.
    if isinstance(x.layer, Convolution) and torch.is_autocast_enabled(plain.device.type):
        own = [{key: value[row] for key, value in members.items()} for row in range(len(plain))]
        return torch.stack(list(map(one_row, own, inputs, plain)))
    return torch.func.vmap(one_row, randomness="different")(members, inputs, plain)  # type: ignore[no-any-return]


class _Known(Product):
    """The base, whose output for one input has been computed already."""

    def __init__(self, base: Product, input: Tensor, bias: Tensor | None, output: Tensor) -> None:
        self.layer, self.base = base.layer, base
        self.input, self.bias, self.output = input, bias, output

    def __call__(self, input: Tensor, bias: Tensor | None = None) -> Tensor:
        return self.output if input is self.input and bias is self.bias else self.base(input, bias)

    def build(self) -> Tensor:
        return self.base.build()


class _Unseated(Absent):
    """Holds the place of a weight that exists only while its layer runs for one member."""

    def read(self) -> "_Unseated":
        return self


class _ByMember:
    """The forward of a layer that runs on the rows of each member with that member's weights."""

    def __init__(self, batch: MixedBatch, layer: nn.Module, chains: list[Chain]) -> None:
        self.batch, self.chains, self.name = batch, chains, chains[0].name
        self.layer: Any = weakref.ref(layer)  # A cycle would keep the derived weights alive.

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        layer = self.layer()
        if len(args) != 1 or kwargs or not isinstance(args[0], Tensor) or not args[0].ndim:
            raise refusal(self.name, "its layer takes other arguments than one tensor")
        x, operation = args[0], operation_of(layer)
        if isinstance(operation, Convolution):
            leading = x.ndim - operation.dims - 1
        elif operation is not None:
            leading = x.ndim - (not operation.layout.lookup)
        else:  # Other layers are known to treat each sample alone only in the first dimension.
            is_norm = type(layer) in (nn.LayerNorm, nn.RMSNorm)
            leading = x.ndim - len(layer.normalized_shape) if is_norm else min(x.ndim - 1, 1)
        return self.batch.in_place(self.name, x, leading, lambda place: self._run(place, x))

    def _run(self, place: Place, x: Tensor) -> Tensor:
        chosen, inputs = self.batch.chosen, place.split(x, self.batch.count)
        together = Place(place.dim, place.rounds)
        if chosen is None:  # Without the values, each member takes all rows.
            members, index = len(next(iter(self.batch.stacks.values()))), self.batch.index
            found = self._member(-1, together, inputs)
            for member in range(members):
                own = self._member(member, together, inputs, index == member)
                found = torch.where(_by_row(index == member, own), own, found)
            return place.join(found)
        order = sorted(range(len(chosen)), key=chosen.__getitem__)
        parts = [
            self._member(member, together, inputs[[i for i in order if chosen[i] == member]])
            for member in sorted(set(chosen))
        ]
        return place.join(torch.cat(parts)[sorted(range(len(order)), key=order.__getitem__)])

    def _member(
        self, member: int, place: Place, inputs: Tensor, is_own: Tensor | None = None
    ) -> Tensor:
        """Run the layer on some rows, with one member's weights seated meanwhile."""
        layer, slots = self.layer(), self.batch.survey.slots
        held = vars(layer)[private.PARAMETERS]
        before = dict(dict.items(held))
        x = place.join(inputs if is_own is None else _cut(inputs, is_own.long() - 1))
        try:
            for chain in self.chains:
                held[slots[chain.name].sites[chain.name][2]] = self.batch.build(chain, member)
            output = type(layer).forward(layer, x)
        finally:
            held.update(before)
        kept = place.dim + 1
        if not isinstance(output, Tensor) or output.shape[:kept] != x.shape[:kept]:
            raise refusal(self.name, "its layer does not give one tensor with the same rows")
        return place.split(output, len(inputs))
