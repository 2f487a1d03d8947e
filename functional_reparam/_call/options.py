"""The options of one callable."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Options:
    """The keyword arguments of `reparametrize`."""

    method: str | None = None
    training: bool | None = None
    generator: torch.Generator | None = None
    return_updates: bool = False
    strict: bool = True
    rows: torch.Tensor | None = None
    lazy: bool = False
    remat: tuple[str, ...] = ()
