"""Hessians for experts that no token reached."""

import functools
import warnings
from collections.abc import Iterable
from typing import Any

from torch import nn

from .._base.errors import listing
from .._base.protocol import Tensors
from .._weights.chain import Chain
from .._weights.plan import Plan
from ._hessians import measure


def measure_with_idle(
    plan: Plan, weights: Tensors, chains: list[Chain], batches: Iterable[Any]
) -> Tensors:
    """Return the Hessians as `measure` does, with a stand-in and a warning for each idle expert."""
    found = measure(plan, weights, chains, batches, functools.partial(_fill_layers, plan))
    _fill_stacks(chains, found)
    return found


def _fill_layers(plan: Plan, hessians: Tensors) -> None:
    """Give a plain Hessian to each weight that got no input while its like in a list did."""
    module, seen = plan.survey.modules[0], {name for name, h in hessians.items() if h.any()}
    idle = [name for name in hessians if name not in seen and seen & _peers(module, name)]
    for name in idle:
        hessians[name].diagonal(0, -2, -1).fill_(1)
    if idle:
        warnings.warn(
            f"No token reached the experts of {listing(idle)}, so they are fitted to their weights "
            "alone. Add batches that reach them.",
            stacklevel=6,
        )


def _peers(module: nn.Module, path: str) -> set[str]:
    """Return the same name in the like entries of the innermost list or dict of modules."""
    parts = path.split(".")
    for depth in reversed(range(len(parts) - 1)):
        holder = module.get_submodule(".".join(parts[:depth]))
        if isinstance(holder, (nn.ModuleList, nn.ModuleDict)):
            kind = type(holder.get_submodule(parts[depth]))
            entries = [name for name, entry in holder.named_children() if type(entry) is kind]
            return {".".join([*parts[:depth], name, *parts[depth + 1 :]]) for name in entries}
    return set()


def _fill_stacks(chains: list[Chain], hessians: Tensors) -> None:
    filled = []
    for chain in chains:
        found = hessians[chain.name].view(-1, *hessians[chain.name].shape[-2:])
        is_idle = ~found.flatten(1).any(1)
        if is_idle.any():
            found[is_idle] = found[~is_idle].mean(0)
            if chain.layout.batch_dims:
                filled.append(chain.name)
    if filled:
        warnings.warn(
            f"No token reached some experts of {listing(filled)}, so they are fitted to the inputs "
            "of the others. Add batches that reach them.",
            stacklevel=5,
        )
