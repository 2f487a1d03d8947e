"""Linear layers that run a link's `linear`, and build their weight only when it is read."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._base.autocast import without_autocast
from .._base.layout import IN_OUT, OUT_IN
from .._base.protocol import Context, Tensors
from .._base.torch_private import PARAMETERS, version
from .._modules.layers import is_conv1d
from .._modules.survey import Slot
from .chain import Chain


def can_factor(chain: Chain, slot: Slot, layer: nn.Module) -> bool:
    """Whether the chain ends in a link with `linear`, on the weight of a plain linear layer."""
    if not chain.links or chain.links[-1].transform.linear is None:
        return False
    if len(set(slot.sites.values())) > 1 or slot.sites[slot.name][1:] != (PARAMETERS, "weight"):
        return False
    if "forward" in layer.__dict__ or "bias" not in layer.__dict__[PARAMETERS]:
        return False
    if type(layer) is nn.Linear:
        return chain.layout == OUT_IN
    return is_conv1d(type(layer)) and chain.layout == IN_OUT


class Deferred:
    """A weight whose last link has not run. Calling it builds the weight.

    The result is not reused: one built under `no_grad` would have no gradient for the next reader,
    and a recomputed checkpoint must repeat the operations of its first run.
    """

    def __init__(self, chain: Chain, x: Tensor, own: Tensors, ctx: Context) -> None:
        self.chain, self.x, self.own, self.ctx = chain, x, own, ctx
        self._built: tuple[Tensor, int] | None = None

    def __call__(self) -> Tensor:
        self.refuse_written()
        link, arguments = self.chain.links[-1], (self.x, self.own, self.ctx)
        weight = without_autocast(self.x.device.type, lambda: self.chain.run(link, *arguments)[0])
        if not torch.compiler.is_compiling():
            self._built = weight, version(weight)
        return weight

    def refuse_written(self) -> None:
        """Raise if code wrote into the weight that was last built, and let go of that weight."""
        built, self._built = self._built, None
        if built is not None and version(built[0]) != built[1]:
            raise RuntimeError(
                f"The forward wrote into {self.chain.name!r} in place, but that weight is built "
                "anew for each reader, so the write would be lost. End its chain with torch.clone."
            )

    def seat(self, layer: nn.Module) -> None:
        """Make a replica's layer, which holds this or the built weight, take the short way."""
        state = layer.__dict__
        if not torch.compiler.is_dynamo_compiling():
            state[PARAMETERS] = _BuiltOnRead(state[PARAMETERS])
        state["forward"] = _Forward(self, state[PARAMETERS]).forward


class _Forward:
    """Holds the layer's parameters but not the layer, so that no cycle keeps weights alive."""

    def __init__(self, weight: Deferred, parameters: dict[str, Any]) -> None:
        self.weight, self.parameters = weight, parameters
        self.seated = dict.get(parameters, "weight")

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        (input,) = (*args, *kwargs.values())  # Linear calls it `input`, and Conv1D `x`.
        weight, bias = self.weight, self.parameters["bias"]
        if dict.get(self.parameters, "weight") is not self.seated:  # A hook has replaced it.
            matrix = self.parameters["weight"]
            return nn.functional.linear(
                input, matrix.T if weight.ctx.layout.out_dim else matrix, bias
            )
        weight.refuse_written()
        linear: Callable[..., Tensor] = weight.chain.links[-1].transform.linear  # type: ignore[assignment]
        return linear(weight.x, weight.own, weight.ctx, input, bias)


class _BuiltOnRead(dict[str, Any]):
    def __getitem__(self, name: str) -> Any:
        value = super().__getitem__(name)
        return value() if isinstance(value, Deferred) else value

    def __iter__(self) -> Any:  # Without this, dict(self) would bypass __getitem__.
        return super().__iter__()

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def items(self) -> Any:
        return [(name, self[name]) for name in self]

    def values(self) -> Any:
        return [self[name] for name in self]

    def copy(self) -> dict[str, Any]:
        return dict(self.items())
