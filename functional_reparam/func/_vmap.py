"""A `vmap` whose result is that of a Python loop, and that batches all it can."""

import functools
import os
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._base import torch_private as private
from .._base.draws import Draws
from ._members import Members, Results, differs_by_member, joined, path_of
from ._observing import Restart, Run, is_out_of_memory
from ._trees import watch_structure

_Result = TypeVar("_Result")
# A branch may peel off one member after another. After this many splits a group runs as a loop,
# which keeps the work linear in the number of members.
_MOST_SPLITS = 6
# These make the tensors that code then fills in.
_BLANKS = {torch.zeros, torch.ones, torch.empty, torch.full}
_BLANKS |= {torch.zeros_like, torch.ones_like, torch.empty_like, torch.full_like}
_BLANKS |= {Tensor.new_zeros, Tensor.new_ones, Tensor.new_empty, Tensor.new_full}
_LIBRARIES = (os.path.dirname(torch.__file__), os.path.dirname(os.path.dirname(__file__)))


def vmap(
    f: Callable[..., Any],
    in_dims: Any = 0,
    out_dims: Any = 0,
    randomness: str = "error",
    *,
    chunk_size: int | None = None,
) -> Callable[..., Any]:
    """Map `f` over a dimension as `torch.func.vmap` does, also where that one raises.

    When Python reads a batched value, as `if`, `.item()` and a boolean index do, the run goes on
    if all members agree on it. If they do not, it starts again for each group that agrees. When an
    operator cannot be batched, the members run in a loop, with a warning. So `f` may be called
    more than once, and should have no side effects. Under `torch.compile` this is torch's `vmap`.

    Args:
        f: A function of pytrees that returns a pytree of tensors. Keywords are not mapped.
        in_dims: For each argument, or each of its leaves, the dimension to map over or None.
        out_dims: Where that dimension goes in each output.
        randomness: `"error"` forbids torch's random numbers. With `"same"` all members get one
            draw, and with `"different"` each its own.
        chunk_size: The most members to run together.

    Raises:
        ValueError: When the members' outputs differ in shape.
        RuntimeError: When a run must start again after `f` has written into an argument.

    Examples:
        >>> def mean_of_positive(x):
        ...     return x[x > 0].mean() if x.max() > 0 else x.new_zeros(())
        >>> fr.func.vmap(mean_of_positive)(torch.tensor([[1.0, 3.0], [-1.0, 4.0], [-1.0, -2.0]]))
        tensor([2., 4., 0.])
    """
    torchs = torch.func.vmap(f, in_dims, out_dims, randomness, chunk_size=chunk_size)
    if torch.compiler.is_compiling():
        return torchs
    warned: set[str] = set()

    @functools.wraps(torchs)
    def mapped(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return torchs(*args, **kwargs)
        private.check_out_dims(out_dims, f)
        members = Members.of(f, in_dims, args)
        if not len(members):
            return torchs(*args, **kwargs)
        call = MappedCall(f, kwargs, out_dims, randomness)
        call.has_parts = chunk_size is not None
        output = call.joined(members.chunks(chunk_size), 0).output()
        call.warn_of_loops(warned)
        return output

    return mapped


class _BatchedRun(Run):
    """Members that run together. Two precautions cost time, and are taken only on a second try.

    Attributes:
        marks_draws: With `randomness="different"`, Python must not read a random value: to start
            again only when the members disagree on it would make the commoner outcome commoner
            still. Which values are random shows in a level of one member, in which nothing but
            the draws is batched.
        follows: Batch each result of `torch.zeros` or the like, so that it can take batched values
            in place.
    """

    is_different = marks_draws = wants_marks = False
    carrier: Tensor  # Any tensor that is batched in the run's level.

    def after(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> Any:
        if not (self.follows and func in _BLANKS) or result.requires_grad:
            return result
        # An autograd.Function runs its forward below the level.
        is_inside = "Vmap" in private.torch_func_stack()[self.levels[0] - 1 :][:1]
        if not is_inside or result.layout != torch.strided:
            return result
        return result + self.carrier.new_zeros((), dtype=result.dtype, device=result.device)

    def before_read(self, levels: list[int]) -> None:
        if self.marks_draws and self.levels[1] in levels:
            raise Restart(self)
        is_unknown = self.is_different and not self.marks_draws and self.levels[0] in levels
        if is_unknown and self.draws.torch_drew():
            self.wants_marks = True
            raise Restart(self)


class MappedCall:
    """One call of a mapped function."""

    def __init__(
        self, f: Callable[..., Any], kwargs: dict[str, Any], out_dims: Any, randomness: str
    ) -> None:
        self.f, self.kwargs, self.out_dims, self.randomness = f, kwargs, out_dims, randomness
        self.has_parts = True  # Whether another run may follow one that has finished.
        self._loops: dict[str, None] = {}  # Why members had to run alone.
        self._marks_draws = self._batches_blanks = False
        self._written: set[int] = set()  # The leaves that finished runs have written.
        self._start: Draws | None = None
        self._end: Draws | None = None

    def each(self, parts: Iterable[Members], run: Callable[..., _Result]) -> Iterator[_Result]:
        """Run one part of the batch after another, with the draws that `randomness` asks for."""
        for part in parts:
            if self._start is not None and self.randomness != "different":
                self._start.rewind()
            yield run(part)
        if self._end is not None:
            self._end.rewind()

    def joined(self, parts: Iterable[Members], splits: int) -> Results:
        firsts: list[int] = []

        def run(part: Members) -> Results:
            firsts.append(part.numbers[0])
            return self.results(part, splits)

        return joined(list(self.each(parts, run)), firsts)

    def results(self, members: Members, splits: int = 0) -> Results:
        """Run members together if they can be, and else in groups."""
        if len(members) == 1:
            return self._alone(members)
        run, has_changed = self._begin(_BatchedRun, members)
        run.is_different, run.marks_draws = self.randomness == "different", self._marks_draws
        run.follows = self._batches_blanks
        groups, cause = None, None
        try:
            results = self._together(run, members)
        except Restart as restart:
            if restart.run is not run:
                raise
            groups, cause = restart.groups, restart.cause and _origin(restart, restart.cause)
            self._batches_blanks |= restart.is_write
        except Exception as error:  # If it is a bug in f, the loop raises it again.
            if is_out_of_memory(error):
                raise
            cause = _origin(error, error)
        else:
            if not (run.is_different and run.draws.host_drew()):
                return self._finish(run, members, results, splits > 0)
            del results
            cause = "the function draws from Python's or numpy's generator"
        # Outside the handlers, whose traceback holds the activations of the first try.
        if run.written() or has_changed():
            raise RuntimeError(self._written_too_early(run, members))
        run.draws.rewind()
        self._marks_draws |= run.wants_marks
        if (run.marks_draws, run.follows) != (self._marks_draws, self._batches_blanks):
            return self.results(members, splits)
        if groups is None or splits >= _MOST_SPLITS:
            groups = [[member] for member in range(len(members))]
        results = self._apart(members, groups, splits + 1)
        if cause:
            self._loops[cause] = None
        return results

    def _begin(self, kind: type[Any], members: Members) -> tuple[Any, Callable[[], bool]]:
        # Containers among the arguments are rebuilt for each run, but other objects are not.
        others = [leaf for leaf in members.leaves if not isinstance(leaf, Tensor)], self.kwargs
        hidden, has_changed = watch_structure(others)
        return kind(members.tensors() + hidden), has_changed

    def _together(self, run: _BatchedRun, members: Members) -> Results:
        found: list[Results] = []

        def body(*args: Any) -> list[Tensor]:
            run.levels.append(private.current_level())
            if run.marks_draws and len(run.levels) == 1:
                once = torch.func.vmap(lambda _: body(*args), randomness="different")
                return [tensor.squeeze(0) for tensor in once(torch.empty(1))]
            if run.follows:
                pairs = zip(private.pytree.tree_leaves(args), members.dims, strict=True)
                run.carrier = next(leaf for leaf, dim in pairs if dim is not None)
            found.append(Results.of(run.call(lambda: self.f(*args, **self.kwargs)), self.out_dims))
            return found[0].stacked()

        flat = members.dims, members.leaves, members.spec
        stacked = private.flat_vmap(body, len(members), *flat, self.randomness)
        return found.pop().with_stacked(stacked)

    def _alone(self, member: Members) -> Results:
        run, _ = self._begin(Run, member)
        output = run.call(lambda: self.f(*member.spec.unflatten(member.only()), **self.kwargs))
        if self.randomness == "error" and run.draws.torch_drew():
            raise RuntimeError(
                "The function draws random numbers, which randomness='error' forbids. Pass "
                "randomness='different' or 'same' to vmap, or run the module in eval mode."
            )
        results = Results.of(output, self.out_dims)
        results = results.with_stacked([tensor[None] for tensor in results.stacked()])
        return self._finish(run, member, results, False)

    def _finish(self, run: Run, members: Members, results: Results, is_group: bool) -> Results:
        for place, (leaf, dim) in enumerate(zip(results.leaves, results.dims, strict=True)):
            is_shared = dim is None and isinstance(leaf, Tensor)
            if is_shared and set(private.batch_levels(leaf)).intersection(run.levels):
                raise ValueError(differs_by_member(results.name(place)))
        places = [i for i, leaf in enumerate(members.leaves) if isinstance(leaf, Tensor)]
        for index in run.written():
            if index < len(places) and members.dims[places[index]] is not None:
                self._written.add(places[index])
            elif is_group:  # Once for each group is neither torch's result nor a loop's.
                raise RuntimeError(self._written_too_early(run, members))
        if (
            self.has_parts
            and self.randomness != "different"
            and (run.draws.torch_drew() or run.draws.host_drew())
        ):
            self._start, self._end = run.draws, run.draws.now()
        return results

    def _apart(self, members: Members, groups: list[list[int]], splits: int) -> Results:
        self.has_parts = True
        order, sizes = list(chain.from_iterable(groups)), list(map(len, groups))
        if order == sorted(order):
            return self.joined(members.split(sizes), splits)
        copies = members.in_order(order)
        results, back = self.joined(copies.split(sizes), splits), torch.tensor(order).argsort()

        def restored(tensor: Tensor, dim: Any = 0) -> Tensor:
            return tensor.index_select(dim, back.to(tensor.device))

        for place in self._written:
            members.leaves[place].copy_(restored(copies.leaves[place], members.dims[place]))
        return results.with_stacked(list(map(restored, results.stacked())))

    def _written_too_early(self, run: Run, members: Members) -> str:
        written = {id(run.tensors[index]) for index in run.written()}
        places = [place for place, leaf in enumerate(members.leaves) if id(leaf) in written]
        name = f"its argument args{path_of(members.spec, places[0])}" if places else "an argument"
        return (
            f"The function wrote into {name} in place, but the members cannot all run together, "
            "and vmap would repeat that write for each group. Work on a copy and return it, or "
            "pass chunk_size=1."
        )

    def warn_of_loops(self, warned: set[str]) -> None:
        """Say why members ran one by one, unless `warned` has that cause."""
        for cause in self._loops.keys() - warned:
            warned.add(cause)
            warnings.warn(f"fr.func.vmap ran as a loop, because {cause}", stacklevel=3)


def _origin(raised: BaseException, error: Exception) -> str:
    """Return the user's line that failed under `vmap`, and torch's reason."""
    frames = traceback.extract_tb(raised.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(_LIBRARIES)]
    frame, reason = (own or frames)[-1], str(error.__cause__ or error).partition("\n")[0]
    return f"{frame.filename}:{frame.lineno} cannot be batched: `{frame.line}`. {reason[:200]}"
