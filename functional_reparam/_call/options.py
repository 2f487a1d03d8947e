"""The options of one call."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class CallOptions:
    """The keyword arguments of `reparametrize` that a single forward needs."""

    method: str | None = None
    training: bool | None = None
    generator: torch.Generator | None = None
    return_updates: bool = False
    lazy: bool = False
    remat: tuple[str, ...] = ()
