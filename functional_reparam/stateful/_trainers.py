"""What the root gains for the sake of trainers."""

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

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
