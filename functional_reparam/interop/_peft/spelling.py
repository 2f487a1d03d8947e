"""Bringing the keys of older adapter files, and of other writers, into today's spelling."""

import re
import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from ..._base.protocol import Tensors
from .files import PREFIX

_OWNED = "lora_[AB]|lora_embedding_[AB]|lora_magnitude_vector|ia3_l|vera_lambda_[bd]|vera_[AB]"
_NAMED = re.compile(
    rf"(?P<start>(?:.*\.)?(?:{_OWNED}))(?:\.(?!weight$|bias$)[^.]+)?(?P<end>\.weight|\.bias)?"
)
_SAVED_WHOLE = re.compile(r"\.modules_to_save\.[^.]+\.")
_EXPERT = re.compile(r"(?P<path>.+)\.(?P<index>\d+)\.(?P<part>\w+)\.lora_A\.weight")
# The layers of one expert that transformers has fused, by the tensor that holds them now.
_FUSED = {
    "gate_up_proj": (("w1", "w3"), ("gate_proj", "up_proj")),
    "up_proj": (("up_proj",),),
    "down_proj": (("w2",), ("down_proj",)),
}


def respelled(tensors: Tensors, layers: dict[str, nn.Module], file: str) -> Tensors:
    """Return the same tensors without the adapter's name, and under the model's present paths."""
    found: Tensors = {}
    renamings = _renamings(layers[""])
    for key, tensor in tensors.items():
        if named := _NAMED.fullmatch(key):
            end = "" if "magnitude" in named["start"] else named["end"] or ""
            key = named["start"] + end
        elif _SAVED_WHOLE.search(key):
            plain = _SAVED_WHOLE.sub(".", key)
            key = key if plain in tensors else plain
        key = key.replace(".token_adapter.base_layer.", ".")
        for renaming in renamings:
            if not _fits(key, layers):
                key = renaming.rename_source_key(key)[0]
        if found.setdefault(key, tensor) is not tensor:
            raise ValueError(f"{file} has {key!r} twice, as if of two adapters. Save one of them.")
    return found


def refuse_garbled(keys: Iterable[str], layers: dict[str, nn.Module]) -> None:
    """Raise for factors that peft would not load, since it takes their key for an older one."""
    renamings = _renamings(layers[""])
    for key in [key for key in keys if ".lora_" in key]:
        renamed = PREFIX + key
        for renaming in renamings:
            renamed = renaming.rename_source_key(renamed)[0]
        renamed = renamed.removeprefix(PREFIX)
        if not key.endswith(renamed) and not _fits(renamed, layers):
            raise ValueError(
                f"peft would drop {key!r} when it loads the file, since a rule of transformers "
                f"renames that key to {renamed!r}. Leave the layer out, or merge the adapter."
            )


def _renamings(module: nn.Module) -> list[Any]:
    """Return how transformers itself maps the keys of this model's older checkpoints."""
    transformers = sys.modules.get("transformers")
    if transformers is None or not isinstance(module, transformers.PreTrainedModel):
        return []
    mapping = sys.modules.get("transformers.conversion_mapping")
    rules = [] if mapping is None else mapping.get_model_conversion_mapping(module)
    kind = sys.modules["transformers.core_model_loading"].WeightRenaming if rules else ()
    return [rule for rule in rules if isinstance(rule, kind)]


def _fits(key: str, layers: dict[str, nn.Module]) -> bool:
    path = re.sub(rf"\.(?:{_OWNED})\b.*|\.[^.]*$", "", key, count=1).replace(".base_layer", "")
    return path in layers


def fuse_experts(tensors: Tensors, layers: dict[str, nn.Module], file: str) -> dict[str, Tensors]:
    """Take the factors of experts that were separate layers. Return stacks, by tensor and field."""
    paths = {found["path"] for key in tensors if (found := _EXPERT.fullmatch(key))}
    fused = {}
    for path in sorted(paths & layers.keys()):
        for name, stack in layers[path].named_parameters(recurse=False):
            for parts in _FUSED.get(name, ()):
                stems = [
                    [f"{path}.{index}.{part}" for part in parts] for index in range(len(stack))
                ]
                keys = [
                    f"{stem}.lora_{side}.weight" for row in stems for stem in row for side in "AB"
                ]
                missing = [key for key in keys if key not in tensors]
                if missing and len(missing) < len(keys):
                    raise ValueError(
                        f"{file} lacks {missing[0]!r}. transformers has fused these experts into "
                        f"'{path}.{name}', which can be adapted only as a whole."
                    )
                if not missing:
                    a = [
                        torch.cat([tensors.pop(f"{s}.lora_A.weight") for s in row]) for row in stems
                    ]
                    b = [
                        torch.block_diag(*[tensors.pop(f"{s}.lora_B.weight") for s in row])
                        for row in stems
                    ]
                    fused[f"{path}.{name}"] = {"lora_A": torch.stack(a), "lora_B": torch.stack(b)}
    return fused
