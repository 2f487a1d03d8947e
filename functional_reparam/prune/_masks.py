"""From scores, a pattern and an amount to masks."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from .._base.dicts import Originals, Transforms
from .._base.errors import listing
from .._base.globs import Patterns
from .._base.protocol import Tensors
from . import _pools as pools
from ._amounts import Amount, Number, amounts
from ._coupled.groups import Groups
from ._coupled.masking import group_masks
from ._patterns import Block, Channel, NofM, require_pattern
from ._ranking import Ranking, by_member, count_true, rank
from ._targets import Target, Targets, anywhere, require_own_masks


def masks(
    module: nn.Module,
    originals: Originals,
    transforms: Transforms,
    sparsity: Number | Mapping[str, Number] | None = None,
    *,
    count: int | Tensor | Mapping[str, int | Tensor] | None = None,
    scores: Mapping[str, Tensor] | None = None,
    pattern: NofM | Block | Channel | Groups | None = None,
    over: Literal["tensor", "global", "output"] = "tensor",
    only: Patterns | None = None,
) -> dict[str, Tensor]:
    """Return masks that prune the lowest scores, ready for `buffers |= ...`.

    What is pruned stays pruned. Counts are exact: of equal scores the earlier entry goes first,
    in the module's order of tensors. In a chain with several `Mask` links the last one is set.

    It works under `vmap`, over originals, scores and amounts. There NaN scores are not refused,
    and rank as infinity. Sharded originals are gathered, so every rank must make the call, and
    each gets the same full masks.

    Args:
        module: The program.
        originals: Its tensors.
        transforms: Its transforms. The tensors with a `Mask` are pruned.
        sparsity: The fraction of entries that is pruned afterwards, earlier rounds included. A
            mapping gives one for each tensor that it names, and leaves the others alone.
        count: The same as a number of entries, in place of `sparsity`.
        scores: By tensor name, a real tensor of the weight's shape. Higher is kept, and signs
            count. The default is the derived weights' magnitudes, before any `Quantize`.
        pattern: None for single entries. `NofM` needs no amount. `Block` and `Channel` come as
            near to the amount as whole groups can. With what `groups` returns, amounts are of each
            group's units, and a mapping or `only` names groups.
        over: Where entries compete and the amount is met: in each `"tensor"`, in all tensors
            together (`"global"`), or among the entries that feed each `"output"`.
        only: Names or globs of the tensors to prune. None is all that have a `Mask`.

    Returns:
        The new masks by key, such as `"0.weight_mask"`. They are bool, but a `Mask(real=True)`
        gets zeros and ones in its own dtype. To keep its other values, multiply it by those.

    Examples:
        >>> model = nn.Sequential(nn.Linear(5, 4), nn.ReLU(), nn.Linear(4, 5))
        >>> transforms = dict.fromkeys(fr.select(model, "*.weight"), fr.Mask())
        >>> params, buffers = fr.init(model, transforms)
        >>> buffers |= fr.prune.masks(model, (params, buffers), transforms, 0.25, over="global")
        >>> sum(int((~mask).sum()) for mask in buffers.values())
        10
    """
    check_choices(sparsity, count, pattern, over)
    targets = Targets(module, originals, transforms, only)
    kept = kept_entries(targets, sparsity, count=count, scores=scores, pattern=pattern, over=over)
    owners = {target.key: target for target in targets.masked.values()}
    return {key: owners[key].as_mask(flags) for key, flags in kept.items()}


def kept_entries(
    targets: Targets,
    sparsity: Any,
    *,
    pattern: Any,
    over: str,
    count: Any = None,
    scores: Mapping[str, Tensor] | None = None,
    at_least: bool = False,
) -> Tensors:
    """Return what `masks` keeps, as bools. `at_least` lets what is sparser already stay so."""
    if isinstance(pattern, Groups):
        amount, label = (sparsity, "sparsity") if count is None else (count, "count")
        return group_masks(targets, pattern, amount, label, scores, over)
    goals = _goals(targets, sparsity, count, pattern)
    chosen = [target for target in targets.chosen if target.name in goals]
    require_own_masks(chosen)
    given = None if scores is None else targets.scores(scores, "scores", chosen)
    result = {}
    together = over == "global" and not isinstance(pattern, NofM)
    for pool in [chosen] if together else [[target] for target in chosen]:
        rankings = [rank(target, given) for target in pool]
        goal = replace(goals[pool[0].name], at_least=at_least)
        solve = partial(_prune, amount=goal, pattern=pattern, over=over)
        for target, mask in zip(pool, by_member(solve, pool, together, rankings), strict=True):
            result[target.key] = mask
    _warn_if_empty({target.name: result[target.key] for target in chosen})
    return result


def check_choices(sparsity: Any, count: Any, pattern: Any, over: Any) -> None:
    """Refuse arguments of `masks` that do not go together."""
    if over not in ("tensor", "global", "output"):
        raise ValueError(f"over must be 'tensor', 'global' or 'output', not {over!r}.")
    require_pattern(None if isinstance(pattern, Groups) else pattern)
    if sparsity is not None and count is not None:
        raise ValueError("sparsity and count say the same in two ways. Pass one of them.")
    if sparsity is None and count is None and not isinstance(pattern, NofM):
        raise ValueError("Say how much to prune: a sparsity from 0 to 1, or a count of entries.")
    if over == "global" and (isinstance(sparsity, Mapping) or isinstance(count, Mapping)):
        raise ValueError(
            "over='global' shares one amount among the tensors, but a mapping gives one to each. "
            "Pass one number, and choose the tensors with only=."
        )
    if over == "output" and isinstance(pattern, (Channel, Groups)):
        raise ValueError(
            "Channels cannot compete inside one output, as over='output' asks. Use over='tensor' "
            "or 'global'."
        )


def _goals(targets: Targets, sparsity: Any, count: Any, pattern: Any) -> dict[str, Amount]:
    if not isinstance(pattern, NofM):
        label = "sparsity" if count is None else "count"
        return amounts(targets, sparsity if count is None else count, label)
    fixed = 1 - pattern.n / pattern.m
    goals = amounts(targets, fixed if sparsity is None else sparsity, "sparsity")
    gaps = [torch.as_tensor(goal.value - fixed).abs() for goal in goals.values()]
    if count is not None or any(anywhere(gap > 1e-6) for gap in gaps):
        raise ValueError(
            f"{pattern} fixes the sparsity at {fixed:.6g}. Leave out sparsity and count, or "
            "choose another n and m."
        )
    return goals


def _prune(
    pool: list[Target],
    rankings: list[Ranking],
    amount: Amount,
    pattern: NofM | Block | Channel | None,
    over: str,
) -> list[Tensor]:
    if isinstance(pattern, NofM):
        return [pools.n_of_m(pool[0], rankings[0], pattern, amount.at_least)]
    if pattern is not None:
        return pools.structured(pool, rankings, amount, pattern, over)
    if over == "output":
        return [pools.per_output(pool[0], rankings[0], amount)]
    return pools.unstructured(pool, rankings, amount)


def _warn_if_empty(kept: dict[str, Tensor]) -> None:
    empty = [
        name for name, mask in kept.items() if mask.numel() and anywhere(count_true(mask) == 0)
    ]
    if empty and not torch.compiler.is_compiling():
        warnings.warn(
            f"The new masks prune every entry of {listing(empty)}, so no signal passes there. "
            "Lower the sparsity, or set one for each tensor, as fr.prune.erk does.",
            stacklevel=4,
        )
