"""Telling which arguments hold the batch, when several are as long as the batch.

An argument that all rows share, such as a table of class prototypes, can have that length by
accident. Two arguments are known to hold one batch once the module has combined them row by row.
"""

from collections.abc import Iterable

from .places import refusal


class Batches:
    """The arguments that are as long as the batch, by number, and which are known to be one."""

    def __init__(self, count: int) -> None:
        self._batch_of = list(range(count))
        self._crossings: dict[frozenset[int], str] = {}

    def of(self, arguments: Iterable[int]) -> frozenset[int]:
        """Return a number for each batch that these arguments may hold."""
        return frozenset(self._batch_of[argument] for argument in arguments)

    def note_aligned(self, arguments: frozenset[int]) -> None:
        """Note that these arguments have met row by row."""
        joined = self.of(arguments)
        self._batch_of = [min(joined) if batch in joined else batch for batch in self._batch_of]

    def note_crossed(self, arguments: frozenset[int], name: str) -> None:
        """Note that what the weight `name` gave for one row has met other rows."""
        self._crossings.setdefault(arguments, name)

    def require_one_where_crossed(self) -> None:
        """Refuse a crossing of arguments that have not met row by row, before or after it."""
        for arguments, name in self._crossings.items():
            if len(self.of(arguments)) > 1:
                raise refusal(
                    name,
                    "its results are combined with other rows of a second argument that is as long "
                    "as the batch, so one of the two arguments may be shared by all rows. If one "
                    "is, expand it to the batch. If both are batches, as for the two towers of a "
                    "contrastive model, run each in a call of its own and compare the outputs",
                )
