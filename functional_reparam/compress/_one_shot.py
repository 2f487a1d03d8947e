"""Pruning, quantizing and factoring a trained model from a few batches."""

import dataclasses
import math
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from .._base.dicts import OriginalsT, Transforms
from .._base.errors import describe, listing
from .._base.globs import Patterns
from .._base.layout import member_of
from .._base.protocol import Context, Tensors
from .._base.rows import require_runs
from .._base.tensors import widen
from .._calibration.batches import each
from .._originals.changes import Changes
from .._weights.chain import Chain
from .._weights.derive import derive_all
from .._weights.plan import Plan, as_links
from .._weights.reach import reach
from ..prune import NofM
from ..transforms import LowRank, Mask, Quantize
from . import _layer as layer
from ._hessians import bound, chosen, hessian_shape, measure

# The Hessians of one pass over the batches have at most so many entries, unless one alone has more.
_MOST_ENTRIES = 1 << 26
_KINDS = (Mask, Quantize, LowRank)


def one_shot(
    module: nn.Module,
    originals: OriginalsT,
    transforms: Transforms,
    batches: Iterable[Any],
    sparsity: float | Mapping[str, float] | None = None,
    pattern: NofM | None = None,
    only: Patterns | None = None,
    progress: bool = True,
) -> tuple[OriginalsT, dict[str, Any]]:
    """Find originals that keep each layer's outputs on the batches closest.

    It returns `(originals, transforms)`.

    | a chain that starts with | gets |
    |---|---|
    | `Mask` | its pattern and corrected weights, by ADMM. What is pruned stays pruned |
    | `Quantize` | codes by GPTQ, and `learned=True` to store their grid, which is not trained |
    | both, in either order | both |
    | `LowRank` | the factors that best keep the outputs of the module's own weight |

    Later links stay as they are. The changed tensors are new leaves. The Hessians take at most
    256 MiB at a time, so a large model runs the batches several times.

    Args:
        module: The program.
        originals: Its tensors.
        transforms: Its transforms.
        batches: As for `hessians`. A few thousand tokens are enough.
        sparsity: The fraction of each tensor that is pruned afterwards, or one for each by name.
            Without it or a pattern, the masks stay as they are.
        pattern: None for single entries, or a `fr.prune.NofM`.
        only: Names or globs of the tensors to change. None is all matrices that have such a chain.
        progress: Show a progress bar.

    Examples:
        >>> layer, transforms = nn.Linear(16, 4), {"weight": (fr.Mask(), fr.Quantize(4))}
        >>> originals, batches = fr.init(layer, transforms), [torch.randn(64, 16)]
        >>> (params, buffers), transforms = fr.compress.one_shot(
        ...     layer, originals, transforms, batches, sparsity=0.5, progress=False
        ... )
        >>> int(buffers["weight_mask"].sum()), transforms
        (32, {'weight': (Mask(), Quantize(bits=4, learned=True))})
    """
    plan, tensors = bound(module, originals, transforms, "compress.one_shot")
    chains = chosen(plan, only, _is_compressed, "a Mask, Quantize or LowRank")
    amounts = _amounts(plan, chains, tensors, sparsity, pattern)
    batches = list(each(batches, "", progress=False))
    changes, result = Changes(plan, originals, tensors, "compress.one_shot"), dict(transforms)
    bar = tqdm(total=len(chains), desc="One shot", unit="tensor", leave=False, disable=not progress)
    with torch.no_grad(), bar:
        # The batches see each weight as it is before it is compressed, until it has been.
        wanted = {chain.name: _wanted(plan, chain, tensors) for chain in chains}
        weights = derive_all(plan, tensors) | wanted
        for part in _passes(chains):
            found = measure(plan, weights, part, batches)
            _fill_idle_experts(part, found)
            for old in part:
                new, stored = _solve(
                    old, wanted.pop(old.name), found.pop(old.name), tensors, amounts.get(old.name)
                )
                weights[old.name] = new.weight(tensors | stored)
                changes.replace(list(old.fields), stored, new, tensors[old.inputs[0]], frozen=True)
                links = [
                    ours.transform if type(theirs) is Quantize else theirs
                    for ours, theirs in zip(
                        new.links, as_links(transforms[plan.given[old.name]]), strict=True
                    )
                ]
                result[plan.given[old.name]] = tuple(links) if len(links) > 1 else links[0]
                bar.update()
    return changes.finish(module, result, inplace=False), result


def _is_compressed(chain: Chain) -> bool:
    return len(chain.shape) > 1 and any(type(link.transform) in _KINDS for link in chain.links)


def _keys(chain: Chain, kind: type, field: str) -> list[str]:
    return [link.keys[field] for link in chain.links if type(link.transform) is kind]


def _wanted(plan: Plan, chain: Chain, tensors: Tensors) -> Tensor:
    """The weight whose outputs are to be kept."""
    kinds = [type(link.transform) for link in chain.links if type(link.transform) in _KINDS]
    is_first = all(type(link.transform) in _KINDS for link in chain.links[: len(kinds)])
    is_simple = kinds == [LowRank] or (LowRank not in kinds and kinds.count(Quantize) < 2)
    if (
        not (is_first and is_simple)
        or chain.upstream
        or set(chain.reads)
        & plan.pinned() - {k for link in chain.links[len(kinds) :] for k in link.keys.values()}
    ):
        raise ValueError(
            f"one_shot cannot solve for {chain} on {chain.name!r}. It needs a chain that starts "
            "with Mask and Quantize, or with LowRank alone, on tensors of its own. Fold the "
            "earlier links with fr.remove_transforms, or leave it out with only=."
        )
    if kinds == [LowRank]:
        weight = plan.survey.slots[chain.name].tensor
        if weight.is_meta:
            raise ValueError(
                f"LowRank has not kept the whole of {chain.name!r}. Pass the real module, not a "
                "skeleton."
            )
        weight = weight.detach().to(tensors[chain.inputs[0]])
    else:
        weight = tensors[chain.name].detach()
        for key in _keys(chain, Mask, "mask"):
            if tensors[key].dtype != torch.bool:
                raise ValueError(
                    f"one_shot needs a bool mask, but {key!r} is {tensors[key].dtype}."
                )
            weight = weight * tensors[key]
    if not weight.is_floating_point() or not weight.isfinite().all():
        raise ValueError(f"one_shot needs finite real weights, which {chain.name!r} does not have.")
    return weight


def _amounts(
    plan: Plan, chains: list[Chain], tensors: Tensors, sparsity: Any, pattern: Any
) -> dict[str, Any]:
    """What each masked tensor is to be pruned to."""
    if not isinstance(pattern, (NofM, type(None))):
        raise TypeError(f"pattern must be None or a fr.prune.NofM, not {describe(pattern)}.")
    fixed = 1 - pattern.n / pattern.m if pattern else 0.0
    masked = {chain.name: chain for chain in chains if _keys(chain, Mask, "mask")}
    if sparsity is None and pattern is None:
        return {}
    if not masked:
        raise ValueError("There is a sparsity or a pattern, but no chosen tensor has a Mask.")
    if isinstance(sparsity, Mapping):
        given = {plan.survey.find(name, "sparsity").name: value for name, value in sparsity.items()}
    else:
        given = dict.fromkeys(masked, fixed if sparsity is None else sparsity)
    amounts = {}
    for name, chain in masked.items():
        if name not in given:
            continue
        value = given[name]
        if (
            isinstance(value, bool)
            or not isinstance(value, (int, float, Tensor))
            or not 0 <= value <= 1
        ):
            raise ValueError(f"sparsity must be a fraction from 0 to 1, not {value!r}.")
        if pattern is not None:
            require_runs(name, chain.shape, chain.layout, pattern.m, repr(pattern))
            if abs(float(value) - fixed) > 1e-6:
                raise ValueError(f"{pattern} fixes the sparsity. Leave out sparsity={value}.")
        size, kept = math.prod(chain.shape), int(_alive(chain, tensors).sum())
        if size - kept > round(float(value) * size):
            raise ValueError(
                f"{name!r} is already sparser than {value}, and what is pruned stays pruned."
            )
        amounts[name] = pattern or float(value)
    return amounts


def _alive(chain: Chain, tensors: Tensors) -> Tensor:
    alive = torch.ones_like(tensors[chain.name], dtype=torch.bool)
    for key in _keys(chain, Mask, "mask"):
        alive &= tensors[key] != 0
    return alive


def _passes(chains: list[Chain]) -> Iterator[list[Chain]]:
    part: list[Chain] = []
    sizes = {chain.name: math.prod(hessian_shape(chain)) for chain in chains}
    for chain in chains:
        if part and sum(sizes[each.name] for each in (*part, chain)) > _MOST_ENTRIES:
            yield part
            part = []
        part.append(chain)
    yield part


def _fill_idle_experts(chains: list[Chain], hessians: Tensors) -> None:
    filled = []
    for chain in chains:
        found = hessians[chain.name].view(-1, *hessians[chain.name].shape[-2:])
        is_idle = ~found.flatten(1).any(1)
        if is_idle.any():
            found[is_idle] = found[~is_idle].mean(0)
            filled += [chain.name] * bool(chain.layout.batch_dims)
    if filled:
        warnings.warn(
            f"No token reached some experts of {listing(filled)}, so they are fitted to the inputs "
            "of the others. Add batches that reach them.",
            stacklevel=3,
        )


def _solve(
    chain: Chain, weight: Tensor, hessian: Tensor, tensors: Tensors, amount: Any
) -> tuple[Chain, Tensors]:
    """The new chain, and all its tensors."""
    links = [link.transform for link in chain.links]
    links = [dataclasses.replace(t, learned=True) if type(t) is Quantize else t for t in links]
    new, stored = chain.with_links(links, tensors), {key: tensors[key] for key in chain.fields}
    stack = chain.shape[: chain.layout.batch_dims]
    ctx = Context(chain.name, *member_of(chain.shape, chain.layout))
    members = widen(weight).reshape(-1, *ctx.shape)
    hessians = hessian.reshape(len(members), -1, *hessian.shape[-2:])
    if type(links[0]) is LowRank:
        ranked = [
            layer.projected(w, h, links[0].rank, ctx)
            for w, h in zip(members, hessians, strict=True)
        ]
        first = chain.with_links(links[:1])
        return new, stored | reach(
            first, torch.stack(ranked).view_as(weight).to(weight), tensors, True, ""
        )
    grid = next((link for link in new.links if type(link.transform) is Quantize), None)
    results = []
    for values, kept, own in zip(
        members, _alive(chain, tensors).reshape(members.shape), hessians, strict=True
    ):
        if amount is not None:
            values, kept = layer.pruned(values, kept, own, amount, ctx)
        found = {}
        if grid is not None:
            values, owned = layer.quantized(values, kept, own, grid.transform, ctx)  # type: ignore[arg-type]
            found = {grid.keys[field]: tensor for field, tensor in owned.items()}
        found |= dict.fromkeys(_keys(chain, Mask, "mask")[-1:], kept)
        results.append(found | {chain.name: values.to(weight.dtype)})
    for key in results[0]:
        stored[key] = torch.stack([each[key] for each in results]).reshape(
            *stack, *results[0][key].shape
        )
    return new, stored
