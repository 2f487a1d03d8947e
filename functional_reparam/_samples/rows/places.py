"""Where the rows of the batch lie in the input of an adapted layer."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..._base import torch_private as private
from ..tracing.labels import MIXED, OWN, REAL, SHARED, reduce


class Place(NamedTuple):
    """The dimension of a layer's input that runs `rounds` times through the rows, in order.

    An input that all rows share is first repeated for each, along its first dimension if
    `repeat` is "first", or along a "new" one.
    """

    dim: int = 0
    rounds: int = 1
    repeat: str = ""

    def split(self, x: Tensor, count: int) -> Tensor:
        """Return a layer's input with a first dimension for the rows."""
        if self.repeat:
            x = x[None] if self.repeat == "new" else x
            return x.expand(count, *x.shape)
        x = x.unflatten(self.dim, (self.rounds, count, -1))
        return x.movedim(self.dim + 1, 0).flatten(self.dim + 1, self.dim + 2)

    def join(self, y: Tensor) -> Tensor:
        """Undo `split` on the layer's output."""
        y = y.unflatten(self.dim + 1, (self.rounds, -1)).movedim(0, self.dim + 1)
        return y.flatten(self.dim, self.dim + 2).contiguous()

    def labels(self, like: Tensor, count: int) -> Tensor:
        """Return the labels of a tensor whose `count` rows have this place."""
        with private.without_modes_or_transforms():
            rows = torch.arange(count, dtype=torch.int32, device=like.device) + OWN + REAL
            each = like.shape[self.dim] // count // self.rounds
            rows = rows.repeat_interleave(each).repeat(self.rounds)
            return rows.view(-1, *[1] * (like.ndim - self.dim - 1))


Places = dict[tuple[str, tuple[int, ...]], Place]  # By a weight's name and the input's shape.


def find_place(label: Tensor, leading: int, count: int) -> Place | None:
    """Return the place that labels show, among so many leading dimensions."""
    for dim in range(leading):
        line = reduce(label, [d for d in range(label.ndim) if d != dim], MIXED).flatten()
        is_constant = line == SHARED  # As a class token is. It belongs to the row around it.
        rounds = len(line[~is_constant].unique_consecutive()) // count
        if rounds and len(line) % (rounds * count) == 0:
            expected = Place(dim, rounds).labels(label, count)
            if ((line == expected.flatten()) | is_constant).all():
                return Place(dim, rounds)
    return None


class RowsRefused(RuntimeError):
    """The error for a weight that cannot follow the rows."""


def refusal(name: str, problem: str) -> RuntimeError:
    return RowsRefused(
        f"rows cannot give each row its own {name!r}: {problem}. Leave it without an adapter, or "
        "map a call for one row over the members with fr.func.vmap."
    )
