"""Adding transforms to existing originals, and removing them."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._base.dicts import OriginalsT, Transforms
from .._base.errors import listing
from .._base.protocol import Tensors
from .._base.tensors import is_same
from .._modules.survey import ATTRIBUTES
from .._weights.chain import Chain
from .._weights.plan import Plan, as_links, bind
from .._weights.reach import reach
from .changes import Changes
from .starting import in_starting_order, refuse_unclaimed_stacks, start


def add_transforms(
    module: nn.Module,
    originals: OriginalsT,
    transforms: Transforms,
    added: Transforms,
    *,
    inplace: bool | None = None,
    generator: torch.Generator | None = None,
) -> tuple[OriginalsT, dict[str, Any]]:
    """Append links to the chains of a model in training. Return `(originals, transforms)`.

    The new links start from the present weights, as in `init`. The leaves that remain are the very
    same tensors, so an optimizer keeps working; give it new trainable ones with `add_param_group`.
    Those go into the first dict of the originals, and fixed ones into the last.

    Args:
        module: The module.
        originals: The present originals.
        transforms: The present transforms.
        added: For each tensor name, the transform or transforms to append.
        inplace: Needed only when a leaf that requires grad must take a new value. True writes into
            it, so its optimizer keeps working and the old originals change. False makes a new leaf.
        generator: For transforms that draw their first values.

    Examples:
        >>> layer = nn.Linear(3, 2)
        >>> params, buffers = fr.init(layer, {})
        >>> (kept, buffers), transforms = fr.add_transforms(
        ...     layer, (params, buffers), {}, {"weight": fr.Mask()}
        ... )
        >>> kept["weight"] is params["weight"], list(buffers)
        (True, ['weight_mask'])
    """
    plan, tensors = bind(module, originals, transforms)
    edit = Changes(plan, originals, tensors, "add_transforms")
    result = dict(transforms)
    if not isinstance(added, Mapping):
        Plan(module, added)
    names: dict[str, str] = {}
    for alias, more in added.items():
        slot = plan.survey.aliases.get(alias)
        given = alias if slot is None else plan.given.get(slot.name, alias)
        if given in names:
            raise ValueError(
                f"added names both {names[given]!r} and {alias!r}, which are one tied tensor."
            )
        links = (*as_links(result.get(given, ())), *as_links(more))
        result[given], names[given] = links[0] if len(links) == 1 else links, alias
    merged = Plan(module, result, tensors)
    changed = [chain for name, chain in merged.ordered.items() if merged.given[name] in names]
    refuse_unclaimed_stacks(merged, changed)
    now = dict(tensors)
    for chain in [*in_starting_order(merged), *merged.nested.values()]:
        if chain not in changed:
            continue
        if chain.name in merged.nested and chain.name not in (*plan.nested, *tensors):
            continue  # Its owner is new too, and has started it.
        name, old = chain.name, plan.ordered.get(chain.name)
        with torch.no_grad():
            if old is not None:
                weight = old.weight(tensors)
            else:  # A plain attribute may only now join the originals.
                weight = tensors[name] if name in tensors else merged.survey.slots[name].tensor
        chain, stored = _extend(merged, chain, len(old.links) if old else 0, weight, now, generator)
        now |= stored
        edit.replace(
            list(old.fields) if old else [name], stored, chain, _like(old, tensors, weight)
        )
    return edit.finish(module, result, inplace), result


def _like(chain: Chain | None, tensors: Tensors, weight: Tensor) -> Tensor:
    """Return the stored tensor that stands for a weight, which tells whether it trains."""
    return weight if chain is None else tensors[chain.needs()[0]]


def _extend(
    plan: Plan,
    chain: Chain,
    count: int,
    weight: Tensor,
    tensors: Tensors,
    generator: torch.Generator | None,
) -> tuple[Chain, Tensors]:
    """Start the links from `count` on. The earlier ones keep their tensors if they can."""
    transforms = [link.transform for link in chain.links]
    if count:
        _, stored = start(plan, chain.with_links(transforms[count:]), weight, tensors, 0, generator)
        if is_same(stored.pop(chain.name, weight.new_empty(0)), weight):
            kept = {key: tensors[key] for key in chain.fields if key in tensors} | stored
            return chain.with_links(transforms, kept), kept
    return start(plan, chain, weight, tensors, count, generator)


def remove_transforms(
    module: nn.Module,
    originals: OriginalsT,
    transforms: Transforms,
    removed: str | Iterable[str] | Transforms,
    *,
    fold: bool = True,
    inplace: bool | None = None,
) -> tuple[OriginalsT, dict[str, Any]]:
    """Take links out of the chains of a model in training. Return `(originals, transforms)`.

    The leaves that remain are the very same tensors, so an optimizer keeps working.

    Args:
        module: The module.
        originals: The present originals.
        transforms: The present transforms.
        removed: One tensor name or several, whose whole chains go; or for each name the link or
            links that go.
        fold: True keeps the weights as they are derived now, and raises where the remaining links
            cannot reach them. False drops the links and what they own.
        inplace: Needed when a leaf that requires grad must take a new value, as in most folds. True
            writes into it, so its optimizer keeps working and the old originals change. False
            makes a new leaf.

    Examples:
        >>> layer, transforms = nn.Linear(2, 1), {"weight": fr.Mask()}
        >>> params, buffers = fr.init(layer, transforms)
        >>> buffers["weight_mask"] = torch.tensor([[True, False]])
        >>> (kept, buffers), transforms = fr.remove_transforms(
        ...     layer, (params, buffers), transforms, "weight", inplace=True
        ... )
        >>> kept["weight"] is params["weight"], kept["weight"][0, 1].item() == 0, transforms
        (True, True, {})
    """
    plan, tensors = bind(module, originals, transforms)
    edit = Changes(plan, originals, tensors, "remove_transforms")
    result = dict(transforms)
    positions, pinned = _positions(plan, transforms, removed), plan.pinned()
    for name, going in positions.items():
        old, given = plan.ordered[name], plan.given[name]
        links = tuple(link for i, link in enumerate(as_links(transforms[given])) if i not in going)
        result[given] = links[0] if len(links) == 1 else links
        if not links and (name in plan.nested or plan.survey.slots[name].kind != ATTRIBUTES):
            del result[given]
        stored = _folded(old, going, tensors, pinned) if fold else _dropped(old, going, tensors)
        like = _like(old, tensors, next(iter(tensors.values())))
        edit.replace(list(old.fields), stored, _without(old, going, tensors), like)
    _drop_orphans(plan, positions, result)
    return edit.finish(module, result, inplace, fold), result


def _drop_orphans(plan: Plan, positions: dict[str, set[int]], result: dict[str, Any]) -> None:
    """Remove the chains on tensors that nothing owns any more."""
    owned: set[str] = set()
    for name, chain in reversed(plan.ordered.items()):
        if name in plan.nested and name not in owned:
            result.pop(name, None)
            continue
        for position, link in enumerate(chain.links):
            if position not in positions.get(name, ()):
                owned.update(link.keys.values(), link.inputs.values(), link.traits.sources)


def _positions(plan: Plan, transforms: Transforms, removed: Any) -> dict[str, set[int]]:
    positions: dict[str, set[int]] = {}
    for alias in [removed] if isinstance(removed, str) else removed:
        name = plan.find(alias, "removed")
        if name not in plan.ordered:
            raise ValueError(f"removed names {alias!r}, which has no transform.")
        links = as_links(transforms[plan.given[name]])
        going = positions.setdefault(name, set())
        for link in as_links(removed[alias]) if isinstance(removed, Mapping) else links:
            found = [i for i, other in enumerate(links) if other == link and i not in going]
            if not found:
                raise ValueError(f"{link!r} is not a link of {alias!r}, which has {links}.")
            going.add(found[-1])
    return {name: going for name, going in positions.items() if going}


def _without(chain: Chain, going: set[int], tensors: Tensors, stop: int | None = None) -> Chain:
    kept = [link.transform for i, link in enumerate(chain.links[:stop]) if i not in going]
    return chain.with_links(kept, tensors)


def _folded(old: Chain, going: set[int], tensors: Tensors, pinned: set[str]) -> Tensors:
    stop = max(going) + 1
    with torch.no_grad():
        value = old.weight(tensors, stop)
    way_out = "Fold the earlier links too, or drop this one with fold=False."
    stored = reach(_without(old, going, tensors, stop), value, tensors, False, way_out, pinned)
    return stored | {k: tensors[k] for k in _without(old, going, tensors).fields if k not in stored}


def _dropped(old: Chain, going: set[int], tensors: Tensors) -> Tensors:
    if 0 in going and (old.several or tensors[old.name].shape != old.shape):
        raise ValueError(
            f"{old.title(old.links[0].transform)} takes {listing(old.inputs)} in place of the "
            "weight, so dropping it would leave nothing. Pass fold=True."
        )
    return {key: tensors[key] for key in _without(old, going, tensors).fields}
