"""Adding transforms to existing originals, and removing them."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._base.dicts import Originals, OriginalsT, Transforms, parts_of, restructure
from .._base.errors import describe, listing
from .._base.protocol import Role, Tensors
from .._base.tensors import fresh, is_inexact, is_same, leaf_like, refuse_differentiated
from .._modules.survey import ATTRIBUTES
from .._weights.chain import Chain
from .._weights.inverse import invert, reach
from .._weights.plan import Plan, as_links, bind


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
    edit = _Edit(plan, originals, tensors, "add_transforms")
    result = dict(transforms)
    extra = Plan(module, added)
    for name, given in extra.given.items():
        given = plan.given.get(name, given)
        before = as_links(result.get(given, ()))
        links = (*before, *as_links(added[extra.given[name]]))
        result[given] = links[0] if len(links) == 1 else links
    merged = Plan(module, result, tensors)
    for name in extra.chains:
        old = plan.chains.get(name)
        if name not in plan.survey.slots:  # A plain attribute that only now joins the originals.
            weight = extra.survey.slots[name].tensor
        else:
            with torch.no_grad():
                weight = old.derive(tensors, old.context())[0] if old else tensors[name]
        count = len(old.links) if old else 0
        chain, stored = _extend(merged.chains[name], count, weight, tensors, generator)
        old_keys = list(old.fields) if old else [name]
        edit.replace(old_keys, stored, chain, tensors.get(old.inputs[0] if old else name, weight))
    return edit.finish(module, result, inplace), result


def _extend(
    chain: Chain, count: int, weight: Tensor, tensors: Tensors, generator: torch.Generator | None
) -> tuple[Chain, Tensors]:
    """Start the links from `count` on. The earlier ones keep their tensors if they can."""
    transforms = [link.transform for link in chain.links]
    if count:
        tail = Chain(chain.name, chain.shape, chain.layout, transforms[count:])
        _, stored, _ = invert(tail, weight, generator=generator)
        if is_same(stored.pop(chain.name, weight.new_empty(0)), weight):
            kept = {key: tensors[key] for key in chain.fields if key in tensors}
            return Chain(
                chain.name, chain.shape, chain.layout, transforms, kept | stored
            ), kept | stored
    chain, stored, _ = invert(chain, weight, tensors, count, generator)
    return chain, stored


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
    edit = _Edit(plan, originals, tensors, "remove_transforms")
    result = dict(transforms)
    for name, going in _positions(plan, transforms, removed).items():
        old, given = plan.chains[name], plan.given[name]
        links = tuple(link for i, link in enumerate(as_links(transforms[given])) if i not in going)
        result[given] = links[0] if len(links) == 1 else links
        if not links and plan.survey.slots[name].kind != ATTRIBUTES:
            del result[given]
        stored = _folded(old, going, tensors) if fold else _dropped(old, going, tensors)
        edit.replace(
            list(old.fields), stored, _without(old, going, tensors), tensors[old.inputs[0]]
        )
    return edit.finish(module, result, inplace), result


def _positions(plan: Plan, transforms: Transforms, removed: Any) -> dict[str, set[int]]:
    positions: dict[str, set[int]] = {}
    for alias in [removed] if isinstance(removed, str) else removed:
        name = plan.survey.find(alias, "removed").name
        if name not in plan.chains:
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
    return Chain(chain.name, chain.shape, chain.layout, kept, tensors)


def _folded(old: Chain, going: set[int], tensors: Tensors) -> Tensors:
    stop = max(going) + 1
    with torch.no_grad():
        value, _ = old.derive(tensors, old.context(), stop)
    way_out = "Fold the earlier links too, or drop this one with fold=False."
    stored = reach(_without(old, going, tensors, stop), value, tensors, False, way_out)
    return stored | {key: tensors[key] for link in old.links[stop:] for key in link.keys.values()}


def _dropped(old: Chain, going: set[int], tensors: Tensors) -> Tensors:
    if 0 in going and (old.several or tensors[old.name].shape != old.shape):
        raise ValueError(
            f"{old.title(old.links[0].transform)} stores {listing(old.inputs)} in place of the "
            "weight, so dropping it would leave nothing. Pass fold=True."
        )
    return {key: tensors[key] for key in _without(old, going, tensors).fields}


class _Edit:
    """Changes to the originals, applied only once all of them are known to be possible."""

    def __init__(self, plan: Plan, originals: Originals, tensors: Tensors, caller: str) -> None:
        for key, tensor in tensors.items():
            refuse_differentiated(tensor, caller, repr(key))
        self.plan, self.originals, self.tensors = plan, originals, tensors
        self.parts = [dict(part) for part in parts_of(originals)]
        self.overwritten: Tensors = {}
        # Originals made with requires_grad=False get no leaves that require it.
        self.requires_grad = not self.parts[0] or any(t.requires_grad for t in tensors.values())

    def replace(self, old_keys: list[str], stored: Tensors, chain: Chain, like: Tensor) -> None:
        """Swap one chain's tensors. New ones that follow the weight are made like `like`."""
        default = self.parts[0 if like.requires_grad else -1]
        home = next((part for part in self.parts if old_keys[0] in part), default)
        for key, value in stored.items():
            old = self.tensors.get(key)
            if old is None:
                self._add(key, fresh(value), chain.fields[key].role, home, like)
            elif not is_same(value, old):
                if old.requires_grad and old.shape == value.shape:
                    self.overwritten[key] = fresh(value)
                next(p for p in self.parts if key in p)[key] = leaf_like(fresh(value), old)
        for part in self.parts:
            for key in set(old_keys) - stored.keys():
                part.pop(key, None)

    def _add(self, key: str, value: Tensor, role: Role, home: Tensors, like: Tensor) -> None:
        if role in ("fixed", "state") or not is_inexact(value):
            self.parts[-1][key] = value
        elif role == "trainable":
            self.parts[0][key] = value.requires_grad_(self.requires_grad)
        else:
            home[key] = leaf_like(value, like)

    def finish(self, module: nn.Module, transforms: Transforms, inplace: bool | None) -> Any:
        bind(module, self.parts, transforms)
        if inplace is not None and not isinstance(inplace, bool):
            raise TypeError(f"inplace must be True or False, not {describe(inplace)}.")
        if self.overwritten and inplace is None:
            raise ValueError(
                f"This changes the value of {listing(self.overwritten)}, which an optimizer may "
                "hold. Pass inplace=True to write into the same leaves, so that it keeps working, "
                "or inplace=False to get new leaves and keep the old originals as they are."
            )
        if inplace:
            self._overwrite()
        return restructure(self.originals, self.parts)

    def _overwrite(self) -> None:
        own = {id(slot.tensor) for slot in self.plan.survey.slots.values()}
        for key in self.overwritten:
            if id(self.tensors[key]) in own or not self.tensors[key].is_leaf:
                raise ValueError(
                    f"inplace=True cannot write {key!r}, which is the module's own tensor or not a "
                    "leaf. Pass inplace=False."
                )
        with torch.no_grad():
            for part in self.parts:
                for key in part.keys() & self.overwritten.keys():
                    part[key] = self.tensors[key].copy_(self.overwritten[key])
