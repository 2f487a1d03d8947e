"""Saving what was trained beside the adapters, as peft's biases and `modules_to_save`."""

import dataclasses

from torch import nn

from ..._base.errors import listing
from ..._base.protocol import Tensors
from ..._base.tensors import differs
from ..._base.torch_private import NON_PERSISTENT
from ..._modules.survey import ATTRIBUTES, Survey
from ..._weights.plan import Plan
from .config import Config
from .layers import layers_of, refuse_tied

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)
_WHOLE_MODEL = "save the whole model with fr.materialize."


def changed_tensors(plan: Plan, tensors: Tensors) -> list[str]:
    """Return the module's tensors for which the originals have other values.

    A cast is no change.
    """
    changed = []
    for name, slot in plan.survey.slots.items():
        tensor = tensors[name]
        is_changed = differs(tensor.detach(), slot.tensor.detach().to(tensor))
        # On the module's own memory, training leaves nothing to compare with.
        is_changed |= tensor.requires_grad and tensor.data_ptr() == slot.tensor.data_ptr()
        if is_changed:
            changed.append(name)
    return changed


def save_trained(
    survey: Survey, config: Config, stems: dict[str, str], changed: list[str]
) -> tuple[Config, dict[str, str]]:
    """Complete the config. Return it, and the key of each tensor to save by its name or alias."""
    layers = layers_of(survey)
    embeddings = [name for name in changed if name in stems and _is_embedding(survey, name)]
    if moved := [name for name in changed if name in stems and name not in embeddings]:
        raise ValueError(
            f"The base weights {listing(moved)} are trained or differ from the module's, but a "
            "peft adapter holds only the factors. Freeze the module before fr.init, "
            f"pass the module that has these weights, or {_WHOLE_MODEL}"
        )
    owners = {_owner(name) for name in changed if not _is_bias(name) and name not in stems}
    for path in sorted(owners):
        if not path or isinstance(layers[path], _CONTAINERS):
            _refuse([name for name in changed if _owner(name) == path], path, "it cannot wrap")
    outermost = [path for path in owners if not any(_inside(path, other) for other in owners)]
    config = dataclasses.replace(config, modules_to_save=sorted(outermost) or None)

    # peft matches the ends of paths, so it may take more modules than we name.
    names = list(embeddings)
    for path in filter(config.saves, layers):
        inside = [name for name in survey.aliases if _inside(name, path)]
        if any(name in stems for name in inside):
            _refuse(inside, path, "holds an adapter")
        if config.saves_around(_owner(path)) or isinstance(layers[path], _CONTAINERS):
            _refuse(inside, path, "it cannot wrap")
        for name in inside:
            refuse_tied(survey.aliases[name], name)
        names += [name for name in inside if _is_in_state_dict(survey, name)]

    if biases := [name for name in changed if _is_bias(name) and name not in names]:
        beside = [f"{_owner(name)}.bias" for name in stems]
        config = dataclasses.replace(
            config, bias="lora_only" if set(biases) <= set(beside) else "all"
        )
        wanted = survey.aliases if config.bias == "all" else beside
        names += [name for name in wanted if _is_bias(name) and _is_in_state_dict(survey, name)]
    if lost := [name for name in changed if name not in names]:
        raise ValueError(
            f"{listing(lost)} changed, but peft loads only what is in a state_dict. Reset it, or "
            + _WHOLE_MODEL
        )
    return config, {name: survey.aliases[name].name for name in names}


def _refuse(names: list[str], path: str, reason: str) -> None:
    where = f"the submodule {path!r}" if path else "the root module"
    raise ValueError(
        f"To hold {listing(names)}, peft would have to save {where} whole, which {reason}. Train "
        f"only tensors of layers without an adapter, and biases, or {_WHOLE_MODEL}"
    )


def _owner(name: str) -> str:
    return name.rpartition(".")[0]


def _inside(name: str, path: str) -> bool:
    return name.startswith(f"{path}.")


def _is_bias(name: str) -> bool:
    return name.rpartition(".")[2] == "bias"


def _is_embedding(survey: Survey, name: str) -> bool:
    """Return whether peft itself saves this base weight, since the vocabulary may have grown."""
    root, layer = survey.modules[0], survey.modules[survey.aliases[name].sites[name][0]]
    head = getattr(root, "get_output_embeddings", lambda: None)()
    return isinstance(layer, nn.Embedding) or layer is head


def _is_in_state_dict(survey: Survey, name: str) -> bool:
    if name not in survey.aliases:
        return False
    index, kind, attribute = survey.aliases[name].sites[name]
    return kind != ATTRIBUTES and attribute not in vars(survey.modules[index])[NON_PERSISTENT]
