"""Keeping a plain model's state dict and one of originals from loading into each other.

Most chains add a key, which tells the two apart. If none does, each transformed tensor gets a
marker beside it.
"""

import copy
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._base.errors import listing
from .._base.tensors import is_same
from .._base.torch_private import BUFFERS, has_values, is_dtensor
from .._modules.unsupported import PART
from .._weights.chain import Chain

SUFFIX = "_is_original"


def chains_in(module: nn.Module) -> list[Chain]:
    """Return the chains with links that the module or its submodules read."""
    parts = [vars(each)[PART] for each in module.modules() if PART in vars(each)]
    chains = [site.weight.chain for part in parts for site in part.sites.values()]
    return [chain for chain in chains if chain.links]


def _keys(chains: Iterable[Chain]) -> tuple[set[str], set[str]]:
    """Return the keys that a plain model has too, with no other beside them, and the added keys."""
    alike, added = set(), set()
    for chain in chains:
        own = set(chain.fields) - {chain.name}
        added |= own
        if not own and chain.name in chain.fields:
            alike.add(chain.name)
    return alike - added, added


def needing_markers(root: nn.Module) -> list[str]:
    """Return the keys that have a marker in the root's state dict."""
    alike, added = _keys(chains_in(root))
    return [] if added else sorted(alike)


def mark(root: nn.Module) -> None:
    """Add the markers. Where only a submodule's state dict needs one, it is no buffer."""
    is_needed = bool(needing_markers(root))
    alike, _ = _keys(chains_in(root))
    for _, holder, attribute, tensor in list(_stored(root, alike)):
        if is_needed:
            marker = torch.ones((), dtype=torch.bool, device=tensor.device)
            holder.register_buffer(attribute + SUFFIX, marker)
        else:  # torch.distributed.checkpoint looks up each key of a state dict.
            vars(holder)[attribute + SUFFIX] = True


def _stored(module: nn.Module, names: set[str]) -> Iterator[tuple[str, nn.Module, str, Tensor]]:
    """Yield the key, holder, attribute and tensor of each of these originals inside a module."""
    for path, each in module.named_modules():
        sites = vars(each)[PART].sites if PART in vars(each) else {}
        for attribute, site in sites.items():
            name = site.weight.chain.name
            if name in names and site.stores[name] == (None, attribute):
                yield f"{path}.{attribute}".lstrip("."), each, attribute, site.stored(each, name)


def require_originals(
    root: nn.Module, held: Mapping[str, Tensor], state: dict[str, Any], prefix: str
) -> None:
    """Raise if `state` may hold weights where the root keeps originals. `held` has its values."""
    alike, added = _keys(chains_in(root))
    given = sorted(key for key in alike & held.keys() if prefix + key + SUFFIX not in state)
    if not given or any(prefix + key in state for key in added):
        return
    if unclear := [key for key in given if not _is_unchanged(held[key], state[prefix + key])]:
        raise _unclear(unclear, "net.load_originals(state_dict)")
    for key in needing_markers(root):
        if key in given:
            state[prefix + key + SUFFIX] = torch.ones((), dtype=torch.bool)


def marking_alone(state_dict: Callable[..., Any]) -> Callable[..., Any]:
    """Return a submodule's `state_dict`, which adds the markers that the whole can do without."""

    @functools.wraps(state_dict)
    def marked(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        state = state_dict(self, *args, **kwargs)
        is_part_of_more = args or kwargs.get("prefix") or kwargs.get("destination") is not None
        if not is_part_of_more:
            for key in _unmarked(self):
                state[key + SUFFIX] = torch.ones((), dtype=torch.bool)
        return state

    return marked


def requiring_marks_alone(load_state_dict: Callable[..., Any]) -> Callable[..., Any]:
    """Return a submodule's `load_state_dict`, which asks for those markers."""

    @functools.wraps(load_state_dict)
    def load(self: nn.Module, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        held, state = _unmarked(self), copy.copy(state_dict)
        for key in held.keys() & state.keys():
            if key + SUFFIX in state:
                del state[key + SUFFIX]  # type: ignore[attr-defined]
            elif not _is_unchanged(held[key], state[key]):
                raise _unclear([key], "net.load_originals, under the keys that it has in net")
        return load_state_dict(self, state, *args, **kwargs)

    return load


def _unmarked(module: nn.Module) -> dict[str, Tensor]:
    """Return the originals of a submodule whose state dict could pass for a plain one's."""
    alike, added = _keys(chains_in(module))
    return {
        key: tensor
        for key, holder, attribute, tensor in _stored(module, set() if added else alike)
        if attribute + SUFFIX not in vars(holder)[BUFFERS]
    }


def _unclear(keys: list[str], loader: str) -> ValueError:
    return ValueError(
        f"Nothing shows whether the state dict holds {listing(keys)} as weights or as the "
        f"originals that they are derived from. If it is from fr.as_module, load it with {loader}. "
        "If it is a plain model's, load it into the plain module before fr.init, or use fr.assign."
    )


def _is_unchanged(held: Tensor, given: Any) -> bool:
    if not isinstance(given, Tensor) or is_dtensor(held) or is_dtensor(given):
        return False
    return has_values(held) and is_same(held.detach(), given.detach().to(held))
