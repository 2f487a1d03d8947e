"""The config with which peft builds the adapters that we have."""

import dataclasses
import re
from collections import Counter
from typing import Any

from torch import nn

from ...transforms import IA3, DoRA, VeRA
from .config import Config, look_up, selects
from .layers import stock_class

# The release whose reading of the file we follow. Older ones double an attention's out_proj.
_PEFT_VERSION = "0.22.0"


def describe(
    adapters: dict[str, Any], bare: dict[str, Any], layers: dict[str, nn.Module]
) -> Config:
    """Describe `adapters`, which are by their layer's path, and `bare`, by their tensor's name."""
    every, paths = adapters | bare, list(layers)
    first = next(iter(every.values()))
    config = Config(target_modules=_selection(list(adapters), paths), peft_version=_PEFT_VERSION)
    if type(first) in (IA3, VeRA):
        for path in adapters:
            known = (nn.Conv2d, nn.Conv3d) if type(first) is IA3 else ()
            if (
                isinstance(layers[path], (nn.Embedding, nn.Conv1d, nn.Conv2d, nn.Conv3d))
                and stock_class(layers[path]) not in known
            ):
                raise ValueError(f"peft has no {type(first).__name__} for the layer {path!r}.")
    if type(first) is IA3:
        inputs = "|".join(re.escape(path) for path, link in adapters.items() if link.dim == "in")
        return dataclasses.replace(config, peft_type="IA3", feedforward_modules=inputs or [])
    dropping = [
        a
        for path, a in adapters.items()
        if not isinstance(layers[path], (nn.Embedding, nn.MultiheadAttention))
    ]
    dropout = _agreed("dropout", [*dropping, *bare.values()] or [first])
    if type(first) is VeRA:
        rank = _agreed("rank", list(every.values()))
        return dataclasses.replace(
            config,
            peft_type="VERA",
            r=rank,
            vera_dropout=dropout,
            d_initial=first.initial_d,
            save_projection=True,
        )
    stabilized = all(adapter.rank_stabilized for adapter in every.values())
    # One switch serves all layers, so in a mixture alpha takes up the difference.
    alphas = {
        path: a.alpha if a.rank_stabilized == stabilized else a.scaling * a.rank
        for path, a in every.items()
    }
    rank, rank_pattern = _usual_and_exceptions({path: a.rank for path, a in every.items()})
    alpha, alpha_pattern = _usual_and_exceptions(alphas)
    return dataclasses.replace(
        config,
        r=rank,
        lora_alpha=alpha,
        lora_dropout=dropout,
        use_rslora=stabilized,
        use_dora=type(first) is DoRA,
        rank_pattern=rank_pattern,
        alpha_pattern=alpha_pattern,
        target_parameters=list(bare) or None,
    )


def _agreed(option: str, adapters: list[Any]) -> Any:
    values = sorted({getattr(adapter, option) for adapter in adapters})
    if len(values) > 1:
        raise ValueError(
            f"peft has one {option} for all these layers, but transforms has {values}."
        )
    return values[0]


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
    """Return the plainest `target_modules` that selects these modules and no other."""
    for names in (sorted({path.rpartition(".")[2] for path in wanted}), sorted(wanted)):
        if {path for path in paths if selects(names, path)} == set(wanted):
            return names
    return "|".join(re.escape(path) for path in sorted(wanted))
