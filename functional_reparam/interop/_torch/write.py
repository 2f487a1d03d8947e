"""Writing a `state_dict` for code that does not use this library."""

import copy
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, cast

import torch
from torch import Tensor, nn

from ..._base.dicts import Originals, Transforms
from ..._base.errors import describe
from ..._base.layout import ASSUMED
from ..._base.protocol import Tensors
from ..._base.tensors import detached_copy, require_plain
from ..._originals.materialize import materialize
from ..._weights.chain import Chain
from ..._weights.plan import bind
from ...transforms import Mask
from .forms import parse
from .keys import find_all
from .respell import Speller


def to_state_dict(
    module: nn.Module,
    originals: Originals,
    transforms: Transforms,
    *,
    pruned: bool = False,
    like: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Return a `state_dict` of the eval-mode weights, which loads strictly into the plain module.

    Args:
        module: The plain module. It may be a skeleton.
        originals: The originals. The result shares no memory with them.
        transforms: The transforms.
        pruned: Spell each masked tensor as `<name>_orig` and `<name>_mask`, to load into a module
            on which `torch.nn.utils.prune.identity` was called for those names. All other links
            are folded in. A mask whose zeros a later link fills is folded in too.
        like: The state dict of the module that the transforms were converted from. The result
            has its keys, such as a weight norm's `weight_g`, and so loads strictly into it.

    Examples:
        >>> layer, transforms = nn.Linear(3, 2), {"weight": fr.Mask()}
        >>> originals = fr.init(layer, transforms)
        >>> layer.load_state_dict(fr.interop.to_state_dict(layer, originals, transforms))
        <All keys matched successfully>
        >>> list(fr.interop.to_state_dict(layer, originals, transforms, pruned=True))
        ['weight_orig', 'weight_mask', 'bias']
    """
    if like is not None:
        if pruned:
            raise ValueError("like= says how each tensor is spelled. Leave out pruned=True.")
        return _spelled_like(module, originals, transforms, like)
    plain = materialize(module, originals, transforms).state_dict()
    if not pruned:
        return plain
    plan, tensors = bind(module, originals, transforms)
    spelled: dict[str, Tensors] = {}
    for name, chain in plan.chains.items():
        aliases = [alias for alias in plan.survey.slots[name].sites if alias in plain]
        if aliases and (parts := _pruned(chain, tensors, plain[aliases[0]])):
            spelled |= dict.fromkeys(aliases, parts)
    result: dict[str, Any] = OrderedDict()
    vars(result).update(vars(plain))  # The versions of the modules.
    for key, value in plain.items():
        result.update(
            {key + suffix: part for suffix, part in spelled.get(key, {"": value}).items()}
        )
    return result


@torch.no_grad()
def _spelled_like(
    module: nn.Module, originals: Originals, transforms: Transforms, like: Any
) -> dict[str, Any]:
    if not isinstance(like, Mapping):
        raise TypeError(f"like must be a state_dict, not {describe(like)}.")
    plan, tensors = bind(module, originals, transforms)
    require_plain(tensors, "interop.to_state_dict")
    keys: dict[str, dict[str, Any]] = {}
    for found in find_all(plan.survey, list(like), [], None):
        keys.setdefault(found.alias, {})[found.form] = found.key
    result = cast(dict[str, Any], copy.copy(like))  # It keeps the versions of the modules.
    for alias, forms in keys.items():
        slot = plan.survey.aliases[alias]
        chain = plan.chains.get(slot.name) or Chain(
            slot.name, tuple(slot.tensor.shape), ASSUMED, ()
        )
        speller = Speller(chain, tensors, like)
        speller.fill(parse(forms, forms, alias))
        for key in forms.values():
            value = speller.written.get(key)
            if value is None or value.shape != like[key].shape:
                raise speller.no_form()
            result[key] = detached_copy(
                value.to(like[key].dtype if value.dtype == torch.bool else value.dtype)
            )
    return result


@torch.no_grad()
def _pruned(chain: Chain, tensors: Tensors, weight: Tensor) -> Tensors:
    """Return two tensors whose product is the weight, by suffix, or nothing if no mask holds."""
    given = chain.given(tensors)
    masks = [link.own(given)["mask"] for link in chain.links if type(link.transform) is Mask]
    orig, factors = weight, []
    if masks and type(chain.links[-1].transform) is Mask:
        # The values under the last mask are kept, so that they can grow back.
        orig = detached_copy(chain.weight(tensors, stop=-1))
        factors.append(masks.pop())
    factors += [mask != 0 for mask in masks if not weight[mask == 0].any()]
    if not factors:
        return {}
    product = torch.ones_like(weight)
    for factor in factors:
        product *= factor.to(weight.dtype)
    return {"_orig": orig, "_mask": product}
