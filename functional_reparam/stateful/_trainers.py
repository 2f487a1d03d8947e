"""What the root gains for the sake of trainers."""

import functools
import inspect
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .._base.tensors import differs
from .._base.torch_private import averaged_modules
from .._modules.unsupported import PART


def watch_gradients(self: nn.Module, callback: Callable[[str, Tensor], None] | None) -> None:
    """Have each weight that is derived from now on report its name and its dense gradient."""
    getattr(self, PART).calls.on_gradient = callback


def saving_originals(inherited: Any) -> Callable[..., Any]:
    """Return transformers' `save_pretrained`, with keys that `Trainer` can resume from."""

    @functools.wraps(inherited)
    def save_pretrained(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        calls = getattr(self, PART).calls
        parts = [vars(module)[PART] for module in self.modules() if PART in vars(module)]
        if any(site.weight.chain.links for part in parts for site in part.sites.values()):
            if not calls.has_warned:
                calls.has_warned = True
                warnings.warn(
                    "save_pretrained writes the originals, from which Trainer can resume. But "
                    "from_pretrained would read them as the model without its transforms. To "
                    "publish the model, save the result of fr.materialize.",
                    stacklevel=2,
                )
            # It would give some models' keys their old names back, which Trainer does not undo.
            if "save_original_format" in inspect.signature(inherited).parameters:
                kwargs.setdefault("save_original_format", False)
        return inherited(self, *args, **kwargs)

    return save_pretrained


def refusing_averages(inherited: Any) -> Callable[..., Iterator[Tensor]]:
    """Return a `buffers` that raises when torch's `AveragedModel` would average changed masks."""

    @functools.wraps(inherited)
    def buffers(self: nn.Module, recurse: bool = True) -> Iterator[Tensor]:
        pair = None if torch.compiler.is_compiling() else averaged_modules()
        if pair is not None and pair[0] is self:
            for (key, average), new in zip(self.named_buffers(), inherited(pair[1]), strict=False):
                if average.dtype == torch.bool and differs(average, new.to(average.device)):
                    raise ValueError(
                        f"AveragedModel would average the mask {key!r}, which has changed. No "
                        "entry would ever turn off, which undoes pruning. Pass use_buffers=False."
                    )
        return inherited(self, recurse)  # type: ignore[no-any-return]

    return buffers
