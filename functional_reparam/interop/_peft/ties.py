"""peft adapts or replaces one name of a tie alone. Here that name starts with `Untied`."""

from collections.abc import Collection
from typing import Any

from torch import Tensor, nn

from ..._base.dicts import Transforms
from ..._base.protocol import Tensors
from ..._base.tensors import detached_copy, leaf_like
from ..._modules.replica.replica import copy_module
from ..._modules.survey import Survey
from ..._weights.plan import as_links
from ...transforms import Untied
from .config import Config


def names_apart(survey: Survey, config: Config, keys: Collection[str]) -> list[str]:
    """Return the names of ties that a file with these keys treats on their own."""
    if config.ensure_weight_tying or config.rewrites_base or config.trainable_token_indices:
        return []  # These act on the tie as a whole.
    found = []
    for slot in survey.slots.values():
        names = list(slot.sites) if len(set(slot.sites.values())) == len(slot.sites) else []
        alone = [name for name in names if _is_own(name.rpartition(".")[0], config, keys)]
        found += alone[1:] if alone == names else alone
    return found


def _is_own(path: str, config: Config, keys: Collection[str]) -> bool:
    starts = tuple(f"{path}.{kind}_" for kind in ("lora", "ia3", "vera"))
    return config.saves_around(path) or any(key.startswith(starts) for key in keys)


def untied(module: nn.Module, names: Collection[str]) -> nn.Module:
    """Return a copy in which these names are tensors of their own. The rest shares memory."""
    if not names:
        return module

    def convert(name: str, tensor: Tensor) -> Tensor:
        return leaf_like(detached_copy(tensor) if name in names else tensor.detach(), tensor)

    return copy_module(Survey(module, names), convert)


def through_ties(survey: Survey, config: Config, given: Tensors) -> Tensors:
    """Return the file's base weights under every name that still shares them in peft."""
    spread: Tensors = {}
    for name, tensor in given.items():
        sharing = [
            alias
            for alias in survey.aliases[name].sites
            if not config.saves_around(alias.rpartition(".")[0])
        ]
        spread |= dict.fromkeys(sharing if name in sharing else (), tensor)
    return spread | given


def with_untied(transforms: Transforms, names: Collection[str]) -> dict[str, Any]:
    """Return the transforms with `Untied` at the start of these names' chains."""
    chains = {name: (Untied(), *as_links(transforms.get(name, ()))) for name in names}
    return dict(transforms) | {name: c[0] if len(c) == 1 else c for name, c in chains.items()}


def without_untied(module: nn.Module, transforms: Transforms) -> tuple[nn.Module, Transforms]:
    """Return the same model with its `Untied` links carried out on a copy of the module."""
    chains = {name: as_links(links) for name, links in transforms.items()}
    rest = {name: c[1:] for name, c in chains.items() if c and type(c[0]) is Untied}
    kept = {name: links for name, links in (chains | rest).items() if links}
    return (untied(module, rest), kept) if rest else (module, transforms)
