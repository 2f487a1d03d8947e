"""Adapters that train a patch of a frozen tensor as it is: a sum, or some of its rows."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .._base import torch_private as private
from .._base.protocol import Context, Field, Tensors, Traits
from ._adapter import Adapter, require_dimensions


@dataclass(frozen=True)
class Shift(Adapter):
    """`W = X + scale · D`, where `<tensor>_shift` starts as zeros and trains over a frozen `X`.

    Attributes:
        scale: The number that multiplies `D`.

    Examples:
        >>> params, _ = fr.init(nn.Linear(3, 2).requires_grad_(False), {"bias": fr.Shift()})
        >>> params["bias_shift"].tolist()
        [0.0, 0.0]
    """

    scale: float = 1.0

    traits = Traits(deterministic=True, entrywise=True)

    def __post_init__(self) -> None:
        if type(self.scale) not in (int, float) or not math.isfinite(self.scale):
            raise ValueError(f"Shift's scale must be a finite number, not {self.scale!r}.")

    def fields(self, ctx: Context) -> dict[str, Field]:
        return {"shift": Field(ctx.shape, "trainable")}

    def init(self, weight: Tensor, ctx: Context) -> tuple[Tensor, Tensors]:
        return weight, {"shift": self._like(weight, ctx).new_zeros(ctx.shape)}

    def right_inverse(self, weight: Tensor, own: Tensors, ctx: Context) -> tuple[Tensor, Tensors]:
        return (weight - self.scale * own["shift"]).to(weight.dtype), own

    def forward(self, x: Tensor, own: Tensors, ctx: Context) -> Tensor:
        return (x + self.scale * own["shift"]).to(x.dtype)


@dataclass(frozen=True)
class TrainableTokens(Adapter):
    """`W` is `X` with some tokens' vectors replaced by `<tensor>_tokens`, which trains.

    The tokens are an embedding's rows, or any other layer's outputs. They start as those of `X`.

    Attributes:
        indices: The tokens, each once.

    Examples:
        >>> table = nn.Embedding(100, 8).requires_grad_(False)
        >>> params, _ = fr.init(table, {"weight": fr.TrainableTokens([98, 99])})
        >>> params["weight_tokens"].shape
        torch.Size([2, 8])
    """

    indices: Sequence[int]

    traits = Adapter.traits

    def __post_init__(self) -> None:
        given = self.indices
        is_list = isinstance(given, Sequence) and all(type(i) is int and i >= 0 for i in given)
        if not (is_list and given and len(set(given)) == len(given)):
            raise ValueError(
                f"TrainableTokens needs a list of different whole numbers from 0, not {given!r}."
            )
        object.__setattr__(self, "indices", tuple(given))

    def fields(self, ctx: Context) -> dict[str, Field]:
        require_dimensions(self, ctx, 2)
        count = ctx.shape[self._dim(ctx)]
        if max(self.indices) >= count:
            raise ValueError(f"{self!r} does not fit {ctx.name!r}, which has {count} tokens.")
        rest = [size for dim, size in enumerate(ctx.shape) if dim != self._dim(ctx)]
        return {"tokens": Field((len(self.indices), *rest), "trainable")}

    def right_inverse(self, weight: Tensor, own: Tensors, ctx: Context) -> tuple[Tensor, Tensors]:
        tokens = weight.movedim(self._dim(ctx), 0)[list(self.indices)]
        return weight, {"tokens": tokens.to(own.get("tokens", self._like(weight, ctx)).dtype)}

    def forward(self, x: Tensor, own: Tensors, ctx: Context) -> Tensor:
        dim = self._dim(ctx)
        if private.has_values(x) and not private.is_jit_tracing():
            places = _kept_on(x.device, self.indices)
        else:
            places = torch.tensor(self.indices, device=x.device)
        return x.index_copy(dim, places, own["tokens"].movedim(0, dim).to(x.dtype))

    def _dim(self, ctx: Context) -> int:
        return ctx.layout.in_dim if ctx.layout.lookup else ctx.layout.out_dim


@functools.lru_cache(maxsize=64)
def _kept_on(device: torch.device, indices: tuple[int, ...]) -> Tensor:
    """Return the indices on a device, so that only the first step copies them there."""
    with private.without_modes_or_transforms(), torch.inference_mode(False):
        return torch.tensor(indices, device=device)
