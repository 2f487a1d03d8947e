"""From originals to weights. The callable and `as_module` both go through `Weight.derive`."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from .._base.draws import Draws
from .._base.protocol import Context, Memo, Tensors
from .._base.torch_private import BUFFERS, PARAMETERS, has_values
from .chain import Chain, Link
from .deferred.acting import acting_links
from .deferred.weight import Deferred, Value
from .plan import Plan


@dataclass(eq=False)
class Weight:
    """How one tensor of a module is derived. It holds no tensor and no module.

    Attributes:
        chain: Its transforms. A tie that has none has a chain without links.
        acting: How many links at the chain's end its layer can run on its input.
        written: Whether the forward may write it in place.
        is_buffer: Whether the user's module has it as a buffer.
        varying: For eval and for training mode, `count_varying`, once that is known.
        may_be_lazy: Whether it may be built only when it is read.
    """

    chain: Chain
    acting: int = 0
    written: bool = False
    is_buffer: bool = False
    varying: list[int | None] = field(default_factory=lambda: [None, None])
    may_be_lazy: bool = False

    def __post_init__(self) -> None:
        self.start = len(self.chain.links) - self.acting
        self._may_act = all([_is_fixed(link) for link in self.chain.links[self.start :]])

    def derive(
        self, given: Mapping[str, Tensor], ctx: Context, lazy: bool = False
    ) -> tuple[Value, Tensors]:
        """Return the weight and its next state. What would vary between uses is built at once."""
        chain, start, waits = self.chain, self.start, lazy and self.may_be_lazy and self.start > 0
        if waits or not self._may_act:
            varying = self.count_varying(given, ctx.training)
            if waits and not varying:
                return Deferred(chain, given, ctx, start), {}
            start = max(start, varying)
        x, state = chain.build(given, ctx, start) if start else (chain.input(given), {})
        return Deferred(chain, given, ctx, start, x) if start < len(chain.links) else x, state

    def count_varying(self, given: Mapping[str, Tensor], training: bool) -> int:
        """Count the links up to the last whose weight is random or changes state."""
        count = self.varying[1 if training else 0]
        if count is None:
            count = _count_varying(self.chain, given, training)
            if has_values(given[self.chain.inputs[0]]):
                self.varying[training] = count
        return count


def _is_fixed(link: Link) -> bool:
    return (link.traits.deterministic or link.transform.stackable) and not link.is_stateful


def _count_varying(chain: Chain, given: Mapping[str, Tensor], training: bool) -> int:
    """Run the links that promise nothing once.

    If they cannot run, assume that they vary in training.
    """
    ctx = chain.context(training)
    links = [link for link in chain.links if link.transform.has_weight(ctx)]
    unknown = [link for link in links if not _is_fixed(link)]
    if not unknown or not all([has_values(given[key]) for key in chain.reads]):
        return chain.position(unknown[-1]) + 1 if unknown and training else 0
    x, count = chain.input(given), 0
    for link in links[: links.index(unknown[-1]) + 1]:
        before = Draws([given[chain.inputs[0]].device])
        with torch.no_grad():
            x, state = chain.run(link, x, link.own(given), ctx)
        if (drew := before.torch_drew()) or state or (training and link.is_stateful):
            count = chain.position(link) + 1
        if drew:
            before.rewind()
    return count


def weights_of(plan: Plan, written: Collection[str]) -> dict[str, Weight]:
    """Return a `Weight` for each chain, after those of its sources."""
    sources = {key for chain in plan.ordered.values() for key in chain.upstream}
    weights = {}
    for name, chain in plan.ordered.items():
        slot, weight = plan.survey.slots.get(name), Weight(chain, written=name in written)
        if slot is not None and name not in written:
            layers = [plan.survey.modules[site[0]] for site in slot.sites.values()]
            acting = acting_links(chain, slot, plan.survey.modules)
            # A recurrent layer lists its weights up front, and the others serve several chains.
            is_listed = name in sources or any([isinstance(m, nn.RNNBase) for m in layers])
            is_listed = is_listed or any([link.traits.borrows for link in chain.links])
            weight = Weight(chain, acting, may_be_lazy=slot.kind == PARAMETERS and not is_listed)
        weight.is_buffer = slot is not None and slot.kind == BUFFERS
        weights[name] = weight
    return weights


class Derivation:
    """The weights of one call, each derived at most once.

    Args:
        plan: The checked plan.
        tensors: All originals.
        training: The mode of all chains, or of each module, or None for the modules' own.
        generator: For the links that draw.

    Attributes:
        values: What has been derived, by name.
        state: By key, the next state of the transforms.
    """

    def __init__(
        self,
        plan: Plan,
        tensors: Tensors,
        training: Sequence[bool] | bool | None = False,
        generator: torch.Generator | None = None,
    ) -> None:
        self.plan, self.tensors, self.training, self.generator = plan, tensors, training, generator
        self.values: dict[str, Value] = {}
        self.state: Tensors = {}
        self._built: Tensors = {}
        self._memo: Memo = {}

    def mode_of(self, name: str) -> bool:
        """Return whether a chain runs in training mode."""
        index = self.plan.owners[name]
        if self.training is None:
            return self.plan.survey.modules[index].training
        return self.training if isinstance(self.training, bool) else self.training[index]

    def context(self, chain: Chain) -> Context:
        return chain.context(self.mode_of(chain.name), self.generator, self._memo)

    def given(self, chain: Chain) -> Mapping[str, Tensor]:
        """Return what a chain's links are given."""
        if not chain.upstream:
            return self.tensors
        return {
            key: self.built(chain.upstream[key]) if key in chain.upstream else self.tensors[key]
            for key in chain.reads
        }

    def derive(self, weight: Weight, lazy: bool = False) -> Value:
        chain = weight.chain
        value, state = weight.derive(self.given(chain), self.context(chain), lazy)
        self.values[chain.name] = value
        if state:
            self.state.update(state)
        return value

    def built(self, chain: Chain) -> Tensor:
        """Return a chain's weight, as the one tensor that all who start from it get."""
        if chain.name not in self._built:
            value = (
                self.values[chain.name] if chain.name in self.values else self.derive(Weight(chain))
            )
            self._built[chain.name] = value.build() if isinstance(value, Deferred) else value
        return self._built[chain.name]

    def all_weights(self) -> Tensors:
        """Return every tensor of the module, built, by first name."""
        chains = self.plan.chains
        return {
            name: self.built(chains[name]) if name in chains else self.tensors[name]
            for name in self.plan.survey.slots
        }


def derive_all(plan: Plan, tensors: Tensors) -> Tensors:
    """Return every tensor of the module in eval mode, by first name."""
    return Derivation(plan, tensors).all_weights()
