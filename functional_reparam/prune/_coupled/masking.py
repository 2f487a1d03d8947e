"""Masks that remove whole units of groups, in code that `vmap` can follow."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._base.errors import listing, suggest
from ..._base.protocol import Tensors
from ..._base.tensors import or_one
from .._amounts import Amount, checked_amount
from .._ranking import Ranking, rank
from .._targets import Target, Targets
from .groups import Group, Groups


def members_of(targets: Targets, groups: Groups) -> dict[str, Target]:
    """Return the target of each tensor of the groups, by first name."""
    missing = [name for name in groups.tensors if name not in targets.masked]
    if missing:
        raise ValueError(
            f"A unit must be masked in all tensors that it touches, but {listing(missing)} has no "
            "Mask. Start from dict.fromkeys(groups.tensors, fr.Mask())."
        )
    for name in groups.tensors:
        if targets.masked[name].chain.shape != groups._analysis.shapes[name]:
            raise ValueError(
                f"The groups are of another model, in which {name!r} has another shape."
            )
    return {name: targets.masked[name] for name in groups.tensors}


def per_unit(group: Group, values: Mapping[str, Tensor]) -> Tensor:
    """Return, for each unit, the sum of its entries in those members that `values` has."""
    total: Any = 0
    for (name, dim), units in group.members.items():
        if name in values:
            x = values[name].movedim(dim, 0)
            x = x.flatten(1).sum(1) if x.ndim > 1 else x + 0
            index = torch.tensor(units + 1, device=x.device)
            total = total + x.new_zeros(group.size + 1).index_add(0, index, x)[1:].cpu()
    return total  # type: ignore[no-any-return]


def group_masks(
    targets: Targets, groups: Groups, amount: Any, label: str, scores: Any, over: str
) -> Tensors:
    members = members_of(targets, groups)
    goals = _goals(targets, groups, amount, label)
    rankings = _rankings(targets, members, scores, goals)
    alive = {name: target.alive() for name, target in members.items()}
    squares = {name: torch.where(r.alive, r.values(), 0).square() for name, r in rankings.items()}
    ranked = {group: _unit_scores(group, squares, alive) for group in goals}
    if over == "global":
        counts = _shares(ranked, next(iter(goals.values())))
    else:
        counts = {group: goals[group].entries(group.size, repr(group.name)) for group in goals}
    for group, values in ranked.items():
        wanted = group.size - torch.as_tensor(counts[group])
        kept = ((wanted + group.step // 2) // group.step).clamp(min=1) * group.step
        kept = torch.where(
            wanted == group.size, wanted, kept.clamp(max=group.size // group.step * group.step)
        )
        place = values.argsort(stable=True).argsort()
        stays = torch.cat(
            [torch.ones(1, dtype=torch.bool), (place >= group.size - kept) | values.isposinf()]
        )
        for (name, dim), units in group.members.items():
            along = stays[torch.tensor(units + 1)].reshape(-1, *[1] * (alive[name].ndim - 1 - dim))
            alive[name] = alive[name] & along.to(alive[name].device)
    changed = {name for group in goals for name, _ in group.members}
    return {members[name].key: mask for name, mask in alive.items() if name in changed}


def _goals(targets: Targets, groups: Groups, amount: Any, label: str) -> dict[Group, Amount]:
    wanted = {target.chain.name for target in targets.chosen}
    names = [group.name for group in groups]
    if isinstance(amount, Mapping):
        for name in amount.keys() - set(names):
            raise ValueError(
                f"{label} names {name!r}, which is no group's name.{suggest(str(name), names)}"
            )
        wanted &= amount.keys()
    if wanted.isdisjoint(names):
        raise ValueError(
            f"There is no group to prune. Their names are: {listing(names) or 'none'}."
        )
    return {
        group: checked_amount(
            amount[group.name] if isinstance(amount, Mapping) else amount, label, label
        )
        for group in groups
        if group.name in wanted
    }


def _rankings(
    targets: Targets, members: dict[str, Target], scores: Any, goals: dict[Group, Amount]
) -> dict[str, Ranking]:
    """Rank the members. Scores may leave some out, as Wanda's leave out biases."""
    if scores is None:
        return {name: rank(target, None) for name, target in members.items()}
    named = targets.scores(scores, "scores", [])
    scored = {name: target for name, target in members.items() if target.name in named}
    for group in goals:
        if not any(name in scored for name, _ in group.members):
            raise ValueError(f"scores has no tensor of the group {group.name!r}.")
    given = targets.scores(scores, "scores", list(scored.values()))
    return {name: rank(target, given) for name, target in scored.items()}


def _unit_scores(group: Group, squares: Tensors, alive: Tensors) -> Tensor:
    """Return each unit's norm, as a multiple of the group's mean, to compare groups."""
    is_alive = per_unit(group, alive) > 0
    norms = per_unit(group, squares).sqrt()
    values = torch.where(is_alive, norms * is_alive.sum() / or_one(norms.sum()), -1.0)
    # A layer that has only some of the units, as one part of a concatenation does, keeps its best.
    parts = {np.isin(group._found.units, each).tobytes() for each in group._found.producers}
    for part in (torch.tensor(np.frombuffer(each, bool).copy()) for each in sorted(parts)):
        if part.any() and not part.all():
            best = torch.where(part, values, -torch.inf).argmax()
            values = torch.where(torch.arange(group.size) == best, torch.inf, values)
    return values


def _shares(ranked: dict[Group, Tensor], amount: Amount) -> dict[Group, Any]:
    """Return how many units each group loses when all compete.

    Each group's best is out of the running.
    """
    pool = [
        torch.where(v.argsort().argsort() == len(v) - 1, torch.inf, v.double())
        for v in ranked.values()
    ]
    values = torch.cat(pool)
    goes = values.argsort(stable=True).argsort() < amount.entries(len(values), "the groups")
    return {
        group: part.sum()
        for group, part in zip(ranked, goes.split([len(v) for v in pool]), strict=True)
    }
