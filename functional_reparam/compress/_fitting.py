"""Solving for one chain: the weight that it aims at, and its new tensors."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from .._base.layout import member_of
from .._base.protocol import Context, Tensors
from .._base.tensors import widen
from .._weights.chain import Chain
from .._weights.plan import Plan
from .._weights.reach import reach
from ..transforms import LowRank, Mask, Quantize
from . import _layer as layer

_KINDS = (Mask, Quantize, LowRank)


def is_compressed(chain: Chain) -> bool:
    return len(chain.shape) > 1 and any(type(link.transform) in _KINDS for link in chain.links)


def keys_of(chain: Chain, kind: type, field: str) -> list[str]:
    return [link.keys[field] for link in chain.links if type(link.transform) is kind]


def target(plan: Plan, chain: Chain, tensors: Tensors) -> Tensor:
    """Return what the links that are solved for should give."""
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
        weight = weight - with_later_links(chain, torch.zeros_like(weight), tensors)
    else:
        weight = tensors[chain.name].detach()
        for key in keys_of(chain, Mask, "mask"):
            if tensors[key].dtype != torch.bool:
                raise ValueError(
                    f"one_shot needs a bool mask, but {key!r} is {tensors[key].dtype}."
                )
            weight = weight * tensors[key]
    if not weight.is_floating_point() or not weight.isfinite().all():
        raise ValueError(f"one_shot needs finite real weights, which {chain.name!r} does not have.")
    return weight


def with_later_links(chain: Chain, x: Tensor, tensors: Tensors) -> Tensor:
    """Return the weight if the links that are solved for gave `x`."""
    for link in chain.links:
        if type(link.transform) not in _KINDS:
            x = chain.run(link, x, link.own(tensors), chain.context())[0]
    return x


def require_additive(chain: Chain, x: Tensor, tensors: Tensors) -> None:
    """Raise unless later links only add to the weight. Others change which errors matter."""
    later = [link.transform for link in chain.links if type(link.transform) not in _KINDS]
    if not later:
        return
    shift = widen(with_later_links(chain, torch.zeros_like(x), tensors))
    noise = torch.randn(x.shape, generator=torch.Generator().manual_seed(0), device="cpu").to(x)
    for probe in (x, noise * x.abs().max()):
        found = with_later_links(chain, probe, tensors)
        slack = 8 * torch.finfo(x.dtype).eps * (probe.abs().max() + shift.abs().max())
        if not (found - shift - probe).abs().max() <= slack:
            raise ValueError(
                f"one_shot cannot solve for {chain} on {chain.name!r}. Later links may only add to "
                f"the weight, as LoRA does, but {' -> '.join(map(repr, later))} does more. Fold "
                "that with fr.remove_transforms, add it afterwards with fr.add_transforms, or "
                "leave the weight out with only=."
            )


def alive(chain: Chain, tensors: Tensors) -> Tensor:
    kept = torch.ones_like(tensors[chain.name], dtype=torch.bool)
    for key in keys_of(chain, Mask, "mask"):
        kept &= tensors[key] != 0
    return kept


def solved(
    chain: Chain, weight: Tensor, hessian: Tensor, tensors: Tensors, amount: Any
) -> tuple[Chain, Tensors]:
    """Return the new chain, and all its tensors."""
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
        members, alive(chain, tensors).reshape(members.shape), hessians, strict=True
    ):
        if amount is not None:
            values, kept = layer.pruned(values, kept, own, amount, ctx)
        found = {}
        if grid is not None:
            values, owned = layer.quantized(values, kept, own, grid.transform, ctx)  # type: ignore[arg-type]
            found = {grid.keys[field]: tensor for field, tensor in owned.items()}
        found |= dict.fromkeys(keys_of(chain, Mask, "mask")[-1:], kept)
        results.append(found | {chain.name: values.to(weight.dtype)})
    for key in results[0]:
        stored[key] = torch.stack([each[key] for each in results]).reshape(
            *stack, *results[0][key].shape
        )
    return new, stored
