"""Finding the masks in a tree, and the values that they provably hide."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from .._base.dicts import Transforms
from .._base.protocol import Transform
from .._base.tensors import pieces
from .._weights.keys import key_of
from .._weights.plan import links_of
from ..transforms import From
from ._entries import PIECE
from ._memory import Block
from ._types import builtins
from ._values import Path

Chains = dict[str, list[Transform]]

# Before a mask: links whose result at one position reads their input at that position only.
_ENTRYWISE = ("Mask", "Dropout", "LoRA", "IA3")
# After it: links that cannot tell 0.0 from -0.0, which is what a mask makes of a negative value.
_SIGN_BLIND = (*_ENTRYWISE, "WeightNorm", "SpectralNorm", "DoRA", "Quantize")
_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def _kinds(links: list[Transform]) -> list[str]:
    """Return the names of the built-in links. A subclass may compute anything, so it has none."""
    names = {cls: name for name, cls in builtins().items()}
    return [names.get(type(link), "") for link in links]


def mask_keys(transforms: Transforms) -> tuple[set[str], Chains]:
    """Return the keys of all masks, and the links of each tensor that has any."""
    chains = {name: links for name in transforms if (links := links_of(name, transforms[name]))}
    masks = {
        key_of(name, link, "mask")
        for name, links in chains.items()
        for link, kind in zip(links, _kinds(links), strict=True)
        if kind == "Mask"
    }
    return masks, chains


def _hiding(chains: Chains, stored: Collection[str]) -> dict[str, list[str]]:
    """Return by tensor name the keys of the stored masks that hide its values from every output."""
    hiding: dict[str, list[str]] = {}
    names = [name for name in chains if name in stored]
    exposed = _exposed(chains, stored) if names else set()
    for name in set(names) - exposed:
        kinds = _kinds(chains[name])
        for position, link in enumerate(chains[name]):
            before, after = set(kinds[:position]), set(kinds[position:])
            key = key_of(name, link, "mask")
            # A mask with a chain of its own is not what is stored under its key.
            is_stored_mask = kinds[position] == "Mask" and key not in chains
            if is_stored_mask and before.issubset(_ENTRYWISE) and after.issubset(_SIGN_BLIND):
                hiding.setdefault(name, []).append(key)
    return hiding


def _exposed(chains: Chains, stored: Collection[str]) -> set[str]:
    """Return the tensors whose results may reach another chain that can tell 0.0 from -0.0."""
    waiting = [name for name, links in chains.items() if not all(map(_is_sign_blind, links))]
    exposed: set[str] = set()
    while waiting:
        found = _read_by(waiting.pop(), chains, stored) - exposed
        exposed |= found
        waiting += found
    return exposed


def _is_sign_blind(link: Transform) -> bool:
    return link.fn in (None, torch.t) if type(link) is From else _kinds([link])[0] in _SIGN_BLIND


def _read_by(name: str, chains: Chains, stored: Collection[str]) -> set[str]:
    """Return the other chains that this one may read. With no module at hand, doubt counts."""
    read: set[str] = set()
    for link in chains[name]:
        if isinstance(link, From):
            sources = {link.source} if isinstance(link.source, str) else set(link.source)
            if any(source not in chains and source not in stored for source in sources):
                return chains.keys() - {name}  # A second name of a tie, which may be any tensor's.
            read |= sources
        prefix = key_of(name, link, "")  # All that a link owns starts so, or is named by share=.
        read |= {key for key in chains if key.startswith(prefix)}
        read |= set(link.share.values()) if isinstance(link.share, Mapping) else set()
    return read & chains.keys()


def _originals_in(tree: Any) -> Iterator[dict[Any, Any]]:
    """Yield each part of a tree that has the form of originals, as one dict."""
    if isinstance(tree, Mapping):
        if _are_parts(pair := [tree.get("params"), tree.get("buffers")]):
            yield from _originals_in(pair)
            tree = {key: value for key, value in tree.items() if key not in ("params", "buffers")}
        yield dict(tree)
        for child in tree.values():
            yield from _originals_in(child)
    elif isinstance(tree, (tuple, list)):
        if _are_parts(tree):
            yield {key: value for part in tree for key, value in part.items()}
        else:
            for child in tree:
                yield from _originals_in(child)


def _are_parts(parts: Any) -> bool:
    if not all(isinstance(part, Mapping) for part in parts):
        return False
    flat = all(isinstance(value, Tensor) for part in parts for value in part.values())
    return flat and len({key for part in parts for key in part}) == sum(map(len, parts))


def hidden_values(
    tree: Any, chains: Chains, blocks: list[Block], paths: dict[int, list[Path]]
) -> dict[int, int]:
    """Map each block that may lose its masked-out values to the block of its mask, by index.

    Every use of the block's memory must stand beside that very mask.
    """
    index_of = {
        id(member): index
        for index, block in enumerate(blocks)
        for member in block.members
        if block.is_whole(member)
    }
    covered: Counter[tuple[int, int]] = Counter()
    for originals in _originals_in(tree):
        for name, keys in _hiding(chains, originals).items():
            masks = {index_of.get(id(originals.get(key))) for key in keys}
            if (index := index_of.get(id(originals[name]))) is not None:
                covered.update((index, mask) for mask in masks if mask is not None)
    candidates = []
    for (index, mask_index), count in covered.items():
        values, mask = blocks[index].base, blocks[mask_index].base
        uses = sum(len(paths[id(member)]) for member in blocks[index].members)
        fits = mask.dtype == torch.bool and mask.shape == values.shape and values.dtype in _DTYPES
        # Zero times infinity is NaN, so a value that is not finite shows through its mask.
        if (
            fits
            and count == uses
            and all(piece.isfinite().all() for piece in pieces(values, PIECE))
        ):
            candidates.append((int(mask.count_nonzero()), index, mask_index))
    return {index: mask_index for _, index, mask_index in sorted(candidates, reverse=True)}
