"""What is worked out from stored tensors, kept for as long as their bytes stay the same.

Version counters miss writes through `.data`, through numpy and in inference mode. So each use
reads the tensors once, and compares their checksums.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn import functional

_Value = TypeVar("_Value")
_ENTRIES: WeakKeyDictionary[torch.UntypedStorage, dict[Hashable, Any]] = WeakKeyDictionary()
_FACTORS = torch.empty(1 << 15, dtype=torch.int64, device="cpu")
_FACTORS.random_(generator=torch.Generator().manual_seed(0)).bitwise_or_(1)


def remembered(tensors: Sequence[Tensor], key: Hashable, make: Callable[[], _Value]) -> _Value:
    """Return `make()`, or its earlier result for this key and these values of CPU tensors.

    The result goes when the first tensor's memory does, so it must not hold that tensor.
    """
    entries = _ENTRIES.setdefault(tensors[0].untyped_storage(), {})
    stamp = [(tensor.dtype, tensor.shape, _checksums(tensor)) for tensor in tensors]
    place = tensors[0].storage_offset(), key
    entry = entries.get(place)
    if entry is None or entry[0] != stamp:
        with torch.inference_mode(False), torch.no_grad():  # A later call may save it for backward.
            entry = entries[place] = stamp, make()
    return entry[1]


def _checksums(tensor: Tensor) -> list[int]:
    """Sum each run of 8-byte words with random odd factors."""
    flat = tensor.detach().flatten()
    if flat.stride() != (1,) or flat.storage_offset() * flat.itemsize % 2:
        flat = flat.clone(memory_format=torch.contiguous_format)
    if flat.nbytes % 8:
        flat = functional.pad(flat.view(torch.uint8), (0, -flat.nbytes % 8))
    sums = []
    for run in flat.view(torch.int16).split(4 * len(_FACTORS)) if flat.nbytes else ():
        mixed = run.clone()
        mixed[:-3].add_(run[3:])  # A product keeps little of a word's top, so that is copied down.
        words = mixed.view(torch.int64)
        sums.append(int(words.dot(_FACTORS[: len(words)])))
    return sums
