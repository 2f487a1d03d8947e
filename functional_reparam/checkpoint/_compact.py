"""Finding the masks in a tree, and the values that they provably hide."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from .._base.dicts import Transforms
from .._base.protocol import Transform
from .._base.tensors import pieces
from .._weights.keys import key_of
from .._weights.plan import links_of
from ._entries import PIECE
from ._memory import Block
from ._types import builtins
from ._values import Path

# Before a mask: links whose result at one position reads their input at that position only.
_ENTRYWISE = ("Mask", "Dropout", "LoRA", "IA3")
# After it: links that cannot tell 0.0 from -0.0, which is what a mask makes of a negative value.
_SIGN_BLIND = (*_ENTRYWISE, "WeightNorm", "SpectralNorm", "DoRA", "Quantize")
_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def _kinds(links: list[Transform]) -> list[str]:
    """The names of the built-in links. A subclass may compute anything, so it has none."""
    names = {cls: name for name, cls in builtins().items()}
    return [names.get(type(link), "") for link in links]


def mask_keys(transforms: Transforms) -> tuple[set[str], dict[str, list[str]]]:
    """The keys of all masks, and by tensor name those that hide the tensor's own values."""
    every: set[str] = set()
    hiding: dict[str, list[str]] = {}
    for name, given in transforms.items():
        links = links_of(name, given)
        kinds = _kinds(links)
        for position, link in enumerate(links):
            if kinds[position] == "Mask":
                every.add(key := key_of(name, link, "mask"))
                before, after = set(kinds[:position]), set(kinds[position:])
                if before.issubset(_ENTRYWISE) and after.issubset(_SIGN_BLIND):
                    hiding.setdefault(name, []).append(key)
    return every, hiding


def _originals_in(tree: Any) -> Iterator[dict[Any, Any]]:
    """Each part of a tree that has the form of originals, as one dict."""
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
    tree: Any, hiding: dict[str, list[str]], blocks: list[Block], paths: dict[int, list[Path]]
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
        for name in originals.keys() & hiding.keys():
            masks = {index_of.get(id(originals.get(key))) for key in hiding[name]}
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
