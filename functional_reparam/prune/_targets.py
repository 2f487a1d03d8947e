"""The tensors that carry a `Mask`, and reading their masks, weights and scores."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from .._base import torch_private as private
from .._base.dicts import Originals, Transforms
from .._base.errors import describe, listing, suggest
from .._base.globs import Patterns, as_patterns, matches
from .._base.layout import member_of
from .._base.protocol import Tensors
from .._base.tensors import has_graph, leaf_like, refuse_cut
from .._weights.chain import Chain
from .._weights.plan import Plan, bind
from ..transforms import Mask, Quantize

_Value = TypeVar("_Value")


def whole(tensor: Tensor) -> Tensor:
    """Return a plain detached tensor. A sharded one is gathered, so all ranks must ask together."""
    tensor = tensor.detach()
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def placed_like(flags: Tensor, tensor: Any) -> Tensor:
    """Return whole flags on the device of `tensor`, and sharded as it is."""
    if not hasattr(tensor, "full_tensor"):
        return flags.to(tensor.device)
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(flags, tensor.device_mesh, tensor.placements, src_data_rank=None)


def on_host(number: Tensor) -> Tensor:
    """Move counts to the CPU, since not every device has double precision."""
    return number if number.is_meta else number.cpu()


def renewed(value: Tensor, old: Tensor, caller: str, key: str) -> Tensor:
    """Return `value` as the leaf that replaces `old`.

    `torch.func` forbids setting `requires_grad`.
    """
    refuse_cut(old, f"prune.{caller}", repr(key))
    return value.detach() if private.in_torch_func() else leaf_like(value, old)


def nonzero(tensor: Tensor) -> Tensor:
    """Return a mask of any dtype as a bool one."""
    return tensor if tensor.dtype == torch.bool else tensor != 0


def narrowed(mask: Tensor, kept: Tensor) -> Tensor:
    """Return a stored mask with zeros outside `kept`. A real-valued one keeps its other values."""
    return torch.where(placed_like(kept, mask), mask.detach(), False)


def anywhere(flags: Tensor | bool) -> bool:
    """Return whether a flag is set, in any member of a `vmap` batch.

    False where values are unknown.
    """
    if isinstance(flags, Tensor):
        return private.has_values(flags) and private.any_in_batch(flags)
    return flags


@dataclass(slots=True)
class Target:
    """One tensor to prune.

    Attributes:
        name: What `transforms` calls it.
        chain: Its chain.
        keys: The keys of the last unbroken run of `Mask` links. Pruning sets the last of them.
        start: The position of that run in the chain.
        tensors: All originals.
    """

    name: str
    chain: Chain
    keys: list[str]
    start: int
    tensors: Tensors

    @property
    def key(self) -> str:
        return self.keys[-1]

    def alive(self) -> Tensor:
        """Return the entries that are not yet pruned."""
        alive = nonzero(whole(self.tensors[self.key]))
        for key in self.keys[:-1]:
            alive = alive & nonzero(whole(self.tensors[key]))
        return alive

    def as_mask(self, kept: Tensor) -> Tensor:
        """Return bool flags in the dtype of the stored mask, if that is a `Mask(real=True)`."""
        link = self.chain.links[self.start + len(self.keys) - 1].transform
        return kept.to(self.tensors[self.key].dtype) if cast(Mask, link).real else kept

    def weight(self, keeps_graph: bool = False) -> Tensor:
        """Return the derived eval-mode weight before any rounding, which would make most scores
        equal.
        """
        chain, links = self.chain, [link.transform for link in self.chain.links]
        if self.is_rounded:
            chain = chain.with_links(
                [t for t in links if not isinstance(t, Quantize)], self.tensors
            )
        tensors = {key: self.tensors[key] for key in chain.needs()}
        if keeps_graph and any(map(has_graph, tensors.values())):
            return chain.weight(tensors)
        return chain.weight({key: whole(tensor) for key, tensor in tensors.items()})

    @property
    def is_rounded(self) -> bool:
        return any(isinstance(link.transform, Quantize) for link in self.chain.links)

    def member(self) -> "Target":
        """Return this target with the shape and layout of one weight of its stack."""
        shape, layout = member_of(self.chain.shape, self.chain.layout)
        return replace(self, chain=Chain(self.chain.name, shape, layout, ()))

    def weight_where_alive(self) -> Tensor:
        """Return `weight` with anything in the pruned entries, which often needs no copy."""
        plain = all(type(link.transform) is Mask for link in self.chain.links)
        if (
            plain
            and not self.chain.upstream
            and all(self.tensors[key].dtype == torch.bool for key in self.keys)
        ):
            return whole(self.tensors[self.chain.name])
        return self.weight()


def mask_keys(chain: Chain) -> list[str]:
    """Return the keys of all `Mask` links of a chain."""
    return [link.keys["mask"] for link in chain.links if isinstance(link.transform, Mask)]


def target_of(plan: Plan, tensors: Tensors, name: str) -> Target | None:
    """Return the target for a tensor's first name, or None if it has no `Mask`."""
    links = plan.ordered[name].links if name in plan.ordered else []
    run: list[int] = []
    for position, link in enumerate(links):
        if isinstance(link.transform, Mask):
            run = [*run, position] if position - 1 in run else [position]
    if not run:
        return None
    keys = [links[position].keys["mask"] for position in run]
    if any(key in plan.nested for key in keys):  # Such a mask is derived, and cannot be set.
        return None
    return Target(plan.given[name], plan.ordered[name], keys, run[0], tensors)


class Targets:
    """The masked tensors of a model, in the module's order.

    Attributes:
        plan: The checked plan.
        tensors: All originals.
        masked: Every target, by first name.
        chosen: Those that `only` leaves.
    """

    def __init__(
        self,
        module: nn.Module,
        originals: Originals,
        transforms: Transforms,
        only: Patterns | None = None,
    ) -> None:
        self.plan, self.tensors = bind(module, originals, transforms)
        names = [*self.plan.survey.slots, *self.plan.nested]
        found = {name: target_of(self.plan, self.tensors, name) for name in names}
        self.masked = {name: target for name, target in found.items() if target is not None}
        if not self.masked:
            self._refuse_derived(self.plan.ordered)
            named = (
                f" Only {listing(self.plan.given.values())} have transforms." if transforms else ""
            )
            raise ValueError(
                f"transforms has no Mask, so there is nothing to prune.{named} Put fr.Mask() on "
                "the tensors to prune, with fr.init or fr.add_transforms."
            )
        wanted = self.masked.keys() if only is None else self._matching(only)
        self.chosen = [target for name, target in self.masked.items() if name in wanted]

    def _refuse_derived(self, names: Iterable[str]) -> None:
        """Refuse a tensor that is no target because its mask has a chain."""
        for name in names:
            keys = mask_keys(self.plan.ordered[name]) if name in self.plan.ordered else []
            if derived := [key for key in keys if key in self.plan.nested]:
                raise ValueError(
                    f"The mask {derived[-1]!r} of {self.plan.given[name]!r} is derived, since "
                    "transforms gives it a chain, and pruning sets only stored masks. Prune the "
                    "tensor whose mask it comes from, or take that chain off."
                )

    def _matching(self, only: Patterns) -> set[str]:
        aliases = self.plan.survey.aliases
        wanted: set[str] = set()
        for pattern in as_patterns(only, "only"):
            if pattern in aliases:
                self._find(pattern, "only")
            found = {slot.name for alias, slot in aliases.items() if matches(alias, [pattern])}
            found |= {key for key in self.plan.nested if matches(key, [pattern])}
            if not found & self.masked.keys():
                self._refuse_derived(sorted(found))
                names = [target.name for target in self.masked.values()]
                raise ValueError(
                    f"only={pattern!r} matches no tensor with a Mask."
                    + (suggest(pattern, names) or f" There are {listing(names)}.")
                )
            wanted |= found
        if not wanted:
            raise ValueError("only is empty, so there is nothing to prune. None means all tensors.")
        return wanted

    def _find(self, name: str, source: str) -> Target:
        for target in self.masked.values():
            if name in target.keys:
                raise ValueError(
                    f"{source} names {name!r}, which is a mask's key. Use the tensor's name, "
                    f"{target.name!r}."
                )
        first = self.plan.find(name, source)
        if first not in self.masked:
            self._refuse_derived([first])
            raise ValueError(
                f"{source} names {name!r}, which has no Mask in transforms. Leave it out, or give "
                "it fr.Mask() with fr.init or fr.add_transforms."
            )
        return self.masked[first]

    def by_name(self, given: Mapping[str, _Value], source: str) -> dict[str, _Value]:
        """Return a user's mapping, with any alias of a tie replaced by the target's name."""
        values: dict[str, _Value] = {}
        spelt: dict[str, str] = {}
        for alias, value in given.items():
            name = self._find(alias, source).name
            if name in values and values[name] is not value:
                raise ValueError(
                    f"{source} names both {spelt[name]!r} and {alias!r}, which are one tied "
                    "tensor. Keep one of the two."
                )
            values[name], spelt[name] = value, alias
        return values

    def scores(self, given: Mapping[str, Tensor], source: str, needed: list[Target]) -> Tensors:
        """Return a user's scores by target name, checked for all but their values."""
        if not isinstance(given, Mapping):
            raise TypeError(
                f"{source} must be a dict from tensor name to tensor, not {describe(given)}."
            )
        scores = self.by_name(given, source)
        missing = [target.name for target in needed if target.name not in scores]
        if missing:
            raise ValueError(
                f"{source} is missing {listing(missing)}. Score every tensor to be pruned, or "
                f"prune just the scored ones with only=list({source})."
            )
        for target in needed:
            score, label = scores[target.name], f"{source}[{target.name!r}]"
            if not isinstance(score, Tensor):
                raise TypeError(f"{label} must be a tensor, not {describe(score)}.")
            if score.shape != target.chain.shape:
                raise ValueError(
                    f"{label} has shape {tuple(score.shape)}, but the weight's shape "
                    f"{target.chain.shape} is expected. Broadcast it with expand()."
                )
            if score.is_complex():
                raise TypeError(f"{label} is complex and has no order. Pass its abs().")
        return scores


def require_own_masks(chosen: list[Target]) -> None:
    """Refuse to set a mask for several weights, each of which would choose another."""
    setters: dict[str, str] = {}
    for target in chosen:
        if target.chain.layout.batch_dims and target.key in target.chain.shared:
            raise ValueError(
                f"The weights stacked in {target.name!r} share the mask {target.key!r}, and each "
                "would set it differently. Take share= off that Mask, or leave the tensor out "
                "with only=."
            )
        other = setters.setdefault(target.key, target.name)
        if other != target.name:
            raise ValueError(
                f"{target.name!r} shares the mask {target.key!r} with {other!r}, and each would "
                "set it differently. Name one of them in only=, or in a mapping of amounts."
            )


def require_over(over: str) -> None:
    """Refuse an `over` that is neither of the two that need no layout."""
    if over not in ("tensor", "global"):
        raise ValueError(f"over must be 'tensor' or 'global', not {over!r}.")
