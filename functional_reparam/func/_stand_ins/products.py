"""Fused experts and distances, which have no forward mode in torch, and stacks of linear layers."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..._base import torch_private as private
from .contract import StandIn
from .style import current_style, is_transformed

_LARGE = 2**13


def by_expert(tokens: Tensor, experts: Tensor, ends: list[int]) -> Tensor:
    """Multiply the tokens up to each of `ends` by the next of `experts`."""
    spans = zip(pairwise([0, *ends]), experts.unbind(), strict=True)
    return torch.cat([tokens[start:end] @ expert for (start, end), expert in spans])


def _grouped_mm(
    tokens: Tensor, experts: Tensor, offs: Tensor | None = None, *args: Any, **kwargs: Any
) -> Tensor:
    has_extras = any(value is not None for value in (*args, *kwargs.values()))
    is_routed = offs is not None and (tokens.ndim, experts.ndim) == (2, 3)
    if offs is None and not has_extras:
        return tokens @ experts
    if offs is None or has_extras or not is_routed or not private.in_forward_mode():
        return private.GROUPED_MM(tokens, experts, offs, *args, **kwargs)
    ends = private.same_in_batch(offs)
    if ends is not None:  # The tokens after the last end belong to no expert.
        output = by_expert(tokens, experts, ends)
        return torch.cat([output, output.new_zeros(len(tokens) - len(output), output.shape[1])])
    # Each member has a routing of its own, so every expert takes all tokens.
    chosen = (torch.arange(len(tokens), device=offs.device)[:, None] >= offs).sum(1, keepdim=True)
    parts = [torch.where(chosen == i, tokens, 0) @ expert for i, expert in enumerate(experts)]
    return sum(parts[1:], start=parts[0])  # type: ignore[no-any-return]


def _cdist_is_needed(x1: Tensor, x2: Tensor, *args: Any, **kwargs: Any) -> bool:
    """Return whether a derivative may follow. Torch's has no second, and errs under `vmap`."""
    is_differentiated = private.count_derivatives((x1, x2)) > 0 and torch.is_grad_enabled()
    is_differentiated = is_differentiated or private.in_forward_mode()
    return current_style().is_repeated or (is_differentiated and is_transformed())


def _cdist(
    x1: Tensor,
    x2: Tensor,
    p: float = 2.0,
    compute_mode: str = "use_mm_for_euclid_dist_if_necessary",
) -> Tensor:
    is_large = compute_mode.endswith("necessary") and max(x1.shape[-2], x2.shape[-2]) > 25
    if p == 2 and (is_large or compute_mode == "use_mm_for_euclid_dist"):  # As torch decides.
        norms = x1.square().sum(-1)[..., :, None] + x2.square().sum(-1)[..., None, :]
        squares = norms - 2 * x1 @ x2.mT
        return torch.where(squares > 0, torch.where(squares > 0, squares, 1).sqrt(), 0)
    differences = x1[..., :, None, :] - x2[..., None, :, :]
    # As in torch, a distance of zero has the derivative zero.
    is_zero = (differences == 0).all(-1, keepdim=True)
    if not differences.shape[-1]:
        return differences.sum(-1)
    distances = torch.linalg.vector_norm(torch.where(is_zero, 1, differences), p, -1)
    return torch.where(is_zero[..., 0], 0, distances)


def _linear_is_needed(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    """Return whether the weight is a stack, and larger than the input.

    Torch's rule gives it a transposed gradient, which slows every later pass over that.
    """
    if not (private.is_batched(weight) and weight.ndim == 2 and weight.numel() >= _LARGE):
        return False
    fits = input.shape[-1:] == weight.shape[1:] and 0 < input.numel() < weight.numel()
    return fits and input.layout == torch.strided and not private.is_any_autocast_on()


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    columns = weight @ input.reshape(-1, input.shape[-1]).T
    output = columns.T.contiguous().view(*input.shape[:-1], len(weight))
    return output if bias is None else output + bias


REPLACEMENTS: dict[Any, StandIn] = {
    private.GROUPED_MM: StandIn(_grouped_mm, is_checked=False),
    functional.linear: StandIn(_linear, _linear_is_needed),
    torch.cdist: StandIn(_cdist, _cdist_is_needed),
}
