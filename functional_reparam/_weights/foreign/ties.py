"""Parameters that several parametrize-style modules hold, which torch would tie."""

import dataclasses
from collections.abc import Container, Mapping
from typing import Any

from ..._base.protocol import Transform, shared_key
from ..._base.torch_private import PARAMETERS
from ..._modules.survey import Survey
from ..keys import key_of
from .adapt import ModuleTransform


def tie_parameters(links: dict[str, list[Transform]], stored: Container[str]) -> None:
    """Have the links, in the module's order, share each such Parameter under its first key.

    One module that is given for several tensors is a template, and ties nothing. Originals that
    have a later key stay as they are.
    """
    uses: dict[int, list[tuple[str, int, str, Any]]] = {}
    for name, chain in links.items():
        for position, link in enumerate(chain):
            slots = Survey(link.module).slots if isinstance(link, ModuleTransform) else {}
            for field, slot in slots.items():
                if slot.kind == PARAMETERS and not shared_key(link, field):
                    uses.setdefault(id(slot.tensor), []).append((name, position, field, link))
    for found in uses.values():
        keys = [key_of(name, link, field) for name, _, field, link in found]
        if all([use[3].module is found[0][3].module for use in found]):
            continue
        for (name, position, field, _), key in zip(found, keys, strict=True):
            if key == keys[0] or key not in stored:
                link = links[name][position]
                share = dict(link.share) if isinstance(link.share, Mapping) else {}
                links[name][position] = dataclasses.replace(link, share=share | {field: keys[0]})
