"""How much to prune: a fraction or a count, as a number or as a tensor."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .._base import torch_private as private
from .._base.errors import describe
from ._targets import Targets, anywhere, on_host

Number: TypeAlias = float | Tensor


def shown(value: Number, pick: str = "max") -> str:
    """Return a number for an error. Of a `vmap` batch, its largest or smallest member."""
    if isinstance(value, Tensor):
        members = private.unwrapped(value).tolist()
        while isinstance(members, list):
            nested = isinstance(members[0], list)
            members = [x for row in members for x in row] if nested else _PICK[pick](members)
        value = members
    return f"{value:,}" if isinstance(value, int) else f"{value:.6g}"


_PICK: dict[str, Any] = {"max": max, "min": min}


def _scalar(value: Any, label: str) -> Number:
    if isinstance(value, Tensor):
        if value.ndim:
            raise ValueError(
                f"{label} must be one number, but has shape {tuple(value.shape)}. For one result "
                "an amount, map over them with torch.func.vmap."
            )
        if value.dtype != torch.bool and not value.is_complex():
            return on_host(value.detach())
    elif isinstance(value, Real) and not isinstance(value, bool):
        return int(value) if isinstance(value, Integral) else float(value)
    raise TypeError(f"{label} must be a real number, not {describe(value)}.")


def fraction(value: Any, label: str, hint: str = "") -> Number:
    """Return a checked number from 0 to 1, in double precision."""
    number = _scalar(value, label)
    problem = f"{label} must be a fraction from 0 to 1, not"
    if anywhere(number != number):
        raise ValueError(f"{problem} NaN.")
    if anywhere(number < 0):
        raise ValueError(f"{problem} the negative {shown(number, 'min')}.")
    if anywhere(number > 1):
        raise ValueError(f"{problem} {shown(number)}. Write 0.5 for 50%{hint}.")
    return number.double() if isinstance(number, Tensor) else float(number)


def real(value: Any, label: str) -> float:
    """Return a checked finite Python number that is not negative."""
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        raise ValueError(f"{label} must be a finite number of at least 0, not {value!r}.")
    return float(value)


def _count(value: Any, label: str) -> Number:
    number = _scalar(value, label)
    if number.is_floating_point() if isinstance(number, Tensor) else isinstance(number, float):
        raise TypeError(
            f"{label} must be an integer, not the float {shown(number)}. Pass a fraction as "
            "sparsity."
        )
    if anywhere(number < 0):
        raise ValueError(f"{label} must be 0 or more, not the negative {shown(number, 'min')}.")
    return number.long() if isinstance(number, Tensor) else number


@dataclass(frozen=True)
class Amount:
    """A checked `sparsity` or `count`, with the label that errors give it.

    With `at_least`, what is sparser already stays as it is. Otherwise that is an error.
    """

    value: Number
    label: str
    is_count: bool = False
    at_least: bool = False

    def entries(self, size: int, pool: str) -> int | Tensor:
        """Return how many of `size` entries to prune. Halves round to even, as in torch."""
        value = self.value
        if not self.is_count:
            return (
                (value * size).round().long() if isinstance(value, Tensor) else round(value * size)
            )
        if anywhere(value > size):
            raise ValueError(f"{self} is more than the {size:,} entries of {pool}.")
        return value if isinstance(value, Tensor) else int(value)

    def refuse_too_low(self, is_low: Tensor, pruned: Number, size: int, pool: str) -> None:
        """Refuse a goal that only a regrowth could reach."""
        if self.at_least or not anywhere(is_low):
            return
        raise ValueError(
            f"{self.label}={shown(self.value, 'min')} is below what is already pruned: "
            f"{shown(pruned)} of the {size:,} entries of {pool}. The amount is the total "
            "afterwards, not a further share, and what is pruned stays pruned. Raise it, or start "
            "from masks of all True."
        )

    def __str__(self) -> str:
        return f"{self.label}={shown(self.value)}"


def checked_amount(value: Any, label: str, where: str) -> Amount:
    """Return one amount of the argument `label`, which errors call `where`."""
    if label == "count":
        return Amount(_count(value, where), where, is_count=True)
    hint = ", or pass count= for a number of entries" if label == "sparsity" else ""
    return Amount(fraction(value, where, hint), where)


def amounts(targets: Targets, given: Any, label: str) -> dict[str, Amount]:
    """Return the amount of each chosen target that `given`, a number or a mapping, applies to."""
    if not isinstance(given, Mapping):
        return dict.fromkeys(
            [target.name for target in targets.chosen], checked_amount(given, label, label)
        )
    values = targets.by_name(given, label)
    names = [target.name for target in targets.chosen if target.name in values]
    if not names:
        raise ValueError(f"{label} names none of the tensors to prune.")
    return {name: checked_amount(values[name], label, f"{label}[{name!r}]") for name in names}
