"""Pruning as pure functions: scores, a pattern, a distribution and a schedule, chosen freely."""

from ._coupled.groups import groups
from ._coupled.shrinking import resize, shrink
from ._erk import erk
from ._fisher import fisher_scores
from ._hard_concrete import HardConcrete
from ._masks import masks
from ._patterns import Block, Channel, NofM
from ._pruner import Pruner
from ._regrow import regrow
from ._reset import reset_optimizer, reset_state
from ._schedules import cosine_schedule, polynomial_schedule
from ._scores import gradient_scores, magnitude_scores, random_scores, taylor_scores
from ._tickets import current_masks, overlap, rewind, shuffle, sparsity
from ._top_k import TopK
from ._wanda import wanda_scores

__all__ = [
    "Block",
    "Channel",
    "HardConcrete",
    "NofM",
    "Pruner",
    "TopK",
    "cosine_schedule",
    "current_masks",
    "erk",
    "fisher_scores",
    "gradient_scores",
    "groups",
    "magnitude_scores",
    "masks",
    "overlap",
    "polynomial_schedule",
    "random_scores",
    "regrow",
    "reset_optimizer",
    "reset_state",
    "resize",
    "rewind",
    "shrink",
    "shuffle",
    "sparsity",
    "taylor_scores",
    "wanda_scores",
]
