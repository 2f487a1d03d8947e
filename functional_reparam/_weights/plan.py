"""Matching a module to its transforms: which chains there are, and which keys they need."""

from collections.abc import Container, Mapping
from typing import Any

from torch import nn

from .._base.dicts import Originals, Transforms, flatten
from .._base.errors import describe, suggest
from .._base.layout import ASSUMED, Layout
from .._base.protocol import Peer, Tensors, Transform, traits_of
from .._modules.layers import layout_of
from .._modules.survey import Memoized, Site, Survey
from .._modules.unsupported import refuse_managed, refuse_unsupported
from .chain import Chain, stated_layout
from .checking import check_originals
from .foreign.adapt import adapt
from .foreign.ties import tie_parameters
from .keys import two_owners
from .stacking import Stack


class Plan(Memoized):
    """Which keys a module needs under its transforms, and how each tensor comes from them.

    Attributes:
        survey: The module's tensors, with the plain attributes that `transforms` names.
        chains: The chain of each of those that `transforms` names, by first name.
        nested: The chain of each owned tensor that it names, by key.
        ordered: Both kinds by name, each after those whose results it needs.
        given: The name that `transforms` uses for each chain.
        owners: The survey's index of the module that gives each chain its layout and mode.
        holders: For each key that `share=` names, its owners in the module's order.
        stacks: Chains that a call may derive together, if someone has looked for them.
        shapes: Every key, in order, with its shape or None for any.
    """

    def __init__(self, module: nn.Module, transforms: Transforms, stored: Container[str] = ()):
        self.survey = survey = Survey(module, _untied_names(transforms))
        self.facts = {}
        refuse_unsupported(survey)
        if not isinstance(transforms, Mapping):
            raise TypeError(
                "transforms must be a dict from tensor name to transform, such as "
                f"{{'0.weight': fr.Mask()}}, not {describe(transforms)}."
            )
        self.chains: dict[str, Chain] = {}
        self.nested: dict[str, Chain] = {}
        self.ordered: dict[str, Chain] = {}
        self.given: dict[str, str] = {}
        self.owners: dict[str, int] = {}
        self.holders: dict[str, list[Chain]] = {}
        self.stacks: list[Stack] = []
        self.shapes: dict[str, tuple[int, ...] | None] = {}
        _refuse_untying_a_layer(survey)
        others = [name for name in transforms if not self._claim(name)]
        self._add_chains(transforms, stored)
        self._add_nested(others, transforms, stored)
        every = self.chains | self.nested
        for chain in self._in_module_order():
            self._connect(chain, every, [])
        self._add_keys()

    def _claim(self, name: str) -> bool:
        """Note a name of `transforms`, if it is one of the module's tensors."""
        if isinstance(name, str):
            refuse_managed(self.survey, name)
            if not self.survey.has(name):
                return False
        slot = self.survey.adopt(name, "transforms")
        if slot.name in self.given:
            raise ValueError(
                f"transforms names both {self.given[slot.name]!r} and {name!r}, which are one tied "
                "tensor. Keep one of the two, or untie them."
            )
        self.given[slot.name], self.owners[slot.name] = name, slot.sites[name][0]
        return True

    def _add_chains(self, transforms: Transforms, stored: Container[str]) -> None:
        slots, given = self.survey.slots, self.given
        links = {
            name: links_of(given[name], transforms[given[name]]) for name in slots if name in given
        }
        tie_parameters(links, stored)
        places: dict[str, tuple[tuple[int, ...], Layout]] = {}
        peers: list[Peer] = []
        for name in links:
            index, _, attribute = slots[name].sites[given[name]]
            shape = tuple(slots[name].tensor.shape)
            layout = layout_of(self.survey.modules[index], attribute, len(shape))
            places[name] = shape, layout
            for link in links[name]:
                if traits_of(link).peers:
                    layout = stated_layout(name, shape, links[name]) or layout
                    peers.append(Peer(name, shape, layout, link))
        for name in given:
            seen = peers if any([traits_of(link).peers for link in links[name]]) else ()
            sources = self._sources(links[name])
            self.chains[name] = Chain(name, *places[name], links[name], stored, sources, seen)

    def _sources(self, links: list[Transform]) -> list[str]:
        """Return the first names of the tensors that these links start from."""
        aliases, named = self.survey.aliases, [s for link in links for s in traits_of(link).sources]
        return [aliases[name].name if name in aliases else name for name in named]

    def _add_nested(self, keys: list[str], transforms: Transforms, stored: Container[str]) -> None:
        """Give owned tensors their chains, whose own tensors may have chains in turn."""
        while keys:
            owners = {
                k: c for c in self._in_module_order()[::-1] for k in c.declared if k != c.name
            }
            key = next((key for key in keys if key in owners), None)
            if key is None:
                self.survey.find(keys[0], "transforms", list(owners))
                return
            keys.remove(key)
            owner = owners[key]
            field = owner.declared[key]
            if field.shape is None or field.role == "state":
                kind = "running state" if field.role == "state" else "of no declared shape"
                raise ValueError(
                    f"transforms names {key!r}, which {owner.name!r} owns. It is {kind}, and so "
                    "cannot have a chain."
                )
            shape = tuple(field.shape)
            count = 0 if key in owner.shared else owner.layout.batch_dims
            layout = (
                Layout(count, count + 1, batch_dims=count) if len(shape) == count + 2 else ASSUMED
            )
            layout = owner.layout if shape == owner.shape else layout
            self.given[key], self.owners[key] = key, self.owners[owner.name]
            links = links_of(key, transforms[key])
            self.nested[key] = Chain(key, shape, layout, links, stored, self._sources(links))

    def _in_module_order(self) -> list[Chain]:
        chains = [self.chains[name] for name in self.survey.slots if name in self.chains]
        return chains + list(self.nested.values())

    def _connect(self, chain: Chain, every: dict[str, Chain], path: list[str]) -> None:
        if chain.name in path:
            cycle = [*path[path.index(chain.name) :], chain.name]
            raise ValueError(
                "The transforms form a cycle, in which each tensor needs the next: "
                f"{' -> '.join(map(repr, cycle))}. Store one of them."
            )
        if chain.name not in self.ordered:
            owned = [key for key in chain.reads if key in self.nested and key != chain.name]
            needed = [key for key in chain.sources if key in every] + owned
            for key in needed:
                self._connect(every[key], every, [*path, chain.name])
            if needed:
                chain.connect({key: every[key] for key in needed})
            self.ordered[chain.name] = chain

    def _add_keys(self) -> None:
        claimed: dict[str, Chain] = {}
        for chain in self._in_module_order():
            for key in chain.declared:
                if key != chain.name:
                    self._claim_key(key, chain, claimed)
        for chain in self.ordered.values():
            for key in chain.sources:
                if key not in self.survey.slots and key not in claimed:
                    raise ValueError(
                        f"The chain of {self.given[chain.name]!r} starts from {key!r}, which is "
                        f"neither a tensor of {self.survey.title} nor owned by a transform."
                        + suggest(key, [*self.survey.aliases, *claimed])
                    )
        for name, slot in self.survey.slots.items():
            if name not in self.chains:
                self.shapes[name] = slot.tensor.shape
                continue
            for key, field in self.chains[name].fields.items():
                self.shapes[key] = None if field.shape is None else tuple(field.shape)

    def _claim_key(self, key: str, chain: Chain, claimed: dict[str, Chain]) -> None:
        first = claimed.setdefault(key, chain)
        if key in chain.shared:
            self.holders.setdefault(key, []).append(chain)
        if key in self.survey.aliases:
            raise ValueError(two_owners(key, f"a link of {chain.name!r} and another tensor"))
        if first is chain:
            return
        if key not in chain.shared or key not in first.shared:
            raise ValueError(two_owners(key, f"links of {first.name!r} and {chain.name!r}"))
        shapes = [c.declared[key].shape for c in (first, chain)]
        shapes = [None if shape is None else tuple(shape) for shape in shapes]
        if shapes[0] != shapes[1]:
            raise ValueError(
                f"{first.name!r} and {chain.name!r} share {key!r}, but one needs it with shape "
                f"{shapes[0]} and the other with {shapes[1]}. Give them different keys."
            )

    def find(self, name: str, source: str) -> str:
        """Return the first name of one of the module's tensors, or an owned one with a chain."""
        return (
            name if name in self.nested else self.survey.find(name, source, list(self.nested)).name
        )

    def pinned(self) -> set[str]:
        """Return the keys that several chains own, and that none of them may change alone."""
        return {key for key, owners in self.holders.items() if len(owners) > 1}

    def check(self, tensors: Tensors, strict: bool = True) -> Tensors:
        """Raise unless the keys and shapes fit. Return the tensors, completed if not `strict`."""
        return check_originals(self.survey, self.ordered, self.shapes, tensors, strict)


def _untied_names(transforms: Transforms) -> list[str]:
    if not isinstance(transforms, Mapping):
        return []
    firsts = [(name, link) for name in transforms for link in as_links(transforms[name])[:1]]
    return [name for name, link in firsts if isinstance(link, Transform) and traits_of(link).unties]


def _refuse_untying_a_layer(survey: Survey) -> None:
    owners: dict[Site, str] = {}
    for name, slot in survey.aliases.items() if survey.has_adopted else ():
        other = owners.setdefault(slot.sites[name], slot.name)
        if other != slot.name:
            raise ValueError(
                f"{other!r} and {slot.name!r} are the tensor of one layer that is used twice, "
                "which cannot be untied. Give the module a copy of that layer."
            )


def as_links(links: Any) -> tuple[Any, ...]:
    """Return one value of `transforms`, as a tuple of what the user gave."""
    return tuple(links) if isinstance(links, (tuple, list)) else (links,)


def links_of(name: str, links: Any) -> list[Transform]:
    """Return one value of `transforms`, adapted."""
    return [adapt(link, f"transforms[{name!r}] has") for link in as_links(links)]


def bind(
    module: nn.Module, originals: Originals, transforms: Transforms, strict: bool = True
) -> tuple[Plan, Tensors]:
    """Check the three values against each other. Return the plan and all tensors by key."""
    tensors = flatten(originals)
    plan = Plan(module, transforms, tensors)
    return plan, plan.check(tensors, strict)
