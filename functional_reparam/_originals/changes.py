"""Applying an edit to the originals, so that the leaves which remain stay the same tensors."""

from typing import Any

import torch
from torch import Tensor, nn

from .._base.dicts import Originals, Transforms, flatten, parts_of, restructure
from .._base.errors import describe, listing
from .._base.protocol import Role, Tensors
from .._base.tensors import (
    detached_copy,
    is_inexact,
    is_same,
    leaf_like,
    refuse_cut,
    refuse_differentiated,
)
from .._weights.chain import Chain
from .._weights.plan import Plan
from .._weights.reach import reproduces


class Changes:
    """Changes to the originals, applied only once all of them are known to be possible."""

    def __init__(self, plan: Plan, originals: Originals, tensors: Tensors, caller: str) -> None:
        for key, tensor in tensors.items():
            refuse_differentiated(tensor, caller, repr(key))
        self.plan, self.originals, self.tensors, self.caller = plan, originals, tensors, caller
        self.parts = [dict(part) for part in parts_of(originals)]
        self.overwritten: Tensors = {}
        self.unneeded: set[str] = set()
        # Originals made with requires_grad=False get no leaves that require it.
        self.requires_grad = not self.parts[0] or any(t.requires_grad for t in tensors.values())

    def replace(
        self, old_keys: list[str], stored: Tensors, chain: Chain, like: Tensor, frozen: bool = False
    ) -> None:
        """Swap one chain's tensors. New ones that follow the weight are made like `like`."""
        default = self.parts[0 if like.requires_grad else -1]
        home = next((part for part in self.parts if old_keys and old_keys[0] in part), default)
        for key, value in stored.items():
            old = self.tensors.get(key)
            if old is None:
                if not any(key in part for part in self.parts):
                    self._add(
                        key,
                        detached_copy(value),
                        "fixed" if frozen else chain.fields[key].role,
                        home,
                        like,
                    )
            elif not is_same(value, old):
                refuse_cut(old, self.caller, repr(key))
                if old.requires_grad and old.shape == value.shape:
                    self.overwritten[key] = detached_copy(value)
                next(p for p in self.parts if key in p)[key] = leaf_like(detached_copy(value), old)
        for key in set(old_keys) - stored.keys():  # Its value lives on in new leaves.
            if key in self.tensors:
                refuse_cut(self.tensors[key], self.caller, repr(key))
            self.unneeded.add(key)

    def forget(self, keys: list[str]) -> None:
        """Take keys out now, so that a new link may use one for a tensor of another kind."""
        self.tensors = {key: tensor for key, tensor in self.tensors.items() if key not in keys}
        for part in self.parts:
            for key in keys:
                part.pop(key, None)

    def _add(self, key: str, value: Tensor, role: Role, home: Tensors, like: Tensor) -> None:
        if role in ("fixed", "state") or not is_inexact(value):
            self.parts[-1][key] = value
        elif role == "trainable":
            self.parts[0][key] = value.requires_grad_(self.requires_grad)
        else:
            home[key] = leaf_like(value, like)

    def finish(
        self, module: nn.Module, transforms: Transforms, inplace: bool | None, fold: bool = False
    ) -> Any:
        tensors = flatten(self.parts)
        plan = Plan(
            module, transforms, tensors.keys() - self.unneeded.difference(self.plan.holders)
        )
        for part in self.parts:
            for key in self.unneeded - plan.shapes.keys():  # A shared one goes with its last owner.
                part.pop(key, None)
        tensors = plan.check(flatten(self.parts))
        if fold:
            self._require_peers_kept(plan, tensors)
        if inplace is not None and not isinstance(inplace, bool):
            raise TypeError(f"inplace must be True or False, not {describe(inplace)}.")
        if self.overwritten and inplace is None:
            raise ValueError(
                f"This changes the value of {listing(self.overwritten)}, which an optimizer may "
                "hold. Pass inplace=True to write into the same leaves, so that it keeps working, "
                "or inplace=False to get new leaves and keep the old originals as they are."
            )
        if inplace:
            self._overwrite()
        return restructure(self.originals, self.parts)

    @torch.no_grad()
    def _require_peers_kept(self, plan: Plan, tensors: Tensors) -> None:
        for name, chain in plan.chains.items():
            if chain.peers and not reproduces(
                chain.weight(tensors), self.plan.chains[name].weight(self.tensors)
            ):
                raise ValueError(
                    f"Folding would change {name!r}, whose {chain} competes with the links that "
                    "go. Remove all of them together."
                )

    def _overwrite(self) -> None:
        own = {id(slot.tensor) for slot in self.plan.survey.slots.values()}
        for key in self.overwritten:
            if id(self.tensors[key]) in own or not self.tensors[key].is_leaf:
                raise ValueError(
                    f"inplace=True cannot write {key!r}, which is the module's own tensor or not a "
                    "leaf. Pass inplace=False."
                )
        with torch.no_grad():
            for part in self.parts:
                for key in part.keys() & self.overwritten.keys():
                    part[key] = self.tensors[key].copy_(self.overwritten[key])
