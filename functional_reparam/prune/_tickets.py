"""Masks as values: reading, measuring, comparing and shuffling them, and rewinding under them."""

import functools
from collections.abc import Mapping
from typing import Any, Literal, overload

import torch
from torch import Tensor, nn

from .._base.dicts import Originals, OriginalsT, Transforms, flatten, parts_of, replaced
from .._base.errors import describe, listing
from .._base.protocol import Tensors
from .._base.torch_private import memory_of
from .._weights.chain import Chain
from .._weights.members import on_members
from .._weights.plan import Plan, bind
from ._hard_concrete import HardConcrete
from ._radix import prune_together
from ._ranking import Ranking, count_true
from ._scores import uniform
from ._targets import Targets, anywhere, mask_keys, nonzero, renewed, require_over, target_of, whole
from ._top_k import TopK

Masks = Mapping[str, Tensor]


def current_masks(
    module: nn.Module, originals: Originals, transforms: Transforms
) -> dict[str, Tensor]:
    """Return the present masks as `masks` would: by key, and without the other buffers.

    What a `TopK` or `HardConcrete` keeps in eval mode counts too. A tensor with such a link and no
    `Mask` appears under the key that a `Mask` would have, `<tensor>_mask`.

    Examples:
        >>> layer, transforms = nn.BatchNorm1d(2), {"weight": fr.Mask()}
        >>> fr.prune.current_masks(layer, fr.init(layer, transforms), transforms)
        {'weight_mask': tensor([True, True])}
    """
    plan, tensors = bind(module, originals, transforms)
    found: Tensors = {}
    for name in (*plan.survey.slots, *plan.nested):
        target = target_of(plan, tensors, name)
        masks = [] if target is None else [target.alive()]
        masks += _learned_masks(plan.ordered[name], tensors) if name in plan.ordered else []
        if masks:
            kept = functools.reduce(torch.logical_and, masks)
            found |= (
                {f"{name}_mask": kept} if target is None else {target.key: target.as_mask(kept)}
            )
    if not found:
        Targets(module, originals, transforms)  # It says that there is nothing to prune.
    return found


def _learned_masks(chain: Chain, tensors: Tensors) -> list[Tensor]:
    masks = []
    for position, link in enumerate(chain.links):
        if isinstance(link.transform, (TopK, HardConcrete)):
            stored = {key: whole(tensors[key]) for key in chain.needs()}
            arguments = (
                chain.weight(stored, position),
                link.own(chain.given(stored)),
                chain.context(),
            )
            masks.append(on_members(link.runs, link.transform._now_kept, *arguments))
    return masks


def _checked(masks: Masks, label: str) -> dict[str, Tensor]:
    """Return masks as whole bool tensors, and refuse other buffers among them."""
    way_out = "Pass what fr.prune.masks or fr.prune.current_masks returns."
    if not isinstance(masks, Mapping):
        raise TypeError(f"{label} must be a dict of masks, not {describe(masks)}. {way_out}")
    if not masks:
        raise ValueError(f"{label} is empty. {way_out}")
    others = [key for key in masks if getattr(masks[key], "dtype", None) != torch.bool]
    for key in others:
        if came := _unlike_a_real_mask(masks[key]):
            raise TypeError(
                f"What is not bool in {label} ({listing(others)}) must be floating-point zeros and "
                f"ones, but {key!r} {came}. {way_out}"
            )
    return {key: nonzero(whole(mask)) for key, mask in masks.items()}


def _unlike_a_real_mask(mask: object) -> str | None:
    if not isinstance(mask, Tensor):
        return f"is {describe(mask)}"
    if not mask.is_floating_point():
        return f"is {mask.dtype}"
    values = whole(mask)
    return "has other values" if anywhere((values != 0) & (values != 1)) else None


def _ratios(counts: dict[str, tuple[Any, Any]], over: str, if_empty: float) -> Any:
    require_over(over)

    def ratio(part: Tensor, total: Tensor | int) -> Tensor:
        return torch.where(torch.as_tensor(total == 0), if_empty, part.double() / total)

    if over == "tensor":
        return {key: ratio(*pair) for key, pair in counts.items()}
    return ratio(*map(sum, zip(*counts.values(), strict=True)))  # type: ignore[arg-type]


@overload
def sparsity(masks: Masks, *, over: Literal["global"] = ...) -> Tensor: ...
@overload
def sparsity(masks: Masks, *, over: Literal["tensor"]) -> dict[str, Tensor]: ...
def sparsity(masks: Masks, *, over: str = "global") -> Any:
    """Return the fraction of entries that masks prune: overall, or by key `over="tensor"`.

    Results are float64 scalars on the CPU, so that this works under `vmap`. For a table of the
    zeros in all derived tensors, see `fr.summary`.

    Examples:
        >>> masks = {"a": torch.tensor([True, False]), "b": torch.tensor([False, False])}
        >>> float(fr.prune.sparsity(masks)), float(fr.prune.sparsity(masks, over="tensor")["a"])
        (0.75, 0.5)
    """
    counts = {
        key: (mask.numel() - count_true(mask), mask.numel())
        for key, mask in _checked(masks, "masks").items()
    }
    return _ratios(counts, over, if_empty=0.0)


@overload
def overlap(first: Masks, second: Masks, *, over: Literal["global"] = ...) -> Tensor: ...
@overload
def overlap(first: Masks, second: Masks, *, over: Literal["tensor"]) -> dict[str, Tensor]: ...
def overlap(first: Masks, second: Masks, *, over: str = "global") -> Any:
    """Return the entries that both sets of masks keep, as a fraction of those that either keeps.

    This is the Jaccard index: 1 for equal masks, and about `d / (2 − d)` for independent ones of
    density `d`. The results are as those of `sparsity`.

    Examples:
        >>> first, second = torch.tensor([[True, True, False], [True, False, False]])
        >>> float(fr.prune.overlap({"a": first}, {"a": second}))
        0.5
    """
    ones, others = _checked(first, "first"), _checked(second, "second")
    _require_alike(ones, others, ("first", "second"))
    counts = {}
    for key, one in ones.items():
        other = others[key].to(one.device)
        counts[key] = (count_true(one & other), count_true(one | other))
    return _ratios(counts, over, if_empty=1.0)


def _require_alike(one: Masks, other: Masks, labels: tuple[str, str]) -> None:
    for label, extra in zip(labels, (one.keys() - other, other.keys() - one), strict=True):
        if extra:
            raise ValueError(
                f"{labels[0]} and {labels[1]} must have the same keys, but only {label} has "
                f"{listing(sorted(extra))}."
            )
    for key in one:
        if one[key].shape != other[key].shape:
            raise ValueError(
                f"{key!r} has shape {tuple(one[key].shape)} in {labels[0]}, but "
                f"{tuple(other[key].shape)} in {labels[1]}."
            )


def shuffle(
    masks: Masks,
    *,
    over: Literal["tensor", "global"] = "tensor",
    generator: torch.Generator | None = None,
) -> dict[str, Tensor]:
    """Return random masks that keep as many entries: the control for a lottery ticket.

    For a stack of masks use `vmap(shuffle, randomness="different")`. A plain call would take the
    stack for one tensor.

    Args:
        masks: Masks by key, as `current_masks` returns them. Each keeps its dtype.
        over: `"tensor"` keeps each mask's count, and `"global"` only their total.
        generator: None is torch's global generator.

    Examples:
        >>> fr.prune.shuffle({"weight_mask": torch.arange(10) < 3})["weight_mask"].sum()
        tensor(3)
    """
    require_over(over)
    given, shuffled = _checked(masks, "masks"), {}
    for keys in [list(given)] if over == "global" else [[key] for key in given]:
        pool = [given[key] for key in keys]
        rankings = [Ranking(uniform(mask, generator), torch.ones_like(mask)) for mask in pool]
        count = sum(mask.numel() - count_true(mask) for mask in pool)
        shuffled.update(dict(zip(keys, prune_together(rankings, count), strict=True)))
    return {key: mask.to(masks[key].dtype) for key, mask in shuffled.items()}


def rewind(
    module: nn.Module, originals: Originals, transforms: Transforms, snapshot: OriginalsT
) -> OriginalsT:
    """Return a copy of earlier originals with the present masks (Frankle and Carbin 2019).

    Everything else goes back, running statistics included. The result has the structure of
    `snapshot` and holds fresh leaves, so make a new optimizer for it. It works under `vmap`, and
    on stacks of originals outside it.

    Args:
        module: The program.
        originals: Its present tensors, which give the masks and the devices.
        transforms: Its transforms.
        snapshot: Earlier originals, kept with `fr.clone`. `fr.to` is no copy where nothing moves.

    Examples:
        >>> layer, transforms = nn.Linear(4, 2), {"weight": fr.Mask()}
        >>> params, buffers = fr.init(layer, transforms)
        >>> snapshot = fr.clone((params, buffers))  # Then train, and prune:
        >>> buffers |= fr.prune.masks(layer, (params, buffers), transforms, 0.25)
        >>> params, buffers = fr.prune.rewind(layer, (params, buffers), transforms, snapshot)
        >>> torch.equal(params["weight"], layer.weight), int(buffers["weight_mask"].sum())
        (True, 6)
    """
    now, then = flatten(originals), flatten(snapshot)
    _require_alike(now, then, ("originals", "snapshot"))
    keys = _stored_masks(Plan(module, transforms, now))
    missing = [key for key in keys if key not in now]
    if missing or not keys:
        problem = f"originals is missing {listing(missing)}" if keys else "transforms has no Mask"
        raise ValueError(
            f"{problem}, so there are no masks to carry over. Pass all of (params, buffers), with "
            "the transforms that made them."
        )
    _require_own_memory(originals, now, then, keys)
    source = then | {key: now[key] for key in keys}
    copies = {key: source[key].detach().to(now[key].device, copy=True) for key in then}
    leaves = {key: renewed(copies[key], then[key], "rewind", key) for key in then}
    return replaced(snapshot, leaves)


def _require_own_memory(
    originals: Originals, now: Tensors, then: Tensors, masks: list[str]
) -> None:
    """Refuse a snapshot that training has changed along with the originals."""
    shared = {
        key for key in now if now[key].numel() and memory_of(now[key]) == memory_of(then[key])
    }
    first = set(parts_of(originals)[0]).difference(masks)
    trained = [key for key in first & shared if now[key].requires_grad or first <= shared]
    if trained:
        raise ValueError(
            f"The snapshot's {listing(sorted(trained))} is the very memory that has been trained, "
            "so it has no earlier values. Take the snapshot with fr.clone."
        )


def _stored_masks(plan: Plan) -> list[str]:
    """Return the keys that hold the masks. For a derived mask, those are all of its chain's."""
    masks = [key for chain in plan.ordered.values() for key in mask_keys(chain)]
    derived = [plan.nested[key] for key in masks if key in plan.nested]
    keys = [key for key in masks if key not in plan.nested]
    keys += [key for chain in derived for key in chain.fields]
    for chain in derived:
        if others := [key for key in chain.needs() if key not in keys]:
            raise ValueError(
                f"The mask {chain.name!r} is derived from {listing(others)}, so it would change "
                "when that is rewound. Store the mask in place of its chain."
            )
    return keys
