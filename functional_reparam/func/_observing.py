"""The mode under which `fr.func` runs a function, and the record that it keeps of one run."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._base import torch_private as private
from .._base.draws import Draws
from .._base.tensors import is_inexact, known_to_differ, tensors_in
from .._base.writes import GET_DATA, SET_DATA, is_in_place, may_write, written_by
from ._stand_ins.mode import REPLACEMENTS, StandIns, in_mode

_Result = TypeVar("_Result")
# These hand a tensor's values to Python.
_READS = frozenset(
    {
        *(Tensor.__bool__, Tensor.__int__, Tensor.__float__, Tensor.__complex__, Tensor.__index__),
        *(Tensor.item, Tensor.tolist, Tensor.is_nonzero, torch.is_nonzero),
    }
)


class Restart(BaseException):
    """Ends a batched run. It is no `Exception`, so that a module's own handlers let it pass.

    Args:
        run: The run that must start again.
        groups: Its members in the groups that can go on together. None is each member alone.
        cause: The error of an operator that could not be batched.
        is_write: Whether that operator works in place.
    """

    def __init__(
        self,
        run: "Run",
        groups: list[list[int]] | None = None,
        cause: Exception | None = None,
        is_write: bool = False,
    ) -> None:
        self.run, self.groups, self.cause, self.is_write = run, groups, cause, is_write


class Run:
    """What one call of a function draws, and which of its arguments it writes.

    Attributes:
        draws: The generators before the call.
        levels: The `vmap` levels that belong to this run.
        owns_backward: Whether any backward pass through the run is observed too.
        aliased: The places in `tensors` of those whose `.data` it has used.
        follows: Whether `after` must be told of every operator.
    """

    follows = False

    def __init__(self, tensors: list[Tensor], owns_backward: bool = False) -> None:
        self.tensors, self.levels, self.owns_backward = tensors, list[int](), owns_backward
        with private.without_function_modes():
            self._plain = [private.unwrapped(tensor) for tensor in tensors]
            self._versions = private.versions(self._plain)
            self.draws = Draws({tensor.device for tensor in tensors}, hosts=True)
        self._before: dict[int, Tensor] = {}
        self.aliased: set[int] = set()

    def before_write(self, tensor: Tensor, func: Any) -> None:
        """Keep the values of the arguments that `func` may change through `tensor`."""
        with private.without_modes_or_transforms():
            for place in self._places.get(private.memory_of(tensor), ()):
                if func in (GET_DATA, SET_DATA):
                    self.aliased.add(place)
                if place not in self._before:
                    self._before[place] = self._plain[place].detach().clone()

    @functools.cached_property
    def _places(self) -> dict[int, list[int]]:
        places: dict[int, list[int]] = {}
        for place, tensor in enumerate(self._plain):
            places.setdefault(private.memory_of(tensor), []).append(place)
        return places

    def written(self) -> list[int]:
        """Return the places in `tensors` that have changed.

        Counters miss some, and modes miss others.
        """
        with private.without_modes_or_transforms():
            pairs = enumerate(zip(self._versions, private.versions(self._plain), strict=True))
            found = {place for place, (old, new) in pairs if old != new}
            for place, old in self._before.items():
                if known_to_differ(old, self._plain[place]):
                    found.add(place)
                elif not is_inexact(old):  # With the same values and no graph, nothing happened.
                    found.discard(place)
        return sorted(found)

    def before_read(self, levels: list[int]) -> None:
        """Prepare for Python to read a tensor that is batched in these levels."""

    def after(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> Any:
        """Return what the function gets as an operator's result."""
        return result

    def call(self, function: Callable[[], _Result]) -> _Result:
        """Run `function`, observed. Nested runs share one mode."""
        mode = next((m for m in private.function_modes()[::-1] if isinstance(m, _Observer)), None)
        if mode is None:
            return in_mode(_Observer([self]), function)
        outer = mode.runs
        try:
            mode.observe([*outer, self])
            return function()
        finally:
            mode.observe(outer)


class _Observer(StandIns):
    """Lets Python read what all members agree on, and tells the runs of draws and writes."""

    def __init__(self, runs: list[Run]) -> None:
        self.observe(runs)

    def observe(self, runs: list[Run]) -> None:
        self.runs, self.follows = runs, any(run.follows for run in runs)

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kind = _kind_of(func)
        if kind == "attribute":
            return func(*args)
        if kind == "ordinary" and not (kwargs or self.follows):  # Most calls, by a short way.
            try:
                return func(*args)
            except RuntimeError as error:
                if is_out_of_memory(error):
                    raise
        if kind == "read":
            return func(self._agreed(args[0].bool() if func is Tensor.__bool__ else args[0]))
        kwargs = kwargs or {}
        if "generator" in kwargs:
            for run in self.runs:
                run.draws.add(kwargs["generator"])
        for target in args[:1] if func == GET_DATA else written_by(func, args, kwargs):
            for run in self.runs:
                run.before_write(target, func)
        stand_in = REPLACEMENTS.get(func)
        try:
            result = (stand_in if stand_in and self._may_replace() else func)(*args, **kwargs)
        except RuntimeError as error:
            levels = [n for t in tensors_in((args, kwargs)) for n in private.batch_levels(t)]
            levels += [n for t in _slice_bounds(args) for n in private.batch_levels(t)]
            if not levels or is_out_of_memory(error):
                raise
            result = self._on_agreed_values(func, args, kwargs, max(levels), error)
        for run in reversed(self.runs):
            result = run.after(func, args, kwargs, result)
            if run.owns_backward:  # It must do the same again when the outer runs are over.
                break
        return result

    def _may_replace(self) -> bool:
        """Return False in a checkpoint that will be recomputed without this mode, and must match
        then.
        """
        is_checkpoint = not private.in_torch_func() and private.saving_hook() is not None
        return not is_checkpoint or any(run.owns_backward for run in self.runs)

    def _owner(self, level: int) -> Run | None:
        return next((run for run in reversed(self.runs) if level in run.levels), None)

    def _on_agreed_values(
        self, func: Any, args: Any, kwargs: dict[str, Any], level: int, error: RuntimeError
    ) -> Any:
        """Run an operator that failed on batched tensors, if only its masks or sizes were."""
        data = args[0] if args and (is_in_place(func) or func is Tensor.__getitem__) else None
        # No argument's values are the cause of an error in backward.
        for may_steer in () if func is torch.autograd.grad else (_is_mask_or_size, _is_integral):

            def fixed(value: Any, may_steer: Callable[[Tensor], bool] = may_steer) -> Any:
                if isinstance(value, slice):
                    return slice(*map(fixed, (value.start, value.stop, value.step)))
                steers = isinstance(value, Tensor) and value is not data and may_steer(value)
                return self._agreed(value) if steers else value

            args, kwargs = private.pytree.tree_map(fixed, (args, kwargs))
            try:
                return REPLACEMENTS.get(func, func)(*args, **kwargs)
            except RuntimeError:
                continue
        owner = self._owner(level)
        raise error if owner is None else Restart(owner, None, error, is_in_place(func))

    def _agreed(self, tensor: Tensor) -> Tensor:
        """Return the value that a tensor has in all members.

        If they differ, the run starts again.
        """
        levels = private.batch_levels(tensor)
        if not levels:
            return tensor
        for run in self.runs:
            run.before_read(levels)
        with private.without_modes_or_transforms():
            values = private.values_by_member(tensor)
            for level in levels:
                groups = _groups(values)
                if len(groups) > 1:
                    owner = self._owner(level)
                    raise RuntimeError(_NOT_OURS) if owner is None else Restart(owner, groups)
                values = values[0]
            return values.clone()


_NOT_OURS = (
    "Python reads a value on which the members of a torch.func.vmap differ. Use fr.func.vmap in "
    "place of that one too."
)


def _groups(values: Tensor) -> list[list[int]]:
    """Return the positions along the first dimension that hold equal values, in order."""
    rows = torch.empty(len(values), values[0].numel(), dtype=values.dtype, device="cpu")
    groups: dict[bytes, list[int]] = {}
    for member, row in enumerate(rows.copy_(values.reshape(rows.shape)).view(torch.uint8).numpy()):
        groups.setdefault(row.tobytes(), []).append(member)
    return list(groups.values())


@functools.lru_cache(maxsize=4096)
def _kind_of(func: Any) -> str:
    """Return one of "read", "attribute", "ordinary", or "special" for an operator that needs a
    look.
    """
    if func in _READS:
        return "read"
    if func in REPLACEMENTS or may_write(func) or func in (torch.autograd.grad, Tensor.backward):
        return "special"
    return "attribute" if getattr(func, "__name__", "") == "__get__" else "ordinary"


def _slice_bounds(args: Any) -> Iterator[Tensor]:
    for leaf in private.pytree.tree_leaves(args):
        if isinstance(leaf, slice):
            yield from tensors_in((leaf.start, leaf.stop, leaf.step))


def _is_mask_or_size(tensor: Tensor) -> bool:
    return tensor.dtype == torch.bool or (not tensor.ndim and _is_integral(tensor))


def _is_integral(tensor: Tensor) -> bool:
    return not is_inexact(tensor)


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether memory ran out. On a CPU torch says so only in words."""
    words = ("can't allocate memory", "not enough memory", "out of memory")
    is_typed = isinstance(error, (MemoryError, torch.OutOfMemoryError))
    return is_typed or any(each in str(error) for each in words)
