"""Writing an adapter that peft loads."""

import dataclasses
import os
import re
import warnings
from collections import Counter
from typing import Any

import torch
from torch import nn

from ..._base.dicts import Originals, Transforms
from ..._base.protocol import Tensors
from ..._base.tensors import fresh, refuse_differentiated, refuse_sharded
from ..._modules.layers import layout_of
from ..._weights.chain import Chain
from ..._weights.plan import Plan, bind
from ...transforms._lora import DoRA, LoRA
from . import files
from . import layers as peft
from .config import HEADS_OF_TASK, Config, look_up, selects
from .trained import changed_tensors, save_trained

# The release whose reading of the file we follow. Older ones double an attention's out_proj.
_PEFT_VERSION = "0.22.0"
_WRITTEN = (
    "r lora_alpha use_rslora use_dora rank_pattern alpha_pattern bias modules_to_save "
    "target_modules task_type peft_version"
)


def to_peft(
    module: nn.Module,
    originals: Originals,
    transforms: Transforms,
    folder: str | os.PathLike[str],
    *,
    task_type: str | None = None,
    base_model: str | None = None,
) -> None:
    """Save adapters so that peft, given `module` as the base model, computes the same outputs.

    Every chain must be a lone `LoRA`, or every chain a lone `DoRA`. Other tensors that differ from
    the module's are saved too, as trained biases or as `modules_to_save`. A skeleton has no values
    to compare, so there `params` and running statistics count as changed, and the rest as the base.

    The two files are replaced only once both are written in full. Other files in the folder stay.

    Args:
        module: The plain base model.
        originals: The originals.
        transforms: The transforms.
        folder: Where `adapter_config.json` and `adapter_model.safetensors` go. It is created.
        task_type: peft's name for the task, such as `"CAUSAL_LM"`, which `AutoPeftModel` needs.
        base_model: The base model's name or path to record, by default `module.name_or_path`.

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
    if task_type not in HEADS_OF_TASK:
        raise ValueError(f"task_type must be one of {list(HEADS_OF_TASK)}, not {task_type!r}.")
    plan, tensors = bind(module, originals, transforms)
    for key, tensor in tensors.items():
        refuse_differentiated(tensor, "to_peft", repr(key))
        refuse_sharded(tensor, "to_peft", key)
        if tensor.is_meta:
            raise ValueError(f"originals[{key!r}] is on the meta device, with no values to save.")
    layers = peft.layers_of(plan.survey)
    adapters, notes = _adapters_by_path(plan, layers)

    stems: dict[str, str] = {}
    saved: Tensors = {}
    for path in adapters:
        for name, stem in peft.adapted_weights(path, layers[path]).items():
            stems[name] = stem
            _refuse_zero_norm(plan.chains[name], tensors)
            for field, tensor in plan.chains[name].links[0].own(tensors).items():
                shape = peft.file_shape(layers[path], field, tensor.shape)
                saved[peft.file_key(stem, layers[path], field)] = tensor.reshape(shape)
    config = dataclasses.replace(_describe(adapters, list(layers)), task_type=task_type)
    changed = changed_tensors(plan, originals, tensors)
    config, trained = save_trained(plan.survey, config, stems, changed)
    saved |= {
        peft.wrapped_name(name, stems.values()): tensors[key] for name, key in trained.items()
    }

    name_or_path = base_model or getattr(module, "name_or_path", None)
    options: dict[str, Any] = {name: getattr(config, name) for name in _WRITTEN.split()} | {
        "peft_type": "LORA",
        "base_model_name_or_path": str(name_or_path) if name_or_path else None,
        "fan_in_fan_out": peft.is_transposed([layers[path] for path in adapters]),
        "inference_mode": True,
        "lora_dropout": 0.0,
    }
    for note in dict.fromkeys(notes):
        warnings.warn(note, stacklevel=2)
    files.write(folder, options, {key: fresh(t.cpu()).contiguous() for key, t in saved.items()})


def _adapters_by_path(
    plan: Plan, layers: dict[str, nn.Module]
) -> tuple[dict[str, LoRA | DoRA], list[str]]:
    """The adapter of each module that peft is to target, and what to warn of."""
    found = {plan.given[name]: _adapter(plan, name) for name, c in plan.chains.items() if c.links}
    if not found:
        raise ValueError("transforms has no LoRA or DoRA, so there is no adapter to save.")
    if len({type(adapter) for adapter in found.values()}) > 1:
        raise ValueError("transforms has both LoRA and DoRA, but peft uses one for all layers.")
    adapters, notes = {}, []
    for name, adapter in found.items():
        path = name.rpartition(".")[0]
        if isinstance(layers[path.rpartition(".")[0]], nn.MultiheadAttention):
            path = path.rpartition(".")[0]
        notes += peft.check_target(plan.survey, layers, path)
        together = list(peft.adapted_weights(path, layers[path]))
        if name not in together:
            raise ValueError(f"peft cannot adapt {name!r}; in that layer it adapts {together}.")
        if len(together) > 1 and (
            type(adapter) is DoRA or any(found.get(other) != adapter for other in together)
        ):
            raise ValueError(f"peft adapts {together} only together, with one and the same LoRA.")
        adapters[path] = adapter
    return adapters, notes


def _adapter(plan: Plan, name: str) -> LoRA | DoRA:
    chain = plan.chains[name]
    adapter = chain.links[0].transform
    if len(chain.links) > 1 or not (type(adapter) is LoRA or type(adapter) is DoRA):
        raise ValueError(
            f"peft cannot express {chain} on {plan.given[name]!r}: it knows a lone LoRA or a lone "
            "DoRA. Save the whole model with fr.materialize to keep the outputs, or drop the other "
            "links with fr.remove_transforms(..., fold=False), which changes them."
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


def _describe(adapters: dict[str, LoRA | DoRA], paths: list[str]) -> Config:
    stabilized = all(adapter.rank_stabilized for adapter in adapters.values())
    # One switch serves all layers, so in a mixture alpha takes up the difference.
    alphas = {
        path: a.alpha if a.rank_stabilized == stabilized else a.scaling * a.rank
        for path, a in adapters.items()
    }
    rank, rank_pattern = _usual_and_exceptions({path: a.rank for path, a in adapters.items()})
    alpha, alpha_pattern = _usual_and_exceptions(alphas)
    return Config(
        r=rank,
        lora_alpha=alpha,
        use_rslora=stabilized,
        use_dora=any(type(adapter) is DoRA for adapter in adapters.values()),
        rank_pattern=rank_pattern,
        alpha_pattern=alpha_pattern,
        target_modules=_selection(list(adapters), paths),
        peft_version=_PEFT_VERSION,
    )


def _usual_and_exceptions(values: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    usual = Counter(values.values()).most_common(1)[0][0]
    exceptions = {}
    for path, value in values.items():
        if value != usual:
            is_plain = re.fullmatch(r"[\w.]+", path) and not any(
                look_up({path: 1}, other, 0) for other in values if other != path
            )
            exceptions[path if is_plain else f"^{re.escape(path)}"] = value
    return usual, exceptions


def _selection(wanted: list[str], paths: list[str]) -> str | list[str]:
    """The plainest `target_modules` that selects these modules and no other."""
    for names in (sorted({path.rpartition(".")[2] for path in wanted}), sorted(wanted)):
        if {path for path in paths if selects(names, path)} == set(wanted):
            return names
    return "|".join(re.escape(path) for path in sorted(wanted))
