"""A generator for each member of a `vmap`, which stands in for the global ones."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch

from ..._base import torch_private as private
from ..._base.draws import CPU, Draws, is_same_state, seed_from, set_state, state_of, with_index

_Result = TypeVar("_Result")


class Streams:
    """One member's random streams in one call: its generator, and one for each other device.

    Those others start from the state that the generator had when the call began.
    """

    def __init__(self, generator: torch.Generator) -> None:
        self.generator, self.device = generator, with_index(generator.device)
        self._first = state_of(generator)
        self._others: dict[torch.device, Any] = {}

    def load(self, device: torch.device) -> None:
        """Put this member's state into the global generator of a device."""
        if device == self.device:
            set_state(device, self.generator.get_state())
        elif device in self._others:
            set_state(device, self._others[device])
        else:
            seed_from(device, [self._first, device.type, device.index])

    def store(self, device: torch.device) -> None:
        """Take this member's state back."""
        if device == self.device:
            self.generator.set_state(state_of(device))
        else:
            self._others[device] = state_of(device)

    def get_state(self) -> list[Any]:
        return [self.generator.get_state(), *self._others, *self._others.values()]

    def set_state(self, state: list[Any]) -> None:
        count = len(state) // 2
        self.generator.set_state(state[0])
        self._others = dict(zip(state[1 : 1 + count], state[1 + count :], strict=True))

    @private.hidden
    def finish(self) -> None:
        """Move the generator on if only other devices drew, so that the next call differs."""
        if self._others and is_same_state(self._first, self.generator.get_state()):
            torch.rand((), generator=self.generator, device=self.device)


class GeneratorInUse(RuntimeError):
    """The function has seeded or restored a global generator, which each member must do alone."""


class MemberGenerators:
    """Lends the global generators to the members that run.

    A member that runs alone has them for its whole run. Members that run together take turns at
    each draw. Between the draws a global generator then holds a state that no seed gives, so that
    it shows if the function sets it.

    Attributes:
        level: The `vmap` level of members that run together, or None for one alone.
    """

    def __init__(self, members: Sequence[Streams]) -> None:
        self.members = members
        self.level: int | None = None
        self._before = Draws()
        self._left: dict[torch.device, Any] = {}  # The state in which each was left.

    def run(
        self, function: Callable[[], _Result], devices: Iterable[torch.device], level: int | None
    ) -> _Result:
        """Run the members' function, and then give the global generators back."""
        outer = self.level, self._before, self._left
        self.level, self._before, self._left = level, Draws(), {}
        try:
            for device in (CPU, self.members[0].device, *devices):
                self.borrow(device)
            result = function()
            self._give_back()
            return result
        finally:
            self._before.rewind()
            self.level, self._before, self._left = outer

    @private.hidden
    def borrow(self, device: torch.device) -> None:
        """Take over the global generator of a device, unless that is done."""
        device = with_index(device)
        if device.type == "meta" or device in self._left:
            return
        self._before.states[device] = state_of(device)
        if self.level is None:
            self.members[0].load(device)
        else:
            seed_from(device, [self._before.states[device]])
        self._left[device] = state_of(device)

    @private.hidden
    def _give_back(self) -> None:
        if self.level is not None:
            self._require_untouched()
            return
        for device, state in self._left.items():
            if not is_same_state(state, state_of(device)):
                self.members[0].store(device)

    def _require_untouched(self) -> None:
        if not all(is_same_state(state, state_of(each)) for each, state in self._left.items()):
            raise GeneratorInUse("The function sets torch's global generator itself.")

    def are_together(self) -> bool:
        """Return whether these members run together, and no other `vmap` has a say in a draw."""
        levels = private.vmap_randomness()
        return levels.pop(self.level or 0, None) is not None and set(levels.values()) <= {"same"}

    @private.hidden
    def are_on_cpu(self) -> bool:
        """Return whether a draw on the CPU can use each member's generator as it is."""
        self._require_untouched()
        return all(member.device == CPU for member in self.members)

    @private.hidden
    def draw_for_each(self, device: torch.device, draw: Callable[[int], _Result]) -> list[_Result]:
        """Return `draw(number)` of each member, with its state in the global generator."""
        device, results = with_index(device), []
        self.borrow(device)
        self._require_untouched()
        for number, member in enumerate(self.members):
            member.load(device)
            results.append(draw(number))
            member.store(device)
        self._left[device] = state_of(device)
        return results
