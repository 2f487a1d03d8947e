"""The tensors and the config of compressed-tensors' format `pack-quantized`."""

import re
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._base.protocol import Tensors
from ...compress import Packed

_FLOAT16_STEP = 2.0**-24  # Every float16 is a whole multiple of this, its least positive value.


def stored_tensors(link: Packed, codes: Tensor, own: Tensors) -> Tensors:
    """Return one layer's tensors. The scales keep their precision, so the weight is exact."""
    middle, scale = 1 << link.bits - 1, own["scale"]
    zero = own["zero_point"].int() if link.affine else torch.full_like(scale, middle - 1).int()
    levels = codes.reshape(*scale.shape, -1).int() - zero[..., None]
    if own["dtype"].dtype == torch.float16:
        # A loader may cast the scales. On this coarser grid the weights are the same in float16.
        coarser = scale.float().clamp(min=_FLOAT16_STEP)
        rounded = ((levels * scale.float()[..., None]).half().float() / _FLOAT16_STEP).int()
        levels, scale = torch.where((coarser > scale)[..., None], rounded, levels), coarser
    # The format counts its levels from the middle of the range, and stores them from zero up.
    stored = levels + (zero[..., None] if link.affine else middle)
    found = {
        "weight_packed": _words(stored.reshape(codes.shape), link.bits),
        "weight_scale": (scale.flatten() if link.per == "tensor" else scale).clone(),
        "weight_shape": torch.tensor(codes.shape),
    }
    if link.affine and link.per == "tensor":
        found["weight_zero_point"] = (zero - middle).to(torch.int8)[0]
    elif link.affine:
        found["weight_zero_point"] = _words(zero.mT, link.bits).mT.contiguous()
    return found


def _words(codes: Tensor, bits: int) -> Tensor:
    """Return each row as one stream of bits, lowest first, in 32-bit words."""
    stream = np.unpackbits(codes.to("cpu", torch.uint8).numpy()[..., None], -1, bits, "little")
    stream = stream.reshape(len(codes), -1)
    stream = np.pad(stream, [(0, 0), (0, -stream.shape[1] % 32)])
    return torch.from_numpy(np.packbits(stream, -1, "little").copy().view("<i4"))


def quantization_config(grids: dict[Packed, list[str]], prefix: str) -> dict[str, Any]:
    """Describe the layers on each grid, for a model whose headless part is named `prefix`.

    With `dequantize`, transformers unpacks as it loads. Otherwise a layer has no `weight` until the
    first call of the whole model, which breaks initialisers that read it and calls of a part. But
    `dequantize` reads all layers with the first grid, so it serves only if there is one. The widest
    comes first, so that the others come out too narrow to run if a user asks for it all the same.
    """
    widest_first = sorted(grids, key=lambda grid: (-grid.bits, not grid.affine))
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "dequantize": len(grids) == 1,
        "config_groups": {
            f"group_{index:0{len(str(len(grids)))}}": _scheme(grid, grids[grid], prefix)
            for index, grid in enumerate(widest_first)
        },
    }


def _scheme(grid: Packed, paths: list[str], prefix: str) -> dict[str, Any]:
    is_grouped = isinstance(grid.per, int)
    weights = {
        "type": "int",
        "num_bits": grid.bits,
        "symmetric": not grid.affine,
        "strategy": "group" if is_grouped else grid.per,
        "group_size": grid.per if is_grouped else None,
    }
    # Under another head class the same layers gain or lose the prefix.
    inner = "|".join(re.escape(path.removeprefix(f"{prefix}.")) for path in paths)
    target = rf"re:(?:{re.escape(prefix)}\.)?(?:{inner})$"
    return {"targets": [target], "weights": weights, "format": "pack-quantized"}
