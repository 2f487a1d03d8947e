"""Embeddings and bags of them, with the signatures of torch's functions."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..._base import torch_private as private
from ..._base.tensors import or_one, widen
from .contract import StandIn, require


def without_gradient(x: Tensor) -> Tensor:
    """Return `x` as a padding row gives it: with its tangent, but passing no gradient back."""
    if not private.in_forward_mode() or not x.numel():
        return x.detach()
    only_row = torch.zeros((), dtype=torch.long, device=x.device)
    return functional.embedding(only_row, x.reshape(1, -1), padding_idx=0).reshape(x.shape)


def _limit_norms(input: Tensor, weight: Tensor, max_norm: float, norm_type: float) -> None:
    """Shrink the rows in use. In place, as torch does it, so that a tied output layer sees it."""
    rows = weight.detach()
    norms = torch.linalg.vector_norm(rows, norm_type, 1, keepdim=True)
    used = torch.zeros_like(norms, dtype=torch.bool).index_fill(0, input.flatten().long(), True)
    rows.mul_(torch.where(used & (norms > max_norm), max_norm / (norms + 1e-7), 1.0))


def _embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    if max_norm is not None:
        _limit_norms(input, weight, max_norm, norm_type)
    is_batched = bool(private.batch_levels(input))
    if is_batched and private.batch_levels(weight):
        # torch joins the members' tables, so a token beyond one would read the next. This raises.
        functional.embedding(input, torch.empty(len(weight), 1, device=weight.device))
    by_member = scale_grad_by_freq and is_batched  # torch would count the tokens of all members.
    by_all = scale_grad_by_freq and not by_member
    output = functional.embedding(input, weight, padding_idx, None, norm_type, by_all, sparse)
    if by_member:
        tokens = input.flatten().long()
        counts = tokens.new_zeros(len(weight)).scatter_add(0, tokens, torch.ones_like(tokens))
        fixed = without_gradient(output)
        output = fixed + (output - fixed) / counts[input.long()][..., None]
    if padding_idx is not None and is_batched and private.batch_levels(weight):
        # torch joins the members' tables, and then spares the padding row of the first alone.
        is_padding = (input == padding_idx % len(weight))[..., None]
        output = torch.where(is_padding, without_gradient(output), output)
    return output


def _embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    """Reduce bags with plain operators.

    torch's kernel has no rule for vmap and only one derivative.
    """
    if max_norm is not None:
        _limit_norms(input, weight, max_norm, norm_type)
    shares = per_sample_weights
    if sparse or scale_grad_by_freq or not input.numel():
        options = scale_grad_by_freq, mode, sparse, shares, include_last_offset, padding_idx
        return functional.embedding_bag(input, weight, offsets, None, norm_type, *options)

    tokens, places = input.flatten(), torch.arange(input.numel(), device=input.device)
    if offsets is None:
        count, bags = len(input), places // input.shape[1]
    else:
        count = len(offsets) - 1 if include_last_offset else len(offsets)
        ends = functional.pad(offsets, (0, 1), value=len(tokens))
        require(ends[0] == 0, "The first of a bag's offsets must be 0.")
        require(ends[:-1] <= ends[1:], "The offsets of bags must rise, and lie within the input.")
        bags = torch.searchsorted(offsets.long().contiguous(), places, right=True) - 1
    if padding_idx is not None:
        bags = torch.where(tokens == padding_idx % len(weight), count, bags)
    rows = widen(_embedding(tokens, weight))  # On CUDA, scatter_add sums in the dtype given.
    rows = rows if shares is None else rows * shares.reshape(-1, 1)
    return _reduce_bags(rows, bags, count + 1, mode)[:count]  # The last holds what is in no bag.


def _reduce_bags(rows: Tensor, bags: Tensor, count: int, mode: str) -> Tensor:
    """Reduce the rows of each bag. An empty bag gives zeros."""
    index, zeros = bags[:, None].expand_as(rows), rows.new_zeros(count, rows.shape[1])
    if mode == "max":
        values, beyond = rows.detach(), len(rows)
        largest = zeros.scatter_reduce(0, index, values, "amax", include_self=False)
        places = torch.arange(beyond, device=rows.device)[:, None]
        places = torch.where((values == largest[bags]) | values.isnan(), places, beyond)
        first = places.new_full(zeros.shape, beyond).scatter_reduce(0, index, places, "amin")
        return torch.cat([rows, zeros[:1]]).gather(0, first)
    total = zeros.scatter_add(0, index, rows)
    if mode == "sum":
        return total
    return (
        total / or_one(bags.new_zeros(count).scatter_add(0, bags, torch.ones_like(bags)))[:, None]
    )


REPLACEMENTS: dict[Any, StandIn] = {
    functional.embedding: StandIn(_embedding, is_checked=False),
    functional.embedding_bag: StandIn(_embedding_bag),
}
