"""Matching a module, its transforms and its originals, and saying what does not fit."""

from collections.abc import Container, Mapping
from typing import Any

from torch import Tensor, nn

from .._base.dicts import Originals, Transforms, flatten
from .._base.errors import describe, listing, suggest
from .._base.protocol import Tensors, Transform
from .._modules.layers import layout_of
from .._modules.survey import Survey
from .._modules.unsupported import refuse_managed, refuse_unsupported
from .chain import Chain, two_owners
from .foreign.adapt import adapt
from .stacking import Stack


class Plan:
    """Which keys a module needs under its transforms, and how each tensor comes from them.

    Attributes:
        survey: The module's tensors, with the plain attributes that `transforms` names.
        chains: The chain of each tensor that `transforms` names, by first name.
        given: The name that `transforms` uses for each of those.
        owners: The survey's index of the module that gives each chain its layout and mode.
        stacks: Chains that a call may derive together, if someone has looked for them.
        shapes: Every key, in order, with its shape or None for any.
    """

    def __init__(self, module: nn.Module, transforms: Transforms, stored: Container[str] = ()):
        self.survey = survey = Survey(module)
        refuse_unsupported(survey)
        if not isinstance(transforms, Mapping):
            raise TypeError(
                "transforms must be a dict from tensor name to transform, such as "
                f"{{'0.weight': fr.Mask()}}, not {describe(transforms)}."
            )
        self.chains: dict[str, Chain] = {}
        self.given: dict[str, str] = {}
        self.stacks: list[Stack] = []
        self.owners: dict[str, int] = {}
        for name, links in transforms.items():
            self._add_chain(name, links, stored)
        self.shapes: dict[str, tuple[int, ...] | None] = {}
        for name, slot in survey.slots.items():
            if name in self.chains:
                self._add_keys(self.chains[name])
            else:
                self.shapes[name] = slot.tensor.shape

    def _add_chain(self, name: str, links: Any, stored: Container[str]) -> None:
        if isinstance(name, str):
            refuse_managed(self.survey, name)
        slot = self.survey.adopt(name, "transforms")
        if slot.name in self.chains:
            raise ValueError(
                f"transforms names both {self.given[slot.name]!r} and {name!r}, which are one tied "
                "tensor. Keep one of the two, or untie them."
            )
        index, _, attribute = slot.sites[name]
        shape = tuple(slot.tensor.shape)
        layout = layout_of(self.survey.modules[index], attribute, len(shape))
        self.chains[slot.name] = Chain(slot.name, shape, layout, links_of(name, links), stored)
        self.given[slot.name], self.owners[slot.name] = name, index

    def _add_keys(self, chain: Chain) -> None:
        for key, field in chain.fields.items():
            if key in self.shapes or (key != chain.name and key in self.survey.aliases):
                raise ValueError(two_owners(key, f"a link of {chain.name!r} and another tensor"))
            self.shapes[key] = None if field.shape is None else tuple(field.shape)

    def check(self, tensors: Tensors, strict: bool = True) -> Tensors:
        """Raise unless the keys and shapes fit. Return the tensors, completed if not `strict`."""
        meta = []
        for key, tensor in tensors.items():
            if key not in self.shapes:
                raise ValueError(self._unknown(key, tensors))
            if not isinstance(tensor, Tensor):
                raise TypeError(f"originals[{key!r}] must be a tensor, not {describe(tensor)}.")
            shape = self.shapes[key]
            if shape is not None and tensor.shape != shape:
                raise ValueError(_wrong_shape(key, tuple(shape), tuple(tensor.shape)))
            if tensor.is_meta:
                meta.append(key)
        if meta and len(meta) < len(tensors):
            raise ValueError(
                f"originals has {listing(meta)} on the meta device, with no values, beside real "
                "tensors. Load or initialise what is left over."
            )
        if len(tensors) < len(self.shapes):
            return tensors | self._from_module([k for k in self.shapes if k not in tensors], strict)
        return tensors

    def _unknown(self, key: object, tensors: Tensors) -> str:
        if not isinstance(key, str):
            return f"The keys of originals are strings, not {describe(key)}."
        slot = self.survey.aliases.get(key)
        if slot is not None and slot.name != key:
            return (
                f"originals has {key!r}, which is tied to {slot.name!r}. A tied tensor has one "
                f"value, under its first name {slot.name!r}; drop the other, or untie them."
            )
        if slot is not None:
            chain = self.chains[key]
            return (
                f"originals has {key!r}, but {chain} stores {listing(chain.inputs)} in its place. "
                "Set a weight with fr.assign."
            )
        hint = suggest(key, [name for name in self.shapes if name not in tensors])
        return (
            f"originals has {key!r}, which is neither a tensor of {self.survey.title} nor owned by "
            f"one of transforms.{hint or ' Are these the transforms that it was made with?'}"
        )

    def _from_module(self, missing: list[str], strict: bool) -> Tensors:
        slots = self.survey.slots
        owned = [key for key in missing if key not in slots]
        if strict or owned:
            other_way = "" if owned else ", or strict=False to read from the module"
            raise ValueError(
                f"originals is missing {listing(missing if strict else owned)}. Pass all that "
                f"fr.init returned, as (params, buffers){other_way}."
            )
        for key in missing:
            if slots[key].tensor.is_meta:
                raise ValueError(
                    f"originals is missing {key!r}, and the module's own is on the meta device, "
                    "with no values. Add it to the originals."
                )
        return {key: slots[key].tensor.detach() for key in missing}


def _wrong_shape(key: str, expected: tuple[int, ...], found: tuple[int, ...]) -> str:
    stacked = len(found) > len(expected) and found[len(found) - len(expected) :] == expected
    hint = " To run a stack of originals, use torch.func.vmap." if stacked else ""
    return f"originals[{key!r}] has shape {found}, but {expected} is expected.{hint}"


def as_links(links: Any) -> tuple[Any, ...]:
    """One value of `transforms`, as a tuple of what the user gave."""
    return tuple(links) if isinstance(links, (tuple, list)) else (links,)


def links_of(name: str, links: Any) -> list[Transform]:
    """One value of `transforms`, adapted."""
    return [adapt(link, f"transforms[{name!r}] has") for link in as_links(links)]


def bind(
    module: nn.Module, originals: Originals, transforms: Transforms, strict: bool = True
) -> tuple[Plan, Tensors]:
    """Check the three values against each other. Return the plan and all tensors by key."""
    tensors = flatten(originals)
    plan = Plan(module, transforms, tensors)
    return plan, plan.check(tensors, strict)
