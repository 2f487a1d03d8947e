"""Finding the members' gradients: by factors if that can be proved right, and else whole."""

import functools
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..._base import torch_private as private
from ..._base.autocast import outside_autocast
from .._mapped_call import MappedCall
from .._members import Members, Results
from .._objective import Objective
from .._observing import is_out_of_memory
from .._randomness import CallDraws
from .._run import Run, Stop
from .blocks import blocks_of
from .gradients import Gradients, Part
from .stacked import Stacked
from .taps import TappedRun


@dataclass
class Experience:
    """What earlier calls of one function have shown. It decides only how fast the next one is.

    Attributes:
        escaped: The places of the leaves that got a gradient past all cuts.
        can_factor: False once a run with cuts has failed.
    """

    escaped: set[int] = field(default_factory=set)
    can_factor: bool = True


class _Escaped(Exception):
    """More leaves have escaped, so the run must be repeated with a copy of them for each member."""


class PerSampleCall:
    """One call, on all members or on one chunk after another."""

    def __init__(
        self, objective: Objective, members: Members, draws: CallDraws, experience: Experience
    ) -> None:
        self._objective, self._draws, self._experience = objective, draws, experience
        self._whole = MappedCall(objective.with_gradient, {}, members, 0, draws)
        self._tapped = _TappedCall(objective, members, draws, experience.escaped)
        self._last: MappedCall = self._whole

    def gradients(self, chunk: Members) -> tuple[Gradients, Any]:
        """Return a chunk's gradients, and its values with what else the function returns."""
        leaves, structure = self._objective.leaves, self._objective.structure
        if not len(chunk):
            return Gradients(0, leaves, structure, [], []), self._objective.of_nobody(chunk)
        while self._experience.can_factor and _may_factor(leaves):
            before = self._draws.before(chunk.numbers, [*leaves, *chunk.tensors()])
            try:
                self._last = self._tapped
                return self._tapped.gradients(chunk)
            except _Escaped:
                pass
            except Exception as error:  # If it is a bug in the function, the plain path shows it.
                if is_out_of_memory(error):
                    raise
                self._experience.can_factor = False
            before.only(before.moved()).rewind()
        self._last = self._whole
        stacks, output = self._whole.results(chunk.after(leaves)).output()
        everyone = torch.arange(len(chunk), device=leaves[0].device)
        parts = [Part(everyone, Stacked(place, stack)) for place, stack in enumerate(stacks)]
        return Gradients(len(chunk), leaves, structure, parts, []), output

    def finish(self, name: str, warned: set[str]) -> None:
        self._last.finish(name, warned)


def _may_factor(leaves: list[Tensor]) -> bool:
    if private.in_torch_func() or private.in_forward_mode() or torch.is_inference_mode_enabled():
        return False
    return all(leaf.is_floating_point() and private.has_values(leaf) for leaf in leaves)


class _TappedCall(MappedCall):
    """Runs each group with cuts, and takes its backward pass at once."""

    batches_one_member = True  # Only a level tells what is shared.

    def __init__(
        self, objective: Objective, members: Members, draws: CallDraws, escaped: set[int]
    ) -> None:
        super().__init__(
            functools.partial(_tapped_output, objective, escaped), {}, members, 0, draws
        )
        self._objective, self._escaped = objective, escaped

    def gradients(self, chunk: Members) -> tuple[Gradients, Any]:
        given, structure = self._objective.leaves, self._objective.structure
        self._leaves = [leaf.detach().requires_grad_() for leaf in given]
        self._first = chunk.numbers[0]
        self._parts: list[Part] = []
        self._kept: list[tuple[Tensor, int]] = []
        try:
            with torch.enable_grad():
                output = self.results(chunk.after(self._leaves)).output()
            return Gradients(len(chunk), given, structure, self._parts, self._kept), output
        finally:
            del self._leaves, self._parts, self._kept

    def new_run(self, members: Members, *args: Any) -> TappedRun:
        run = TappedRun(*args)
        run.size, run.style = len(members), run.style._replace(is_differentiated=True)
        return run

    def run_members(self, run: Run, members: Members, args: Any) -> Any:
        return super().run_members(run, members, (run, *args))

    def try_together(self, members: Members, splits: int) -> Results | Stop:
        outcome = super().try_together(members, splits)
        if isinstance(outcome, Stop) and outcome.groups is None:
            raise RuntimeError(outcome.cause)
        return outcome

    def finish_run(self, run: Run, members: Members, results: Results, splits: int) -> Results:
        assert isinstance(run, TappedRun)
        results = super().finish_run(run, members, results, splits)
        if any(private.version(tensor) != version for tensor, version in run.inputs):
            raise RuntimeError("A layer's input has been changed in place.")
        found = self._backward(results.leaves[0], [cut.probe for cut in run.cuts])
        cuts = [(cut, each) for cut, each in zip(run.cuts, found, strict=True) if each is not None]
        self._kept += [(private.version_watch(x), version) for x, version in run.inputs]
        del found, run.cuts, run.inputs
        positions = torch.tensor(members.numbers, device=self._leaves[0].device) - self._first
        blocks = functools.partial(blocks_of, cuts, self._leaves)
        self._parts += [Part(positions, block) for block in outside_autocast(self._leaves, blocks)]
        return results.with_stacked([tensor.detach() for tensor in results.stacked()])

    def _backward(self, values: Tensor, probes: list[Tensor]) -> list[Tensor | None]:
        """Return the probes' gradients, unless a leaf gets one too."""
        if not values.requires_grad:
            return [None] * len(probes)
        found = torch.autograd.grad(values.sum(), probes + self._leaves, allow_unused=True)
        escaped = {i for i, each in enumerate(found[len(probes) :]) if each is not None}
        if escaped & self._escaped or len(escaped | self._escaped) == len(self._leaves):
            raise RuntimeError("Nothing can be factored.")
        if escaped:
            self._escaped |= escaped
            raise _Escaped
        return list(found[: len(probes)])


def _tapped_output(
    objective: Objective, escaped: set[int], run: TappedRun, leaves: list[Tensor], *member: Any
) -> Any:
    with private.without_function_modes():
        leaves = [run.own(leaf) if place in escaped else leaf for place, leaf in enumerate(leaves)]
    value, aux = objective(leaves, *member)
    with private.without_function_modes():
        return run.own(value), aux
