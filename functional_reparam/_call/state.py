"""The state of one call: copies of what its forward may write, and what became of them."""

import warnings
from typing import Any, cast

import torch
from torch import Tensor

from .._base import torch_private as private
from .._base.protocol import Tensors
from .._base.tensors import surely_differ, tensors_in
from .._base.torch_private import BUFFERS, PARAMETERS
from .._modules.survey import holder
from . import guards, norm_layers
from .attributes import Attributes
from .changes import changed, lost
from .options import Options
from .weights import CallWeights
from .writes import Writes


class CallState:
    """Makes the copies.

    Attributes:
        copies: By first name, the buffers and the parameters that the forward may write.
        carried: The copies of the buffers by path, which `functional_call` keeps up to date.
    """

    def __init__(self, weights: CallWeights, writes: Writes, arguments: object) -> None:
        self.weights, self.writes, self.survey = weights, writes, weights.plan.survey
        self.values = cast(Tensors, weights.values)  # All that the forward may write is built.
        self.copies = {name: _writable(self.values[name], arguments) for name in writes.parameters}
        self.carried: Tensors = {}
        # The buffers that only their norm layer writes, which copies them itself.
        self._statistics: dict[str, None] = {}
        self._certain: set[str] = set()
        for name, slot in self.survey.slots.items():
            if slot.kind != BUFFERS:
                continue
            layer = self.survey.modules[slot.sites[name][0]]
            is_alone = not (writes.statistics or name in weights.plan.chains or len(slot.sites) > 1)
            if is_alone and norm_layers.is_statistic(layer, slot.sites[name][2]):
                self._statistics[name] = None
                continue
            self.copies[name] = private.watched_copy(self.values[name])
            for index, _, attribute in slot.sites.values():
                self.carried[self.survey.paths[index] + attribute] = self.copies[name]

    def watch(self, twins: list[Any]) -> None:
        """Note the replica as it is before the forward."""
        self.twins = twins
        self._attributes = None if torch.compiler.is_compiling() else Attributes(self.survey, twins)
        for path, twin in (
            zip(self.survey.paths, twins, strict=True) if self._statistics or self.carried else ()
        ):
            if twin.__dict__[BUFFERS] and isinstance(twin, private.NORM_LAYER):
                norm_layers.watch(twin, path, self._certain, self._statistics)

    def updates(self, options: Options) -> Tensors:
        """The originals that the call has changed. Raise if they would be lost."""
        tensors, returned = self.weights.tensors, options.return_updates
        guards.refuse_new_buffers(self.survey, self.twins)
        after = self._buffers()
        state = {key: value.detach() for key, value in self.weights.state.items()} | after
        certain = self._certain.union(self.weights.certain)
        training = not returned and any([twin.training for twin in self.twins])  # noqa: C419
        updates = changed(tensors, state, certain, returned, training)
        if self._attributes is not None:
            for key in self._attributes.settle(options.method, list(updates)):
                del updates[key]
            frozen = self._frozen_parameters()
            kept = [key for key in updates if key in after and key not in certain]
            dropped = {k: v for k, v in self.writes.parameters.items() if k not in frozen}
            guards.refuse_half_kept(self.survey, dropped, self.values, self.copies, kept)
            if frozen and not (returned or updates):
                warnings.warn(lost(list(frozen), training), stacklevel=4)
            updates |= frozen if returned else {}
        if updates and not returned:
            raise RuntimeError(lost(list(updates), training))
        # A recomputed checkpoint writes the replica's copies once more.
        return {key: new.clone() if key in self.copies else new for key, new in updates.items()}

    def _held(self, name: str) -> Any:
        index, kind, attribute = self.survey.slots[name].sites[name]
        return dict.get(holder(self.twins[index], kind), attribute)

    def _buffers(self) -> Tensors:
        """By key, the buffers that the call may have changed, if the originals can hold them."""
        plan, after = self.weights.plan, {}
        for name in self._statistics:
            if self._held(name) is not self.values[name]:
                after[name] = self._held(name)
        for path, new in (self.carried | after).items():
            name = self.survey.aliases[path].name
            if not isinstance(new, Tensor):
                raise RuntimeError(guards.no_place(path, "removes the buffer", "Keep it a tensor."))
            if name in after and new is not after[name] and surely_differ(after[name], new):
                raise RuntimeError(guards.no_place(path, "unties the buffer", "Write it in place."))
            after[name] = new
        for name in [name for name in after if name in self.copies]:
            is_derived = name in plan.chains and bool(plan.chains[name].links)
            if after[name] is self.copies[name] and private.is_unwritten(after[name]):
                del after[name]
            elif is_derived and surely_differ(self.values[name], after.pop(name)):
                raise RuntimeError(
                    guards.no_place(name, "writes the derived buffer", "Drop its transform.")
                )
        order = self.survey.slots if self._statistics and self.carried else after
        return {name: after[name] for name in order if name in after}

    def _frozen_parameters(self) -> Tensors:
        """Those that the forward has changed or rebound, as a codebook is."""
        assert self._attributes is not None
        names, found = list(self.writes.parameters), {}
        for index in self._attributes.before:
            names += [
                self.survey.paths[index] + each for each in vars(self.twins[index])[PARAMETERS]
            ]
        for name in names:
            slot, new = self.survey.slots.get(name), None
            if slot is not None and name not in self.weights.plan.chains:
                new = self._held(name)
            if slot is None or not isinstance(new, Tensor) or new is self.values[name]:
                continue
            layer = self.survey.modules[slot.sites[name][0]]
            is_state = not (
                slot.learns or self.values[name].requires_grad or vars(layer).get("max_norm")
            )
            if is_state and not private.is_unwritten(new) and surely_differ(self.values[name], new):
                found[name] = new.detach()
        return found


def _writable(weight: Tensor, arguments: object) -> Tensor:
    """A copy that is batched wherever an argument is, so that it can take in values from them."""
    if private.in_torch_func():
        for argument in tensors_in(arguments):
            weight = weight + argument.new_zeros((), dtype=weight.dtype, device=weight.device)
    return private.watched_copy(weight)
