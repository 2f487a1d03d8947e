"""Pieces of the members' gradients of one leaf. No two pieces have an entry in common.

Each adds its share of a statistic to a total. A leaf counts as a matrix of shape (rows, columns).
"""

from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor


class Tile(NamedTuple):
    """Some rows of some members, of shape (members, rows, columns)."""

    members: slice
    rows: slice
    values: Tensor

    def add_squared_norms(self, total: Tensor, factor: float = 1) -> None:
        values = self.values if factor == 1 else self.values * factor
        total[self.members] += torch.linalg.vector_norm(values, dim=(1, 2)).square().to(total)

    def add_squares(self, total: Tensor) -> None:
        if len(self.values) == 1:
            total[self.rows].addcmul_(self.values[0], self.values[0])
        else:
            total[self.rows] += self.values.square().sum(0)

    def add_dots(self, total: Tensor, directions: Tensor) -> None:
        chosen = directions[:, self.rows].flatten(1).to(self.values)
        total[self.members] += (self.values.flatten(1) @ chosen.T).to(total)


class Rows(NamedTuple):
    """Single rows of a table, of shape (n, columns), each with its member and its number."""

    members: Tensor
    rows: Tensor
    values: Tensor

    def add_squared_norms(self, total: Tensor, factor: float = 1) -> None:
        squares = (self.values * factor).square().sum(1)
        total.index_add_(0, self.members.to(total.device), squares.to(total))

    def add_squares(self, total: Tensor) -> None:
        total.index_add_(0, self.rows, self.values.square())

    def add_dots(self, total: Tensor, directions: Tensor) -> None:
        dots = [(each[self.rows].to(self.values) * self.values).sum(1) for each in directions]
        total.index_add_(0, self.members.to(total.device), torch.stack(dots, 1).to(total))


class Outer(NamedTuple):
    """For each member the outer product of two vectors, times a scale if there is one."""

    left: Tensor
    right: Tensor
    scale: Tensor | None

    def add_squared_norms(self, total: Tensor, factor: float = 1) -> None:
        left, right = self.left.square(), (self.right * factor).square()
        columns = left.sum(1, keepdim=True) if self.scale is None else left @ self.scale.square()
        total += (columns * right).sum(1).to(total)

    def add_squares(self, total: Tensor) -> None:
        squares = self.left.square().T @ self.right.square()
        total += squares if self.scale is None else squares.mul_(self.scale.square())

    def add_dots(self, total: Tensor, directions: Tensor) -> None:
        for number, direction in enumerate(directions):
            direction = direction.to(self.left)
            direction = direction if self.scale is None else direction * self.scale
            total[:, number] += ((self.left @ direction) * self.right).sum(1).to(total)


Piece: TypeAlias = Tile | Rows | Outer
