"""Reading an adapter that peft saved."""

import os
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..._base.protocol import Tensors
from ..._base.tensors import detached_copy
from ..._modules.survey import Survey
from ..._originals.init import init
from ..._weights.plan import Plan
from . import diffusers, files, ties
from .config import Config, parse_config
from .direct_reads import refuse_direct_reads
from .matching import Reader


def from_peft(
    module: nn.Module,
    folder: str | os.PathLike[str],
    *,
    copy: bool = True,
    component: str | None = None,
    example: Any = None,
) -> tuple[tuple[Tensors, Tensors], dict[str, Any]]:
    """Load a LoRA, DoRA, IA3 or VeRA adapter that peft saved, as `((params, buffers), transforms)`.

    `params` has what peft would train: the adapter, the biases that the config's `bias` names, and
    its `modules_to_save`. The rest of the module is in `buffers`, where PiSSA and OLoRA rewrite the
    base as they do in peft.

    Args:
        module: The plain base model, not wrapped by peft. It is read, never changed.
        folder: A local folder with `adapter_config.json`, and `adapter_model.safetensors` or
            `adapter_model.bin`. Or a LoRA file of diffusers, or its folder.
        copy: False lets the frozen base share the module's memory.
        component: Which model to read from a file of diffusers that has several, such as `"unet"`.
        example: As for `to_peft`.

    Raises:
        ValueError: When the outputs would differ from peft's: an option that is not implemented,
            a layer that peft computes otherwise, or files that do not fit each other or the module.

    Examples:
        >>> model = nn.Sequential(nn.Linear(4, 4))
        >>> transforms = {"0.weight": fr.LoRA(2, alpha=4)}
        >>> fr.interop.to_peft(model, fr.init(model, transforms), transforms, "adapter")
        >>> (params, buffers), transforms = fr.interop.from_peft(model, "adapter")
        >>> transforms, list(params)
        ({'0.weight': LoRA(rank=2, alpha=4)}, ['0.weight_lora_A', '0.weight_lora_B'])
    """
    survey = Survey(module)
    config, notes, tensors, file = _read(module, Path(folder).expanduser(), component)
    if any(slot.tensor.is_meta for slot in survey.slots.values()):
        raise ValueError(
            "The module has tensors on the meta device, but an adapter holds no base weights. "
            "Pass the loaded model."
        )
    apart = ties.names_apart(survey, config, tensors)
    module = ties.untied(module, apart)
    reader = Reader(Survey(module), config, tensors, str(file))
    refuse_direct_reads(reader.survey, reader.layers, reader.acting_paths(), example)
    transforms = reader.transforms()
    plan = Plan(module, transforms)
    # Its own generator, since the factors that init draws are thrown away.
    _, buffers = init(module, transforms, trainable=(), copy=copy, generator=torch.Generator())
    adapters = reader.adapters(plan, buffers)
    given = reader.replacements()
    if apart:
        given = {k: v for k, v in ties.through_ties(survey, config, given).items() if k in buffers}
    for key, tensor in (adapters | reader.rewritten(plan) | given).items():
        buffers[key] = detached_copy(tensor.to(buffers[key]))
    trained = [key for key in buffers if reader.trains(key, key in adapters)]
    params = {key: detached_copy(buffers.pop(key)).requires_grad_() for key in trained}
    for note in dict.fromkeys(notes + reader.notes):
        warnings.warn(note, stacklevel=2)
    return (params, buffers), ties.with_untied(transforms, apart)


def _read(
    module: nn.Module, path: Path, component: str | None
) -> tuple[Config, list[str], Tensors, Path]:
    """Return the config, what to warn of, the tensors and their file."""
    if file := diffusers.lora_file(path):
        options, tensors = diffusers.read_lora(file, module, component)
        return *parse_config(options, str(file)), tensors, file
    if component is not None:
        raise ValueError(f"component= is for a LoRA file of diffusers, and {path} is none.")
    folder = files.as_folder(path)
    config, notes = parse_config(files.read_options(folder), str(folder / files.CONFIG))
    file = files.weights_file(folder)
    return config, notes, files.read_tensors(file), file
