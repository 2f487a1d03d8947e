"""From originals to weights."""

from collections.abc import Container
from dataclasses import dataclass, field

import torch

from .._base.autocast import without_autocast
from .._base.protocol import Tensors
from .factored import Deferred, can_factor
from .foreign.adapt import ModuleTransform
from .plan import Plan


@dataclass
class Derived:
    """What the chains of one call give.

    Attributes:
        weights: By first name, the tensors that are ready.
        deferred: By first name, those whose last link runs inside its linear layer.
        state: By key, the next state of the transforms.
        unsure: The keys in `state` whose values may be the old ones.
    """

    weights: Tensors = field(default_factory=dict)
    deferred: dict[str, Deferred] = field(default_factory=dict)
    state: Tensors = field(default_factory=dict)
    unsure: list[str] = field(default_factory=list)


def derive_all(
    plan: Plan,
    tensors: Tensors,
    training: bool | None = False,
    generator: torch.Generator | None = None,
    needed: Container[str] | None = None,
    stacked: bool = False,
) -> Derived:
    """Derive each tensor once.

    With `needed`, the weights outside it may be deferred. `stacked` uses the plan's stacks.
    """
    derived = Derived()

    def run() -> None:
        for stack in plan.stacks if stacked else ():
            modes = {plan.survey.modules[plan.owners[name]].training for name in stack.names}
            if training is not None or len(modes) == 1:
                ctx = stack.chain.context(modes.pop() if training is None else training)
                weights, state = stack.derive(tensors, ctx) or ({}, {})
                derived.weights.update(weights)
                derived.state.update(state)
        for name, slot in plan.survey.slots.items():
            if name in derived.weights:
                continue
            chain = plan.chains.get(name)
            if chain is None:
                derived.weights[name] = tensors[name]
                continue
            owner = plan.survey.modules[plan.owners[name]]
            ctx = chain.context(owner.training if training is None else training, generator)
            if needed is not None and name not in needed and can_factor(chain, slot, owner):
                x, state = chain.derive(tensors, ctx, stop=-1)
                derived.deferred[name] = Deferred(chain, x, chain.links[-1].own(tensors), ctx)
            else:
                derived.weights[name], state = chain.derive(tensors, ctx)
            if state:
                derived.state.update(state)
                for link in chain.links:
                    if isinstance(link.transform, ModuleTransform):
                        derived.unsure.extend(link.keys.values())

    if plan.chains:
        first = next(iter(plan.chains.values()))
        without_autocast(tensors[first.inputs[0]].device.type, run)
    else:
        run()
    return derived
