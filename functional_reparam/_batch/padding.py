"""Telling which inputs of a layer are padding."""

import inspect
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._base import torch_private as private
from .._base.errors import listing
from .._base.tensors import tensors_in
from .labels import HINT, OWN, POOLED, REAL, SHARED, UNKNOWN, is_padding, reduce
from .tracer import Tracer

# The keywords that each mask goes with, in the interface of transformers.
_COVERED = {
    "attention_mask": ("input_ids", "inputs_embeds", "token_type_ids", "position_ids"),
    "decoder_attention_mask": ("decoder_input_ids", "decoder_inputs_embeds"),
}
_IGNORED = -100  # A label that no loss counts.
_WAY_OUT = "Pass batches without padding, such as one for each length"


class Padding(Tracer):
    """Follows each token of a batch, from the arguments that a mask goes with."""

    by_token = True

    def mark(self, module: nn.Module, batch: Any) -> Any:
        """Return the batch with labelled copies of its tensors, or None if it has no padding."""
        named = _by_name(module, batch)
        masks = {key: named[key] != 0 for key in _COVERED if _is_mask(key, named.get(key))}
        _add_targets(module, named, masks)
        if not any(private.any_in_batch(~mask) for mask in masks.values()):
            return None
        # Copies, since one tensor may be both the source and the target.
        named = {k: v.clone() if isinstance(v, Tensor) else v for k, v in named.items()}
        for tensor in tensors_in(named):
            self.write(tensor, torch.tensor(POOLED))
        first = 0
        for key, mask in masks.items():
            if private.batch_levels(mask):
                raise ValueError(f"Padding cannot be followed under vmap. {_WAY_OUT}.")
            with private.untransformed():
                real = private.unwrapped(mask)
                tokens = torch.arange(real.numel(), device=real.device).view_as(real) + first
                tokens, first = tokens + REAL * real, first + real.numel()
                for name in _covered(key, real, named):
                    label = tokens.view(*real.shape, *[1] * (named[name].ndim - 2))
                    self.write(named[name], OWN + label)
                if isinstance(named.get(key), Tensor):
                    self.write(named[key], HINT + tokens)
        return named

    def is_real(self, x: Tensor, dims: list[int] | None, name: str, refusal: str) -> Tensor:
        """Return which entries of a weight's input count, in a shape that broadcasts to it.

        Args:
            x: The input.
            dims: The dimensions that make up one input, or None if they are not known.
            name: The weight's name.
            refusal: How an error begins.
        """
        with private.untransformed():
            whole = self.read(x)
            label = reduce(whole, dims or [])
            padding = is_padding(label)
            is_unsettled = (label == UNKNOWN).any() or (is_padding(whole) & ~padding).any()
            if is_unsettled or (dims is None and padding.any() and (label < HINT).any()):
                raise ValueError(
                    f"{refusal} {name!r}: the batch has padding, and its mask cannot be matched "
                    f"to the input of shape {tuple(x.shape)}, which mixes tokens or comes from "
                    f"an operator that is not known. {_WAY_OUT}, or leave it out with only=."
                )
            if label.numel() and (label == SHARED).all():
                warnings.warn(
                    f"The input of {name!r} does not come from the batch, so no mask applies to "
                    f"it, and it counts as a whole. {_WAY_OUT}, or leave it out with only=.",
                    stacklevel=2,
                )
            return ~padding


def _by_name(module: nn.Module, batch: Any) -> dict[str, Any]:
    """Return a batch as keywords, or none if its arguments have no names."""
    if isinstance(batch, Mapping):
        return dict(batch)
    if not isinstance(batch, (tuple, list)):
        return {}
    parameters = list(inspect.signature(module.forward).parameters.values())[: len(batch)]
    names = [each.name for each in parameters if each.kind == each.POSITIONAL_OR_KEYWORD]
    return dict(zip(names, batch, strict=True)) if len(names) == len(batch) else {}


def _is_mask(key: str, mask: Any) -> bool:
    if isinstance(mask, Tensor) and mask.ndim != 2:
        warnings.warn(
            f"{key} has shape {tuple(mask.shape)}, not (batch, length), so it does not say which "
            f"tokens are padding, and all count. {_WAY_OUT}.",
            stacklevel=2,
        )
    return isinstance(mask, Tensor) and mask.ndim == 2


def _add_targets(module: Any, named: dict[str, Any], masks: dict[str, Tensor]) -> None:
    """Take a decoder's padding from the end of `labels`, and its input too if there is none."""
    key, labels = "decoder_attention_mask", named.get("labels")
    has_decoder = getattr(getattr(module, "config", None), "is_encoder_decoder", False)
    if not (has_decoder and isinstance(labels, Tensor) and labels.ndim == 2):
        return
    given = [named[name] for name in _COVERED[key] if named.get(name) is not None]
    if all(each.shape[:2] == labels.shape for each in given):
        masks.setdefault(key, (labels != _IGNORED).flip(1).cumsum(1).flip(1) > 0)
    if not given:
        if hasattr(module, "prepare_decoder_input_ids_from_labels"):
            named["decoder_input_ids"] = module.prepare_decoder_input_ids_from_labels(labels)
        elif private.any_in_batch(~masks[key]):
            raise ValueError(
                f"The labels have padding, and {type(module).__name__} does not say how it makes "
                "its decoder's input of them. Add decoder_input_ids and decoder_attention_mask."
            )


def _covered(key: str, mask: Tensor, named: dict[str, Any]) -> list[str]:
    """Return the keywords that a mask goes with: the usual ones, or the only one that it fits."""
    fitting = [k for k, v in named.items() if isinstance(v, Tensor) and v.shape[:2] == mask.shape]
    if any(name in fitting for name in _COVERED[key][:2]) or mask.all():
        return [name for name in _COVERED[key] if name in fitting]
    taken = ["labels", *_COVERED, *(name for names in _COVERED.values() for name in names)]
    others = [name for name in fitting if name not in taken]
    if len(others) != 1:
        found = f"each of {listing(others)}" if others else "no other tensor of the batch"
        raise ValueError(
            f"{key}, of shape {tuple(mask.shape)}, must go with one sequence, but it fits {found}. "
            f"{_WAY_OUT}, or name that argument {_COVERED[key][0]} or {_COVERED[key][1]}."
        )
    return others + [name for name in _COVERED[key] if name in fitting]
