"""The trainable entries as one vector."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Real

import torch
from torch import Tensor, nn

from .._base import torch_private as private
from .._base.dicts import Originals, Transforms, parts_of
from .._base.errors import describe, listing, suggest
from .._base.protocol import Tensors
from .._base.tensors import is_inexact
from .._weights.plan import Plan, bind


def ravel(
    module: nn.Module,
    originals: Originals,
    transforms: Transforms,
    *,
    of: Mapping[str, Tensor] | None = None,
) -> tuple[Tensor, Callable[..., dict[str, Tensor]]]:
    """Return `(vector, unravel)` for the first dict of the originals.

    The vector has that dict's entries in order, without those that a `Mask` makes irrelevant, so
    a Hessian in it covers the kept entries only. `unravel(vector)` returns the dict again, in which
    the entries left out have their present values. With `unravel(vector, fill=0)` they are zero,
    which makes it linear, as tangents and statistics need. Both work under all of `torch.func`.
    The vector is on the first tensor's device, and `unravel` returns each part to its own.

    An entry is left out when only links that act entry by entry, such as `LoRA` or `Gaussian`, lie
    between it and the mask. Before a `WeightNorm`, for instance, a masked entry still counts.

    Args:
        module: The program.
        originals: Its tensors.
        transforms: Its transforms.
        of: A dict with the first dict's keys and shapes, such as a gradient, to flatten in its
            place. The originals still decide the order and the entries; `unravel` leads to `of`.

    Examples:
        >>> layer, transforms = nn.Linear(4, 2), {"weight": fr.Mask()}
        >>> params, buffers = fr.init(layer, transforms)
        >>> buffers |= fr.prune.masks(layer, (params, buffers), transforms, 0.75)
        >>> vector, unravel = fr.ravel(layer, (params, buffers), transforms)
        >>> vector.shape, torch.equal(unravel(vector)["weight"], params["weight"])
        (torch.Size([4]), True)
        >>> int(unravel(torch.ones(4), fill=0)["weight"].sum())
        2
    """
    plan, tensors = bind(module, originals, transforms)
    first = dict(parts_of(originals)[0])
    varying = {key: tensor for key, tensor in first.items() if is_inexact(tensor)}
    if not varying:
        raise ValueError("The first dict of originals has no floating-point tensor to ravel.")
    indices = {key: _indices(mask, key) for key, mask in _relevant(plan, tensors, varying).items()}
    if of is not None:
        first = _checked(of, first)
        varying = {key: first[key] for key in varying}
    dtype = functools.reduce(torch.promote_types, [tensor.dtype for tensor in varying.values()])
    device = next(iter(varying.values())).device
    indices = {key: index.to(varying[key].device) for key, index in indices.items()}
    parts = [
        (tensor.flatten()[indices[key]] if key in indices else tensor.flatten()).to(device, dtype)
        for key, tensor in varying.items()
    ]
    sizes = {key: len(part) for key, part in zip(varying, parts, strict=True)}
    return torch.cat(parts), Unravel(first, sizes, indices)


@dataclass(frozen=True, eq=False)
class Unravel:
    """The inverse of one `ravel`. Pickles hold its attributes by name.

    Attributes:
        first: The dict that it leads to.
        sizes: By key, the entries that the vector has of it.
        indices: Their flat places, for a tensor of which some are left out.
    """

    first: Tensors
    sizes: dict[str, int]
    indices: Tensors

    def __call__(self, vector: Tensor, fill: float | None = None) -> Tensors:
        count = sum(self.sizes.values())
        if not isinstance(vector, Tensor) or vector.shape != (count,):
            came = (
                f"shape {tuple(vector.shape)}" if isinstance(vector, Tensor) else describe(vector)
            )
            raise ValueError(
                f"unravel takes a vector of {count} entries, not {came}. For a stack of vectors, "
                "use torch.func.vmap."
            )
        if fill is not None and not isinstance(fill, Real):
            raise TypeError(
                f"fill must be a number, or None for the present values, not {describe(fill)}."
            )
        result = dict(self.first)
        for key, part in zip(self.sizes, vector.split(list(self.sizes.values())), strict=True):
            like = self.first[key]
            part = (part if like.is_complex() else part.real).to(like.device, like.dtype)
            if key in self.indices:  # masked_scatter has no second derivative under vmap.
                rest = like.detach() if fill is None else torch.full_like(like, fill)
                part = rest.flatten().scatter(0, self.indices[key], part)
            result[key] = part.reshape(like.shape)
        return result


def _checked(of: Mapping[str, Tensor], first: Tensors) -> Tensors:
    """Return `of` in the order of `first`. It may lack the tensors that have no gradient."""
    if not isinstance(of, Mapping):
        raise TypeError(f"of must be one dict of tensors, like params, not {describe(of)}.")
    for key in of:
        if key not in first:
            raise ValueError(
                f"of has {key!r}, which is not in the first dict of originals."
                + (suggest(str(key), first) or " Leave it out.")
            )
    varying = [key for key in first if is_inexact(first[key])]
    if missing := [key for key in varying if key not in of]:
        raise ValueError(
            f"of is missing {listing(missing)} of the first dict of originals. Give zeros for a "
            "tensor that has no value."
        )
    for key in varying:
        value = of[key]
        if not (isinstance(value, Tensor) and is_inexact(value)):
            came = value.dtype if isinstance(value, Tensor) else describe(value)
            raise TypeError(
                f"of[{key!r}] must be a floating-point tensor, not {came}. Cast it, or give zeros "
                "for a tensor that has no value."
            )
        if value.shape != first[key].shape:
            raise ValueError(
                f"of[{key!r}] has shape {tuple(value.shape)}, but {tuple(first[key].shape)} is "
                "expected. For a stack, such as per-sample gradients, use torch.func.vmap."
            )
    given = {key: of[key] for key in first if key in of}
    return given | {key: of[key].to_dense() for key in varying if of[key].is_sparse}


def _relevant(plan: Plan, tensors: Tensors, varying: Tensors) -> Tensors:
    """Return, for each key that a fixed mask hides in part, the entries that matter."""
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
