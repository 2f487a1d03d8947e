"""Noticing, while a call is traced, that it changes plain attributes.

A trace cannot rehearse. So it takes the word of an earlier eager call, or refuses.
"""

from typing import Any

from torch import Tensor, nn

from .._base import torch_private as private
from .._modules.replica.rebinding import NOT_ATTRIBUTES
from .._modules.replica.rebinding_traced import is_helper
from .._modules.survey import Survey
from .changes import assert_unchanged
from .options import is_discarded
from .settling import KNOWN_CACHES, lost_attributes_message
from .writes import mutated_names

_UNKNOWN = "and a compiled call cannot see if that is a cache unless an eager call has come first"
_DEPTH = 6


class TracedAttributes:
    """All that a replica's attributes hold before the call, by their names."""

    def __init__(self, survey: Survey, twins: list[Any]) -> None:
        self._survey, self._twins = survey, twins
        self._before = self._contents()
        # Comparing values costs time at each call, so only those that some code may write count.
        suspects = mutated_names(survey.modules[0])
        self._values = [
            (name, value, value.clone())
            for name, held in self._before.items()
            if name.rpartition(".")[2] in suspects
            for value in held
            if isinstance(value, Tensor) and not isinstance(value, nn.Parameter)
        ]

    def _contents(self) -> dict[str, list[Any]]:
        found = {}
        for path, twin in zip(self._survey.paths, self._twins, strict=True):
            for key, value in twin.__dict__.items():
                if key not in NOT_ATTRIBUTES and path + key not in self._survey.aliases:
                    found[path + key] = _flat(value, _DEPTH)
        return found

    def settle(self, discard: tuple[str, ...]) -> list[str]:
        """Raise unless all changes are known to be caches. Return those."""
        known, now = _known_caches(self._survey.modules[0]), self._contents()
        changed = [name for name in now if not _is_same(self._before.get(name, []), now[name])]
        lost = [name for name in changed if name not in known and not is_discarded(name, discard)]
        if lost:
            raise RuntimeError(lost_attributes_message(lost, _UNKNOWN))
        for name, tensor, copy in self._values:
            if name not in known and not is_discarded(name, discard):
                message = lost_attributes_message([name], _UNKNOWN)
                assert_unchanged(copy, tensor, message)
        return list(known) if changed else []


@private.constant_while_tracing
def _known_caches(module: nn.Module) -> tuple[str, ...]:
    return tuple(sorted(KNOWN_CACHES.get(module, ())))


def _flat(value: Any, depth: int) -> list[Any]:
    """Return the tensors and atoms in a value. Each container adds its length."""
    if isinstance(value, Tensor) or value is None or isinstance(value, (int, float, str)):
        return [value]
    if isinstance(value, dict):
        parts = list(value.values())
    elif isinstance(value, (list, tuple)):
        parts = list(value)
    else:
        parts = list(value.__dict__.values()) if is_helper(type(value)) else []
    return [len(parts), *[leaf for part in parts if depth for leaf in _flat(part, depth - 1)]]


def _is_same(before: list[Any], now: list[Any]) -> bool:
    """Return whether nothing has changed, but for a name in place of None, which is a setting."""
    if len(before) != len(now):
        return False
    for old, new in zip(before, now, strict=True):
        if isinstance(old, Tensor) or isinstance(new, Tensor):
            if old is not new:
                return False
        elif old != new and not (old is None and isinstance(new, str)):
            return False
    return True
