"""Whether two Python values hold the same data."""

from typing import Any

import numpy
import torch
from torch import Tensor

from .._base import torch_private as private
from .._base.objects import ATOMS, contents, kind_of
from .._base.tensors import differs, is_inexact, unequal

_DEPTH = 12
# Two runs may differ by this many roundings of a tensor's largest entry, as on a GPU.
_ROUNDINGS, _MOST = 256, 0.02


def is_alike(one: Any, other: Any, up_to_rounding: bool = False, depth: int = _DEPTH) -> bool:
    """Compare containers, helpers, tensors and numbers. Of all else only the class counts."""
    if one is other or not depth:
        return True
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        return private.run_without_function_modes(_is_close, one, other, up_to_rounding)
    if type(one) is not type(other):
        return False
    if type(one) in ATOMS or isinstance(one, numpy.generic):
        return bool(one == other or (one != one and other != other))
    kind = kind_of(type(one))
    if kind == "array":
        return bool(one.shape == other.shape and one.tobytes() == other.tobytes())
    if kind not in ("container", "tuple", "helper"):
        return True
    if isinstance(one, (set, frozenset)):
        return len(one) == len(other)
    these, those = contents(one), contents(other)
    pairs = zip(these, those, strict=False)
    return len(these) == len(those) and all(is_alike(*p, up_to_rounding, depth - 1) for p in pairs)


def _is_close(one: Tensor, other: Tensor, up_to_rounding: bool) -> bool:
    if (one.shape, one.dtype, one.device) != (other.shape, other.dtype, other.device):
        return False
    if not (one.numel() and private.has_values(one) and private.has_values(other)):
        return True
    if not (up_to_rounding and is_inexact(one) and one.layout == torch.strided):
        return not differs(one.detach(), other.detach())
    one, other = one.detach(), other.detach()
    share = min(_ROUNDINGS * torch.finfo(one.dtype).eps, _MOST)
    is_near = (one - other).abs() <= share * one.abs().nan_to_num(0, 0, 0).max()
    return not (unequal(one, other) & ~is_near).any()
