"""peft's `lora_bias` and `trainable_token_indices`, which are links on tensors of their own."""

import dataclasses
from typing import Any

from torch import nn

from ..._base.errors import listing
from ..._base.protocol import Tensors, Transform
from ..._modules.survey import Survey
from ...transforms import LoRA, Shift, TrainableTokens
from .config import Config, selects
from .layers import layers_of, refuse_tied

_TOKENS = ".token_adapter.trainable_tokens_delta"


def file_key(name: str, link: Transform) -> str:
    """Return where the file keeps the one tensor of such a link."""
    return name.rpartition(".")[0] + (".lora_B.bias" if isinstance(link, Shift) else _TOKENS)


def shifts(survey: Survey, adapters: dict[str, Any]) -> dict[str, Transform]:
    """Return what `lora_bias` does to the biases beside these adapted weights."""
    found: dict[str, Transform] = {}
    for name, link in adapters.items():
        bias = f"{name.removesuffix('weight')}bias"
        if bias not in survey.aliases or type(link) is not LoRA:
            raise ValueError(
                f"With lora_bias, peft's adapter of {name!r} adds to a bias, but the module has no "
                f"{bias!r} for a plain LoRA to shift. Give that layer a bias of zeros first."
            )
        refuse_tied(survey.aliases[bias], bias)
        found[bias] = Shift(link.scaling)
    return found


def tokens(survey: Survey, config: Config, left: Tensors) -> dict[str, Transform]:
    """Return what `trainable_token_indices` does.

    The copies under a tie's other names leave `left`.
    """
    wanted, layers = config.trainable_token_indices, layers_of(survey)
    embedding = _input_embedding(layers)
    table = wanted if isinstance(wanted, dict) else {embedding or "embed_tokens": wanted}
    found: dict[str, Transform] = {}
    for ending, indices in table.items():
        paths = [p for p in layers if selects([ending], p) and f"{p}.weight" in survey.aliases]
        if not paths:
            raise ValueError(f"trainable_token_indices names {ending!r}, which is not a layer.")
        found |= dict.fromkeys([f"{path}.weight" for path in paths], TrainableTokens(indices or []))
    first = f"{embedding}.weight"
    keeps_tie = getattr(getattr(layers[""], "config", None), "tie_word_embeddings", False)
    if keeps_tie and first in found:
        for alias in survey.aliases[first].sites.keys() - {first}:
            if found.pop(alias, found[first]) != found[first]:
                refuse_tied(survey.aliases[first], first)
            left.pop(file_key(alias, found[first]), None)
    for name in found.keys() - ({first} if keeps_tie else set()):
        refuse_tied(survey.aliases[name], name)
    return found


def _input_embedding(layers: dict[str, nn.Module]) -> str | None:
    embedding = getattr(layers[""], "get_input_embeddings", lambda: None)()
    return next((path for path, layer in layers.items() if layer is embedding), None)


def described(
    survey: Survey, config: Config, adapters: dict[str, Any], patches: dict[str, Any]
) -> Config:
    """Return the config from which peft makes these patches. Raise if there is none."""
    indices = {
        name.removesuffix(".weight"): list(link.indices)
        for name, link in patches.items()
        if isinstance(link, TrainableTokens)
    }
    has_bias = len(indices) < len(patches)
    config = dataclasses.replace(
        config, lora_bias=has_bias, trainable_token_indices=indices or None
    )
    theirs = shifts(survey, adapters) if has_bias else {}
    theirs |= tokens(survey, config, {}) if indices else {}
    if theirs != patches or config.peft_type != "LORA":
        raise ValueError(
            f"peft cannot express the links of {listing(patches)}. Beside a LoRA it can shift the "
            "biases of all adapted layers, each by its LoRA's scaling, and train tokens of an "
            "embedding or head. Save the whole model with fr.materialize."
        )
    return config
