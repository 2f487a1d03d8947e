"""Products with a matrix in compressed rows, each by the operator that is fastest on a CPU.

torch's own autograd for sparse tensors is slower than the dense product, and `torch.func` cannot
enter it. So sparse tensors live only inside one autograd function.
"""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.weak import WeakIdKeyDictionary

from .._base.torch_private import is_plain_autograd, versions

_PATTERNS = WeakIdKeyDictionary()
# Up to so many rows, torch's sparse product is faster than `embedding_bag`.
_FEW = 32


def _places(columns: Tensor, offsets: Tensor, width: int) -> Tensor:
    """Each value's place in the flat matrix, from operators that `vmap` and compilers follow."""
    starts = offsets[1:].long()
    steps = starts.new_zeros(columns.shape[0] + 1).scatter_add(
        0, starts, torch.full_like(starts, width)
    )
    return steps[:-1].cumsum(0) + columns


def dense_of(values: Tensor, columns: Tensor, offsets: Tensor, shape: Sequence[int]) -> Tensor:
    """The whole matrix, differentiable to any order."""
    places = _places(columns, offsets, shape[1])
    return values.new_zeros(shape[0] * shape[1]).scatter(0, places, values).view(tuple(shape))


@dataclass
class _Pattern:
    """What follows from a pair of index tensors, for as long as they live unchanged."""

    columns: Tensor
    offsets: Tensor
    shape: tuple[int, int]
    stamp: Any

    def csr(self, values: Tensor) -> Tensor:
        return torch.sparse_csr_tensor(
            self.offsets, self.columns, values, self.shape, check_invariants=False
        )

    @cached_property
    def places(self) -> Tensor:
        return _places(self.columns, self.offsets, self.shape[1])

    def dense(self, values: Tensor) -> Tensor:
        return (
            values.new_zeros(self.shape).view(-1).scatter_(0, self.places, values).view(self.shape)
        )

    @cached_property
    def transposed(self) -> tuple[Tensor, Tensor, Tensor]:
        """The order of the values in the transpose, and its columns and offsets."""
        order = self.columns.argsort(stable=True)
        rows = _places(torch.zeros_like(self.columns), self.offsets, 1)[order]
        counts = self.columns.bincount(minlength=self.shape[1])
        return order.int(), rows.int(), functional.pad(counts.cumsum(0), (1, 0)).int()

    def pays(self, batch: int) -> bool:
        """Whether the sparse product beats building the matrix. For large batches: from 80% up."""
        density = len(self.columns) / (self.shape[0] * self.shape[1])
        return density * batch < 0.2 * batch + 16


def _pattern_of(
    values: Tensor, columns: Tensor, offsets: Tensor, shape: tuple[int, int]
) -> _Pattern:
    stamp = id(offsets), shape, versions([columns, offsets]), columns.data_ptr()
    pattern: _Pattern | None = _PATTERNS.get(columns)
    if pattern is None or pattern.stamp != stamp:
        # The kernels trust the indices, so they are checked once.
        with warnings.catch_warnings(action="ignore"):  # That sparse tensors are in beta.
            torch.sparse_csr_tensor(offsets, columns, values.detach(), shape, check_invariants=True)
        pattern = _PATTERNS[columns] = _Pattern(columns.detach(), offsets, shape, stamp)
    return pattern


def sparse_linear(
    input: Tensor, values: Tensor, columns: Tensor, offsets: Tensor, shape: tuple[int, int]
) -> Tensor:
    """`input @ matrix.T` for a 2-d input."""
    pattern = _pattern_of(values, columns, offsets, shape)
    return _Product.apply(input, values, columns, pattern)  # type: ignore[no-any-return, no-untyped-call]


def _bags(input: Tensor, values: Tensor, columns: Tensor, offsets: Tensor) -> Tensor:
    table = input.detach().mT.contiguous()
    sums = functional.embedding_bag(
        columns,
        table,
        offsets,
        mode="sum",
        per_sample_weights=values.detach(),
        include_last_offset=True,
    )
    return sums.mT.contiguous()


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, values: Tensor, columns: Tensor, pattern: _Pattern
    ) -> Tensor:
        ctx.save_for_backward(input, values, columns)
        ctx.pattern = pattern
        if len(input) == 1:
            return torch.mv(pattern.csr(values), input[0]).unsqueeze(0).detach()
        if len(input) <= _FEW:
            return (pattern.csr(values) @ input.mT.contiguous()).mT.contiguous().detach()
        if pattern.pays(len(input)):
            return _bags(input, values, columns, pattern.offsets)
        return functional.linear(input, pattern.dense(values))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        input, values, _ = ctx.saved_tensors  # This also checks that the columns are unchanged.
        pattern, of_input, of_values = ctx.pattern, None, None
        # A backward that is itself differentiated or batched takes the dense way.
        is_plain = not torch.is_grad_enabled() and is_plain_autograd(gradient)
        is_sparse = is_plain and pattern.pays(len(input))
        if ctx.needs_input_grad[0] and is_sparse:
            order, rows, starts = pattern.transposed
            of_input = _bags(gradient, values.index_select(0, order), rows, starts)
        elif ctx.needs_input_grad[0]:
            of_input = gradient @ pattern.dense(values)
        if ctx.needs_input_grad[1] and is_sparse:
            left, right = gradient.mT.contiguous(), input.mT.contiguous().mT
            of_values = (
                torch.sparse.sampled_addmm(pattern.csr(torch.zeros_like(values)), left, right)
                .values()
                .clone()
            )
        elif ctx.needs_input_grad[1]:
            of_values = (gradient.mT @ input).reshape(-1).index_select(0, pattern.places)
        return of_input, of_values, None, None
