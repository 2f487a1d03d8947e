"""The state of one call: copies of what its forward may write, and what became of them."""

import warnings
from typing import Any, cast

import torch
from torch import Tensor

from .._base import torch_private as private
from .._base.protocol import Tensors
from .._base.tensors import known_to_differ, tensors_in
from .._base.torch_private import BUFFERS, PARAMETERS
from .._modules.survey import Survey, tensor_dict
from . import guards, norm_layers
from .attributes import Attributes
from .changes import changed_state, lost_state_message
from .options import CallOptions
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
        self.carried: dict[str, Any] = {}
        # The buffers that only their norm layer writes, which copies them itself.
        self._statistics: dict[str, None] = {}
        self._certain: set[str] = set()
        for name, is_statistic in self.survey.cached(_buffers):
            if is_statistic and not (writes.statistics or name in weights.plan.chains):
                self._statistics[name] = None
                continue
            self.copies[name] = private.watched_copy(self.values[name])
            for index, _, attribute in self.survey.slots[name].sites.values():
                self.carried[self.survey.paths[index] + attribute] = self.copies[name]

    def watch(self, twins: list[Any]) -> None:
        """Note the replica as it is before the forward."""
        self.twins = twins
        self._attributes = None if torch.compiler.is_compiling() else Attributes(self.survey, twins)
        for index in self.survey.cached(_norms):
            norm_layers.watch(
                twins[index], self.survey.paths[index], self._certain, self._statistics
            )

    def by_path(self) -> Tensors:
        """Return the copies under each of their names."""
        sites = [
            (name, site) for name in self.copies for site in self.survey.slots[name].sites.values()
        ]
        return {self.survey.paths[site[0]] + site[2]: self.copies[name] for name, site in sites}

    def originals_held(self) -> list[tuple[str, Tensor]]:
        """Return the parameters of the replica that are the user's own tensors."""
        ids = set(map(id, self.weights.tensors.values()))
        names = self.survey.slots.keys() - self.copies.keys() - self._statistics.keys()
        return [(name, self.values[name]) for name in names if id(self.values[name]) in ids]

    def copy_late(self, name: str) -> None:
        """Put a copy in the place of a parameter that the running forward is about to write."""
        self.writes.parameters[name], self.copies[name] = [], _writable(self.values[name], ())
        for index, kind, attribute in self.survey.slots[name].sites.values():
            tensor_dict(self.twins[index], kind)[attribute] = self.copies[name]

    def updates(self, options: CallOptions) -> Tensors:
        """Return the originals that the call has changed. Raise if they would be lost."""
        tensors, returned = self.weights.tensors, options.return_updates
        guards.refuse_new_buffers(self.survey, self.twins)
        after = self._buffers()
        state = {key: value.detach() for key, value in self.weights.state.items()} | after
        # Where values cannot be read, a link may return state that has not changed.
        certain = self._certain.union(
            [k for k, v in self.weights.state.items() if private.has_values(v)]
        )
        training = not returned and any([twin.training for twin in self.twins])
        updates = changed_state(tensors, state, certain, returned, training)
        if self._attributes is not None:
            rebound = [key for key in updates if after.get(key) is not self.copies.get(key)]
            for key in self._attributes.warn_of_lost(options.method, rebound):
                del updates[key]
            frozen = self._frozen_parameters()
            kept = [key for key in updates if key in after and key not in certain]
            dropped = {k: v for k, v in self.writes.parameters.items() if k not in frozen}
            guards.refuse_half_kept(self.survey, dropped, self.values, self.copies, kept)
            if frozen and not (returned or updates):
                warnings.warn(lost_state_message(list(frozen), training), stacklevel=4)
            updates |= frozen if returned else {}
        if updates and not returned:
            raise RuntimeError(lost_state_message(list(updates), training))
        # A recomputed checkpoint writes the replica's copies once more.
        return {key: new.clone() if key in self.copies else new for key, new in updates.items()}

    def _held(self, name: str) -> Any:
        index, kind, attribute = self.survey.slots[name].sites[name]
        held = tensor_dict(self.twins[index], kind)
        return dict.get(held, attribute) if isinstance(held, dict) else held.get(attribute)

    def _buffers(self) -> Tensors:
        """Return, by key, the buffers that the call may have changed, if the originals can hold
        them.
        """
        plan, after = self.weights.plan, {}
        for name in self._statistics:
            if self._held(name) is not self.values[name]:
                after[name] = self._held(name)
        for path, new in (self.carried | after).items():
            name = self.survey.aliases[path].name
            if not isinstance(new, Tensor):
                raise RuntimeError(
                    guards.cannot_hold_message(path, "removes the buffer", "Keep it a tensor.")
                )
            if name in after and new is not after[name] and known_to_differ(after[name], new):
                raise RuntimeError(
                    guards.cannot_hold_message(path, "unties the buffer", "Write it in place.")
                )
            after[name] = new
        for name in [name for name in after if name in self.copies]:
            is_derived = name in plan.chains and bool(plan.chains[name].links)
            if after[name] is self.copies[name] and private.is_unwritten(after[name]):
                del after[name]
            elif is_derived and known_to_differ(self.values[name], after.pop(name)):
                raise RuntimeError(
                    guards.cannot_hold_message(
                        name, "writes the derived buffer", "Drop its transform."
                    )
                )
        order = self.survey.slots if self._statistics and self.carried else after
        return {name: after[name] for name in order if name in after}

    def _frozen_parameters(self) -> Tensors:
        """Return the frozen parameters that the forward has changed or rebound."""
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
            if (
                is_state
                and not private.is_unwritten(new)
                and known_to_differ(self.values[name], new)
            ):
                found[name] = new.detach()
        return found


def _buffers(survey: Survey) -> list[tuple[str, bool]]:
    """Return each buffer, and whether it is a statistic of one of torch's norm layers and nothing
    else.
    """
    found = []
    for name, slot in survey.slots.items():
        index, kind, attribute = slot.sites[name]
        if kind == BUFFERS:
            is_statistic = norm_layers.is_statistic(survey.modules[index], attribute)
            found.append((name, is_statistic and len(slot.sites) == 1))
    return found


def _norms(survey: Survey) -> list[int]:
    layers = enumerate(survey.modules)
    return [i for i, m in layers if isinstance(m, private.NORM_LAYER) and m.__dict__[BUFFERS]]


def _writable(weight: Tensor, arguments: object) -> Tensor:
    """Return a copy that is batched wherever an argument is, so that it can take in values from
    them.
    """
    if private.in_torch_func():
        for argument in tensors_in(arguments):
            weight = weight + argument.new_zeros((), dtype=weight.dtype, device=weight.device)
    return private.watched_copy(weight)
