"""Making an optimizer forget the past of entries that were grown."""

from collections.abc import Mapping
from typing import Any, TypeVar, cast

import optree
import torch
from torch import Tensor

from .._base.errors import describe, listing, suggest
from .._base.tensors import tensors_in
from ._targets import placed_like

_State = TypeVar("_State")


def _check(params: Mapping[str, Tensor], grown: Mapping[str, Tensor]) -> None:
    for label, value in (("params", params), ("grown", grown)):
        if not isinstance(value, Mapping):
            raise TypeError(f"{label} must be one dict of tensors, not {describe(value)}.")
    for key, flags in grown.items():
        if key not in params:
            raise ValueError(
                f"grown has {key!r}, which is not in params."
                + (suggest(key, params) or " If that weight is frozen, leave it out of grown.")
            )
        if flags.dtype != torch.bool or flags.shape != params[key].shape:
            raise ValueError(
                f"grown[{key!r}] must be bool of shape {tuple(params[key].shape)}, as regrow "
                f"returns it, not {flags.dtype} of shape {tuple(flags.shape)}."
            )


def reset_optimizer(
    optimizer: torch.optim.Optimizer, params: Mapping[str, Tensor], grown: Mapping[str, Tensor]
) -> None:
    """Zero the grown entries of a `torch.optim` optimizer's weights and state, in place.

    The optimizer owns its tensors and cannot take the fresh ones that `regrow` returns, so this is
    the one function here that writes. State that is not kept per entry, such as the step count,
    stays. Rprop's step sizes go back to the learning rate.

    Args:
        optimizer: The optimizer.
        params: The very tensors that it was made with, by key.
        grown: What `regrow` returned.

    Examples:
        >>> layer, transforms = nn.Linear(10, 10), {"weight": fr.Mask()}
        >>> params, buffers = fr.init(layer, transforms)
        >>> buffers |= fr.prune.masks(layer, (params, buffers), transforms, 0.8)
        >>> optimizer = torch.optim.Adam(params.values())
        >>> (_, rewired), grown = fr.prune.regrow(layer, (params, buffers), transforms, 0.3)
        >>> buffers |= rewired
        >>> fr.prune.reset_optimizer(optimizer, params, grown)
        >>> bool(params["weight"][grown["weight"]].any())
        False
    """
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(
            f"optimizer must be a torch.optim.Optimizer, not {describe(optimizer)}. For the state "
            "of a functional optimizer, use fr.prune.reset_state."
        )
    _check(params, grown)
    groups = {id(tensor): group for group in optimizer.param_groups for tensor in group["params"]}
    foreign = [key for key in grown if id(params[key]) not in groups]
    if foreign:
        raise ValueError(
            f"The optimizer does not hold {listing(foreign)} of params. Pass the params that it "
            "was made with, and take only the masks from what regrow returns."
        )
    with torch.no_grad():
        for key, flags in grown.items():
            weight = params[key]
            for field, value in [("", weight), *optimizer.state.get(weight, {}).items()]:
                if isinstance(value, Tensor) and value.shape == flags.shape and field != "step":
                    first = groups[id(weight)]["lr"] if field == "step_size" else 0
                    value.masked_fill_(placed_like(flags, value), first)


def reset_state(state: _State, params: Mapping[str, Tensor], grown: Mapping[str, Tensor]) -> _State:
    """Return a functional optimizer's state with zeros for the grown entries.

    Args:
        state: Any pytree. A tensor of a weight's shape belongs to that weight if it lies under
            the weight's key, or at the weight's place in a list or tuple that has one tensor for
            each of `params` in sorted order of the keys, as torchopt keeps them.
        params: What the optimizer was initialised with.
        grown: What `regrow` returned.

    Examples:
        >>> params, grown = {"w": torch.ones(2)}, {"w": torch.tensor([True, False])}
        >>> fr.prune.reset_state({"momentum": {"w": torch.ones(2)}, "step": 7}, params, grown)
        {'momentum': {'w': tensor([0., 1.])}, 'step': 7}
    """
    _check(params, grown)
    order = sorted(params)
    shapes = [params[key].shape for key in order]

    def is_row(node: Any) -> bool:
        plain = type(node) in (list, tuple)
        return plain and [getattr(leaf, "shape", None) for leaf in node] == shapes

    def zeroed(key: Any, leaf: Any) -> Any:
        if key in grown and isinstance(leaf, Tensor) and leaf.shape == grown[key].shape:
            return torch.where(placed_like(grown[key], leaf), False, leaf)  # It keeps any dtype.
        _refuse_closed(leaf)
        return leaf

    def reset(path: tuple[Any, ...], node: Any) -> Any:
        key = next((part for part in reversed(path) if part in params), None)
        if key is not None:
            return optree.tree_map(lambda leaf: zeroed(key, leaf), node)
        if is_row(node):
            return type(node)(map(zeroed, order, node))
        if isinstance(node, torch.optim.Optimizer) or getattr(node, "shape", None) in weights:
            raise ValueError(
                f"reset_state cannot tell which weight state{''.join(f'[{p!r}]' for p in path)} "
                "belongs to. Keep it under the weight's key, or for torch.optim use "
                "fr.prune.reset_optimizer."
            )
        _refuse_closed(node)
        return node

    weights = [flags.shape for flags in grown.values() if flags.ndim]
    return cast(_State, optree.tree_map_with_path(reset, cast(Any, state), is_leaf=is_row))


def _refuse_closed(leaf: object) -> None:
    """Refuse an object that holds tensors but is no pytree, so that they would keep their past."""
    if isinstance(leaf, Tensor):
        return
    if next(tensors_in([leaf, getattr(leaf, "__dict__", None)]), None) is not None:
        raise TypeError(
            f"state holds {describe(leaf)}, whose tensors cannot be reached. Keep them in dicts, "
            "lists and tuples, or register the class with optree."
        )
