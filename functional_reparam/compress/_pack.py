"""From masks and fake quantization to storage that is really smaller."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._base.dicts import OriginalsT, Transforms
from .._base.protocol import Context, Tensors, Transform
from .._base.tensors import differs, refuse_sharded
from .._originals.changes import Changes
from .._weights.chain import Chain
from .._weights.keys import key_of
from .._weights.members import stacked_results
from .._weights.plan import Plan, as_links, bind
from ..transforms import Mask, Quantize
from ._packed import Packed
from ._sparse import Sparse


def pack(
    module: nn.Module, originals: OriginalsT, transforms: Transforms
) -> tuple[OriginalsT, dict[str, Any]]:
    """Store quantized and pruned weights compactly. Return `(originals, transforms)`.

    The derived weights stay the same, bit for bit. A `Quantize` becomes `Packed`, whose codes and
    scales are frozen. Otherwise a `Mask` becomes `Sparse`, whose values train if the weight did.
    Earlier links are folded in, and later ones stay, with the very same tensors. Masks on vectors
    stay as they are.

    Examples:
        >>> layer, transforms = nn.Linear(64, 8), {"weight": (fr.Quantize(4), fr.LoRA(2))}
        >>> originals = fr.init(layer, transforms)
        >>> (params, buffers), transforms = fr.compress.pack(layer, originals, transforms)
        >>> transforms, buffers["weight_codes"].nbytes
        ({'weight': (Packed(bits=4), LoRA(rank=2, alpha=2))}, 256)
    """
    plan, tensors = bind(module, originals, transforms)
    changes, result = Changes(plan, originals, tensors, "compress.pack"), dict(transforms)
    for key, tensor in tensors.items():
        refuse_sharded(tensor, "compress.pack", key)
        if tensor.is_meta:
            raise ValueError(f"originals[{key!r}] is on the meta device, with no values to pack.")
    stops = {name: packed_links(chain) for name, chain in plan.chains.items()}
    if not any(stops.values()) and not any(map(is_packed, plan.chains.values())):
        raise ValueError(
            "transforms has no Quantize, and no Mask on a matrix, so there is nothing to pack."
        )
    for name, chain in plan.chains.items():
        if stops[name]:
            given, like = plan.given[name], tensors[chain.needs()[0]]
            links = pack_chain(changes, chain, tensors, as_links(transforms[given]), like)
            result[given] = tuple(links) if len(links) > 1 else links[0]
    return changes.finish(module, result, inplace=False), result


def pack_chain(
    changes: Changes, chain: Chain, tensors: Tensors, links: Sequence[Any], like: Tensor
) -> list[Any]:
    """Note a chain's packed tensors in place of the plan's. Return what becomes of its `links`."""
    plan, stop = changes.plan, packed_links(chain)
    _refuse_entangled(plan, chain, stop)
    first, stored = _packed(chain, stop, tensors)
    reused = [key for key in stored if key in changes.tensors]
    new = chain.with_links([first, *[link.transform for link in chain.links[stop:]]], tensors)
    stored |= {key: tensors[key] for key in new.fields if key not in stored}
    with torch.no_grad():
        if differs(chain.weight(tensors, stop), new.weight(tensors | stored, 1)):
            given = plan.given[chain.name]
            raise ValueError(f"{given!r} holds NaN or infinity, which cannot be packed.")
    changes.forget(reused)
    changes.replace(list(plan.chains[chain.name].fields), stored, new, like)
    return [first, *links[stop:]]


def is_packed(chain: Chain) -> bool:
    return bool(chain.links) and isinstance(chain.links[0].transform, (Packed, Sparse))


def packed_links(chain: Chain) -> int:
    """Count the links that are packed: up to the last `Quantize` or first `Mask`, and masks."""
    kinds = [type(link.transform) for link in chain.links]
    if Quantize in kinds:
        stop = len(kinds) - kinds[::-1].index(Quantize)
    elif Mask in kinds and len(chain.shape) > 1 and not is_packed(chain):
        stop = kinds.index(Mask) + 1
    else:
        return 0
    while kinds[stop : stop + 1] == [Mask]:
        stop += 1
    return stop


def _refuse_entangled(plan: Plan, chain: Chain, stop: int) -> None:
    keys = [*chain.inputs, *(key for link in chain.links[:stop] for key in link.keys.values())]
    for key in keys:
        if key in chain.sources or key in plan.nested:
            raise ValueError(
                f"Packing {chain.name!r} would cut it off from {key!r}, which is derived or "
                "another tensor. Fold that first, with fr.remove_transforms."
            )


@torch.no_grad()
def _packed(chain: Chain, stop: int, tensors: Tensors) -> tuple[Transform, Tensors]:
    """Return the new first link, and its tensors by key."""
    links, ctx = chain.links[:stop], chain.context()
    position = max(i for i, link in enumerate(links) if type(link.transform) is not Mask or not i)
    stated = next((link.transform.layout for link in links if link.transform.layout), None)
    masks = [link.own(tensors)["mask"] for link in links[position:] if type(link.transform) is Mask]
    weight, grid = chain.weight(tensors, stop), links[position].transform
    kept = torch.ones_like(weight, dtype=torch.bool)
    for mask in masks:
        kept &= mask != 0
    first: Any = Sparse(layout=stated)
    if type(grid) is Quantize:
        if any(((mask != 0) & (mask != 1)).any() for mask in masks):
            raise ValueError(
                f"A real-valued Mask takes {chain.name!r} off its grid, so it cannot be packed."
            )
        first = Packed(grid.bits, affine=grid.affine, per=grid.per, layout=stated)

        def codes(x: Tensor, own: Tensors, ctx: Context) -> tuple[Any, Tensors]:
            levels, scale, zero = grid._levels(x, own, ctx)
            return first._stored(levels * grid._split(own["kept"], ctx), scale, zero, x.dtype)  # type: ignore[no-any-return]

        own = links[position].own(tensors) | {"kept": kept}
        x, own = stacked_results(first, codes, chain.weight(tensors, position), own, ctx)
    else:
        x, own = first._stored(weight, kept, ctx)
    found = {"codes" if type(grid) is Quantize else "values": x[0]} | own
    return first, {key_of(chain.name, first, field): value for field, value in found.items()}
