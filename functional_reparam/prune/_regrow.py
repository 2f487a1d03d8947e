"""Dropping and growing connections at constant sparsity."""

from collections.abc import Mapping
from typing import Literal, cast

import torch
from torch import Tensor, nn

from .._base.dicts import OriginalsT, Transforms, replaced
from .._base.globs import Patterns
from .._base.protocol import Tensors
from ._amounts import Number, amounts
from ._radix import prune_together
from ._ranking import Ranking, count_true, rank, refuse_nan
from ._scores import uniform
from ._targets import Target, Targets, nonzero, placed_like, renewed, require_over, whole


def regrow(
    module: nn.Module,
    originals: OriginalsT,
    transforms: Transforms,
    fraction: Number | Mapping[str, Number],
    *,
    grow_scores: Mapping[str, Tensor] | None = None,
    drop_scores: Mapping[str, Tensor] | None = None,
    over: Literal["tensor", "global"] = "tensor",
    only: Patterns | None = None,
    generator: torch.Generator | None = None,
) -> tuple[OriginalsT, dict[str, Tensor]]:
    """Drop a fraction of the kept entries and grow as many, which start at zero.

    Random growth is SET (Mocanu et al. 2018), and growth by `gradient_scores` is RigL (Evci et al.
    2020). As in RigL, an entry that was just dropped competes to be grown. If it wins, it keeps its
    value and does not count as grown.

    Args:
        module: The program.
        originals: Its tensors.
        transforms: Its transforms. `Mask` must be the first link of each chain that is changed.
        fraction: The share of the kept entries to drop, or a mapping with one for each tensor.
        grow_scores: By tensor name; the highest are grown. The default is random.
        drop_scores: By tensor name; the lowest are dropped. The default is magnitude.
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
    if over == "global" and isinstance(fraction, Mapping):
        raise ValueError("over='global' takes one fraction. Choose the tensors with only=.")
    targets = Targets(module, originals, transforms, only)
    shares = amounts(targets, fraction, "fraction")
    chosen = [target for target in targets.chosen if target.name in shares]
    for target in chosen:
        if target.start:
            raise ValueError(
                f"regrow cannot start new entries of {target.name!r} at zero, because in "
                f"{target.chain} other links make the Mask's input. Put Mask first, or leave the "
                "tensor out with only=."
            )
    drop = None if drop_scores is None else targets.scores(drop_scores, "drop_scores", chosen)
    grow = None if grow_scores is None else targets.scores(grow_scores, "grow_scores", chosen)

    changed: Tensors = {}
    grown: Tensors = {}
    for pool in [chosen] if over == "global" else [[target] for target in chosen]:
        before = [rank(target, drop, "drop_scores") for target in pool]
        size = sum(ranking.alive.numel() for ranking in before)
        alive = cast(Tensor, sum(count_true(ranking.alive) for ranking in before))
        moved = (alive.double() * shares[pool[0].name].value).round().long()
        kept = prune_together(before, size - alive + moved)
        candidates = [_candidates(t, k, grow, generator) for t, k in zip(pool, kept, strict=True)]
        added = prune_together(candidates, size - moved)
        for target, old, stays, comes in zip(pool, before, kept, added, strict=True):
            new = grown[target.chain.name] = comes & ~old.alive
            changed |= _rewired(target, stays | comes, new)
    leaves = {key: renewed(x, targets.tensors[key], "regrow", key) for key, x in changed.items()}
    return replaced(originals, leaves), grown


def _candidates(
    target: Target, kept: Tensor, scores: Tensors | None, generator: torch.Generator | None
) -> Ranking:
    """The entries that may be grown. Those that an earlier `Mask` link prunes may not."""
    free = ~kept
    for key in target.keys[:-1]:
        free = free & nonzero(whole(target.tensors[key]))
    if scores is None:
        return Ranking(uniform(free, generator), free)
    ranking = Ranking(whole(scores[target.name]).to(free.device), free)
    refuse_nan(ranking, f"grow_scores[{target.name!r}]")
    return ranking


def _rewired(target: Target, kept: Tensor, grown: Tensor) -> Tensors:
    """The new weight and mask. A real-valued mask keeps its values, and is 1 where grown."""
    name, key = target.chain.name, target.key
    weight, mask = target.tensors[name].detach(), target.tensors[key].detach()
    return {
        name: torch.where(placed_like(grown, weight), 0, weight),
        key: torch.where(placed_like(grown, mask), True, mask * placed_like(kept, mask)),
    }
