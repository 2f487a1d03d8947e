"""The originals as one dict or several."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

from torch import Tensor

from .errors import describe, listing
from .protocol import Tensors

Originals: TypeAlias = Mapping[str, Tensor] | Sequence[Mapping[str, Tensor]]
OriginalsT = TypeVar("OriginalsT", bound=Originals)
Transforms: TypeAlias = Mapping[str, Any]


def parts_of(originals: Originals) -> Sequence[Mapping[str, Tensor]]:
    """Return the dicts that make up the originals."""
    parts = originals if isinstance(originals, (tuple, list)) else (originals,)
    for part in parts:
        if not isinstance(part, Mapping):
            raise TypeError(
                "originals must be a dict of tensors or a tuple of such dicts, as fr.init returns, "
                f"not {describe(part)}."
            )
    return parts


def flatten(originals: Originals) -> Tensors:
    """Return all originals in one new dict."""
    parts = parts_of(originals)
    tensors: Tensors = {}
    for part in parts:
        tensors.update(part)
    if len(tensors) != sum([len(part) for part in parts]):
        twice = listing([key for key in tensors if sum([key in part for part in parts]) > 1])
        raise ValueError(f"originals has {twice} in two of its dicts. Keep one value a key.")
    return tensors


def restructure(originals: Any, parts: Sequence[Tensors]) -> Any:
    """Put new dicts into the structure that `originals` has."""
    if isinstance(originals, Mapping):
        return parts[0]
    return getattr(originals, "_make", type(originals))(parts)


def replaced(originals: OriginalsT, new: Mapping[str, Tensor]) -> OriginalsT:
    """Return new dicts in the same structure, with the tensors of `new` under their keys."""
    parts = [{key: new.get(key, old) for key, old in part.items()} for part in parts_of(originals)]
    return restructure(originals, parts)  # type: ignore[no-any-return]
