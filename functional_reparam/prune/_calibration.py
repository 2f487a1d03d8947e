"""The derived weights and the module on them, for the scores that need data."""

from collections.abc import Callable
from typing import Any

import torch

from .._base.protocol import Tensors
from .._call.batches import each, network_on
from .._weights.derive import derive_all
from ._targets import Targets, whole

__all__ = ["derived_weights", "each", "network"]


def derived_weights(targets: Targets) -> Tensors:
    """All eval-mode tensors by first name, whole and detached."""
    tensors = {key: whole(tensor) for key, tensor in targets.tensors.items()}
    with torch.no_grad():
        return derive_all(targets.plan, tensors).weights


def network(targets: Targets, weights: Tensors, training: bool | None) -> Callable[..., Any]:
    """The module on these very weights. What it does to its state is dropped."""
    return network_on(targets.plan, weights, training)
