"""Labels, which say for each entry of a tensor which sample or token it belongs to.

A label is an integer, and where two meet the larger one wins. In rising order:

| label | the entry |
|---|---|
| `SHARED` | does not come from the batch |
| `POOLED` | sums up several samples or tokens |
| `UNKNOWN` | went through an operator that has no rule |
| `HINT + n` | comes from the mask of token `n` |
| `LEFT + n` | is a product of token `n`, on the left, and another, as an attention score is |
| `OWN + n` | belongs to sample or token `n` |
| `MIXED` | has one sample's values in the place of another |

`n` is at least `REAL`, except for padding. Two different `n` of one rank clash.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

SHARED, POOLED, UNKNOWN = 0, 1, 2
REAL, _RANK = 1 << 26, 27
HINT, LEFT, OWN, MIXED = (rank << _RANK for rank in (1, 2, 3, 4))


def clash(one: Tensor, other: Tensor) -> Tensor:
    """Return where two labels of one rank name different samples or tokens."""
    return (one != other) & (one >> _RANK == other >> _RANK) & (one >= HINT)


def is_padding(label: Tensor) -> Tensor:
    return (label >= HINT) & (label & REAL == 0)


def reduce(label: Tensor, dims: Iterable[int], several: int = POOLED) -> Tensor:
    """Return one label for all entries along `dims`, which keep a size of one."""
    dims = [dim for dim in dims if label.ndim and label.shape[dim] != 1]
    if not dims or not label.numel():
        return label.sum(dims, keepdim=True, dtype=label.dtype) if dims else label
    for dim in dims:
        label = label if label.stride(dim) else label.narrow(dim, 0, 1)
    top = label.amax(dims, keepdim=True)
    if torch.equal(top, label.amin(dims, keepdim=True)):
        return top
    return top.masked_fill(clash(label, top).any(dims, keepdim=True) & ~is_padding(top), several)


def compact(label: Tensor) -> Tensor:
    """Return the label without its repeats along the last dimension, which saves work."""
    if label.ndim and (not label.stride(-1) or torch.equal(label[..., 1:], label[..., :-1])):
        return label[..., :1]
    return label
