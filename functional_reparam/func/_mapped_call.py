"""One call of a mapped function: together if the members can be, and else in groups."""

import functools
import warnings
from collections.abc import Callable
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from .._base import torch_private as private
from .._base.draws import HOSTS
from .._base.tensors import tensors_in
from ._batched_run import BatchedRun
from ._blame import blame, users_line
from ._members import Members, Results, differs_by_member, joined
from ._observing import is_out_of_memory, observe
from ._randomness import CallDraws
from ._run import Restart, Run, Stop
from ._stand_ins.style import Style
from ._trees import watch_structure

# A branch may peel off one member after another. After this many splits a group runs as a loop,
# which keeps the work linear in the number of members.
_MOST_SPLITS = 6
# For fewer members than this, a split is no cause for a warning.
_FEWEST_FOR_A_WARNING = 4


class MappedCall:
    """Runs a function on all members, or on one chunk after another.

    Args:
        f: The function.
        kwargs: Its keywords, which are not mapped.
        members: All of them.
        out_dims: As in `vmap`.
        draws: What `randomness=` asks for.
    """

    batches_one_member = False

    def __init__(
        self,
        f: Callable[..., Any],
        kwargs: dict[str, Any],
        members: Members,
        out_dims: Any,
        draws: CallDraws,
    ) -> None:
        self.f, self.kwargs, self.out_dims = f, kwargs, out_dims
        self._draws = draws
        # Containers among the arguments are rebuilt for each run, but other objects are not.
        others = [leaf for leaf in members.leaves if not isinstance(leaf, Tensor)], kwargs
        self._hidden, self._others_have_changed = watch_structure(others)
        self._marks_draws = self._batches_blanks = False
        self._written: set[int] = set()  # The mapped leaves that finished runs have written.
        self._count, self._runs = len(members), 0
        self._loop_cause = self._split_cause = ""

    def in_chunks(self, members: Members, size: int | None) -> Results:
        """Return the results of all members, of which at most `size` run together."""
        if size is None or size >= len(members):
            return self.results(members)
        numbers = list(range(len(members)))
        return self._in_groups(members, [numbers[i : i + size] for i in numbers[::size]], 0)

    def results(self, members: Members, splits: int = 0) -> Results:
        """Run members together if they can be, and else in groups."""
        self._runs += 1
        if len(members) == 1 and not self.batches_one_member:
            return self._alone(members)
        outcome = self.try_together(members, splits)
        if isinstance(outcome, Results):
            return outcome
        if not len(members):
            blank = self._alone(members.blank())
            return blank.with_stacked([tensor[:0] for tensor in blank.stacked()])
        groups = outcome.groups
        if groups is None or splits >= _MOST_SPLITS:
            groups = [[member] for member in range(len(members))]
        results = self._in_groups(members, groups, splits + 1)
        if outcome.groups is None:
            self._loop_cause = self._loop_cause or outcome.cause
        else:
            self._split_cause = outcome.cause
        return results

    def finish(self, name: str, warned: set[str]) -> None:
        """End the call. Say why it cost as much as a loop, unless `warned` has that cause."""
        self._draws.finish()
        cause = self._loop_cause
        if not cause and self._runs >= self._count >= _FEWEST_FOR_A_WARNING:
            cause = self._split_cause
        if cause and cause not in warned:
            warned.add(cause)
            message = f"fr.func.{name} ran as a loop, because {cause}"
            warnings.warn_explicit(message, UserWarning, *users_line(), registry=_WARNED)

    def new_run(self, members: Members, tensors: list[Tensor], style: Style) -> BatchedRun:
        return BatchedRun(tensors, style)

    def run_members(self, run: Run, members: Members, args: Any) -> Any:
        """Return the function's output for some members."""
        call = functools.partial(self.f, *args, **self.kwargs)
        return self._draws.run(run, lambda: observe(run, call))

    def try_together(self, members: Members, splits: int) -> Results | Stop:
        """Return the members' results, or undo the run and return why they must part."""
        style = self._draws.style(members.numbers)
        run = self.new_run(members, members.tensors() + self._hidden, style)
        run.is_different, run.marks_draws = self._draws.word == "different", self._marks_draws
        run.follows = self._batches_blanks
        results = self._together(run, members)
        may_loop = results is not None and run.stop is None and not self._draws.shares_host_draws
        if may_loop and any(source in HOSTS for source in run.generators_used()):
            run.stop = Stop(blame("draws from Python's or numpy's generator"))
        if results is not None and run.stop is None:
            return self.finish_run(run, members, results, splits)

        assert run.stop is not None
        if run.written() or self._others_have_changed():
            raise RuntimeError(_written_too_early(run, members))
        self._draws.undo(run)
        self._marks_draws |= run.wants_marks
        self._batches_blanks |= run.stop.is_write
        if (run.marks_draws, run.follows) == (self._marks_draws, self._batches_blanks):
            return run.stop
        del results, run
        return self.try_together(members, splits)

    def _together(self, run: BatchedRun, members: Members) -> Results | None:
        """Return the results of a batched run, or None after setting `run.stop`."""
        found: list[Results] = []

        def in_level(mapped: list[Tensor]) -> list[Tensor]:
            run.levels.append(private.current_level())
            output = self.run_members(run, members, members.arguments(mapped))
            found.append(Results.of(output, self.out_dims))
            return found[0].stacked()

        def body(mapped: list[Tensor]) -> list[Tensor]:
            run.carrier = mapped[0]
            if not run.marks_draws:
                return in_level(mapped)
            run.levels.append(private.current_level())
            marked = private.flat_vmap(lambda _: in_level(mapped), 1, [], [], "different")
            return [tensor.squeeze(0) for tensor in marked]

        places = members.mapped()
        tensors, dims = [members.leaves[i] for i in places], [members.dims[i] or 0 for i in places]
        try:
            stacked = private.flat_vmap(body, len(members), tensors, dims, self._draws.word)
        except Restart:
            if run.stop is None:  # It is meant for a run around this one.
                raise
            return None
        except Exception as error:  # If it is a bug in f, the loop raises it again.
            if is_out_of_memory(error):
                raise
            run.stop = run.stop or Stop(blame("cannot be batched", error))
            return None
        return found.pop().with_stacked(stacked)

    def _alone(self, member: Members) -> Results:
        run = Run(member.tensors() + self._hidden, self._draws.style(member.numbers))
        results = Results.of(self.run_members(run, member, member.only()), self.out_dims)
        results = results.with_stacked([tensor[None] for tensor in results.stacked()])
        return self.finish_run(run, member, results, 0)

    def finish_run(self, run: Run, members: Members, results: Results, splits: int) -> Results:
        """Check and accept a run that has reached its end."""
        for place, (leaf, dim) in enumerate(zip(results.leaves, results.dims, strict=True)):
            for tensor in tensors_in(leaf) if dim is None else ():
                if set(private.batch_levels(tensor)).intersection(run.levels):
                    raise ValueError(differs_by_member(results.name(place)))
        places = [i for i, leaf in enumerate(members.leaves) if isinstance(leaf, Tensor)]
        for index in run.written():
            if index < len(places) and members.dims[places[index]] is not None:
                self._written.add(places[index])
            elif splits:  # Once for each group is neither torch's result nor a loop's.
                raise RuntimeError(_written_too_early(run, members))
        self._draws.keep(run)
        return results

    def _in_groups(self, members: Members, groups: list[list[int]], splits: int) -> Results:
        order, sizes = list(chain.from_iterable(groups)), list(map(len, groups))
        is_reordered = order != sorted(order)
        # Autograd forbids a write into a part that `split` gives of an activation.
        activations = [i for i in members.mapped() if _is_activation(members.leaves[i])]
        copied = members.mapped() if is_reordered else activations
        parts, results = [], []
        for part in (members.in_order(order) if is_reordered else members).split(sizes):
            parts.append(part.cloned(activations))
            results.append(self.results(parts[-1], splits))
        whole = joined(results, [part.numbers[0] for part in parts])
        back = torch.tensor(order, device="cpu").argsort()

        def restored(tensor: Tensor, dim: Any = 0) -> Tensor:
            return tensor.index_select(dim, back.to(tensor.device)) if is_reordered else tensor

        _refuse_stale_aliases(members, self._written, copied)
        for place in self._written.intersection(copied):
            dim = members.dims[place] or 0
            values = torch.cat([part.leaves[place] for part in parts], dim)
            members.leaves[place].copy_(restored(values, dim))
        return whole.with_stacked(list(map(restored, whole.stacked())))


_WARNED: dict[Any, Any] = {}  # So that a function that is mapped anew at each step warns once.


def _is_activation(tensor: Tensor) -> bool:
    with private.without_function_modes():
        return any(layer.grad_fn is not None for layer in private.wrappers(tensor))


def _refuse_stale_aliases(members: Members, written: set[int], copied: list[int]) -> None:
    """Refuse a write that should have shown in another argument, of which a group had a copy."""
    for place in written:
        tensor = members.leaves[place]
        for other, leaf in enumerate(members.leaves):
            is_other = isinstance(leaf, Tensor) and leaf is not tensor
            is_alias = is_other and private.memory_of(leaf) == private.memory_of(tensor)
            if is_alias and (place in copied or other in copied):
                raise RuntimeError(
                    f"The function writes into {members.name(place)}, which shares its memory with "
                    f"{members.name(other)}, but the members cannot all run together. Pass a clone "
                    "of one of the two, or write into a copy."
                )


def _written_too_early(run: Run, members: Members) -> str:
    written = {id(run.tensors[index]) for index in run.written()}
    places = [place for place, leaf in enumerate(members.leaves) if id(leaf) in written]
    name = f"its argument {members.name(places[0])}" if places else "an argument"
    return (
        f"The function wrote into {name} in place, but the members cannot all run together, and "
        "vmap would repeat that write for each group. Work on a copy and return it, or pass "
        "chunk_size=1."
    )
