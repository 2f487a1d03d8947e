"""The trainable entries as one vector."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor, nn

from .._base import torch_private as private
from .._base.dicts import Originals, Transforms, parts_of
from .._base.errors import describe
from .._base.protocol import Tensors
from .._base.tensors import is_inexact
from .._weights.plan import Plan, bind


def ravel(
    module: nn.Module, originals: Originals, transforms: Transforms
) -> tuple[Tensor, Callable[[Tensor], dict[str, Tensor]]]:
    """Return `(vector, unravel)` for the first dict of the originals.

    The vector has that dict's entries in order, without those that a `Mask` makes irrelevant, so
    a Hessian in it covers the kept entries only. `unravel(vector)` returns the dict again, in which
    the entries left out have their present values. Both work under all of `torch.func`.

    An entry is left out when only links that act entry by entry, such as `LoRA` or `Gaussian`, lie
    between it and the mask. Before a `WeightNorm`, for instance, a masked entry still counts.

    Examples:
        >>> layer, transforms = nn.Linear(4, 2), {"weight": fr.Mask()}
        >>> params, buffers = fr.init(layer, transforms)
        >>> buffers |= fr.prune.masks(layer, (params, buffers), transforms, 0.75)
        >>> vector, unravel = fr.ravel(layer, (params, buffers), transforms)
        >>> vector.shape, torch.equal(unravel(vector)["weight"], params["weight"])
        (torch.Size([4]), True)
    """
    plan, tensors = bind(module, originals, transforms)
    first = dict(parts_of(originals)[0])
    varying = {key: tensor for key, tensor in first.items() if is_inexact(tensor)}
    if not varying:
        raise ValueError("The first dict of originals has no floating-point tensor to ravel.")
    indices = {key: _indices(mask, key) for key, mask in _relevant(plan, tensors, varying).items()}
    dtype = functools.reduce(torch.promote_types, [tensor.dtype for tensor in varying.values()])
    parts = [
        (tensor.flatten()[indices[key]] if key in indices else tensor.flatten()).to(dtype)
        for key, tensor in varying.items()
    ]
    sizes = [len(part) for part in parts]

    def unravel(vector: Tensor) -> Tensors:
        if not isinstance(vector, Tensor) or vector.shape != (sum(sizes),):
            came = (
                f"shape {tuple(vector.shape)}" if isinstance(vector, Tensor) else describe(vector)
            )
            raise ValueError(
                f"unravel takes a vector of {sum(sizes)} entries, not {came}. For a stack of "
                "vectors, use torch.func.vmap."
            )
        result = dict(first)
        for (key, like), part in zip(varying.items(), vector.split(sizes), strict=True):
            part = (part if like.is_complex() else part.real).to(like.dtype)
            if key in indices:  # masked_scatter has no second derivative under vmap.
                part = like.detach().flatten().scatter(0, indices[key], part)
            result[key] = part.reshape(like.shape)
        return result

    return torch.cat(parts), unravel


def _relevant(plan: Plan, tensors: Tensors, varying: Tensors) -> Tensors:
    """For each key that a fixed mask hides in part, the entries that matter."""
    readers: dict[str, list[Tensor | None]] = {}
    for chain in plan.ordered.values():
        hidden: dict[str, Tensor] = {}
        kept = None  # What the masks after the present link leave of it.
        for link in reversed(chain.links):
            if not link.traits.entrywise:
                kept = None
                continue
            for key in [link.keys[field] for field in link.traits.entry_fields]:
                hidden |= {} if kept is None else {key: kept}
            key = link.keys.get(link.traits.mask or "", "")
            if key in tensors and key not in varying and key not in chain.upstream:
                kept = tensors[key] != 0 if kept is None else kept & (tensors[key] != 0)
        hidden |= {} if kept is None else {chain.name: kept}
        for key in chain.reads:
            # A source that is derived is read through its own chain.
            if key not in chain.upstream:
                readers.setdefault(key, []).append(hidden.get(key))
    relevant = {}
    for key, masks in readers.items():
        found = [mask for mask in masks if mask is not None]
        if key in varying and len(found) == len(masks) and found[0].shape == varying[key].shape:
            relevant[key] = functools.reduce(torch.logical_or, found)
    return relevant


def _indices(mask: Tensor, key: str) -> Tensor:
    if private.unwrapped(mask).shape != mask.shape:
        raise ValueError(
            f"The masks of {key!r} differ within a vmap, and so would the vector's length. Call "
            "fr.ravel for each member."
        )
    return mask.flatten().nonzero()[:, 0]
