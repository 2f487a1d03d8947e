"""The members' gradients of one leaf, built whole."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..._base.tensors import squared, widen


class Stacked:
    """Has the methods of a `Block`. It takes complex numbers, and works under any transform."""

    has_products = False

    def __init__(self, place: int, stack: Tensor) -> None:
        self.leaves, self._place, self._stack = [place], place, stack
        self.size = stack.shape[1:].numel()

    def _rows(self) -> Tensor:
        return widen(self._stack.reshape(len(self._stack), self.size))

    def squared_norms(self, factor: float) -> Tensor:
        rows = self._rows() if factor == 1 else self._rows() * factor
        return torch.linalg.vector_norm(rows, dim=1).square()  # type: ignore[no-any-return]

    def sums(self, shares: Tensor) -> dict[int, Tensor]:
        rows = self._rows()
        return {self._place: (shares.to(rows) @ rows).reshape(self._stack.shape[1:])}

    def squares(self) -> dict[int, Tensor]:
        return {self._place: squared(widen(self._stack)).sum(0)}

    def dots(self, directions: Sequence[Tensor]) -> Tensor:
        rows, own = self._rows(), directions[self._place]
        return (rows.conj() @ own.reshape(len(own), self.size).to(rows).T).real
