"""What the root gains for the sake of trainers."""

import functools
import inspect
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel

from .._base.tensors import differs
from .._base.torch_private import averaging
from .._modules.unsupported import PART
from ._markers import chains_in

# `from_pretrained` looks for the weights under this name and reports it. `Trainer` does not.
_NO_WEIGHTS = {"transformers_weights": "these_are_originals__save_fr.materialize.safetensors"}
_PUBLISH = "To publish the model, save the result of fr.materialize."


def watch_gradients(self: nn.Module, callback: Callable[[str, Tensor], None] | None) -> None:
    """Have each weight that is derived from now on report its name and its dense gradient."""
    getattr(self, PART).calls.on_gradient = callback


def saving_originals(inherited: Any) -> Callable[..., Any]:
    """Return a `save_pretrained` whose folder `Trainer` resumes from, and nobody misreads."""

    @functools.wraps(inherited)
    def save_pretrained(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not chains_in(self):
            return inherited(self, *args, **kwargs)
        if not _is_of_transformers(self):
            _require_saved_by_transformers(self)
            return inherited(self, *args, **kwargs)
        call = inspect.signature(inherited).bind(self, *args, **kwargs).arguments
        if call.get("push_to_hub"):
            raise ValueError(f"This would upload the originals, and not the weights. {_PUBLISH}")
        # It would give some models' keys their old names back, which Trainer does not undo.
        if "save_original_format" in inspect.signature(inherited).parameters:
            kwargs.setdefault("save_original_format", False)
        result = inherited(self, *args, **kwargs)
        config = Path(args[0] if args else kwargs["save_directory"]) / "config.json"
        if call.get("is_main_process", True) and config.is_file():
            marked = json.loads(config.read_bytes()) | _NO_WEIGHTS
            config.write_bytes(json.dumps(marked, indent=2, sort_keys=True).encode())
        return result

    return save_pretrained


def _is_of_transformers(module: nn.Module) -> bool:
    transformers = sys.modules.get("transformers")
    return transformers is not None and isinstance(module, transformers.PreTrainedModel)


def _require_saved_by_transformers(module: nn.Module) -> None:
    """Let a wrapper save the models that it holds, and refuse a folder that cannot be marked."""
    inner = [each for each in module.modules() if _is_of_transformers(each)]
    marked = {chain.name for each in inner for chain in chains_in(each)}
    is_mixin = any(cls.__name__.endswith("ModelHubMixin") for cls in type(module).__mro__)
    if is_mixin or any(chain.name not in marked for chain in chains_in(module)):
        raise ValueError(
            f"{type(module).__name__}.from_pretrained would read the originals as the model "
            f"without its transforms, so nothing was saved. {_PUBLISH} To resume training, save "
            "net.state_dict()."
        )


def refusing_averages(inherited: Any) -> Callable[..., Any]:
    """Return a `named_modules` that raises when `AveragedModel` would average changed masks.

    No other method hears of it when a module around this one is averaged.
    """

    @functools.wraps(inherited)
    def named_modules(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        pair = None if torch.compiler.is_compiling() else averaging()
        if pair is not None:
            _refuse_changed_masks(self, *pair)
        return inherited(self, *args, **kwargs)

    return named_modules


def _refuse_changed_masks(net: Any, average: AveragedModel, source: nn.Module) -> None:
    """Raise if a fixed mask of `net` is among what is averaged, and differs from its source."""
    links = [link for chain in chains_in(net) for link in chain.links if link.traits.mask]
    keys = {link.keys[link.traits.mask] for link in links}  # type: ignore[index]
    held = [*net.named_parameters(), *net.named_buffers()]
    masks = {id(t) for key, t in held if key in keys or t.dtype == torch.bool}
    pairs = list(zip(average.module.named_parameters(), source.parameters(), strict=False))
    if average.use_buffers:
        pairs += zip(average.module.named_buffers(), source.buffers(), strict=False)  # type: ignore[arg-type]
    for (key, old), new in pairs:
        if id(old) in masks and not old.requires_grad and differs(old, new.to(old.device)):
            more = ""
            if isinstance(old, nn.Parameter):
                more = ", and make this mask a buffer with as_module(frozen_as_parameters=False)"
            raise ValueError(
                f"AveragedModel would average the mask {key!r}, which has changed. Its pruned "
                f"entries would not be zeros, which undoes pruning. Pass use_buffers=False{more}."
            )
