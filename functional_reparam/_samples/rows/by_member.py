"""Running a layer once for each member, where its adapters cannot act on its input."""

import weakref
from typing import Any

import torch
from torch import Tensor, nn

from ..._base import torch_private as private
from ..._base.protocol import Context, Tensors
from ..._modules.operations import Convolution, operation_of
from ..._weights.chain import Chain
from ..._weights.deferred.readers import Absent
from .locators import Locator
from .members import Choice, adapter_keys
from .places import Place, refusal


def by_row(flags: Tensor, like: Tensor) -> Tensor:
    """Shape one flag for each row so that it broadcasts over `like`."""
    return flags.to(like.device).reshape(-1, *[1] * (like.ndim - 1))


def cut_gradient(x: Tensor, is_kept: Tensor) -> Tensor:
    """Return `x`, whose other rows pass on no gradient, not even NaN."""
    is_followed = x.requires_grad or private.in_torch_func()
    return torch.where(by_row(is_kept, x), x, x.detach()) if is_followed else x


class Unseated(Absent):
    """Holds the place of a weight that exists only while its layer runs for one member."""

    def read(self) -> "Unseated":
        return self


class ByMember:
    """The forward of a layer that runs on the rows of each member with that member's weights."""

    def __init__(
        self,
        choice: Choice,
        locator: Locator,
        layer: nn.Module,
        sources: list[tuple[Chain, Tensors, Context]],
    ) -> None:
        self.choice, self.locator = choice, locator
        self.sources, self.name = sources, sources[0][0].name
        self.layer: Any = weakref.ref(layer)  # A cycle would keep the derived weights alive.

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        layer = self.layer()
        if len(args) != 1 or kwargs or not isinstance(args[0], Tensor) or not args[0].ndim:
            raise refusal(self.name, "its layer takes other arguments than one tensor")
        x, operation = args[0], operation_of(layer)
        if isinstance(operation, Convolution):
            leading = x.ndim - operation.dims - 1
        elif operation is not None:
            leading = x.ndim if operation.layout.lookup else x.ndim - 1
        else:  # Other layers are known to treat each sample alone only in the first dimension.
            is_norm = type(layer) in (nn.LayerNorm, nn.RMSNorm)
            leading = x.ndim - len(layer.normalized_shape) if is_norm else min(x.ndim - 1, 1)
        return self.locator.layer(self.name, x, leading, lambda place: self._run(place, x))

    def _run(self, place: Place, x: Tensor) -> Tensor:
        chosen, inputs = self.choice.chosen, place.split(x, self.choice.count)
        together = Place(place.dim, place.rounds)
        if chosen is None:  # Without the values, each member takes all rows.
            members, index = len(next(iter(self.choice.stacks.values()))), self.choice.index
            found = self._member(-1, together, inputs)
            for member in range(members):
                own = self._member(member, together, inputs, index == member)
                found = torch.where(by_row(index == member, own), own, found)
            return place.join(found)
        order = sorted(range(len(chosen)), key=chosen.__getitem__)
        parts = [
            self._member(member, together, inputs[[i for i in order if chosen[i] == member]])
            for member in sorted(set(chosen))
        ]
        return place.join(torch.cat(parts)[sorted(range(len(order)), key=order.__getitem__)])

    def _member(
        self, member: int, place: Place, inputs: Tensor, is_own: Tensor | None = None
    ) -> Tensor:
        """Run the layer on some rows, with one member's weights seated meanwhile."""
        layer = self.layer()
        held = vars(layer)[private.PARAMETERS]
        before = dict(dict.items(held))
        x = place.join(inputs if is_own is None else cut_gradient(inputs, is_own))
        try:
            for chain, given, ctx in self.sources:
                held[chain.name.rpartition(".")[2]] = self._build(chain, given, ctx, member)
            output = type(layer).forward(layer, x)
        finally:
            held.update(before)
        kept = place.dim + 1
        if not isinstance(output, Tensor) or output.shape[:kept] != x.shape[:kept]:
            raise refusal(self.name, "its layer does not give one tensor with the same rows")
        return place.split(output, len(inputs))

    def _build(self, chain: Chain, given: Tensors, ctx: Context, member: int) -> Tensor:
        """Return one member's weight, or for -1 the weight without adapters."""
        stacks, stop = self.choice.stacks, len(chain.links)
        while member < 0 and stop and adapter_keys(chain, chain.links[stop - 1]):
            stop -= 1
        own = {key: stacks[key][member] for key in given if key in stacks}
        return chain.build(given | own, ctx, stop)[0]
