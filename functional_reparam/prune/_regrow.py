"""Dropping and growing connections at constant sparsity."""

import warnings
from collections.abc import Mapping
from functools import partial
from typing import Any, Literal, cast

import torch
from torch import Tensor, nn

from .._base.dicts import OriginalsT, Transforms, replaced
from .._base.globs import Patterns
from .._base.protocol import Tensors
from .._base.rows import from_runs, require_runs, to_runs
from ._amounts import Number, amounts
from ._owners import owners_of, revealed
from ._patterns import Block, Channel, Grouping, NofM, grouping, require_pattern
from ._radix import prune_together
from ._ranking import Ranking, by_member, count_true, is_eager, rank, refuse_nan
from ._scores import uniform
from ._targets import (
    Target,
    Targets,
    anywhere,
    narrowed,
    nonzero,
    placed_like,
    renewed,
    require_over,
    require_own_masks,
    whole,
)


def regrow(
    module: nn.Module,
    originals: OriginalsT,
    transforms: Transforms,
    fraction: Number | Mapping[str, Number],
    *,
    grow_scores: Mapping[str, Tensor] | None = None,
    drop_scores: Mapping[str, Tensor] | None = None,
    pattern: NofM | Block | Channel | None = None,
    over: Literal["tensor", "global"] = "tensor",
    only: Patterns | None = None,
    generator: torch.Generator | None = None,
) -> tuple[OriginalsT, dict[str, Tensor]]:
    """Drop a fraction of the kept entries and grow as many, which start at zero.

    Random growth is SET (Mocanu et al. 2018), and growth by `gradient_scores` is RigL (Evci et al.
    2020). As in RigL, an entry that was just dropped competes to be grown. If it wins, it keeps its
    value and does not count as grown. A real-valued mask keeps its values, and is 1 where grown.

    A mask that several tensors share is moved for the one that `only` names. The new entries start
    at zero in all of them, and in those whose masks are derived from it.

    Args:
        module: The program.
        originals: Its tensors.
        transforms: Its transforms. `Mask` must be the first link of each chain that is changed.
        fraction: The share of the kept entries to drop, or a mapping with one for each tensor.
        grow_scores: By tensor name; the highest are grown. The default is random.
        drop_scores: By tensor name; the lowest are dropped. The default is magnitude.
        pattern: The pattern to keep. With `NofM`, each run grows as many entries as it dropped.
            With `Block` or `Channel`, whole groups are dropped and grown.
        over: `"tensor"` keeps each tensor's count, and `"global"` only their total.
        only: Names or globs of the tensors to change. None is all that have a `Mask`.
        generator: For random growth. None is torch's global generator.

    Returns:
        New originals in the structure given, and by key a bool tensor of the entries that were
        grown, for `reset_optimizer` or `reset_state`. The changed weights are fresh leaves.

    Examples:
        >>> layer, transforms = nn.Linear(10, 10), {"weight": fr.Mask()}
        >>> params, buffers = fr.init(layer, transforms)
        >>> buffers |= fr.prune.masks(layer, (params, buffers), transforms, 0.8)
        >>> (params, buffers), grown = fr.prune.regrow(layer, (params, buffers), transforms, 0.3)
        >>> int(buffers["weight_mask"].sum()), bool(params["weight"][grown["weight"]].any())
        (20, False)
    """
    require_over(over)
    require_pattern(pattern)
    if over == "global" and isinstance(fraction, Mapping):
        raise ValueError("over='global' takes one fraction. Choose the tensors with only=.")
    targets = Targets(module, originals, transforms, only)
    shares = amounts(targets, fraction, "fraction")
    chosen = [target for target in targets.chosen if target.name in shares]
    require_own_masks(chosen)
    owners = owners_of(targets, chosen)
    drop = None if drop_scores is None else targets.scores(drop_scores, "drop_scores", chosen)
    grow = None if grow_scores is None else targets.scores(grow_scores, "grow_scores", chosen)

    changed: Tensors = {}
    for pool in [chosen] if over == "global" else [[target] for target in chosen]:
        before = [rank(target, drop, "drop_scores") for target in pool]
        free = [_candidates(target, grow, generator) for target in pool]
        solve = partial(_moved, share=shares[pool[0].name].value, pattern=pattern)
        after = by_member(solve, pool, over == "global", before, free)
        for target, old, kept in zip(pool, before, after, strict=True):
            if pattern is None:
                _warn_if_two_of_four(target, old.alive, kept)
            mask = narrowed(targets.tensors[target.key], kept)
            changed[target.key] = torch.where(placed_like(kept & ~old.alive, mask), True, mask)
    grown = {chain.name: revealed(chain, targets.tensors, changed) for chain in owners}
    for name, new in grown.items():
        weight = targets.tensors[name].detach()
        changed[name] = torch.where(placed_like(new, weight), 0, weight)
    leaves = {key: renewed(x, targets.tensors[key], "regrow", key) for key, x in changed.items()}
    return replaced(originals, leaves), grown


def _moved(
    pool: list[Target], before: list[Ranking], free: list[Ranking], share: Number, pattern: Any
) -> list[Tensor]:
    """Return the masks after dropping and growing."""
    if isinstance(pattern, (Block, Channel)):
        cuts = [grouping(pattern, t.name, t.chain.shape, t.chain.layout) for t in pool]
        for target, cut, old, new in zip(pool, cuts, before, free, strict=True):
            if anywhere(cut.split(old.alive).any(-1) & cut.split(new.alive & ~old.alive).any(-1)):
                raise ValueError(
                    f"regrow moves whole groups of {pattern}, but {target.chain.name!r} has groups "
                    "that are pruned in part, so its count would change. Prune it with that "
                    "pattern from the start, or regrow without it."
                )
        groups = [
            [_grouped(*pair, pattern) for pair in zip(cuts, c, strict=True)] for c in (before, free)
        ]
        kept = _moved(pool, groups[0], groups[1], share, None)
        return [
            each.alive & cut.join(part[..., None].expand_as(cut.split(each.alive)))
            for each, cut, part in zip(free, cuts, kept, strict=True)
        ]
    size = sum(ranking.alive.numel() for ranking in before)
    alive = cast(Tensor, sum(count_true(ranking.alive) for ranking in before))
    moved = (alive.double() * share).round().long()
    kept = prune_together(before, size - alive + moved)
    candidates = [Ranking(r.source, r.alive & ~k) for r, k in zip(free, kept, strict=True)]
    if pattern is None:
        added = prune_together(candidates, size - moved)
    else:
        columns = zip(pool, before, kept, candidates, strict=True)
        added = [_refilled(t, old.alive & ~k, new, pattern) for t, old, k, new in columns]
    return [stays | comes for stays, comes in zip(kept, added, strict=True)]


def _grouped(cut: Grouping, ranking: Ranking, pattern: Block | Channel) -> Ranking:
    scores = cut.split(torch.where(ranking.alive, ranking.values(), 0))
    norms = torch.linalg.vector_norm(scores, pattern.norm, dim=-1)
    return Ranking(norms, cut.split(ranking.alive).any(-1))


def _refilled(target: Target, dropped: Tensor, candidates: Ranking, pattern: NofM) -> Tensor:
    """Return in each run, as many of the best candidates as it has dropped."""
    shape, layout = target.chain.shape, target.chain.layout
    require_runs(target.name, shape, layout, pattern.m, repr(pattern))
    scores, free, lost = (
        to_runs(x, layout, pattern.m) for x in (candidates.values(), candidates.alive, dropped)
    )
    by_score = scores.argsort(dim=-1, descending=True, stable=True)
    is_free = free.gather(-1, by_score)
    comes = is_free & (is_free.cumsum(-1) <= lost.sum(-1, keepdim=True))
    return from_runs(comes.gather(-1, by_score.argsort(dim=-1)), shape, layout)


def _warn_if_two_of_four(target: Target, before: Tensor, after: Tensor) -> None:
    shape, layout = target.chain.shape, target.chain.layout
    # Among so many runs, the pattern is no accident.
    if not (layout.known and is_eager(before) and before.numel() >= 64) or layout.groups > 1:
        return
    if shape[layout.in_dim] % 4 == 0:
        was, stays = ((to_runs(x, layout, 4).sum(-1) == 2).all() for x in (before, after))
        if was and not stays:
            warnings.warn(
                f"regrow has broken the 2:4 pattern of {target.name!r}. To keep it, pass "
                "pattern=fr.prune.NofM(2, 4).",
                stacklevel=3,
            )


def _candidates(
    target: Target, scores: Tensors | None, generator: torch.Generator | None
) -> Ranking:
    """Return the entries that may be grown. Those that an earlier `Mask` link prunes may not."""
    free = torch.ones_like(target.alive())
    for key in target.keys[:-1]:
        free = free & nonzero(whole(target.tensors[key]))
    if scores is None:
        return Ranking(uniform(free, generator), free)
    ranking = Ranking(whole(scores[target.name]).to(free.device), free)
    refuse_nan(Ranking(ranking.source, free & ~target.alive()), f"grow_scores[{target.name!r}]")
    return ranking
