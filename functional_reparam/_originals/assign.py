"""Setting weights, by finding originals that derive to them."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from .._base.dicts import OriginalsT, Transforms, replaced
from .._base.errors import describe
from .._base.protocol import Tensors
from .._base.tensors import detached_copy, is_same, leaf_like, refuse_cut, refuse_differentiated
from .._weights.plan import Plan, bind
from .._weights.reach import reach


def assign(
    module: nn.Module,
    originals: OriginalsT,
    transforms: Transforms,
    weights: Mapping[str, Tensor],
    *,
    project: bool = False,
) -> OriginalsT:
    """Return originals, in the structure given, that derive to `weights`.

    What is assigned becomes a new leaf, so build the optimizer afterwards. Masks, adapter factors,
    shared tensors and the tensors that `weights` does not name stay the very same tensors.

    Args:
        module: The module.
        originals: The present originals. They are not changed.
        transforms: The transforms.
        weights: New values under the module's own names, for some tensors or for all.
        project: Accept the projection of a weight that the transforms cannot reach.

    Raises:
        ValueError: When a weight is not reproduced up to rounding, unless `project` is set.

    Examples:
        >>> layer, transforms = nn.Linear(2, 1), {"weight": fr.WeightNorm()}
        >>> originals = fr.init(layer, transforms)
        >>> weights = {"weight": torch.tensor([[3.0, 4.0]])}
        >>> params, buffers = fr.assign(layer, originals, transforms, weights)
        >>> params["weight_magnitude"].item()
        5.0
    """
    plan, tensors = bind(module, originals, transforms)
    new: Tensors = {}
    wanted, pinned = _by_first_name(plan, weights), plan.pinned()
    # A weight that comes from another is checked against that one's new value.
    for name in [
        *(n for n in wanted if n not in plan.ordered),
        *(n for n in plan.ordered if n in wanted),
    ]:
        chain, weight, now = plan.ordered.get(name), wanted[name], tensors | new
        if chain is None:
            _require_like(name, weight, tensors[name])
            stored = {name: weight}
        else:
            with torch.no_grad():
                _require_like(name, weight, chain.weight(now))
            stored = reach(chain, weight, now, project, "Pass project=True to project it.", pinned)
        for key, value in stored.items():
            refuse_cut(tensors[key], "assign", repr(key))
            is_input = chain is None or (key in chain.inputs and key not in pinned)
            if is_input or not is_same(value, tensors[key]):
                new[key] = leaf_like(detached_copy(value), tensors[key])
    return replaced(originals, new)


def _by_first_name(plan: Plan, weights: Mapping[str, Tensor]) -> Tensors:
    if not isinstance(weights, Mapping):
        raise TypeError(f"weights must be a dict from name to tensor, not {describe(weights)}.")
    found: Tensors = {}
    for alias, weight in weights.items():
        name = plan.find(alias, "weights")
        if not isinstance(weight, Tensor):
            raise TypeError(f"weights[{alias!r}] must be a tensor, not {describe(weight)}.")
        refuse_differentiated(weight, "assign", f"weights[{alias!r}]")
        if not is_same(found.setdefault(name, weight), weight):
            raise ValueError(
                f"weights has two values for the tied tensor {name!r}, one of them as {alias!r}. "
                "Give one value, or untie them."
            )
    return found


def _require_like(name: str, weight: Tensor, present: Tensor) -> None:
    for quality in ("shape", "dtype", "device"):
        found, expected = getattr(weight, quality), getattr(present, quality)
        if found != expected:
            if quality == "shape":
                found, expected = tuple(found), tuple(expected)
            raise ValueError(
                f"weights[{name!r}] has {quality} {found}, but {expected} is expected."
            )
