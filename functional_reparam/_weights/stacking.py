"""Deriving many small weights of one shape and one chain as a single stacked operation.

A stack ties its members' gradients together: an unused one would get zeros in place of None, and
the backward of one would free the graph of all. So weights are stacked only in a sealed tree, where
every layer runs exactly as part of one forward.
"""

import copy
import math
from collections.abc import Hashable
from dataclasses import dataclass
from operator import attrgetter

import torch

from .._base.protocol import Context, Tensors, Transform
from .chain import Chain

# Beyond these, copying into the stack costs more than the saved operator calls.
_MOST_ENTRIES = 128 * 128
_FEWEST_MEMBERS = 8
_MOST_STACKED = 256 * 1024
_TRAITS = attrgetter("dtype", "device", "requires_grad", "layout", "shape", "__class__")


@dataclass
class Stack:
    """Chains that differ only in their names.

    Attributes:
        chain: The first of them, whose keys name the stacked tensors.
        names: The tensors that they derive.
        keys: For each key of `chain`, the matching key of every member.
    """

    chain: Chain
    names: list[str]
    keys: dict[str, list[str]]

    def derive(self, tensors: Tensors, ctx: Context) -> tuple[Tensors, Tensors] | None:
        """The weights by name and the next state by key, or None if the originals are unlike."""
        members = {key: [tensors[each] for each in keys] for key, keys in self.keys.items()}
        if any(len(set(map(_TRAITS, group))) > 1 for group in members.values()):
            return None
        stacked = {key: torch.stack(group) for key, group in members.items()}
        weights, state = self.chain.derive(stacked, ctx)
        updates = {
            key: value.clone()  # Originals should not share storage.
            for first, values in state.items()
            for key, value in zip(self.keys[first], values.unbind(), strict=True)
        }
        return dict(zip(self.names, weights.unbind(), strict=True)), updates


def find_stacks(chains: dict[str, Chain]) -> list[Stack]:
    """Group the chains that are worth deriving together."""
    groups: dict[Hashable, list[Chain]] = {}
    for chain in chains.values():
        links = [link.transform for link in chain.links]
        # A matrix with a known layout is its layer's own, and so is certain to be used.
        if not (links and len(chain.shape) == 2 and chain.layout.known):
            continue
        if math.prod(chain.shape) <= _MOST_ENTRIES and all(link.stackable for link in links):
            groups.setdefault((chain.shape, chain.layout, *map(_settings, links)), []).append(chain)
    stacks = []
    for group in groups.values():
        size = _MOST_STACKED // max(math.prod(group[0].shape), 1)
        parts = (group[start : start + size] for start in range(0, len(group), size))
        stacks += [_stack(part) for part in parts if len(part) >= _FEWEST_MEMBERS]
    return stacks


def _settings(transform: Transform) -> Hashable:
    settings = (type(transform), *vars(transform).items())
    try:
        hash(settings)
    except TypeError:
        return id(transform)
    return settings


def _stack(chains: list[Chain]) -> Stack:
    first = copy.copy(chains[0])
    first.result_shape = (len(chains), *first.shape)
    columns = zip(*(chain.fields for chain in chains), strict=True)
    return Stack(first, [chain.name for chain in chains], {keys[0]: list(keys) for keys in columns})
