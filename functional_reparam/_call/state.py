"""The state of one call: copies of what its forward may write, and what became of them."""

from collections.abc import Callable, Collection
from typing import Any, cast

import torch
from torch import Tensor

from .._base import torch_private as private
from .._base.code import cached_by_class
from .._base.protocol import Tensors
from .._base.tensors import known_to_differ, tensors_in
from .._base.torch_private import BUFFERS, PARAMETERS
from .._modules.replica.bytecode import names_in_use
from .._modules.survey import Survey, tensor_dict
from .._weights.checking import note_resized
from .._weights.derive import Weight
from .._weights.reach import take_write
from . import guards, norm_layers
from .attributes import custom_modules
from .changes import assert_unchanged, changed_state, lost_state_message, lost_write_message
from .options import CallOptions, is_discarded
from .weights import CallWeights
from .writes import Writes


class CallState:
    """Makes the copies.

    Attributes:
        copies: By first name, the buffers and the parameters that the forward may write.
    """

    def __init__(self, weights: CallWeights, writes: Writes, arguments: object) -> None:
        self.weights, self.writes, self.survey = weights, writes, weights.plan.survey
        self.values = cast(Tensors, weights.values)  # All that the forward may write is built.
        self.copies = {name: _writable(self.values[name], arguments) for name in writes.parameters}
        self._rebound: dict[str, Any] = {}  # By path, what `functional_call` has handed back.
        self._before = self.values
        # The buffers that only their norm layer writes, which copies them itself.
        self._statistics: dict[str, None] = {}
        self._certain: set[str] = set()
        for name, is_statistic, may_resize in self.survey.cached(_buffers):
            if is_statistic and not (writes.statistics or name in weights.plan.chains):
                self._statistics[name] = None
                continue
            # Torch fails on a copy-on-write tensor that is resized.
            copy = Tensor.clone if may_resize else private.watched_copy
            self.copies[name] = copy(self.values[name])

    def watch(self, twins: list[Any]) -> None:
        """Have the replica's norm layers say what they write."""
        self.twins = twins
        for index in self.survey.cached(_norms):
            norm_layers.watch(
                twins[index], self.survey.paths[index], self._certain, self._statistics
            )

    def begin_after_train(self, frozen: Collection[str]) -> None:
        """Start from what the replica's `train()` has written, with these parameters frozen."""
        for name in frozen:
            detached = self.held(name).detach()
            self._seat(name, detached)
            (self.copies if name in self.copies else self.values)[name] = detached
        written = {name: self.copies[name].detach().clone() for name in self.writes.parameters}
        self._before = self.values | written

    def note_rebound(self, by_path: dict[str, Any]) -> None:
        """Note what each tensor has become. `functional_call` has put the old ones back."""
        self._rebound = by_path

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
        self._seat(name, self.copies[name])

    def _seat(self, name: str, tensor: Tensor) -> None:
        for index, kind, attribute in self.survey.slots[name].sites.values():
            tensor_dict(self.twins[index], kind)[attribute] = tensor

    def updates(self, options: CallOptions, caches: Collection[str]) -> Tensors:
        """Return the originals that the call has changed. Raise if they would be lost."""

        def is_kept(name: str) -> bool:
            return name not in caches and not (
                options.discard and is_discarded(name, options.discard)
            )

        tensors, returned = self.weights.tensors, options.return_updates
        if options.discard == ("*",):
            return {}
        guards.refuse_new_buffers(self.survey, self.twins, is_kept)
        state = {key: value.detach() for key, value in self.weights.state.items()}
        state = {key: value for key, value in state.items() if is_kept(key)} | self._buffers(
            is_kept
        )
        # Where values cannot be read, a link may return state that has not changed.
        certain = self._certain.union(
            [k for k, v in self.weights.state.items() if private.has_values(v)]
        )
        training = not returned and any([twin.training for twin in self.twins])
        updates = changed_state(tensors, state, certain, returned, training)
        written = self._parameters(is_kept, returned)
        if written and not returned:
            raise RuntimeError(lost_write_message(list(written)))
        if updates and not returned:
            raise RuntimeError(lost_state_message(list(updates), training))
        for key in updates if not torch.compiler.is_compiling() else ():
            if key in self.survey.slots and updates[key].shape != tensors[key].shape:
                note_resized(self.survey, key)
        # A recomputed checkpoint writes the replica's copies once more.
        updates = {key: new.clone() if key in self.copies else new for key, new in updates.items()}
        return updates | {
            key: new.clone()
            for name in written
            for key, new in self._stored(name, written[name]).items()
        }

    def held(self, name: str) -> Any:
        index, kind, attribute = self.survey.slots[name].sites[name]
        held = tensor_dict(self.twins[index], kind)
        return dict.get(held, attribute) if isinstance(held, dict) else held.get(attribute)

    def _buffers(self, is_kept: Callable[[str], bool]) -> Tensors:
        """Return the buffers that the call may have changed, if the originals can hold them."""
        plan, slots, after = self.weights.plan, self.survey.slots, {}
        carried = {
            path: self._rebound.get(path, self.held(name))
            for name in self.copies
            if slots[name].kind == BUFFERS and is_kept(name)
            for path in slots[name].sites
            if path in self._rebound or path in self.survey.dotted
        }
        for name in self._statistics:
            if self.held(name) is not self.values[name] and is_kept(name):
                after[name] = self.held(name)
        for path, new in (carried | after).items():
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
        order = self.survey.slots if self._statistics and carried else after
        return {name: after[name] for name in order if name in after}

    def _parameters(self, is_kept: Callable[[str], bool], returned: bool) -> Tensors:
        """Return the parameters that the forward has written or replaced, as it left them."""
        found = {}
        for name in dict.fromkeys([*self.writes.parameters, *self.survey.cached(_replaceable)]):
            old, new = self._before[name], self._rebound.get(name, self.held(name))
            is_tensor = isinstance(old, Tensor) and isinstance(new, Tensor)
            if new is old or not is_tensor or not is_kept(name) or private.is_unwritten(new):
                continue
            old, new = old.detach(), new.detach()
            if torch.compiler.is_compiling():
                # A graph returns it whether it changes or not, which suits only frozen ones.
                is_state = not (self.survey.slots[name].learns or name in self.weights.plan.chains)
                if returned and is_state:
                    found[name] = new
                else:
                    assert_unchanged(old.to(new), new, lost_write_message([name]))
            elif known_to_differ(old.to(new), new):  # A cast alone changes nothing.
                found[name] = new
        return found

    def _stored(self, name: str, weight: Tensor) -> Tensors:
        """Return the originals that give a parameter this value."""
        plan, tensors = self.weights.plan, self.weights.tensors
        chain = plan.chains.get(name)
        if chain is None or not chain.links:
            return {name: weight}
        if Weight(chain).count_varying(self.weights.given(chain), self.weights.mode_of(name)):
            deed, way_out = "writes the random or stateful weight", f"Pass discard={name!r}."
            raise RuntimeError(guards.cannot_hold_message(name, deed, way_out))
        return take_write(chain, weight, tensors, plan.pinned())


def _replaceable(survey: Survey) -> list[str]:
    """Return the parameters of modules that run code of the user's, which may assign to them."""
    custom = set(survey.cached(custom_modules))
    slots = survey.slots.items()
    return [n for n, s in slots if s.kind == PARAMETERS and s.sites[n][0] in custom]


@private.constant_while_tracing
@cached_by_class
def _resizes(cls: type) -> bool:
    return not names_in_use([cls]).isdisjoint(["resize_", "resize_as_"])


def _buffers(survey: Survey) -> list[tuple[str, bool, bool]]:
    """Return each buffer, whether only a norm layer of torch's has it, and if it may be resized."""
    found = []
    for name, slot in survey.slots.items():
        index, kind, attribute = slot.sites[name]
        if kind == BUFFERS:
            is_statistic = norm_layers.is_statistic(survey.modules[index], attribute)
            may_resize = not slot.tensor.numel() or _resizes(type(survey.modules[index]))
            found.append((name, is_statistic and len(slot.sites) == 1, may_resize))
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
