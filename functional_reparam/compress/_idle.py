"""Hessians for experts that no token reached."""

import functools
import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from .._base.errors import listing
from .._base.protocol import Tensors
from .._base.tensors import tensors_in, widen
from .._calibration.batches import call, network_on
from .._originals.materialize import skeleton
from .._weights.chain import Chain
from .._weights.plan import Plan
from ._hessians import hessian_shape, measure


def measure_with_idle(
    plan: Plan, weights: Tensors, chains: list[Chain], batches: Iterable[Any]
) -> Tensors:
    """Return the Hessians as `measure` does, with a stand-in and a warning for each idle expert."""
    try:
        found = measure(plan, weights, chains, batches)
    except ValueError:
        idle = _idle_layers(plan, weights, chains, batches)
        if not idle:
            raise
        found = {}
    if not found:
        rest = [chain for chain in chains if chain not in idle]
        found = measure(plan, weights, rest, batches) if rest else {}
        for chain in idle:
            shape, like = hessian_shape(chain), widen(weights[chain.name].new_zeros(()))
            found[chain.name] = torch.diag_embed(like.new_ones(shape[:-1]))
        warnings.warn(
            f"No token reached the experts of {listing(chain.name for chain in idle)}, so they are "
            "fitted to their weights alone. Add batches that reach them.",
            stacklevel=4,
        )
    _fill_stacks(chains, found)
    return found


def _idle_layers(
    plan: Plan, weights: Tensors, chains: list[Chain], batches: Iterable[Any]
) -> list[Chain]:
    """The chains whose layer gets no input, while its like in another entry of a list does."""
    module, reached = skeleton(plan.survey.modules[0]), set[str]()
    peers = {chain: _peers(module, chain.name.rpartition(".")[0]) for chain in chains}
    if not any(peers.values()):
        return []

    def note(path: str, layer: nn.Module, args: Any, kwargs: Any) -> None:
        if any(tensor.numel() for tensor in tensors_in((args, kwargs))):
            reached.add(path)

    for path, layer in module.named_modules(remove_duplicate=False):
        layer.register_forward_pre_hook(functools.partial(note, path), with_kwargs=True)
    net = network_on(Plan(module, dict.fromkeys(plan.chains, ())), weights, training=False)
    for batch in batches:
        call(net, batch)
    return [c for c in chains if c.name.rpartition(".")[0] not in reached and reached & peers[c]]


def _peers(module: nn.Module, path: str) -> set[str]:
    """The paths that differ from this one in the entry of the innermost list or dict of modules."""
    parts = path.split(".") if path else []
    for depth in reversed(range(len(parts))):
        holder = module.get_submodule(".".join(parts[:depth]))
        if isinstance(holder, (nn.ModuleList, nn.ModuleDict)):
            entries = [name for name, _ in holder.named_children() if name != parts[depth]]
            return {".".join([*parts[:depth], name, *parts[depth + 1 :]]) for name in entries}
    return set()


def _fill_stacks(chains: list[Chain], hessians: Tensors) -> None:
    filled = []
    for chain in chains:
        found = hessians[chain.name].view(-1, *hessians[chain.name].shape[-2:])
        is_idle = ~found.flatten(1).any(1)
        if is_idle.any():
            found[is_idle] = found[~is_idle].mean(0)
            filled += [chain.name] * bool(chain.layout.batch_dims)
    if filled:
        warnings.warn(
            f"No token reached some experts of {listing(filled)}, so they are fitted to the inputs "
            "of the others. Add batches that reach them.",
            stacklevel=5,
        )
