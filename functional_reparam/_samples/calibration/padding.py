"""Telling which inputs of a layer are padding."""

import inspect
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..._base import torch_private as private
from ..._base.errors import listing
from ..._base.tensors import tensors_in
from ..tracing.labels import HINT, OWN, POOLED, REAL, SHARED, UNKNOWN, compact, is_padding, reduce
from ..tracing.tracer import Tracer
from .masks import real_tokens

# The keywords that each mask goes with, in the interface of transformers.
_COVERED = {
    "attention_mask": ("input_ids", "inputs_embeds", "token_type_ids", "position_ids"),
    "decoder_attention_mask": ("decoder_input_ids", "decoder_inputs_embeds"),
}
_IGNORED = -100  # A label that no loss counts.
_WAY_OUT = "Pass batches without padding, such as one for each length"


@dataclass
class Labelled:
    """The arguments of a part of a model, with the labels that they had in a run of the whole."""

    batch: Any
    labels: list[tuple[Tensor, Tensor]]
    sizes: list[int]


class Padding(Tracer):
    """Follows each token of a batch, from the arguments that a mask goes with.

    Args:
        refusal: How an error begins, before a weight's name.
    """

    by_token = True

    def __init__(self, refusal: str) -> None:
        super().__init__()
        self.refusal = refusal
        self.sizes: list[int] = []  # The number of tokens of each mask.
        self._counts: dict[tuple[str, bool], Tensor] = {}  # How often a weight meets each token.

    @classmethod
    def running(cls) -> "Padding | None":
        """Return the one that follows the running code, if any does."""
        return next((mode for mode in private.dispatch_modes() if isinstance(mode, cls)), None)

    def labels_of(self, tensor: Tensor) -> Tensor:
        """Return a tensor's labels, in as little memory as they need."""
        with private.without_modes_or_transforms():
            return compact(self.read(tensor)).clone()

    def mark(self, module: nn.Module, batch: Any) -> Any:
        """Return the batch with labelled copies of its tensors, or None if it has no padding."""
        if isinstance(batch, Labelled):
            self.sizes = batch.sizes
            for tensor, label in batch.labels:
                self.write(tensor, label)
            return batch.batch
        named = _by_name(module, batch)
        given = [key for key in _COVERED if named.get(key) is not None]
        masks = {key: real_tokens(key, named[key]) for key in given}
        _add_targets(module, named, masks)
        if not any(private.any_in_batch(~mask) for mask in masks.values()):
            return None
        # Copies, since one tensor may be both the source and the target.
        named = {k: v.clone() if isinstance(v, Tensor) else v for k, v in named.items()}
        for tensor in tensors_in(named):
            self.write(tensor, torch.tensor(POOLED))
        for key, mask in masks.items():
            if private.batch_levels(mask):
                raise ValueError(f"Padding cannot be followed under vmap. {_WAY_OUT}.")
            with private.without_modes_or_transforms():
                real = private.unwrapped(mask)
                tokens = torch.arange(real.numel(), device=real.device).view_as(real)
                tokens = tokens + sum(self.sizes) + torch.where(real, REAL, 0)
                self.sizes.append(real.numel())
                for name in _covered(key, real, named):
                    label = tokens.view(*real.shape, *[1] * (named[name].ndim - 2))
                    self.write(named[name], OWN + label)
                if key in given and real.shape == (len(named[key]), named[key].shape[-1]):
                    by_key = tokens.view(len(real), *[1] * (named[key].ndim - 2), -1)
                    self.write(named[key], HINT + by_key)
        return named

    def is_real(self, x: Tensor, dims: list[int] | None, name: str) -> Tensor:
        """Return which entries of a weight's input count, in a shape that broadcasts to it.

        Args:
            x: The input.
            dims: The dimensions that make up one input, or None if they are not known.
            name: The weight's name.
        """
        with private.without_modes_or_transforms():
            whole = self.read(x)
            label = reduce(whole, dims or [])
            padding = is_padding(label)
            is_unsettled = (label == UNKNOWN).any() or (is_padding(whole) & ~padding).any()
            if is_unsettled or (dims is None and padding.any() and (label < HINT).any()):
                raise self._unmatched(name)
            if label.numel() and (label == SHARED).all():
                warnings.warn(
                    f"The input of {name!r} does not come from the batch, so no mask applies to "
                    f"it, and it counts as a whole. {_WAY_OUT}, or leave it out with only=.",
                    stacklevel=2,
                )
            tokens = compact(label) if dims is None else label
            counts = (tokens[tokens >= HINT] % REAL).bincount(minlength=sum(self.sizes)).cpu()
            key = name, x.is_floating_point()
            self._counts[key] = counts + self._counts.get(key, 0)
            return ~padding

    def require_even(self) -> None:
        """Refuse a weight that has met some tokens again and again, and others less often.

        A recurrence, or a token that is spread over all positions, leaves its label in places
        that may be padding.
        """
        for (name, _), counts in self._counts.items():
            if any(own.max() > max(1, own.min()) for own in counts.split(self.sizes)):
                raise self._unmatched(name)

    def follow_steps(self, x: Tensor, output: Tensor, *states: Tensor) -> None:
        """Label the results of one of torch's recurrent layers, whose steps keep their tokens."""
        with private.without_modes_or_transforms():
            self.write(output, reduce(self.read(x), [-1]))
            for state in states:
                self.write(state, torch.tensor(POOLED))

    def _unmatched(self, name: str) -> ValueError:
        return ValueError(
            f"{self.refusal} {name!r}: the batch has padding, and its mask cannot be matched to "
            "the layer's input, which mixes tokens or comes from an operator that is not known. "
            f"{_WAY_OUT}, or leave it out with only=."
        )


def _parameters(module: nn.Module) -> Mapping[str, inspect.Parameter]:
    """Return the parameters of the module's forward, inside any `torch.compile`."""
    inner = next(module.children()) if private.is_compile_wrapper(module) else module
    try:
        return inspect.signature(inner.forward).parameters
    except ValueError:  # It is a builtin.
        return {}


def _by_name(module: nn.Module, batch: Any) -> dict[str, Any]:
    """Return a batch as keywords, or none if its arguments have no names."""
    if isinstance(batch, Mapping):
        return dict(batch)
    if not isinstance(batch, (tuple, list)) or isinstance(batch, nn.utils.rnn.PackedSequence):
        return {}
    parameters = list(_parameters(module).values())[: len(batch)]
    names = [each.name for each in parameters if each.kind == each.POSITIONAL_OR_KEYWORD]
    return dict(zip(names, batch, strict=True)) if len(names) == len(batch) else {}


def _add_targets(module: Any, named: dict[str, Any], masks: dict[str, Tensor]) -> None:
    """Give a decoder its input and its mask, if it would make them of `labels` or the source."""
    key, labels = "decoder_attention_mask", named.get("labels")
    if "decoder_input_ids" not in _parameters(module):
        return
    given = [named[name] for name in _COVERED[key] if named.get(name) is not None]
    if isinstance(labels, Tensor) and labels.ndim == 2:
        if all(each.shape[:2] == labels.shape for each in given):
            masks.setdefault(key, (labels != _IGNORED).flip(1).cumsum(1).flip(1) > 0)
    elif not given and "attention_mask" in masks and "input_ids" in named:
        labels = named["input_ids"]
        masks.setdefault(key, masks["attention_mask"])
    if not given and key in masks and private.any_in_batch(~masks[key]):
        if not hasattr(module, "prepare_decoder_input_ids_from_labels"):
            raise ValueError(
                f"The batch has padding, and {type(module).__name__} does not say how it makes "
                "its decoder's input. Add decoder_input_ids and decoder_attention_mask."
            )
        named["decoder_input_ids"] = module.prepare_decoder_input_ids_from_labels(labels)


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
