"""The derived weights, for the scores that need data."""

import torch
from torch import Tensor

from .._base.errors import listing
from .._base.protocol import Tensors
from .._base.tensors import has_graph, is_inexact
from .._weights.derive import derive_all
from ._targets import Target, Targets, whole


def derived_weights(targets: Targets) -> Tensors:
    """Return all eval-mode tensors by first name, whole and detached."""
    owned = [target.name for target in targets.chosen if target.chain.name in targets.plan.nested]
    if owned:
        raise ValueError(
            f"Scores from data are for the module's own tensors, but a transform owns "
            f"{listing(owned)}. Leave it out with only=, and prune it by magnitude."
        )
    for key in filter(lambda key: has_graph(targets.tensors[key]), targets.tensors):
        raise RuntimeError(
            f"Scores from data are constants, but {key!r} is being differentiated, and its "
            "gradient through them would silently be zero. If that is meant, pass detached "
            "originals."
        )
    tensors = {key: whole(tensor) for key, tensor in targets.tensors.items()}
    with torch.no_grad():
        return derive_all(targets.plan, tensors)


def with_readers(targets: Targets, weights: Tensors, chosen: Tensors) -> Tensors:
    """Return `weights | chosen`, where what `From` derives from a chosen weight has its graph."""
    moved = dict(chosen)
    for name, chain in targets.plan.ordered.items():
        if sources := {key: moved[key] for key in chain.upstream if key in moved}:
            given = chain.given({key: whole(targets.tensors[key]) for key in chain.needs()})
            value, _ = chain.build({**given, **sources}, chain.context())
            if is_inexact(value):
                moved[name] = chosen[name] + (value - value.detach()) if name in chosen else value
    return {name: moved.get(name, weight) for name, weight in weights.items()}


def unrounded(target: Target, weights: Tensors) -> Tensor:
    """Return the weight whose magnitudes enter a score."""
    return target.weight() if target.is_rounded else weights[target.chain.name]
