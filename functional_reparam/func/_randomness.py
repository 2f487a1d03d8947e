"""Giving the groups of one mapped call the draws that `randomness=` asks for."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import torch
from torch import Tensor

from .._base import torch_private as private
from .._base.draws import CPU, HOSTS, Draws, is_same_state, seed_from, set_state, state_of
from .._base.errors import describe
from ._batched_run import BatchedRun
from ._run import Run
from ._stand_ins.generators import MemberGenerators, Streams
from ._stand_ins.style import Style, current_style, index_order

Randomness: TypeAlias = str | Sequence[torch.Generator]
_Result = TypeVar("_Result")
_WORDS = ("error", "same", "different")


def require_randomness(randomness: object) -> None:
    """Refuse what is neither one of torch's three words nor a generator for each member."""
    expected = f"randomness must be one of {_WORDS}, or a list with a generator for each member"
    if isinstance(randomness, str):
        if randomness not in _WORDS:
            raise RuntimeError(f"{expected}, not {randomness!r}.")
        return
    if not isinstance(randomness, Sequence):
        raise TypeError(f"{expected}, not {describe(randomness)}.")
    seen = {id(torch.default_generator)}
    for number, generator in enumerate(randomness):
        if not isinstance(generator, torch.Generator):
            raise TypeError(f"{expected}, but entry {number} is {describe(generator)}.")
        if id(generator) in seen:
            raise ValueError(
                f"Each member needs a generator of its own, but randomness[{number}] is an earlier "
                "one or torch's global one. Make each with torch.Generator().manual_seed(seed)."
            )
        seen.add(id(generator))


def draws_for(randomness: Randomness, count: int) -> "CallDraws":
    if not isinstance(randomness, str):
        return _OwnGenerators(randomness, count)
    return _SameDraws() if randomness == "same" else CallDraws(randomness)


class CallDraws:
    """The draws of a call in which members draw nothing, or each the next numbers.

    Attributes:
        word: The `randomness=` for torch's level.
        shares_host_draws: Whether all members may get one draw of Python or of numpy.
    """

    shares_host_draws = False

    def __init__(self, word: str) -> None:
        self.word = word

    def style(self, numbers: Sequence[int]) -> Style:
        """Return the style of a run of these members."""
        return current_style()

    def before(self, numbers: Sequence[int], tensors: list[Tensor]) -> Draws:
        """Return the state of the generators that a run of these members may use."""
        return Draws({tensor.device for tensor in tensors} if self.word != "error" else ())

    def run(self, run: Run, function: Callable[[], _Result]) -> _Result:
        """Run the function of some members."""
        if not (self.word == "different" and isinstance(run, BatchedRun)):
            return function()
        run.seed, start = torch.initial_seed(), run.draws.states[CPU]
        run.seeded = torch.Generator("cpu").manual_seed(run.seed).get_state()
        if not is_same_state(start, run.seeded):
            return function()
        # Setting the seed that was just set changes nothing, so it shows only on a marked one.
        try:
            run.seed, run.draws.states[CPU] = _flip_seed(), state_of(CPU)
            return function()
        finally:
            run.draws.states[CPU] = start
            if torch.initial_seed() == run.seed:
                _flip_seed()

    def undo(self, run: Run) -> None:
        """Take back the draws of a run that must start again.

        Those of Python and numpy stay, since another thread may have made them.
        """
        run.draws.only([each for each in run.generators_used() if each not in HOSTS]).rewind()

    def keep(self, run: Run) -> None:
        """Take note of the draws of a run that has finished."""
        if self.word == "error" and any(each not in HOSTS for each in run.generators_used()):
            raise RuntimeError(
                "The function draws random numbers, which randomness='error' forbids. Pass "
                "randomness='different' or 'same', or run the module in eval mode."
            )

    def finish(self) -> None:
        """Leave the generators as the next call must find them."""


@private.hidden
def _flip_seed() -> int:
    """Change the seed that the CPU's generator reports, but none of its draws. Return it."""
    state = state_of(CPU)
    state[:8] ^= 0xA5
    set_state(CPU, state)
    return torch.initial_seed()


class _SameDraws(CallDraws):
    """Starts each group from the same state."""

    shares_host_draws = True

    def __init__(self) -> None:
        super().__init__("same")
        self._start, self._end = Draws(), Draws()
        self._uneven: set[Any] = set()  # The generators that the groups have moved unequally.

    def style(self, numbers: Sequence[int]) -> Style:
        return current_style()._replace(draw_order=index_order)

    def undo(self, run: Run) -> None:
        run.draws.only(run.generators_used()).rewind()

    def keep(self, run: Run) -> None:
        for source in run.generators_used():
            end = state_of(source)
            if not is_same_state(self._end.states.setdefault(source, end), end):
                self._uneven.add(source)
            set_state(source, self._start.states.setdefault(source, run.draws.states[source]))

    def finish(self) -> None:
        self._end.rewind()
        for source in self._uneven:  # No state says which group went furthest.
            seed_from(source, self._end.states[source])


class _OwnGenerators(CallDraws):
    """Has each member draw from its own generator. Torch's level refuses any draw that cannot."""

    def __init__(self, generators: Sequence[torch.Generator], count: int) -> None:
        if len(generators) != count:
            raise ValueError(
                f"randomness has {len(generators)} generators, but there are {count} members. "
                "Pass one for each."
            )
        super().__init__("error")
        self._streams = list(map(Streams, generators))

    def style(self, numbers: Sequence[int]) -> Style:
        streams = [self._streams[number] for number in numbers] if self._streams else []
        generators = MemberGenerators(streams or [Streams(torch.Generator())])
        return current_style()._replace(draw_order=index_order, generators=generators)

    def before(self, numbers: Sequence[int], tensors: list[Tensor]) -> Draws:
        return Draws([self._streams[number] for number in numbers])

    def run(self, run: Run, function: Callable[[], _Result]) -> _Result:
        generators = run.style.generators
        assert generators is not None
        for member in generators.members:
            run.draws.add(member)
        devices = [source for source in run.draws.states if isinstance(source, torch.device)]
        return generators.run(function, devices, run.levels[0] if run.levels else None)

    def undo(self, run: Run) -> None:
        run.draws.only([each for each in run.draws.states if each not in HOSTS]).rewind()

    def keep(self, run: Run) -> None:
        pass

    def finish(self) -> None:
        for member in self._streams:
            member.finish()
