"""The options of one call."""

from dataclasses import dataclass

import torch

from .._base import torch_private as private
from .._base.globs import matches


@dataclass(frozen=True)
class CallOptions:
    """The keyword arguments of `reparametrize` that a single forward needs."""

    method: str | None = None
    training: bool | None = None
    generator: torch.Generator | None = None
    return_updates: bool = False
    lazy: bool = False
    remat: tuple[str, ...] = ()
    discard: tuple[str, ...] = ()


@private.constant_while_tracing
def is_discarded(name: str, discard: tuple[str, ...]) -> bool:
    return matches(name, discard)
