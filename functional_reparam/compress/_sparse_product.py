"""Products with a matrix in compressed rows, each by the operator that is fastest on a CPU.

torch's own autograd for sparse tensors is slower than the dense product, and `torch.func` cannot
enter it. So sparse tensors live only inside one autograd function.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from .._base.torch_kernels import in_dispatch_mode
from .._base.torch_private import (
    any_in_batch,
    assert_in_graph,
    has_values,
    is_eager_autograd,
    is_jit_tracing,
    is_plain_autograd,
)
from ._cache import remembered

_Value = TypeVar("_Value")
_AGAIN = "Load the originals as they were saved, or pack the weight again."
# Up to so many rows, torch's sparse product is faster than `embedding_bag`.
_FEW = 32

# torch says once that sparse tensors are in beta. Hiding that in a call would race with threads.
with warnings.catch_warnings(action="ignore"):
    torch.zeros(1, 1, device="cpu").to_sparse_csr()


def _places(columns: Tensor, offsets: Tensor, width: int) -> Tensor:
    """Return each value's place in the flat matrix, from operators that `vmap` and compilers
    follow.
    """
    starts = offsets[1:].long()
    steps = starts.new_zeros(columns.shape[0] + 1).scatter_add(
        0, starts, torch.full_like(starts, width)
    )
    return steps[:-1].cumsum(0) + columns


@dataclass
class Pattern:
    """The places of a sparse matrix's values.

    Attributes:
        columns: The place of each value in its row.
        offsets: Where each row starts, and where the last one ends.
        shape: The matrix's.
        keys: What errors call the columns and the offsets.
    """

    columns: Tensor
    offsets: Tensor
    shape: tuple[int, int]
    keys: tuple[str, str]

    def check(self) -> None:
        """Raise unless every value lies in the matrix. The kernels would read any memory."""
        columns, offsets, width = self.columns, self.offsets, self.shape[1]
        for key, tensor in zip(self.keys, (columns, offsets), strict=True):
            if tensor.dtype not in (torch.int32, torch.int64):
                raise ValueError(f"{key!r} must hold int32 indices, not {tensor.dtype}. {_AGAIN}")
        if offsets.shape != (self.shape[0] + 1,):
            raise ValueError(
                f"{self.keys[1]!r} must have shape {(self.shape[0] + 1,)}, not "
                f"{tuple(offsets.shape)}. {_AGAIN}"
            )
        if torch.compiler.is_exporting():  # Other runtimes have no way to raise.
            return
        # Python compares numbers faster than torch does, and one token has no time to spare.
        is_plain = is_plain_autograd(columns, offsets) and not in_dispatch_mode()
        starts: Any = offsets.tolist() if is_plain else offsets
        falls = starts != sorted(starts) if is_plain else (starts[1:] < starts[:-1]).any()
        is_uneven = falls | (starts[0] != 0) | (starts[-1] != columns.shape[0])
        _refuse(is_uneven, f"{self.keys[1]!r} must rise from 0 to the number of values.")
        if columns.shape[0]:
            low, high = map(int, columns.aminmax()) if is_plain else columns.aminmax()
            is_outside = (low < 0) | (high >= width)
            _refuse(is_outside, f"{self.keys[0]!r} must hold columns from 0 to {width - 1}.")
            if is_plain and self._is_sorted():
                return
            is_kept = is_eager_autograd() and self.columns.is_cpu
            repeats = self.kept(Pattern._has_repeats) if is_kept else self._has_repeats()
            _refuse(repeats, f"{self.keys[0]!r} must name each column of a row once.")

    def _is_sorted(self) -> bool:
        """Return whether each row's columns rise, as `pack` leaves them. Then none repeats."""
        # numpy compares ten times as fast as torch, and this runs on every call.
        columns, starts = self.columns.numpy(), self.offsets.numpy()
        rises = columns[1:] > columns[:-1]
        rises[starts[(starts > 0) & (starts < len(columns))] - 1] = True  # A new row may fall.
        return bool(rises.all())

    def _has_repeats(self) -> Tensor | bool:
        places = self.places().sort().values
        found = (places[1:] == places[:-1]).any()
        return bool(found) if is_eager_autograd() and has_values(found) else found

    def places(self) -> Tensor:
        """Return each value's place in the flat matrix."""
        return _places(self.columns, self.offsets, self.shape[1])

    def dense(self, values: Tensor, places: Tensor) -> Tensor:
        """Return the whole matrix."""
        flat = values.new_zeros(self.shape[0] * self.shape[1])
        add = flat.scatter_add_ if is_eager_autograd() else flat.scatter_add
        return add(0, places, values).view(self.shape)

    def kept(self, make: Callable[["Pattern"], _Value]) -> _Value:
        """Return what a method gives, worked out once for these indices."""
        return remembered([self.columns, self.offsets], (make, self.shape), lambda: make(self))

    def csr(self, values: Tensor) -> Tensor:
        offsets = self.offsets.to(self.columns.dtype).contiguous()
        parts = offsets, self.columns.contiguous(), values.contiguous()
        return torch.sparse_csr_tensor(*parts, self.shape, device="cpu", check_invariants=False)

    def transposed(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the order of the values in the transpose, and its columns and offsets."""
        order = self.columns.argsort(stable=True)
        rows = _places(torch.zeros_like(self.columns), self.offsets, 1)[order]
        counts = self.columns.bincount(minlength=self.shape[1])
        return order.int(), rows.int(), functional.pad(counts.cumsum(0), (1, 0)).int()

    def pays(self, batch: int) -> bool:
        """Return whether the sparse product beats building the matrix.

        For large batches: from 80% up.
        """
        density = len(self.columns) / (self.shape[0] * self.shape[1])
        return density * batch < 0.2 * batch + 16


def _refuse(is_wrong: Tensor | bool, problem: str) -> None:
    if isinstance(is_wrong, Tensor):
        if torch.compiler.is_compiling():
            return assert_in_graph(~is_wrong, f"{problem} {_AGAIN}")
        is_wrong = has_values(is_wrong) and not is_jit_tracing() and any_in_batch(is_wrong)
    if is_wrong:
        raise ValueError(f"{problem} It does not. {_AGAIN}")


def sparse_linear(input: Tensor, values: Tensor, pattern: Pattern) -> Tensor:
    """Return `input @ matrix.T` for a 2-d input and a checked pattern."""
    if torch.is_grad_enabled() and (input.requires_grad or values.requires_grad):
        return _Product.apply(input, values, pattern)  # type: ignore[no-any-return, no-untyped-call]
    return _multiplied(input, values, pattern)


def _multiplied(input: Tensor, values: Tensor, pattern: Pattern) -> Tensor:
    if len(input) == 1:
        return torch.mv(pattern.csr(values), input[0]).unsqueeze(0)
    if len(input) <= _FEW:
        return (pattern.csr(values) @ input.mT.contiguous()).mT.contiguous()
    if pattern.pays(len(input)):
        return _bags(input, values, pattern.columns, pattern.offsets)
    return functional.linear(input, pattern.dense(values, pattern.kept(Pattern.places)))


def _bags(input: Tensor, values: Tensor, columns: Tensor, offsets: Tensor) -> Tensor:
    table = input.detach().mT.contiguous()
    sums = functional.embedding_bag(
        columns,
        table,
        offsets.to(columns.dtype),
        mode="sum",
        per_sample_weights=values.detach(),
        include_last_offset=True,
    )
    return sums.mT.contiguous()


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, values: Tensor, pattern: Pattern) -> Tensor:
        ctx.save_for_backward(input, values, pattern.columns, pattern.offsets)
        ctx.pattern = pattern
        return _multiplied(input, values, pattern).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        input, values, _, _ = ctx.saved_tensors  # This refuses most writes into the indices.
        pattern, of_input, of_values = ctx.pattern, None, None
        pattern.check()
        # A backward that is itself differentiated or batched takes the dense way.
        is_plain = not torch.is_grad_enabled() and is_plain_autograd(gradient)
        is_sparse = is_plain and pattern.pays(len(input))
        if ctx.needs_input_grad[0] and is_sparse:
            order, rows, starts = pattern.kept(Pattern.transposed)
            of_input = _bags(gradient, values.index_select(0, order), rows, starts)
        elif ctx.needs_input_grad[0]:
            of_input = gradient @ pattern.dense(values, pattern.kept(Pattern.places))
        if ctx.needs_input_grad[1] and is_sparse:
            left, right = gradient.mT.contiguous(), input.mT.contiguous().mT
            of_values = (
                torch.sparse.sampled_addmm(pattern.csr(torch.zeros_like(values)), left, right)
                .values()
                .clone()
            )
        elif ctx.needs_input_grad[1]:
            of_values = (
                (gradient.mT @ input).reshape(-1).index_select(0, pattern.kept(Pattern.places))
            )
        return of_input, of_values, None
