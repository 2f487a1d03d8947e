"""Whole numbers of any width, in bytes with no bit to spare.

A width is split into planes of 8, 4, 2 and 1 bits. In a plane of 4, byte j of a row holds entry j
and, above it, entry j of the row's second half, so that unpacking only shifts whole slices.
"""

import torch
from torch import Tensor
from torch.nn import functional


def _planes(bits: int) -> list[int]:
    return [8] * (bits // 8) + [width for width in (4, 2, 1) if bits & width]


def packed_length(length: int, bits: int) -> int:
    return -(-length // 8) * bits


def pack_bits(codes: Tensor, bits: int) -> Tensor:
    """Pack rows of integers below `2 ** bits` into rows of bytes."""
    codes, parts = functional.pad(codes.to(torch.int32), (0, -codes.shape[-1] % 8)), []
    for width in _planes(bits):
        slices = (codes & ((1 << width) - 1)).chunk(8 // width, -1)
        parts.append(torch.stack([x << (i * width) for i, x in enumerate(slices)]).sum(0))
        codes = codes >> width
    return torch.cat(parts, -1).to(torch.uint8)


def unpack_bits(packed: Tensor, bits: int, length: int) -> Tensor:
    """Undo `pack_bits` for rows of this length."""
    if bits % 8 and torch.compiler.is_exporting():  # ONNX's exporter makes shifted bytes signed.
        packed = packed.to(torch.int32)
    planes, codes, done = _planes(bits), packed, 0
    parts = packed.split([packed_length(length, width) for width in planes], -1)
    for width, part in zip(planes, parts, strict=True):
        if width < 8:
            low, last = (1 << width) - 1, 8 - width
            middle = [(part >> shift) & low for shift in range(width, last, width)]
            part = torch.cat([part & low, *middle, part >> last], -1)
        part = part.to(torch.int32) if bits > 8 else part
        codes = codes | (part << done) if done else part
        done += width
    return codes[..., :length]


def take_bits(packed: Tensor, bits: int, places: Tensor) -> Tensor:
    """Unpack only these entries of each row."""
    eighth, codes, done = packed.shape[-1] // bits, places.new_zeros(()), 0
    for width in _planes(bits):
        length = eighth * width
        part = packed.index_select(-1, eighth * done + places % length)
        codes = codes | ((part >> places // length * width) & ((1 << width) - 1)) << done
        done += width
    return codes
