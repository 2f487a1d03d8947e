"""A weight seen by output and input, whatever layer it belongs to."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .._layout import Layout


def known_layout(name: str, shape: tuple[int, ...], layout: Layout, purpose: str) -> Layout:
    """The layout, if it is more than a guess."""
    if len(shape) < 2:
        raise ValueError(
            f"{purpose} needs an output and an input dimension, but {name!r} has shape {shape}. "
            "Leave this tensor out."
        )
    if not layout.known:
        raise ValueError(
            f"{purpose} needs to know which dimensions of {name!r}, of shape {shape}, are its "
            "layer's output and input, and the layer is not recognised. State it in the "
            "transform, as in fr.Mask(layout=fr.Layout(out_dim=0, in_dim=1))."
        )
    return layout


def arrange(x: Tensor, layout: Layout) -> Tensor:
    """View as (groups, a group's outputs, *other dimensions, a group's inputs)."""
    grouped = torch.unflatten(x, 0, (layout.groups, x.shape[0] // layout.groups))
    return grouped.movedim((layout.out_dim + 1, layout.in_dim + 1), (1, -1))


def restore(x: Tensor, layout: Layout) -> Tensor:
    """Undo `arrange`."""
    return x.movedim((1, -1), (layout.out_dim + 1, layout.in_dim + 1)).flatten(0, 1).contiguous()


def fan_in(shape: tuple[int, ...], layout: Layout) -> int:
    """The number of entries that feed one output."""
    entries = math.prod([size for dim, size in enumerate(shape) if dim != layout.out_dim])
    return entries if layout.out_dim == 0 else entries // layout.groups


def to_rows(x: Tensor, layout: Layout, length: int | None = None) -> Tensor:
    """A matrix with a row for each output, or for each run of `length` consecutive inputs."""
    length = fan_in(tuple(x.shape), layout) if length is None else length
    return arrange(x, layout).reshape(x.numel() // max(length, 1), length)


def from_rows(rows: Tensor, shape: Sequence[int], layout: Layout) -> Tensor:
    """Undo `to_rows` for a tensor of this shape."""
    sizes = [shape[0] // layout.groups, *shape[1:]]
    others = [size for dim, size in enumerate(sizes) if dim not in (layout.out_dim, layout.in_dim)]
    arranged = rows.reshape(layout.groups, sizes[layout.out_dim], *others, sizes[layout.in_dim])
    return restore(arranged, layout)


def require_runs(name: str, shape: tuple[int, ...], layout: Layout, run: int, purpose: str) -> None:
    """Refuse a weight whose inputs do not fall into whole runs."""
    known_layout(name, shape, layout, purpose)
    inputs = shape[layout.in_dim] // (layout.groups if layout.in_dim == 0 else 1)
    if inputs % run:
        raise ValueError(
            f"{purpose} needs a multiple of {run} inputs, but {name!r}, of shape {shape}, has "
            f"{inputs}{' a group' if layout.groups > 1 else ''}. Leave this tensor out."
        )
