"""peft's `target_parameters`: LoRA on a bare matrix, or on each of a stack of experts."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from ..._base.layout import Layout


def layout_in_peft(layer: nn.Module, name: str, ndim: int) -> Layout:
    if ndim not in (2, 3):
        raise ValueError(
            f"peft adapts matrices and stacks of them, but {name!r} has {ndim} dimensions."
        )
    if ndim == 2:
        return Layout(0, 1)
    is_transposed = getattr(layer, "is_transposed", False)
    return Layout(2, 1, batch_dims=1) if is_transposed else Layout(1, 2, batch_dims=1)


def stems_of(names: Iterable[str]) -> dict[str, str]:
    """Return where each tensor's keys start.

    peft wraps a module once for each, the first innermost.
    """
    stems: dict[str, str] = {}
    for name in reversed(list(names)):
        path = name.rpartition(".")[0]
        stems[name] = path + ".base_layer" * sum(n.rpartition(".")[0] == path for n in stems)
    return stems


def to_file(field: str, ours: Tensor) -> Tensor:
    """Join the factors of all experts into one matrix, as the file has them."""
    if ours.ndim == 2:
        return ours
    return ours.flatten(0, 1) if field == "lora_A" else ours.permute(1, 2, 0).flatten(1)


def from_file(field: str, theirs: Tensor, shape: tuple[int, ...]) -> Tensor:
    if len(shape) == 2 or field == "lora_A":
        return theirs.reshape(shape)
    return torch.unflatten(theirs, 1, (shape[2], shape[0])).permute(2, 0, 1)
