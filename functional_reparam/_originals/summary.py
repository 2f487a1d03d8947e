"""A table of what each tensor is made of."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import nn

from .._base.dicts import Originals, Transforms, parts_of
from .._base.tensors import decoded
from .._base.torch_private import PARAMETERS, has_values
from .._weights.derive import derive_all
from .._weights.plan import bind

_MOST_LINES, _WIDEST_CHAIN = 24, 32


@dataclass(frozen=True)
class Row:
    """One tensor of a `summary`.

    Attributes:
        name: The tensor's first name.
        chain: Its transforms, as text.
        shape: The derived tensor's shape.
        trainable: The number of trainable entries that are stored for it.
        fixed: The number of all other stored entries.
        sparsity: The fraction of derived entries that are zero; NaN on the meta device. Zeros in
            a buffer or a vector, such as a bias, count only if it has a transform.
        bytes: The size of all that is stored for it.
    """

    name: str
    chain: str
    shape: tuple[int, ...]
    trainable: int
    fixed: int
    sparsity: float
    bytes: int


@dataclass(frozen=True, repr=False)
class Summary:
    """What `summary` returns. It prints as a table.

    In a long table, tensors whose names differ only in their numbers share a line.

    Attributes:
        rows: One for each tensor, by first name.
        total: Their sum, with the number of all derived entries as its shape.
    """

    rows: dict[str, Row]
    total: Row

    def __repr__(self) -> str:
        table = [("tensor", "chain", "shape", "trainable", "fixed", "sparsity", "bytes")]
        rows = list(self.rows.values())
        long = dict.fromkeys(row.chain for row in rows if len(row.chain) > _WIDEST_CHAIN)
        notes = {chain: f"[{number}]" for number, chain in enumerate(long, 1)}
        for row in (*(_merged(rows) if len(rows) > _MOST_LINES else rows), self.total):
            shape = (
                "" if row is self.total or ("×" in row.name and not row.shape) else str(row.shape)
            )
            numbers = (
                f"{row.trainable:,}",
                f"{row.fixed:,}",
                f"{row.sparsity:.1%}",
                f"{row.bytes:,}",
            )
            table.append((row.name, notes.get(row.chain, row.chain), shape, *numbers))
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        template = "  ".join(f"{{:{'<' if i < 3 else '>'}{w}}}" for i, w in enumerate(widths))
        lines = [template.format(*line) for line in table]
        return "\n".join(lines + [f"{note} {chain}" for chain, note in notes.items()])


def _merged(rows: list[Row]) -> Iterator[Row]:
    alike: dict[tuple[str, str], list[Row]] = {}
    for row in rows:
        alike.setdefault((re.sub(r"(?<![^.])\d+(?=\.)", "*", row.name), row.chain), []).append(row)
    for (name, chain), group in alike.items():
        shape = group[0].shape if all(row.shape == group[0].shape for row in group) else ()
        yield group[0] if len(group) == 1 else _added(f"{name} ×{len(group)}", chain, shape, group)


def _added(name: str, chain: str, shape: tuple[int, ...], rows: list[Row]) -> Row:
    trainable, fixed, size = (
        sum(getattr(row, column) for row in rows) for column in ("trainable", "fixed", "bytes")
    )
    zeros = sum(row.sparsity * math.prod(row.shape) for row in rows)
    entries = sum(math.prod(row.shape) for row in rows)
    return Row(name, chain, shape, trainable, fixed, zeros / max(entries, 1), size)


def summary(module: nn.Module, originals: Originals, transforms: Transforms) -> Summary:
    """Describe each tensor: its chain, shape, trainable and fixed counts, sparsity and bytes.

    An original counts as trainable when it requires grad. If none does, those in the first of
    several dicts count. A shared tensor counts for its first owner.

    Examples:
        >>> layer, transforms = nn.Linear(4, 2), {"weight": (fr.Mask(), fr.WeightNorm())}
        >>> fr.summary(layer, fr.init(layer, transforms), transforms)
        tensor  chain                   shape   trainable  fixed  sparsity  bytes
        weight  Mask() -> WeightNorm()  (2, 4)         10      8      0.0%     48
        bias                            (2,)            2      0      0.0%      8
        total                                          12      8      0.0%     56
    """
    plan, tensors = bind(module, originals, transforms)
    parts = parts_of(originals)
    learning = {key for key, tensor in tensors.items() if tensor.requires_grad}
    if not learning and len(parts) > 1:
        learning = set(parts[0])
    with torch.no_grad():
        weights = derive_all(plan, tensors)
    rows = {}
    counted: set[str] = set()
    for name, slot in plan.survey.slots.items():
        chain, weight = plan.chains.get(name), weights[name]
        keys = [key for key in (chain.fields if chain else [name]) if key not in counted]
        counted.update(keys)
        zeros = int((decoded(weight).to_dense() == 0).sum()) if has_values(weight) else float("nan")
        if chain is None and (weight.ndim < 2 or slot.kind != PARAMETERS):
            zeros = 0
        rows[name] = Row(
            name,
            repr(chain) if chain else "",
            tuple(weight.shape),
            sum(tensors[key].numel() for key in keys if key in learning),
            sum(tensors[key].numel() for key in keys if key not in learning),
            zeros / max(weight.numel(), 1),
            sum(tensors[key].numel() * tensors[key].element_size() for key in keys),
        )
    entries = sum(weight.numel() for weight in weights.values())
    return Summary(rows, _added("total", "", (entries,), list(rows.values())))
