"""A table of what each tensor is made of."""

from dataclasses import dataclass

import torch
from torch import nn

from .._base.dicts import Originals, Transforms, parts_of
from .._base.tensors import decoded
from .._base.torch_private import has_values
from .._weights.derive import derive_all
from .._weights.plan import bind


@dataclass(frozen=True)
class Row:
    """One tensor of a `summary`.

    Attributes:
        name: The tensor's first name.
        chain: Its transforms, as text.
        shape: The derived tensor's shape.
        trainable: The number of trainable entries that are stored for it.
        fixed: The number of all other stored entries.
        sparsity: The fraction of derived entries that are zero; NaN on the meta device.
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

    Attributes:
        rows: One for each tensor, by first name.
        total: Their sum, with the number of all derived entries as its shape.
    """

    rows: dict[str, Row]
    total: Row

    def __repr__(self) -> str:
        table = [("tensor", "chain", "shape", "trainable", "fixed", "sparsity", "bytes")]
        for row in (*self.rows.values(), self.total):
            shape = "" if row is self.total else str(row.shape)
            numbers = (
                f"{row.trainable:,}",
                f"{row.fixed:,}",
                f"{row.sparsity:.1%}",
                f"{row.bytes:,}",
            )
            table.append((row.name, row.chain, shape, *numbers))
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        template = "  ".join(f"{{:{'<' if i < 3 else '>'}{w}}}" for i, w in enumerate(widths))
        return "\n".join(template.format(*line) for line in table)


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
    rows, all_zeros = {}, 0.0
    counted: set[str] = set()
    for name in plan.survey.slots:
        chain, weight = plan.chains.get(name), weights[name]
        keys = [key for key in (chain.fields if chain else [name]) if key not in counted]
        counted.update(keys)
        zeros = int((decoded(weight).to_dense() == 0).sum()) if has_values(weight) else float("nan")
        all_zeros += zeros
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
    trainable, fixed, size = (
        sum(getattr(row, column) for row in rows.values())
        for column in ("trainable", "fixed", "bytes")
    )
    return Summary(
        rows, Row("total", "", (entries,), trainable, fixed, all_zeros / max(entries, 1), size)
    )
