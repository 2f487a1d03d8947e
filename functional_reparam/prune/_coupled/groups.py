"""The groups of a model: which of its channels can be removed, and what each one touches."""

import math
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import nn

from ..._base.errors import describe, listing, suggest
from ..._base.globs import Patterns, as_patterns, matches
from ..._base.torch_private import PARAMETERS
from ..._modules.survey import Survey
from ..._modules.unsupported import PART, refuse_unsupported
from .analysis import Analysis, Candidate, analyse
from .comparing import require_equal
from .cutting import cut, zeroed
from .fitting import Fitter, Misfit
from .labels import Array

_AS_WIDE_AS_ITS_INPUT = (
    "an nn.MultiheadAttention is as wide as its input and output, so its heads go only with those "
    "channels"
)


@dataclass(frozen=True, eq=False)
class Group:
    """Units, such as channels or heads, each of which can be removed alone.

    Attributes:
        name: The first tensor that produces them.
        size: The number of units.
        members: For each parameter and dimension, the unit at each index, or -1.
        step: The number of units kept is a multiple of this.
        is_exact: False if a LayerNorm runs across them.
    """

    name: str
    size: int
    members: dict[tuple[str, int], Array] = field(repr=False)
    step: int
    is_exact: bool
    _found: Candidate = field(repr=False)


class Groups:
    """What `groups` returns: a sequence of `Group`, and a `pattern=`. Print it.

    Attributes:
        tensors: The parameters that need a `Mask`, in the module's order.
        frozen: For the first tensor that produces channels which cannot be cut, the reason.
    """

    def __init__(self, analysis: Analysis, found: list[Group], frozen: dict[str, str]) -> None:
        self._analysis, self._groups, self.frozen = analysis, found, frozen
        members = {name for group in found for name, _ in group.members}
        self.tensors = [name for name in analysis.stored if name in members]

    def __iter__(self) -> Iterator[Group]:
        return iter(self._groups)

    def __len__(self) -> int:
        return len(self._groups)

    def __getitem__(self, index: int) -> Group:
        return self._groups[index]

    def __repr__(self) -> str:
        lines = [f"{len(self)} groups over {len(self.tensors)} tensors"]
        for group in self:
            members = [f"{name}[{dim}]" for name, dim in group.members]
            lines += [f"{group.name}: {group.size} units{'' if group.is_exact else ', inexact'}"]
            lines += [f"    {line}" for line in textwrap.wrap(" ".join(members), 96)]
        by_reason: dict[str, list[str]] = {}
        for name, reason in self.frozen.items():
            by_reason.setdefault(reason, []).append(name)
        lines += [f"frozen: {listing(names, 3)}: {reason}" for reason, names in by_reason.items()]
        return "\n".join(lines)


def groups(
    module: nn.Module,
    example: Any,
    multiple_of: int = 1,
    exact: bool = True,
    exclude: Patterns = (),
) -> Groups:
    """Find the channels and heads that can be removed, by tracing a copy of the module.

    Pass the result to `masks` as its `pattern=`, and then to `shrink`. Each group has been cut
    once on trial, and compared with the masked model in both modes. What cannot be cut is frozen.
    If the example fails in training mode, eval mode alone is used, with a warning.

    Args:
        module: The program, with real tensors. It is not changed.
        example: A small batch: a tensor, a tuple of arguments or a mapping of keywords.
        multiple_of: The widths that are kept are multiples of this.
        exact: False also cuts across a LayerNorm. The smaller model then differs from the masked
            one, and needs training.
        exclude: Globs of tensors that keep their shapes.

    Examples:
        >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
        >>> fr.prune.groups(model, torch.ones(1, 4))
        1 groups over 3 tensors
        0.weight: 8 units
            0.weight[0] 0.bias[0] 2.weight[1]
        frozen: '2.weight': they are the model's output
    """
    if type(multiple_of) is not int or multiple_of < 1:
        raise ValueError(f"multiple_of must be a whole number of at least 1, not {multiple_of!r}.")
    if not isinstance(exact, bool):
        raise TypeError(f"exact must be True or False, not {describe(exact)}.")
    survey = plain_survey(module)
    analysis = analyse(module, example, exact, _excluded(survey, exclude))
    found = []
    for candidate in [each for each in analysis.candidates if not each.reason]:
        multiple = math.lcm(multiple_of, candidate.multiple_of)
        group = _group(survey, analysis, candidate, multiple)
        if group.size > group.step:
            found.append(group)
        else:
            candidate.reason = f"no smaller width is a multiple of {multiple}"
    hopeless: set[Any] = set()
    for is_exact in (True, False):
        _rehearse(module, analysis, [g for g in found if g.is_exact == is_exact], hopeless)
    frozen = {}
    for each in [each for each in analysis.candidates if each.reason]:
        frozen[each.name] = each.reason
        frozen |= dict.fromkeys(each.attentions, f"{_AS_WIDE_AS_ITS_INPUT}, and {each.reason}")
    return Groups(analysis, [group for group in found if not group._found.reason], frozen)


def plain_survey(module: nn.Module) -> Survey:
    """Return the survey of a module that can be traced."""
    survey = Survey(module)
    refuse_unsupported(survey)
    if PART in vars(module) or any(slot.tensor.is_meta for slot in survey.slots.values()):
        raise ValueError(
            "Tracing needs the plain module with its values, not a skeleton or a result of "
            "fr.as_module. fr.materialize gives one."
        )
    return survey


def _excluded(survey: Survey, exclude: Patterns) -> list[str]:
    names = []
    for pattern in as_patterns(exclude, "exclude"):
        found = [
            slot.name
            for alias, slot in survey.aliases.items()
            if matches(alias, [pattern, f"{pattern}.*"])
        ]
        if not found:
            raise ValueError(
                f"exclude={pattern!r} matches no tensor of {survey.title}."
                + suggest(pattern, survey.aliases)
            )
        names += found
    return names


def _group(survey: Survey, analysis: Analysis, found: Candidate, multiple_of: int) -> Group:
    unit_of = np.full(analysis.count, -1)
    unit_of[found.units] = np.arange(len(found.units))
    members = {
        (name, dim): unit_of[classes]
        for name, own in analysis.stored.items()
        for dim, classes in own.items()
        if survey.slots[name].kind == PARAMETERS and (unit_of[classes] >= 0).any()
    }
    widths = [
        int(n) for units in members.values() for n in np.unique(np.bincount(units[units >= 0]))
    ]
    step = multiple_of // math.gcd(multiple_of, *widths)
    return Group(found.name, len(found.units), members, step, found.is_exact, found)


def _rehearse(
    module: nn.Module, analysis: Analysis, tried: list[Group], hopeless: set[Any]
) -> None:
    """Cut these groups on trial, and halve the list until those that fail stand alone."""
    if not tried:
        return
    removed = np.zeros(analysis.count, bool)
    for group in tried:
        # Every third unit, so that neither the first ones nor a half go: both hide mistakes.
        order = np.argsort((np.arange(group.size) + 2) % 3, kind="stable")
        kept = max((group.size - max(group.size // 3, 1)) // group.step, 1) * group.step
        removed[group._found.units[order[: group.size - kept]]] = True
    try:
        fitter = Fitter(cut(module, analysis, removed), analysis, removed)
        fitter.fit(hopeless)
        if tried[0].is_exact:
            require_equal(fitter.outputs, zeroed(module, analysis, removed), analysis)
    except Misfit as misfit:
        if len(tried) == 1:
            tried[0]._found.reason = str(misfit)
            return
        for half in (tried[: len(tried) // 2], tried[len(tried) // 2 :]):
            _rehearse(module, analysis, half, hopeless)
