"""The derived weights, for the scores that need data."""

import torch
from torch import Tensor

from .._base.errors import listing
from .._base.protocol import Tensors
from .._weights.derive import derive_all
from ._targets import Target, Targets, whole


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
