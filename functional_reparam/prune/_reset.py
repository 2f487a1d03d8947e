"""Making an optimizer forget the past of entries that were grown."""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from .._base.errors import describe, listing, suggest
from .._base.pytrees import Path, container_of, spell_path
from .._base.tree import refuse_hidden_tensors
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
            the weight's key, or at the weight's place in a list that has one tensor for each of
            `params`. That place must be certain: the list is torchopt's, no other weight has that
            shape, or the keys of `params` are in sorted order.
        params: What the optimizer was initialised with.
        grown: What `regrow` returned.

    Examples:
        >>> params, grown = {"w": torch.ones(2)}, {"w": torch.tensor([True, False])}
        >>> fr.prune.reset_state({"momentum": {"w": torch.ones(2)}, "step": 7}, params, grown)
        {'momentum': {'w': tensor([0., 1.])}, 'step': 7}
    """
    _check(params, grown)
    return cast(_State, _Reset(params, grown).of(state, (), False))


class _Reset(NamedTuple):
    params: Mapping[str, Tensor]
    grown: Mapping[str, Tensor]

    def of(self, node: Any, path: Path, is_torchopts: bool) -> Any:
        container = container_of(node)
        key = next((part for part in reversed(path) if part in self.params), None)
        if container is None:
            return self._leaf(node, key, path)
        is_torchopts = is_torchopts or type(node).__module__.partition(".")[0] == "torchopt"
        owners = self._owners(node, path, is_torchopts) if key is None else None
        parts = zip(owners or container.keys, container.values, strict=True)
        return container.rebuild([self.of(part, (*path, at), is_torchopts) for at, part in parts])

    def _owners(self, row: Any, path: Path, is_torchopts: bool) -> list[str] | None:
        """Return the key of each entry, if this is a list with a tensor for each weight."""
        shapes = (
            [getattr(leaf, "shape", None) for leaf in row] if type(row) in (list, tuple) else []
        )
        orders = [sorted(self.params)] if is_torchopts else [sorted(self.params), list(self.params)]
        fitting = [order for order in orders if [self.params[key].shape for key in order] == shapes]
        for key in self.grown if fitting else ():
            is_unique = shapes.count(self.params[key].shape) == 1
            if not (is_unique or orders[0] == orders[-1]):
                raise _unknown_owner(
                    path, f"{key!r} has the shape of another, and no order is certain. "
                )
        return fitting[0] if fitting else None

    def _leaf(self, leaf: Any, key: str | None, path: Path) -> Any:
        shape = leaf.shape if isinstance(leaf, Tensor) else None
        if key is not None and key in self.grown and shape == self.grown[key].shape:
            return torch.where(
                placed_like(self.grown[key], leaf), False, leaf
            )  # It keeps any dtype.
        may_be_ones = bool(shape) and any(shape == flags.shape for flags in self.grown.values())
        if isinstance(leaf, torch.optim.Optimizer) or (key is None and may_be_ones):
            raise _unknown_owner(path)
        if shape is None:
            refuse_hidden_tensors(leaf, "prune.reset_state", path)
        return leaf


def _unknown_owner(path: Path, reason: str = "") -> ValueError:
    return ValueError(
        f"reset_state cannot tell which weight state{spell_path(path)} belongs to. {reason}Keep it "
        "under the weight's key, or for torch.optim use fr.prune.reset_optimizer."
    )
