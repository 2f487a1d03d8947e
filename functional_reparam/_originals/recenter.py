"""Moving the base of a matrix transform to its present weight."""

from collections.abc import Iterable
from functools import partial

import torch
from torch import nn

from .._base.autocast import without_autocast
from .._base.dicts import OriginalsT, Transforms, replaced
from .._base.errors import describe, listing
from .._base.protocol import Tensors
from .._base.tensors import detached_copy, is_same, leaf_like, refuse_cut
from .._weights.chain import Chain
from .._weights.plan import Plan, bind
from .._weights.reach import reach


def recenter(
    module: nn.Module,
    originals: OriginalsT,
    transforms: Transforms,
    names: str | Iterable[str] | None = None,
    *,
    inplace: bool | None = None,
) -> OriginalsT:
    """Return originals for the same weights, with each base moved to where its weight is now.

    `Orthogonal` and its relatives derive a weight from a fixed base and a trainable offset. Their
    maps distort far from the base, and weight decay pulls back to it. This sets the offset to zero
    and the base to the weight, every few hundred steps for instance (Lezcano-Casado 2019). A
    transform of your own takes part if it has `recenter(x, own, ctx)`, returning `(x, own)`.

    Args:
        module: The module.
        originals: The present originals.
        transforms: The transforms.
        names: One tensor name or several. By default, all tensors that have a base.
        inplace: Needed when an offset requires grad, since an optimizer may hold it. True writes
            the offsets and the bases into the present tensors, so that the optimizer and every
            callable keep working. False returns new leaves and changes nothing.

    Examples:
        >>> layer, transforms = nn.Linear(3, 3), {"weight": fr.Orthogonal()}
        >>> params, buffers = fr.init(layer, transforms, requires_grad=False)
        >>> params["weight"] = torch.randn(3, 3)
        >>> before = fr.derive(layer, (params, buffers), transforms)["weight"]
        >>> params, buffers = fr.recenter(layer, (params, buffers), transforms)
        >>> torch.allclose(buffers["weight_base"], before, atol=1e-5), bool(params["weight"].any())
        (True, False)
    """
    if inplace is not None and not isinstance(inplace, bool):
        raise TypeError(f"inplace must be True or False, not {describe(inplace)}.")
    plan, tensors = bind(module, originals, transforms)
    new: Tensors = {}
    for chain in _chosen(plan, names):
        for key in chain.fields:
            refuse_cut(tensors[key], "recenter", repr(key))
        new |= _recentered(chain, tensors | new)
    pinned = plan.pinned() - plan.nested.keys()
    if shared := [key for key in new if key in pinned]:
        raise ValueError(f"Re-centring would change {listing(shared)}, which others share.")
    held = [key for key in new if tensors[key].requires_grad]
    if held and inplace is None:
        raise ValueError(
            f"Re-centring changes the value of {listing(held)}, which an optimizer may hold. Pass "
            "inplace=True to keep these leaves and their optimizer, or inplace=False for new ones."
        )
    if inplace:
        _write(plan, tensors, new)
    leaves = {} if inplace else {key: leaf_like(new[key], tensors[key]) for key in new}
    return replaced(originals, leaves)


def _chosen(plan: Plan, names: str | Iterable[str] | None) -> list[Chain]:
    based = {
        name: chain
        for name, chain in plan.ordered.items()
        if any(hasattr(link.transform, "recenter") for link in chain.links)
    }
    if not based:
        raise ValueError("None of transforms has a base to move, as fr.Orthogonal has.")
    chosen = {}
    for alias in based if names is None else [names] if isinstance(names, str) else names:
        name = plan.find(alias, "names")
        if name not in based:
            raise ValueError(f"{alias!r} has no base to move. These have one: {listing(based)}.")
        chosen[name] = based[name]
    return list(chosen.values())


def _recentered(chain: Chain, tensors: Tensors) -> Tensors:
    """Return the tensors of one chain that change."""
    now = {key: tensors[key] for key in chain.needs()}
    device = next(iter(now.values())).device.type
    with torch.no_grad():
        for position, link in enumerate(chain.links):
            if hasattr(link.transform, "recenter"):
                now |= without_autocast(device, partial(_moved, chain, position, now))
    return {
        key: detached_copy(value) for key, value in now.items() if not is_same(value, tensors[key])
    }


def _moved(chain: Chain, position: int, tensors: Tensors) -> Tensors:
    link, ctx = chain.links[position], chain.context()
    if derived := [key for key in (*chain.inputs, *link.keys.values()) if key in chain.upstream]:
        raise ValueError(
            f"{chain.name!r} cannot be re-centred, since {listing(derived)} is derived."
        )
    x = chain.weight(tensors, position)
    x, own = link.runs.recenter(x, link.own(tensors), ctx)  # type: ignore[attr-defined]
    if position:
        earlier = [other.transform for other in chain.links[:position]]
        head = chain.with_links(earlier, tensors)
        way_out = f"Re-centring {link.transform!r} needs them to give zeros; leave this tensor out."
        inputs = reach(head, x, tensors, False, way_out)
    else:
        inputs = dict(zip(chain.inputs, x if chain.several else (x,), strict=True))
    return inputs | {link.keys[field]: value for field, value in own.items()}


def _write(plan: Plan, tensors: Tensors, new: Tensors) -> None:
    # The bases are written too: an old dict with a zeroed offset and its old base would be wrong.
    of_module = {id(slot.tensor) for slot in plan.survey.slots.values()}
    for key in new:
        if id(tensors[key]) in of_module or not tensors[key].is_leaf:
            raise ValueError(
                f"{key!r} is the module's own tensor or not a leaf, so it cannot be re-centred in "
                "place. Pass inplace=False."
            )
    with torch.no_grad():
        for key, value in new.items():
            tensors[key].copy_(value)
