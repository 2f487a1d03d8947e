"""Writing a quantized model in the format of the compressed-tensors package."""

import os
from pathlib import Path
from typing import Any

from torch import nn

from ..._base.dicts import Originals, Transforms
from ..._base.errors import listing
from ..._originals.materialize import materialize
from ..._weights.plan import Plan, bind
from ...compress import Packed, pack
from ...transforms import Quantize
from .folder import require_loadable, staged
from .format import quantization_config, stored_tensors


def to_compressed_tensors(
    module: nn.Module, originals: Originals, transforms: Transforms, folder: str | os.PathLike[str]
) -> None:
    """Save a transformers model so that `from_pretrained` loads it with its weights quantized.

    Each chain with `Quantize` or `Packed` is written as its codes. All other tensors are written as
    they are derived, and so are tied ones, since the format cannot tie codes. It saves disk space
    only: transformers unpacks the weights.

    Loading needs the compressed-tensors package, from 0.18 on for 3, 5, 6 and 7 bits. The files are
    loaded once on trial, and reach the folder only if they give the same weights. So writing
    needs that package too.

    Args:
        module: A transformers model.
        originals: Its tensors.
        transforms: Its transforms.
        folder: Where the files go. It is created, and files that are not a model's stay.

    Raises:
        ValueError: When transformers would not load this model, and for a quantized tensor that
            the format cannot hold: one that is not the weight of an `nn.Linear`, has more than 8
            bits or uneven groups, or has a later link. Nothing is written then.
    """
    if not hasattr(module, "save_pretrained"):
        raise TypeError(
            f"The format is for transformers' models, and {type(module).__name__} is none."
        )
    if Path(folder).is_file():
        raise NotADirectoryError(f"{folder} is a file. Pass a folder.")
    names = _quantized(bind(module, originals, transforms)[0])
    plan, tensors = bind(module, *pack(module, originals, transforms))
    links = {name: _link(plan, name) for name in names}
    model: Any = materialize(module, originals, transforms)
    state, grids = model.state_dict(), dict[Packed, list[str]]()
    for name, link in links.items():
        chain, path = plan.chains[name], name.removesuffix(".weight")
        codes = link._codes(chain.input(tensors), chain.context()).reshape(chain.shape)
        stored = stored_tensors(link, codes, chain.links[0].own(tensors))
        del state[name]
        state |= {f"{path}.{key}": value for key, value in stored.items()}
        grids.setdefault(Packed(link.bits, affine=link.affine, per=link.per), []).append(path)
    model.config.quantization_config = quantization_config(grids, model.base_model_prefix)
    with staged(Path(folder)) as stage:
        # In the original format, transformers takes each expert for a quantized layer.
        model.save_pretrained(stage, state_dict=state, save_original_format=False)
        require_loadable(stage, model, list(grids), [*model.state_dict(), *plan.chains])


def _quantized(plan: Plan) -> list[str]:
    """Return the names of the tensors that are written as codes."""
    names = [
        name
        for name, chain in plan.chains.items()
        if any(isinstance(link.transform, (Quantize, Packed)) for link in chain.links)
    ]
    untied = [name for name in names if len(plan.survey.slots[name].sites) == 1]
    if not untied:
        but = f" except on {listing(names)}, whose tie the format cannot hold" if names else ""
        raise ValueError(
            f"transforms has no Quantize{but}. Save fr.materialize(...) with save_pretrained."
        )
    return untied


def _link(plan: Plan, name: str) -> Packed:
    chain, layer = plan.chains[name], plan.survey.modules[plan.owners[name]]
    link: Any = chain.links[0].transform
    problem = ""
    if not isinstance(layer, nn.Linear) or not name.endswith(".weight") or chain.layout.out_dim:
        problem = (
            f"transformers unpacks only the weight of an nn.Linear, not of a {type(layer).__name__}"
        )
    elif len(chain.links) > 1 or not isinstance(link, Packed):
        problem = (
            f"in {chain} a link follows the grid. If it is an adapter, write the model without it, "
            "from fr.remove_transforms(..., fold=False), and the adapter with fr.interop.to_peft. "
            "Otherwise fold it, and quantize again"
        )
    elif link.bits > 8 or (isinstance(link.per, int) and chain.shape[1] % link.per):
        problem = (
            f"{link!r} needs at most 8 bits, and groups that divide its {chain.shape[1]} inputs"
        )
    if problem:
        raise ValueError(
            f"compressed-tensors cannot hold {name!r}: {problem}. Or leave it unquantized."
        )
    return link  # type: ignore[no-any-return]
