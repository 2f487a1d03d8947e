"""What `rows=` adds to a call."""

from collections.abc import Collection
from typing import Any

from torch import nn

from ..._base.protocol import Context, Tensors
from ..._call import Extension, Forward
from ..._weights.deferred.weight import Deferred
from ..._weights.derive import Derivation
from ..._weights.plan import Plan
from .acting import ByRow
from .by_member import ByMember, Unseated
from .locators import Locator
from .members import Choice, find_adapted, no_weight


class MixedBatch(Extension):
    """Runs each row of a batch with the adapters of its own member."""

    def __init__(self, plan: Plan, choice: Choice, locator: Locator) -> None:
        self.plan, self.choice, self.locator = plan, choice, locator
        self._builds: dict[str, tuple[Tensors, Context]] = {}

    def originals(self, tensors: Tensors, written: Collection[str]) -> Tensors:
        """Give each weight that must be built its first member, as a stand-in for all."""
        stacks, has_base = tuple(self.choice.stacks), self.choice.has_base
        self.adapted = self.plan.cached(find_adapted, stacks, has_base, tuple(written))
        return tensors | {key: tensors[key][0] for key in self.adapted.built_keys}

    def plain_originals(self, tensors: Tensors) -> Tensors:
        return tensors | {key: tensors[key][0] for key in self.choice.stacks}

    def replace_weights(self, weights: Derivation) -> None:
        for name in self.adapted.acting:
            weight = weights.values[name]
            if not isinstance(weight, Deferred):
                raise ValueError(no_weight(self.plan.chains[name]))
            weights.values[name] = ByRow(weight, self.choice, self.locator, self.adapted.built_keys)
        for chain in [chain for chains in self.adapted.built.values() for chain in chains]:
            given = weights.given(chain)
            self._builds[chain.name] = {k: given[k] for k in chain.reads}, weights.context(chain)
            like = given[chain.inputs[0]]
            weights.values[chain.name] = Unseated(chain.shape, like, no_weight(chain))  # type: ignore[assignment]

    def prepare(self, modules: list[nn.Module]) -> None:
        """Have the layers whose weights are built run once for each member."""
        for index, chains in self.adapted.built.items():
            sources = [(chain, *self._builds[chain.name]) for chain in chains]
            layer = modules[index]
            vars(layer)["forward"] = ByMember(self.choice, self.locator, layer, sources)
        self.locator.prepare(modules, self.adapted.other_linear)

    def run(self, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.locator.run(forward, args, kwargs)
