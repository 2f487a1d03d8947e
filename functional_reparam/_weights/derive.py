"""From originals to weights. The callable and `as_module` both go through `derive_weight`."""

from collections.abc import Mapping
from typing import TypeAlias

import torch
from torch import Tensor

from .._base.protocol import Context, Memo, Tensors
from .._base.tensors import differs
from .._base.torch_private import has_values
from .chain import Chain
from .plan import Plan
from .random import random_state, rewound, same_random_state
from .unbuilt import Unbuilt

Value: TypeAlias = Tensor | Unbuilt


def derive_weight(
    chain: Chain, given: Mapping[str, Tensor], ctx: Context, acting: int = 0
) -> tuple[Value, Tensors]:
    """Return a weight and its next state. The last `acting` links are left for its layer to run."""
    stop = len(chain.links) - acting
    x, state = chain.build(given, ctx, stop) if stop else (chain.input(given), {})
    return Unbuilt(chain, given, ctx, stop, x) if acting else x, state


def changes_state(chain: Chain, given: Mapping[str, Tensor], updates: Tensors) -> bool:
    """Whether `updates` holds anything new."""
    return bool(chain.certain(updates)) or any(differs(given[k], v) for k, v in updates.items())


def varies(chain: Chain, given: Mapping[str, Tensor], training: bool, acting: int = 0) -> bool:
    """Whether building a weight draws numbers or changes state. It is tried once, if need be."""
    if training not in chain.varies:
        chain.varies[training] = _varies(chain, given, training, acting)
    return chain.varies[training]


def _varies(chain: Chain, given: Mapping[str, Tensor], training: bool, acting: int) -> bool:
    built = chain.links[: len(chain.links) - acting]
    if any(field.role == "state" for field in chain.declared.values()):
        if training and any(link.transform._has_step for link in built):
            return True
    elif all(link.transform.stackable or link.transform.on_input for link in built):
        return False
    if not all(has_values(given[key]) for key in chain.reads):
        return training
    if not all(link.transform.has_weight(chain.context(training)) for link in built):
        return True
    device = given[chain.inputs[0]].device
    before = random_state(device)
    with torch.no_grad(), rewound(device, before):
        _, updates = derive_weight(chain, given, chain.context(training), acting)
        drew = not same_random_state(before, random_state(device))
    return drew or changes_state(chain, given, updates)


class Derivation:
    """The weights of one call, each derived at most once.

    Args:
        plan: The checked plan.
        tensors: All originals.
        training: The mode of all chains, or None for that of each one's module.
        generator: For the links that draw.

    Attributes:
        values: What has been derived, by name.
        state: By key, the next state of the transforms.
        certain: The keys in `state` that count as changed whatever their values.
    """

    def __init__(
        self,
        plan: Plan,
        tensors: Tensors,
        training: bool | None = False,
        generator: torch.Generator | None = None,
    ) -> None:
        self.plan, self.tensors, self.training, self.generator = plan, tensors, training, generator
        self.values: dict[str, Value] = {}
        self.state: Tensors = {}
        self.certain: list[str] = []
        self._memo: Memo = {}

    def context(self, chain: Chain) -> Context:
        training = self.training
        if training is None:
            training = self.plan.survey.modules[self.plan.owners[chain.name]].training
        return chain.context(training, self.generator, self._memo)

    def given(self, chain: Chain) -> Mapping[str, Tensor]:
        """What a chain's links are given."""
        if not chain.upstream:
            return self.tensors
        return {
            key: self.weight(chain.upstream[key]) if key in chain.upstream else self.tensors[key]
            for key in chain.reads
        }

    def value(self, chain: Chain, acting: int = 0) -> Value:
        if chain.name not in self.values:
            value, state = derive_weight(chain, self.given(chain), self.context(chain), acting)
            self.values[chain.name] = value
            if state:
                self.state.update(state)
                self.certain += chain.certain(state)
        return self.values[chain.name]

    def weight(self, chain: Chain) -> Tensor:
        value = self.value(chain)
        return value.build() if isinstance(value, Unbuilt) else value

    def all_weights(self) -> Tensors:
        """Every tensor of the module, built, by first name."""
        chains = self.plan.chains
        return {
            name: self.weight(chains[name]) if name in chains else self.tensors[name]
            for name in self.plan.survey.slots
        }


def derive_all(plan: Plan, tensors: Tensors) -> Tensors:
    """Every tensor of the module in eval mode, by first name."""
    return Derivation(plan, tensors).all_weights()
