"""Patterns: which entries are pruned together, or compete with each other."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from numbers import Real
from typing import Literal

from torch import Tensor

from .._base.errors import describe, require_count
from .._base.layout import Layout
from .._base.rows import from_rows, known_layout, rows_shape, to_rows, transposed


@dataclass(frozen=True)
class NofM:
    """Keep `n` of every `m` consecutive inputs of each output (Mishra et al. 2021).

    In a convolution the runs go along the input channels, at each position of the kernel. The
    pattern fixes the sparsity at 1 − n/m. A run that has fewer than `n` entries left keeps those.

    Examples:
        >>> layer, transforms = nn.Linear(8, 2), {"weight": fr.Mask()}
        >>> originals = fr.init(layer, transforms)
        >>> masks = fr.prune.masks(layer, originals, transforms, pattern=fr.prune.NofM(1, 4))
        >>> masks["weight_mask"].reshape(-1, 4).sum(1)
        tensor([1, 1, 1, 1])
    """

    n: int
    m: int

    def __post_init__(self) -> None:
        require_count(self, "n", least=0)
        require_count(self, "m")
        if self.n > self.m:
            raise ValueError(f"NofM keeps n of every m, so n={self.n} cannot exceed m={self.m}.")


@dataclass(frozen=True)
class Block:
    """Prune whole blocks, those whose scores have the lowest norm.

    Attributes:
        shape: A block's size in the leading dimensions of the tensor as it is stored. It is 1 in
            any further ones, such as a convolution's kernel.
        norm: The order of the norm.

    Examples:
        >>> layer, transforms = nn.Linear(4, 4), {"weight": fr.Mask()}
        >>> originals, pattern = fr.init(layer, transforms), fr.prune.Block((2, 2))
        >>> masks = fr.prune.masks(layer, originals, transforms, 0.25, pattern=pattern)
        >>> sorted(masks["weight_mask"].reshape(2, 2, 2, 2).sum((1, 3)).flatten().tolist())
        [0, 4, 4, 4]
    """

    shape: tuple[int, ...]
    norm: float = field(default=2, kw_only=True)

    def __post_init__(self) -> None:
        sizes = tuple(self.shape) if isinstance(self.shape, (tuple, list)) else ()
        if not sizes or not all(type(size) is int and size > 0 for size in sizes):
            raise ValueError(
                f"Block's shape must be a tuple of positive whole numbers, such as (4, 4), not "
                f"{self.shape!r}."
            )
        object.__setattr__(self, "shape", sizes)
        _require_norm(self)


@dataclass(frozen=True)
class Channel:
    """Prune whole channels, those whose scores have the lowest norm (Li et al. 2017).

    Attributes:
        dim: `"out"` or `"in"` for the layer's outputs or inputs, also in a grouped or transposed
            convolution, or a dimension of the tensor as it is stored.
        norm: The order of the norm.

    Examples:
        >>> layer, transforms = nn.Conv2d(3, 4, 3), {"weight": fr.Mask()}
        >>> originals, pattern = fr.init(layer, transforms), fr.prune.Channel(norm=1)
        >>> masks = fr.prune.masks(layer, originals, transforms, 0.5, pattern=pattern)
        >>> sorted(masks["weight_mask"].sum((1, 2, 3)).tolist())
        [0, 0, 27, 27]
    """

    dim: int | Literal["out", "in"] = "out"
    norm: float = 2

    def __post_init__(self) -> None:
        if self.dim not in ("out", "in") and type(self.dim) is not int:
            raise ValueError(f"Channel's dim must be 'out', 'in' or a number, not {self.dim!r}.")
        _require_norm(self)


def require_pattern(pattern: object) -> None:
    """Refuse a `pattern=` that is none."""
    if pattern is not None and not isinstance(pattern, (NofM, Block, Channel)):
        raise TypeError(
            "pattern must be None or a pattern such as fr.prune.NofM(2, 4), Block((4, 4)) or "
            f"Channel(), not {describe(pattern)}."
        )


def _require_norm(pattern: Block | Channel) -> None:
    norm: object = pattern.norm
    if isinstance(norm, bool) or not isinstance(norm, Real) or math.isnan(norm):
        raise ValueError(
            f"{type(pattern).__name__}'s norm must be a number, such as 1, 2 or math.inf, not "
            f"{norm!r}."
        )


@dataclass(frozen=True)
class Grouping:
    """A tensor cut into equal groups.

    Attributes:
        grid: The shape in which the groups lie.
        split: From the tensor's shape to (*grid, entries of a group).
        join: The way back.
    """

    grid: tuple[int, ...]
    split: Callable[[Tensor], Tensor]
    join: Callable[[Tensor], Tensor]


def grouping(
    pattern: Block | Channel, name: str, shape: tuple[int, ...], layout: Layout
) -> Grouping:
    """Return how a pattern cuts a tensor."""
    if isinstance(pattern, Block):
        block = pattern.shape + (1,) * (len(shape) - len(pattern.shape))
        if len(block) > len(shape) or any(a % b for a, b in zip(shape, block, strict=True)):
            raise ValueError(
                f"Blocks of {pattern.shape} do not divide {name!r}, of shape {shape}. "
                "Choose another block, or leave this tensor out."
            )
        return _blocks(shape, block)
    if isinstance(pattern.dim, str):
        return _channels(name, shape, layout, pattern.dim)
    if not -len(shape) <= pattern.dim < len(shape):
        raise ValueError(f"{name!r}, of shape {shape}, has no dimension {pattern.dim} for Channel.")
    dim = pattern.dim % len(shape)
    return _blocks(shape, (*shape[:dim], 1, *shape[dim + 1 :]))


def _blocks(shape: tuple[int, ...], block: tuple[int, ...]) -> Grouping:
    grid = [size // max(side, 1) for size, side in zip(shape, block, strict=True)]
    paired = [size for pair in zip(grid, block, strict=True) for size in pair]
    inner = tuple(range(1, len(paired), 2))
    last = tuple(range(len(shape), len(paired)))
    return Grouping(
        tuple(grid),
        lambda x: x.reshape(paired).movedim(inner, last).reshape(*grid, math.prod(block)),
        lambda x: x.reshape(*grid, *block).movedim(last, inner).reshape(shape),
    )


def _channels(name: str, shape: tuple[int, ...], layout: Layout, side: str) -> Grouping:
    layout = known_layout(name, shape, layout, f"Channel(dim={side!r})")
    layout = transposed(layout) if side == "in" else layout
    return Grouping(
        rows_shape(shape, layout)[:1],
        lambda x: to_rows(x, layout),
        lambda x: from_rows(x, shape, layout).contiguous(),
    )
