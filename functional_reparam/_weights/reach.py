"""Whether a chain reaches a weight, up to rounding."""

from collections.abc import Container

import torch
from torch import Tensor

from .._base.errors import listing
from .._base.protocol import Tensors
from .._base.tensors import differs, is_inexact, is_same, or_one
from .._base.torch_private import any_in_batch, has_values
from .chain import Chain
from .inverse import invert

# The error up to which a weight counts as reproduced: in each entry as a share of the largest, and
# half as much for the whole as a share of its norm, since an outlier would excuse all the rest.
_TOLERANCE = {torch.float64: 1e-9, torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 2e-2}


def _has_reduced_products(device: torch.device) -> bool:
    """Return whether float32 matrix products may keep only the ten bits of TF32, or fewer."""
    backend = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    return backend.matmul.fp32_precision not in ("none", "ieee")


def reproduces(result: Tensor, weight: Tensor) -> bool:
    """Return whether a derived weight is the wanted one, up to rounding."""
    if not weight.numel() or not has_values(result):
        return True
    if not is_inexact(weight):
        return not differs(result, weight)
    size = weight.abs().nan_to_num(0.0, 0.0).amax()
    # Maps such as exp reach zero only as the smallest normal number.
    floor = min(4 * torch.finfo(size.dtype).tiny, 1e-30)
    is_reduced = size.dtype == torch.float32 and _has_reduced_products(weight.device)
    tolerance = _TOLERANCE.get(torch.float16 if is_reduced else size.dtype, 0.0)
    same = (result == weight) | (result.isnan() & weight.isnan())
    error = torch.where(same, 0, (result - weight).abs() - floor).clamp(min=0)
    wide = torch.promote_types(size.dtype, torch.float32)
    scaled = (t.to(wide) / or_one(size) for t in (error, weight.abs().nan_to_num(0.0, 0.0)))
    missed, whole = (t.square().sum() for t in scaled)
    is_close = (error.amax() <= size * tolerance) & (missed <= whole * (tolerance / 2) ** 2)
    return not any_in_batch(~is_close)


def reach(
    chain: Chain,
    weight: Tensor,
    tensors: Tensors,
    project: bool,
    way_out: str,
    pinned: Container[str] = (),
) -> Tensors:
    """Return the tensors with which an existing chain derives to `weight`."""
    _, stored, result = invert(chain, weight, tensors, len(chain.links), pinned=pinned)
    for key, value in stored.items():
        if key in chain.inputs and key in tensors and value.dtype != tensors[key].dtype:
            raise ValueError(
                f"The right inverse of {chain} gave dtype {value.dtype} for {key!r}, which is "
                f"stored as {tensors[key].dtype}."
            )
    if not project and not reproduces(result, weight.detach()):
        relied_on = [*chain.sources, *(key for key in chain.shared if key in pinned)]
        fixed = f" It may not change {listing(relied_on)}, which others use." if relied_on else ""
        raise ValueError(
            f"{chain} cannot reach the weight given for {chain.name!r}: the nearest that its right "
            f"inverses find differs by more than rounding.{fixed} {way_out}"
        )
    return {
        key: value.to(tensors[key].dtype) if key in tensors else value
        for key, value in stored.items()
    }


def take_write(chain: Chain, weight: Tensor, tensors: Tensors, pinned: Container[str]) -> Tensors:
    """Return the originals that change when code writes this value into a derived weight.

    What a mask hides stays hidden, as it does in training.
    """
    with torch.no_grad():
        stored = reach(chain, weight.detach(), tensors, True, "", pinned)
        result = chain.weight(tensors | stored)
        for key in chain.reads:
            is_mask = key in tensors and tensors[key].dtype == torch.bool
            if is_mask and tensors[key].shape == weight.shape:
                result = torch.where(tensors[key], result, weight)
        if not reproduces(result, weight.detach()):
            raise RuntimeError(
                f"Code wrote into the derived weight {chain.name!r}, but {chain} cannot give that "
                "value. Initialise the module before fr.init, or project the value with "
                "fr.assign(..., project=True). To drop a forward's write, pass "
                f"discard={chain.name!r} to fr.reparametrize."
            )
    return {key: value for key, value in stored.items() if not is_same(value, tensors[key])}
