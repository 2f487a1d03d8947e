"""The weights in which a moved mask shows new entries: those that share it, or derive theirs."""

import functools
import itertools

import torch
from torch import Tensor

from .._base.errors import listing
from .._base.protocol import Tensors
from .._weights.chain import Chain
from ..transforms import Mask
from ._targets import Target, Targets, mask_keys, nonzero, whole


def owners_of(targets: Targets, chosen: list[Target]) -> list[Chain]:
    """Return the chains that read the chosen masks. Refuse one that cannot start at zero."""
    chains = targets.plan.ordered.values()
    masks = {key for chain in chains for key in mask_keys(chain)}
    moving = {target.key: target.name for target in chosen}
    for target in chosen:
        if others := [key for key in target.keys[:-1] if key in moving]:
            raise ValueError(
                f"regrow cannot keep the count of {target.name!r} while it moves "
                f"{listing(others)} before it for another tensor. Name one of the two in only=."
            )
    owners = []
    for chain in chains:  # Each comes after those that it reads.
        read = [key for key in chain.reads if key in moving and key != chain.name]
        if not read:
            continue
        if chain.name in masks and chain.sources:
            moving[chain.name] = moving[read[0]]
            continue
        late = [key for key in read if key not in _leading_masks(chain)]
        if late or chain.name in masks:
            key = (late or read)[0]
            cause = f"in {chain} other links make the Mask's input" if late else "it is a mask"
            raise ValueError(
                f"regrow cannot start new entries of {targets.plan.given[chain.name]!r} at zero "
                f"when {key!r} moves, because {cause}. Put Mask first on a stored weight, or leave "
                f"{moving[key]!r} out with only=."
            )
        owners.append(chain)
    return owners


def revealed(chain: Chain, tensors: Tensors, masks: Tensors) -> Tensor:
    """Return the entries of a stored weight that were hidden, and that the new masks show."""

    def shown(stored: Tensors) -> Tensor:
        kept = []
        for key in _leading_masks(chain):
            source = chain.upstream.get(key)
            given = {each: whole(stored[each]) for each in (source.needs() if source else [key])}
            kept.append(nonzero(source.weight(given) if source else given[key]))
        return functools.reduce(torch.logical_and, kept)

    return (shown(tensors | masks) & ~shown(tensors)).expand(chain.shape).contiguous()


def _leading_masks(chain: Chain) -> list[str]:
    links = itertools.takewhile(lambda link: isinstance(link.transform, Mask), chain.links)
    return [link.keys["mask"] for link in links]
