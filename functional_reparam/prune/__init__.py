"""Pruning as pure functions: scores, a pattern, a distribution and a schedule, chosen freely."""

from ._masks import masks
from ._patterns import Block, Channel, NofM

__all__ = ["Block", "Channel", "NofM", "masks"]
