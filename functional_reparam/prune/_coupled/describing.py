"""Updating a transformers model's config after a cut, and trying what it would load as."""

import copy
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from ..._base.draws import undoing_draws
from ..._base.errors import describe, listing
from .analysis import Analysis
from .comparing import distance, outputs_of

# The share of its output by which a loaded model may differ, as it does if one entry of the config
# sets the `eps` of norms that were cut and of norms that were not.
_TOLERANCE = 1e-3


def update_config(small: Any, masked: Any, config: Any, analysis: Analysis) -> None:
    """Write `config` into the smaller model's, and raise if that loads as another model."""
    is_described = hasattr(small, "save_pretrained") and hasattr(small, "config")
    if not is_described or isinstance(small.config, Mapping):  # The latter is of diffusers.
        if config is not None:
            raise ValueError(
                f"config= is for transformers' models, and {type(small).__name__} is none. Leave "
                "it out, and reload the model with fr.prune.resize."
            )
        return
    entries, expected = _entries(small.config, config), outputs_of(small, analysis)
    for name, value in entries.items():
        setattr(small.config, name, value)
    _update_epsilons(small, masked)
    problem, loads = _loading_problem(small, expected, analysis)
    if change := _difference(small, expected, analysis):
        raise ValueError(
            f"The model reads its config as it runs, and with the new entries it {change}. Correct "
            "config=, or leave it out and reload the model with fr.prune.resize."
        )
    if not problem:
        return
    message = (
        f"The config no longer describes the model: {problem}. Pass the new sizes as config=, "
        "if all layers have the same. Otherwise reload it with fr.prune.resize."
    )
    if loads:
        raise ValueError(message)
    warnings.warn(message, stacklevel=3)  # from_pretrained will raise, so nobody is misled.


def _entries(own: Any, config: Any) -> Mapping[str, Any]:
    if config is not None and not isinstance(config, Mapping):
        if type(config) is not type(own):
            raise TypeError(
                f"config must be a dict or a {type(own).__name__}, not {describe(config)}."
            )
        config = {k: v for k, v in vars(copy.deepcopy(config)).items() if k[0] != "_"}
    for name in config or {}:
        if not hasattr(own, name):
            raise ValueError(f"config names {name!r}, which {type(own).__name__} does not have.")
    return config or {}


def _update_epsilons(small: Any, masked: nn.Module) -> None:
    changed = {
        vars(old)[name]: value
        for old, new in zip(masked.modules(), small.modules(), strict=True)
        for name, value in vars(new).items()
        if "eps" in name and type(value) is float and value != vars(old)[name]
    }
    for name, value in vars(small.config).items():
        if "eps" in name and isinstance(value, float):
            setattr(small.config, name, changed.get(value, value))


def _loading_problem(
    small: Any, expected: list[torch.Tensor], analysis: Analysis
) -> tuple[str, bool]:
    """Say what goes wrong when transformers loads the model, and whether it gives an output."""
    state = small.state_dict()
    try:
        with undoing_draws():
            with torch.device("meta"):
                empty = type(small)(copy.deepcopy(small.config)).state_dict()
            if names := [k for k in empty if k not in state or state[k].shape != empty[k].shape]:
                return f"from_pretrained cannot load {listing(names)}", False
            loaded = type(small).from_pretrained(
                None,
                config=copy.deepcopy(small.config),
                state_dict={key: value.clone() for key, value in state.items()},
                dtype=small.dtype,
            )
    except Exception as error:
        return f"from_pretrained cannot load it ({error})", False
    # A cast rounds the buffers that loading computes anew, such as rotary frequencies.
    for name, buffer in loaded.to(small.device).named_buffers():
        own = dict(small.get_submodule(name.rpartition(".")[0]).named_buffers(recurse=False))
        buffer.data = buffer.to(own.get(name.rpartition(".")[2], buffer).dtype)
    change = _difference(loaded, expected, analysis)
    return change and f"what from_pretrained makes of it {change}", not change.startswith("fails")


def _difference(model: nn.Module, expected: list[torch.Tensor], analysis: Analysis) -> str:
    try:
        error = distance(outputs_of(model, analysis), expected)
    except Exception as failure:
        return f"fails ({failure})"
    return "" if error <= _TOLERANCE else f"is off by {error:.2g} of its output"
