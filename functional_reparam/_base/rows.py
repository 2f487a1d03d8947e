"""A weight as a matrix with a row for each output of its layer, whatever the layer.

In a grouped convolution each group has its own rows. For a row for each input, pass
`transposed(layout)`.
"""

import dataclasses
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .layout import Layout


def transposed(layout: Layout) -> Layout:
    """Return the layout in which inputs and outputs have changed places."""
    return dataclasses.replace(layout, out_dim=layout.in_dim, in_dim=layout.out_dim)


def rows_shape(shape: Sequence[int], layout: Layout) -> tuple[int, int]:
    """Return the number of outputs, and of the entries that feed each."""
    groups = layout.groups if layout.out_dim else 1  # Only dimension 0 holds all groups.
    others = math.prod([size for dim, size in enumerate(shape) if dim != layout.out_dim])
    return shape[layout.out_dim] * groups, others // groups


def to_rows(x: Tensor, layout: Layout) -> Tensor:
    """Return a row for each output, with its entries in the order in which they are stored."""
    if x.ndim == 2 and layout.groups == 1:
        return x.mT if layout.out_dim else x
    grouped = torch.unflatten(x, 0, (layout.groups, x.shape[0] // layout.groups))
    return grouped.movedim(layout.out_dim + 1, 1).reshape(rows_shape(x.shape, layout))


def from_rows(rows: Tensor, shape: Sequence[int], layout: Layout) -> Tensor:
    """Undo `to_rows` for a tensor of this shape."""
    if len(shape) == 2 and layout.groups == 1:
        return rows.mT if layout.out_dim else rows
    sizes = [shape[0] // layout.groups, *shape[1:]]
    outputs = sizes.pop(layout.out_dim)
    return rows.reshape(layout.groups, outputs, *sizes).movedim(1, layout.out_dim + 1).flatten(0, 1)


def to_runs(x: Tensor, layout: Layout, length: int) -> Tensor:
    """Return a row for each run of `length` consecutive inputs, at one position of a kernel."""
    rows = to_rows(x, layout).reshape(_around_inputs(x.shape, layout))
    return rows.mT.reshape(x.numel() // max(length, 1), length)


def from_runs(runs: Tensor, shape: Sequence[int], layout: Layout) -> Tensor:
    """Undo `to_runs` for a tensor of this shape."""
    before, inputs, after = _around_inputs(shape, layout)
    rows = runs.reshape(before, after, inputs).mT.reshape(rows_shape(shape, layout))
    return from_rows(rows, shape, layout).contiguous()


def _around_inputs(shape: Sequence[int], layout: Layout) -> tuple[int, int, int]:
    """Return the entries of `to_rows` as (what comes before the inputs, the inputs, what comes
    after).
    """
    sizes = [shape[0] // layout.groups, *shape[1:]]
    earlier = [size for dim, size in enumerate(sizes[: layout.in_dim]) if dim != layout.out_dim]
    later = [
        size for dim, size in enumerate(sizes) if dim > layout.in_dim and dim != layout.out_dim
    ]
    return rows_shape(shape, layout)[0] * math.prod(earlier), sizes[layout.in_dim], math.prod(later)


def known_layout(name: str, shape: tuple[int, ...], layout: Layout, purpose: str) -> Layout:
    """Return the layout, if it is more than a guess."""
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


def require_runs(name: str, shape: tuple[int, ...], layout: Layout, run: int, purpose: str) -> None:
    """Refuse a weight whose inputs do not fall into whole runs."""
    known_layout(name, shape, layout, purpose)
    inputs = shape[layout.in_dim] // (layout.groups if layout.in_dim == 0 else 1)
    if inputs % run:
        raise ValueError(
            f"{purpose} needs a multiple of {run} inputs, but {name!r}, of shape {shape}, has "
            f"{inputs}{' a group' if layout.groups > 1 else ''}. Leave this tensor out."
        )
