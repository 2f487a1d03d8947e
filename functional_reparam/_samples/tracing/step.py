"""One operator of a traced forward, as its rule sees it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .labels import LEFT, MIXED, OWN, UNKNOWN, clash


@dataclass
class Step:
    """One operator that has run.

    Attributes:
        func: The operator.
        given: Its arguments by name, in order.
        results: The tensors that it returned.
        label: Gives an argument's label, in its shape.
        by_token: Whether the labels are tokens, which meet as a matter of course, or samples.
        has_met: Whether labels of two arguments were compared.
        has_clashed: Whether they disagreed.
        indices: The tensors whose values decided where entries of different labels went.
    """

    func: Any
    given: dict[str, Any]
    results: list[Tensor]
    label: Callable[[Tensor], Tensor]
    by_token: bool
    has_met: bool = False
    has_clashed: bool = False
    indices: tuple[Tensor, ...] = ()

    @property
    def name(self) -> str:
        return str(self.func.overloadpacket.__name__).strip("_")

    @property
    def tensors(self) -> list[Tensor]:
        values = [value for name, value in self.given.items() if name != "out"]
        lists = [value if isinstance(value, (list, tuple)) else [value] for value in values]
        return [item for items in lists for item in items if isinstance(item, Tensor)]

    def merge(self, first: Tensor, *others: Tensor, is_product: bool = False) -> Tensor:
        """Return the label of what is computed from entries with these labels."""
        for other in others:
            top = torch.maximum(first, other)
            if (torch.minimum(first, other) >= LEFT).any():
                self.has_met, clashes = True, clash(first, other)
                self.has_clashed = self.has_clashed or bool(clashes.any())
                if self.by_token and is_product:
                    top = torch.where(clashes, first % (OWN - LEFT) + LEFT, top)
                else:
                    top = top.masked_fill(clashes, UNKNOWN if self.by_token else MIXED)
            elif self.by_token:
                top = top.masked_fill(clash(first, other), UNKNOWN)
            first = top
        return first

    def rerun(self, /, **changed: Any) -> Tensor:
        """Run the operator on labels, in place of these arguments."""
        given = {k: v for k, v in self.given.items() if k not in ("out", "sparse_grad")} | changed
        packet = getattr(torch.ops.aten, self.func.overloadpacket.__name__.rstrip("_"))
        result: Tensor = packet(*given.values())
        return result
