"""The options of one callable."""

from collections.abc import Hashable
from dataclasses import dataclass

import torch

from .._base.torch_private import unseen
from .._samples.rows.memory import signature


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

    def kind_of_call(self, module: torch.nn.Module, arguments: object) -> Hashable:
        """Return all that decides where a call's layers get the rows."""
        return unseen(
            signature, (self.method, self.training, module.training, self.rows, arguments)
        )
