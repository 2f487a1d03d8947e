"""Products of a few rows with codes that stay packed, by torch's kernels for a CPU.

Each kernel reads a layout of its own, which is about as large as the stored codes.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from .._base import torch_kernels
from .._base.torch_private import is_plain_autograd

Kernel: TypeAlias = Callable[[Tensor], Tensor]
# For more rows, it is faster to unpack the weight once and multiply by that.
_MOST_ROWS = {torch.float32: 8, torch.float16: 8, torch.bfloat16: 16}
# So many codes are laid out at a time, so that making a layout takes little more than it keeps.
_PART = 1 << 22


class Codes(NamedTuple):
    """An (out, in) matrix of unpacked codes, with a scale and a zero for each group of `size`."""

    codes: Tensor
    scale: Tensor
    zero: Tensor
    bits: int
    size: int


def can_take(input: Tensor, inputs: int, dtype: torch.dtype) -> bool:
    """Return whether a kernel serves this input to a weight of this width and dtype."""
    return (
        input.dtype == dtype
        and input.shape[-1:] == (inputs,)
        and 0 < input.numel() <= _MOST_ROWS.get(dtype, 0) * inputs
        and is_plain_autograd(input)
        and not (torch.is_autocast_enabled("cpu") or torch_kernels.in_dispatch_mode())
    )


def pays(bits: int, size: int) -> bool:
    """Return whether there is a kernel for this grid.

    Small groups would leave it nothing to add up.
    """
    return bits <= 8 and size >= 16


def kernel_for(
    part: Callable[[slice], Codes], outputs: int, inputs: int, dtype: torch.dtype
) -> Kernel:
    """Return the linear map of a weight, of which `part` gives any rows."""
    height, parts = max(_PART // inputs // 64, 1) * 64, []
    for start in range(0, outputs, height):
        rows = part(slice(start, start + height))
        parts.append((_int4(rows) if dtype == torch.bfloat16 else None) or _bags(rows))
    if len(parts) == 1:
        return parts[0]
    return lambda input: torch.cat([kernel(input) for kernel in parts], -1)


def _int4(weight: Codes) -> Kernel | None:
    """Run the bfloat16 kernel, which rounds the scales. Return None if the sizes do not fit it."""
    outputs, inputs = weight.codes.shape
    group = math.gcd(weight.size, inputs, 256)  # A larger group repeats its scale.
    if weight.bits > 4 or group < 32 or outputs % 16:
        return None
    grid = torch.stack([weight.scale, (8 - weight.zero) * weight.scale], -1)
    grid = grid.repeat_interleave(weight.size // group, 1)[:, : inputs // group]
    grid, table = (
        grid.transpose(0, 1).bfloat16().contiguous(),
        torch_kernels.int4_table(weight.codes),
    )

    def kernel(input: Tensor) -> Tensor:
        rows = input.reshape(-1, inputs).contiguous()
        return torch_kernels.int4_linear(rows, table, group, grid).view(*input.shape[:-1], outputs)

    return kernel


def _bags(weight: Codes) -> Kernel:
    """Run the float32 kernel: a table with a row for each input, and a bag for each group."""
    (outputs, inputs), size, bits = weight.codes.shape, weight.size, 4 if weight.bits <= 4 else 8
    groups, middle = weight.scale.shape[1], round(float(weight.zero.mean()))
    table = torch_kernels.bag_table(functional.pad(weight.codes.mT, (0, outputs % 2)), bits, middle)
    scale = weight.scale.mT.clone(memory_format=torch.contiguous_format)
    is_even = bool((weight.zero == middle).all())
    shift = None if is_even else ((middle - weight.zero) * weight.scale).mT.contiguous()

    def kernel(input: Tensor) -> Tensor:
        x, lead = input.float().contiguous(), input.shape[:-1]
        sums = torch_kernels.bag_sums(table, bits, *_bounds(x.numel(), inputs, size), x.view(-1))
        sums = (sums[:, :outputs] if outputs % 2 else sums).view(*lead, groups, outputs)
        sums.mul_(scale)
        if shift is not None:
            x = functional.pad(x, (0, -inputs % size)) if inputs % size else x
            sums.addcmul_(x.view(*lead, groups, size).sum(-1, keepdim=True), shift)
        return sums.sum(-2).to(input.dtype)

    return kernel


@functools.lru_cache(256)
def _bounds(count: int, inputs: int, size: int) -> tuple[Tensor, Tensor]:
    """Return, for `count` entries in rows of `inputs`: the column of each, and where each group
    starts.
    """
    columns = torch.arange(count, dtype=torch.int32, device="cpu") % inputs
    return columns, (columns % size == 0).nonzero().flatten().int()
