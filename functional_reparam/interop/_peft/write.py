"""Writing an adapter that peft loads."""

import dataclasses
import os
from typing import Any

import torch
from torch import nn

from ..._base.dicts import Originals, Transforms
from ..._base.errors import listing
from ..._base.protocol import Tensors
from ..._base.tensors import detached_copy, require_plain
from ..._modules.layers import CONVOLUTIONS, layout_of
from ..._originals.edit import remove_transforms
from ..._weights.chain import Chain
from ..._weights.plan import Plan, bind
from ..._weights.reach import reproduces
from ...compress import Packed
from ...transforms import IA3, DoRA, LoRA, Quantize, Shift, TrainableTokens, VeRA
from . import files, parameters, patches, starts, ties
from . import layers as peft
from .config import HEADS_OF_TASK
from .describing import describe
from .direct_reads import refuse_direct_reads
from .spelling import refuse_garbled
from .trained import changed_tensors, save_trained

_PATCHES = (Shift, TrainableTokens)
_OF_ALL = "peft_type modules_to_save target_modules task_type peft_version"
_IF_SET = "init_lora_weights target_parameters lora_bias trainable_token_indices"
_WRITTEN = {
    "LORA": "r lora_alpha lora_dropout use_rslora use_dora rank_pattern alpha_pattern bias",
    "IA3": "feedforward_modules",
    "VERA": "r vera_dropout d_initial save_projection bias",
}


def to_peft(
    module: nn.Module,
    originals: Originals,
    transforms: Transforms,
    folder: str | os.PathLike[str],
    *,
    task_type: str | None = None,
    base_model: str | None = None,
    example: Any = None,
) -> None:
    """Save adapters so that peft, given `module` as the base model, computes the same outputs.

    Every chain must be one link, and all of one kind: `LoRA`, `DoRA`, `IA3` or `VeRA`. A `LoRA` on
    a stack of experts becomes one of peft's `target_parameters`. Other tensors that differ from the
    module's are saved too, as trained biases or as `modules_to_save`.

    An adapter may also follow `Quantize` or `Packed`. Then `module` must hold the quantized
    weights, as one does that was loaded from the folder of `to_compressed_tensors`.

    The two files are replaced only once both are written in full. Other files in the folder stay.

    Args:
        module: The plain base model.
        originals: The originals.
        transforms: The transforms.
        folder: Where `adapter_config.json` and `adapter_model.safetensors` go. It is created.
        task_type: peft's name for the task, such as `"CAUSAL_LM"`, which `AutoPeftModel` needs.
        base_model: The base model's name or path to record, by default `module.name_or_path`.
        example: A batch for the model. A run on it shows whether the model reads an adapted weight
            without calling its layer. By default it is transformers' `dummy_inputs`. Without
            either, the model's code is searched for such reads.

    Raises:
        ValueError: When peft cannot express the model: other links, a tied target, a layer that it
            does not adapt, or a base weight that has changed. Nothing is written then.

    Examples:
        >>> import os
        >>> model = nn.Sequential(nn.Linear(4, 4)).requires_grad_(False)
        >>> transforms = {"0.weight": fr.DoRA(2)}
        >>> fr.interop.to_peft(model, fr.init(model, transforms), transforms, "adapter")
        >>> sorted(os.listdir("adapter"))
        ['adapter_config.json', 'adapter_model.safetensors']
    """
    folder = files.as_folder(folder)
    options, tensors = in_peft_form(module, originals, transforms, task_type, base_model, example)
    files.write(folder, options, tensors)


def in_peft_form(
    module: nn.Module,
    originals: Originals,
    transforms: Transforms,
    task_type: str | None,
    base_model: str | None,
    example: Any,
) -> tuple[dict[str, Any], Tensors]:
    """Return the options of peft's config, and the tensors of its file."""
    if task_type not in HEADS_OF_TASK:
        raise ValueError(f"task_type must be one of {list(HEADS_OF_TASK)}, not {task_type!r}.")
    bind(module, originals, transforms)
    module, transforms = ties.without_untied(module, transforms)
    plan, tensors = bind(module, originals, transforms)
    require_plain(tensors, "to_peft")
    for key, tensor in tensors.items():
        if tensor.is_meta:
            raise ValueError(f"originals[{key!r}] is on the meta device, with no values to save.")
    if any(slot.tensor.is_meta for slot in plan.survey.slots.values()):
        raise ValueError(
            "The module is a skeleton, so nothing shows whether the frozen originals are still the "
            "base model's. Pass the loaded model that peft will be given."
        )
    if base := _quantized_bases(plan):
        originals, transforms = remove_transforms(
            module, originals, transforms, base, inplace=False
        )
        plan, tensors = bind(module, originals, transforms)
    layers = peft.layers_of(plan.survey)
    found, patched = _adapters(plan)
    bare = _bare_tensors(plan, layers, found)
    adapters = _adapters_by_path(plan, layers, {n: a for n, a in found.items() if n not in bare})
    refuse_direct_reads(plan.survey, layers, adapters, example)
    stems = parameters.stems_of(bare)
    stems |= {
        n: s for path in adapters for n, s in peft.adapted_weights(path, layers[path]).items()
    }
    saved = _adapter_tensors(plan, tensors, stems, bare)
    refuse_garbled(saved, layers)
    config = describe(adapters, {name: found[name] for name in bare}, layers)
    config = dataclasses.replace(config, task_type=task_type)
    if patched:
        config = patches.described(plan.survey, config, found, patched)
    for name, link in patched.items():
        [tensor] = plan.chains[plan.survey.aliases[name].name].links[0].own(tensors).values()
        saved[patches.file_key(name, link)] = tensor
    changed = changed_tensors(plan, tensors)
    if _is_pissa(plan, tensors, found):
        config = dataclasses.replace(config, init_lora_weights="pissa")
        changed = [name for name in changed if name not in found]
    config, trained = save_trained(plan.survey, config, stems, changed)
    if config.peft_type == "IA3" and config.bias != "none":
        raise ValueError("Biases have changed, which peft's IA3 cannot hold. Use fr.materialize.")
    saved |= {
        peft.wrapped_name(name, stems.values()): tensors[key] for name, key in trained.items()
    }

    name_or_path = base_model or getattr(module, "name_or_path", None)
    written = f"{_OF_ALL} {_WRITTEN[config.peft_type]}".split()
    written += [name for name in _IF_SET.split() if getattr(config, name)]
    options: dict[str, Any] = {name: getattr(config, name) for name in written} | {
        "base_model_name_or_path": str(name_or_path) if name_or_path else None,
        "fan_in_fan_out": peft.is_transposed([layers[path] for path in adapters]),
        "inference_mode": True,
    }
    return options, {key: detached_copy(t.cpu()).contiguous() for key, t in saved.items()}


def _quantized_bases(plan: Plan) -> dict[str, Any]:
    """Return each chain's links up to its last grid. They give the base that peft is handed."""
    found = {}
    for name, chain in plan.chains.items():
        links = tuple(link.transform for link in chain.links)
        while links and not isinstance(links[-1], (Quantize, Packed)):
            links = links[:-1]
        if links:
            found[name] = links
    return found


def _adapters(plan: Plan) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the one link of each adapted weight, and that of each patched tensor."""
    if plan.nested:
        raise ValueError(f"peft cannot express a chain on {listing(plan.nested)}. Fold it first.")
    found = {plan.given[name]: _adapter(plan, name) for name, c in plan.chains.items() if c.links}
    patched = {name: found.pop(name) for name in list(found) if type(found[name]) in _PATCHES}
    if not found:
        raise ValueError("transforms has no LoRA or the like, so there is no adapter to save.")
    kinds = sorted({type(adapter).__name__ for adapter in found.values()}, reverse=True)
    if len(kinds) > 1:
        raise ValueError(
            f"transforms has both {' and '.join(kinds)}, but peft uses one for all layers."
        )
    for name, adapter in list(found.items()):
        bias = f"{name.removesuffix('weight')}bias"
        if type(adapter) is IA3 and adapter.dim == "out" and bias in plan.survey.aliases:
            keys = [plan.chains[n].links[0].keys for n in (name, bias) if n in found]
            if len(keys) < 2 or keys[0] != keys[1]:
                raise ValueError(
                    f"peft's IA3 scales {bias!r} along with {name!r}. Give both the same "
                    "fr.IA3(share=...)."
                )
            del found[bias]
    return found, patched


def _bare_tensors(plan: Plan, layers: dict[str, nn.Module], found: dict[str, Any]) -> list[str]:
    """Return the tensors of unknown layers, which peft adapts as `target_parameters`."""
    bare = []
    for name in filter(found.__contains__, plan.survey.aliases):
        path = name.rpartition(".")[0]
        chain = plan.chains[plan.survey.aliases[name].name]
        if path and type(found[name]) is LoRA and not peft.stock_class(layers[path]):
            if isinstance(layers[path], (nn.RNNBase, *CONVOLUTIONS)) or len(chain.shape) > 3:
                continue
            theirs = parameters.layout_in_peft(layers[path], name, len(chain.shape))
            if dataclasses.replace(chain.layout, known=True) != theirs:
                raise ValueError(
                    f"peft cannot express {chain} on {name!r}, which it reads as {theirs}."
                )
            peft.refuse_tied(plan.survey.aliases[name], name)
            bare.append(name)
    return bare


def _adapter_tensors(
    plan: Plan, tensors: Tensors, stems: dict[str, str], bare: list[str]
) -> Tensors:
    saved = {}
    for name, stem in stems.items():
        chain, layer = plan.chains[name], plan.survey.modules[plan.owners[name]]
        _refuse_zero_norm(chain, tensors)
        for field, tensor in chain.links[0].own(tensors).items():
            if name in bare:
                saved[f"{stem}.{field}.weight"] = parameters.to_file(field, tensor)
            elif field in ("vera_A", "vera_B"):
                if saved.setdefault(field, tensor) is not tensor:
                    raise ValueError(
                        f"peft's VeRA has one {field} for all layers, but {name!r} has its own."
                    )
            else:
                shape = peft.file_shape(layer, field, tensor.shape, chain.links[0].transform)
                saved[peft.file_key(stem, layer, field)] = tensor.reshape(shape)
    return saved


@torch.no_grad()
def _is_pissa(plan: Plan, tensors: Tensors, found: dict[str, Any]) -> bool:
    """Return whether every base is what peft's PiSSA leaves of the module's weight."""
    for name, link in found.items():
        chain, weight = plan.chains[name], plan.survey.slots[name].tensor
        is_rewritten = starts.is_rewritable(name, chain.shape) and not chain.layout.lookup
        if getattr(link, "start", None) != "pissa" or not is_rewritten:
            return False
        if not reproduces(tensors[name], link.init(weight.to(tensors[name]), chain.context())[0]):
            return False
    return True


def _adapters_by_path(
    plan: Plan, layers: dict[str, nn.Module], found: dict[str, Any]
) -> dict[str, Any]:
    """Return the adapter of each module that peft is to target."""
    adapters = {}
    for name, adapter in found.items():
        path = name.rpartition(".")[0]
        if isinstance(layers[path.rpartition(".")[0]], nn.MultiheadAttention):
            path = path.rpartition(".")[0]
        peft.check_target(plan.survey, layers, path)
        together = list(peft.adapted_weights(path, layers[path]))
        if name not in together:
            raise ValueError(f"peft cannot adapt {name!r}; in that layer it adapts {together}.")
        if len(together) > 1 and (
            type(adapter) is not LoRA or any(found.get(other) != adapter for other in together)
        ):
            raise ValueError(f"peft adapts {together} only together, with one and the same LoRA.")
        adapters[path] = adapter
    return adapters


def _adapter(plan: Plan, name: str) -> Any:
    chain = plan.chains[name]
    adapter = chain.links[0].transform
    if len(chain.links) > 1 or type(adapter) not in (LoRA, DoRA, IA3, VeRA, *_PATCHES):
        raise ValueError(
            f"peft cannot express {chain} on {plan.given[name]!r}: it knows a lone LoRA, DoRA, IA3 "
            "or VeRA. Save the whole model with fr.materialize to keep the outputs, or drop the "
            "other links with fr.remove_transforms(..., fold=False), which changes them."
        )
    attribute = plan.given[name].rpartition(".")[2]
    layout = layout_of(plan.survey.modules[plan.owners[name]], attribute, len(chain.shape))
    if layout.known and chain.layout.out_dim != layout.out_dim:
        raise ValueError(f"peft cannot express {chain} on {name!r}: it reads the layer's layout.")
    return adapter


def _refuse_zero_norm(chain: Chain, tensors: Tensors) -> None:
    link = chain.links[0]
    if isinstance(dora := link.transform, DoRA):
        lora = LoRA(dora.rank, dora.alpha, rank_stabilized=dora.rank_stabilized)
        with torch.no_grad():
            direction = lora.forward(tensors[chain.name], link.own(tensors), chain.context())
        if not direction.movedim(chain.layout.out_dim, 0).flatten(1).any(1).all():
            raise ValueError(
                f"An output of {chain.name!r} has only zero weights, for which peft's DoRA gives "
                "NaN. Use LoRA, or save the whole model with fr.materialize."
            )
