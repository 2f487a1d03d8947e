"""The points at which a feature can add to a call."""

from collections.abc import Callable, Collection
from typing import Any, TypeAlias

from torch import nn

from .._base.protocol import Tensors
from .._weights.derive import Derivation

# Runs the replica on `(args, kwargs)`.
Forward: TypeAlias = Callable[[tuple[Any, ...], dict[str, Any]], Any]


class Extension:
    """What a feature adds to one call. The methods here add nothing."""

    def originals(self, tensors: Tensors, written: Collection[str]) -> Tensors:
        """Return the originals to derive from. The forward may write the tensors in `written`."""
        return tensors

    def plain_originals(self, tensors: Tensors) -> Tensors:
        """Return originals on which the module runs without this extension."""
        return tensors

    def replace_weights(self, weights: Derivation) -> None:
        """Change `weights.values` before the replica is given them."""

    def prepare(self, modules: list[nn.Module]) -> None:
        """Change the modules of the replica, which are in the survey's order."""

    def run(self, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Return the output of the forward."""
        return forward(args, kwargs)
