"""The derived weights and the module on them, for the scores that need data."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._base.errors import listing
from .._base.protocol import Tensors
from .._call.batches import each, network_on
from .._weights.derive import derive_all
from ._targets import Target, Targets, whole

__all__ = ["derived_weights", "each", "network", "unrounded"]


def derived_weights(targets: Targets) -> Tensors:
    """All eval-mode tensors by first name, whole and detached."""
    owned = [target.name for target in targets.chosen if target.chain.name in targets.plan.nested]
    if owned:
        raise ValueError(
            f"Scores from data are for the module's own tensors, but a transform owns "
            f"{listing(owned)}. Leave it out with only=, and prune it by magnitude."
        )
    tensors = {key: whole(tensor) for key, tensor in targets.tensors.items()}
    with torch.no_grad():
        return derive_all(targets.plan, tensors)


def unrounded(target: Target, weights: Tensors) -> Tensor:
    """The weight whose magnitudes enter a score."""
    return target.weight() if target.is_rounded else weights[target.chain.name]


def network(targets: Targets, weights: Tensors, training: bool | None) -> Callable[..., Any]:
    """The module on these very weights. What it does to its state is dropped."""
    return network_on(targets.plan, weights, training)
