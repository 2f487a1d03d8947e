"""The LoRA file of diffusers: peft's tensors and config in one file, under a component's name."""

import json
import os
import re
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import nn

from ..._base.dicts import Originals, Transforms
from ..._base.errors import listing
from ..._base.protocol import Tensors
from . import files
from .write import in_peft_form

WEIGHTS = "pytorch_lora_weights.safetensors"
_METADATA = "lora_adapter_metadata"
_COMPONENT = re.compile(r"(unet|transformer|text_encoder)(_\d+)?")
_OLDER_FACTOR = re.compile(r"\.(?:lora|lora_linear_layer)\.(down|up)\.weight$")


def lora_file(path: Path) -> Path | None:
    """Return the file of diffusers that a path means, unless it means an adapter of peft."""
    if path.is_file():
        return path if path.suffix == ".safetensors" and path.name != files.WEIGHTS else None
    is_ours = (path / WEIGHTS).is_file() and not (path / files.CONFIG).exists()
    return path / WEIGHTS if is_ours else None


def read_lora(file: Path, module: nn.Module, component: str | None) -> tuple[Any, Tensors]:
    """Return one component's options and tensors, as peft would have saved them."""
    tensors = {_respelled(key): tensor for key, tensor in files.read_tensors(file).items()}
    with safe_open(file, "pt") as opened:
        text = (opened.metadata() or {}).get(_METADATA, "{}")
    try:
        options = dict(json.loads(text))
    except (ValueError, TypeError) as error:
        raise ValueError(f"{file} has a {_METADATA} that is no JSON object: {error}") from None
    if prefix := _prefix(file, tensors, module, component):
        tensors, options = _under(prefix, tensors), _under(prefix, options)
    return {"peft_type": "LORA"} | (options or _options_from_shapes(tensors)), tensors


def _respelled(key: str) -> str:
    older = _OLDER_FACTOR.search(key)
    if older is None:
        return key
    return f"{key[: older.start()]}.lora_{'A' if older[1] == 'down' else 'B'}.weight"


def _prefix(file: Path, tensors: Tensors, module: nn.Module, component: str | None) -> str:
    starts = sorted({key.partition(".")[0] for key in tensors})
    if component is not None:
        if component not in starts:
            raise ValueError(f"{file} has no component {component!r}, but {listing(starts)}.")
        return f"{component}."
    children = dict(module.named_children())
    if not starts or not all(_COMPONENT.fullmatch(s) and s not in children for s in starts):
        return ""
    if len(starts) > 1:
        raise ValueError(
            f"{file} holds adapters for {listing(starts)}. Load each into its own model, as in "
            f"from_peft(model, path, component={starts[-1]!r})."
        )
    return f"{starts[0]}."


def _under(prefix: str, values: dict[str, Any]) -> dict[str, Any]:
    return {k.removeprefix(prefix): value for k, value in values.items() if k.startswith(prefix)}


def _options_from_shapes(tensors: Tensors) -> dict[str, Any]:
    """Describe a file without a config as diffusers does: each alpha is its rank."""
    ranks = {
        "^" + re.escape(key.removesuffix(".lora_A.weight")): len(tensor)
        for key, tensor in tensors.items()
        if key.endswith(".lora_A.weight") and tensor.ndim
    }
    return {
        "rank_pattern": ranks,
        "alpha_pattern": ranks,
        "use_dora": any("lora_magnitude_vector" in key for key in tensors),
        "lora_bias": any(key.endswith(".lora_B.bias") for key in tensors),
    }


def to_diffusers(
    module: nn.Module,
    originals: Originals,
    transforms: Transforms,
    folder: str | os.PathLike[str],
    *,
    component: str | None = None,
    example: Any = None,
) -> None:
    """Save a `LoRA` or `DoRA` as the file that a pipeline's `load_lora_weights` loads.

    The file is `pytorch_lora_weights.safetensors`, with ranks and alphas in its metadata. It is
    replaced only once the new one is written in full. `from_peft` reads it back.

    Args:
        module: The plain base model, such as `pipeline.unet`.
        originals: The originals.
        transforms: The transforms.
        folder: Where the file goes. It is created.
        component: The module's name in the pipeline. By default that is `"unet"` or
            `"transformer"`, whichever its class is named after.
        example: As for `to_peft`.

    Raises:
        ValueError: Where `to_peft` does, and when more than the adapters has changed.

    Examples:
        >>> import os
        >>> model = nn.Sequential(nn.Linear(4, 4)).requires_grad_(False)
        >>> transforms = {"0.weight": fr.LoRA(2, alpha=4)}
        >>> originals = fr.init(model, transforms)
        >>> fr.interop.to_diffusers(model, originals, transforms, "lora", component="unet")
        >>> os.listdir("lora")
        ['pytorch_lora_weights.safetensors']
    """
    folder = files.as_folder(folder)
    component = component or _component_of(module)
    options, tensors = in_peft_form(module, originals, transforms, None, None, example)
    others = [key for key in tensors if not re.search(r"\.lora_([AB]\.|magnitude_vector)", key)]
    if others or options.get("target_parameters") or options.get("init_lora_weights"):
        raise ValueError(
            "The file of diffusers holds only the LoRA of whole layers over an unchanged base, and "
            f"so not {listing(others) or 'this one'}. Use to_peft, or fr.materialize."
        )
    described = json.dumps({f"{component}.{name}": value for name, value in options.items()})
    named = {f"{component}.{key}": tensor for key, tensor in tensors.items()}
    files.write_alone(folder / WEIGHTS, named, {"format": "pt", _METADATA: described})


def _component_of(module: nn.Module) -> str:
    names = " ".join(cls.__name__ for cls in type(module).__mro__).lower()
    for component in ("unet", "transformer"):
        if component in names:
            return component
    raise ValueError(
        f"Say what the pipeline calls this {type(module).__name__}, as in component='unet'."
    )
