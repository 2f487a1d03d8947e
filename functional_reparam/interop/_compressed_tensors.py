"""Writing a quantized model in the format of the compressed-tensors package."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._base.dicts import Originals, Transforms
from .._base.protocol import Tensors
from .._originals.materialize import materialize
from .._weights.plan import Plan, bind
from ..compress import Packed, pack
from ..transforms import Quantize


def to_compressed_tensors(
    module: nn.Module, originals: Originals, transforms: Transforms, folder: str | os.PathLike[str]
) -> None:
    """Save a transformers model so that `from_pretrained` loads it with its weights quantized.

    Loading needs the compressed-tensors package. Each chain with `Quantize` or `Packed` is written
    as its codes, and all other tensors as they are derived. On a CPU the format saves disk space
    only, since transformers unpacks the weights.

    Args:
        module: A transformers model.
        originals: Its tensors.
        transforms: Its transforms.
        folder: Where `save_pretrained` writes. It is created.

    Raises:
        ValueError: For a quantized tensor that the format cannot hold: one that is not the untied
            weight of an `nn.Linear`, has more than 8 bits or uneven groups, or has a later link.
    """
    if not hasattr(module, "save_pretrained"):
        raise TypeError(
            f"The format is for transformers' models, and {type(module).__name__} is none."
        )
    if Path(folder).is_file():
        raise NotADirectoryError(f"{folder} is a file. Pass a folder.")
    plan, _ = bind(module, originals, transforms)
    links = {name: [link.transform for link in chain.links] for name, chain in plan.chains.items()}
    names = [name for name in links if any(isinstance(t, (Quantize, Packed)) for t in links[name])]
    if not names:
        raise ValueError(
            "transforms has no Quantize. Save fr.materialize(...) with save_pretrained."
        )
    model: Any = materialize(module, originals, transforms)
    plan, tensors = bind(module, *pack(module, originals, transforms))
    state, schemes = model.state_dict(), dict[Packed, list[str]]()
    for name in names:
        link, path = _link(plan, name), name.removesuffix(".weight")
        del state[name]
        state |= {
            f"{path}.{key}": value for key, value in _stored(plan, name, link, tensors).items()
        }
        schemes.setdefault(Packed(link.bits, affine=link.affine, per=link.per), []).append(path)
    model.config.quantization_config = {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {f"group_{i}": _scheme(*pair) for i, pair in enumerate(schemes.items())},
    }
    model.save_pretrained(folder, state_dict=state)


def _link(plan: Plan, name: str) -> Packed:
    chain, layer = plan.chains[name], plan.survey.modules[plan.owners[name]]
    link: Any = chain.links[0].transform
    problem = ""
    if not isinstance(layer, nn.Linear) or not name.endswith(".weight") or chain.layout.out_dim:
        problem = (
            f"transformers unpacks only the weight of an nn.Linear, not of a {type(layer).__name__}"
        )
    elif len(plan.survey.slots[name].sites) > 1:
        problem = "it is tied"
    elif len(chain.links) > 1 or not isinstance(link, Packed):
        problem = f"in {chain} a link follows the grid. Fold it, and quantize again"
    elif link.bits > 8 or (isinstance(link.per, int) and chain.shape[1] % link.per):
        problem = (
            f"{link!r} needs at most 8 bits, and groups that divide its {chain.shape[1]} inputs"
        )
    if problem:
        raise ValueError(
            f"compressed-tensors cannot hold {name!r}: {problem}. Or leave it unquantized."
        )
    return link  # type: ignore[no-any-return]


def _stored(plan: Plan, name: str, link: Packed, tensors: Tensors) -> Tensors:
    """The format counts its levels from the middle of the range, and stores them from zero up."""
    chain = plan.chains[name]
    own = chain.links[0].own(tensors)
    codes = link._codes(chain.input(tensors), chain.context()).reshape(chain.shape)
    scale = own["scale"].flatten() if link.per == "tensor" else own["scale"]
    found = {
        "weight_packed": _words(codes + (not link.affine), link.bits),
        "weight_scale": scale.to(own["dtype"].dtype),
        "weight_shape": torch.tensor(chain.shape),
    }
    if link.affine and link.per == "tensor":
        signed = own["zero_point"].int() - (1 << link.bits - 1)
        found["weight_zero_point"] = signed.to(torch.int8)[0]
    elif link.affine:
        found["weight_zero_point"] = _words(own["zero_point"].mT, link.bits).mT.contiguous()
    return found


def _words(codes: Tensor, bits: int) -> Tensor:
    """Each row as one stream of bits, lowest first, in 32-bit words."""
    stream = np.unpackbits(codes.to("cpu", torch.uint8).numpy()[..., None], -1, bits, "little")
    stream = stream.reshape(len(codes), -1)
    stream = np.pad(stream, [(0, 0), (0, -stream.shape[1] % 32)])
    return torch.from_numpy(np.packbits(stream, -1, "little").copy().view("<i4"))


def _scheme(link: Packed, paths: list[str]) -> dict[str, Any]:
    is_grouped = isinstance(link.per, int)
    weights = {
        "type": "int",
        "num_bits": link.bits,
        "symmetric": not link.affine,
        "strategy": "group" if is_grouped else link.per,
        "group_size": link.per if is_grouped else None,
    }
    return {"targets": paths, "weights": weights, "format": "pack-quantized"}
