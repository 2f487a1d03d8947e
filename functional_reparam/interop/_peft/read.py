"""Reading an adapter that peft saved."""

import os
import warnings

import torch
from torch import nn

from ..._base.protocol import Tensors, Transform
from ..._base.tensors import detached_copy
from ..._modules.survey import Survey
from ..._originals.init import init
from ..._weights.plan import Plan
from . import files
from .config import parse_config
from .matching import Reader


def from_peft(
    module: nn.Module, folder: str | os.PathLike[str], *, copy: bool = True
) -> tuple[tuple[Tensors, Tensors], dict[str, Transform]]:
    """Load a LoRA, DoRA, IA3 or VeRA adapter that peft saved, as `((params, buffers), transforms)`.

    `params` has what peft would train: the adapter, the biases that the config's `bias` names, and
    its `modules_to_save`. The rest of the module is in `buffers`, where PiSSA and OLoRA rewrite the
    base as they do in peft.

    Args:
        module: The plain base model, not wrapped by peft. It is read, never changed.
        folder: A local folder with `adapter_config.json`, and `adapter_model.safetensors` or
            `adapter_model.bin`.
        copy: False lets the frozen base share the module's memory.

    Raises:
        ValueError: When the outputs would differ from peft's: an option that is not implemented,
            an adapter on one name of a tie, or files that do not fit each other or the module.

    Examples:
        >>> model = nn.Sequential(nn.Linear(4, 4))
        >>> transforms = {"0.weight": fr.LoRA(2, alpha=4)}
        >>> fr.interop.to_peft(model, fr.init(model, transforms), transforms, "adapter")
        >>> (params, buffers), transforms = fr.interop.from_peft(model, "adapter")
        >>> transforms, list(params)
        ({'0.weight': LoRA(rank=2, alpha=4)}, ['0.weight_lora_A', '0.weight_lora_B'])
    """
    survey, folder = Survey(module), files.as_folder(folder)
    config, notes = parse_config(files.read_options(folder), str(folder / files.CONFIG))
    file = files.weights_file(folder)
    reader = Reader(survey, config, files.read_tensors(file), str(file))
    if any(slot.tensor.is_meta for slot in survey.slots.values()):
        raise ValueError(
            "The module has tensors on the meta device, but an adapter holds no base weights. "
            "Pass the loaded model."
        )
    transforms = reader.transforms()
    plan = Plan(module, transforms)
    # Its own generator, since the factors that init draws are thrown away.
    _, buffers = init(module, transforms, trainable=(), copy=copy, generator=torch.Generator())
    adapters = reader.adapters(plan, buffers)
    for key, tensor in (adapters | reader.rewritten(plan) | reader.replacements()).items():
        buffers[key] = detached_copy(tensor.to(buffers[key]))
    trained = [key for key in buffers if reader.trains(key, key in adapters)]
    params = {key: detached_copy(buffers.pop(key)).requires_grad_() for key in trained}
    for note in dict.fromkeys(notes + reader.notes):
        warnings.warn(note, stacklevel=2)
    return (params, buffers), transforms
