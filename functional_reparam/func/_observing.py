"""The mode under which `fr.func` runs a function."""

import functools
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.hooks import RemovableHandle

from .._base import torch_private as private
from .._base.tensors import is_inexact, tensors_in
from .._base.writes import GET_DATA, is_in_place, may_write, written_by
from ._blame import blame
from ._run import Restart, Run, Stop
from ._shortcuts import may_decline
from ._stand_ins.accessors import GET_REQUIRES_GRAD
from ._stand_ins.draws import device_of_draw, may_draw
from ._stand_ins.mode import REPLACEMENTS, StandIns, has_subclass, in_mode, stand_ins_for
from ._stand_ins.style import current_style, in_style

_Result = TypeVar("_Result")
# These hand a tensor's values to Python.
_READS = frozenset(
    {
        *(Tensor.__bool__, Tensor.__int__, Tensor.__float__, Tensor.__complex__, Tensor.__index__),
        *(Tensor.item, Tensor.tolist, Tensor.is_nonzero, torch.is_nonzero),
    }
)
_BACKWARD = torch.autograd.grad, torch.autograd.backward, Tensor.backward
_WATCH_GRADIENT = Tensor.register_hook, Tensor.retain_grad


def observe(run: Run, function: Callable[[], _Result]) -> _Result:
    """Run `function`, and keep its record in `run`. Nested runs share one mode."""
    styled = functools.partial(in_style, run.style, function)
    mode = _running_observer()
    if mode is None:
        return in_mode(_Observer([run]), styled)
    outer = mode.runs
    try:
        mode.set_runs([*outer, run])
        return styled()
    finally:
        mode.set_runs(outer)


def for_each_member(tensors: list[Tensor]) -> list[Tensor]:
    """Give each member its own copy of shared inputs, for a backward that need not be linear."""
    mode = _running_observer()
    return tensors if mode is None else mode.for_each_member(tensors)


def _running_observer() -> "_Observer | None":
    return next((m for m in private.function_modes()[::-1] if isinstance(m, _Observer)), None)


class _Observer(StandIns):
    """Lets Python read what all members agree on, and tells the runs of draws and writes."""

    def __init__(self, runs: list[Run]) -> None:
        self.set_runs(runs)

    def set_runs(self, runs: list[Run]) -> None:
        self.runs, self.follows = runs, any(run.follows for run in runs)
        self.interceptor = next((run for run in runs if run.intercepts), None)

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kind = _kind_of(func)
        if kind == "attribute":
            return func(*args)
        if kind == "read":
            if func is Tensor.__bool__ and may_decline(args[0]):
                return False
            return func(self._agreed(args[0].bool() if func is Tensor.__bool__ else args[0]))
        if self.interceptor is None or has_subclass(types):
            return self._run(types, func, args, kwargs or {})
        return self.interceptor.intercept(
            func, args, kwargs or {}, functools.partial(self._run, ())
        )

    def _run(self, types: Any, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        kind = _kind_of(func)
        is_ordinary = kind == "ordinary" or (kind == "cast" and not private.is_any_autocast_on())
        if is_ordinary and not (kwargs or self.follows):  # Most calls, by a short way.
            try:
                return func(*args)
            except Exception as error:
                return self._after_failure(func, args, {}, error)
        if func == GET_REQUIRES_GRAD:
            return self._gradient_level(args[0]) is not None
        if func in _WATCH_GRADIENT and self._skips_hook(args[0]):
            return RemovableHandle(OrderedDict()) if func is Tensor.register_hook else None
        if func is private.CUSTOM_FUNCTION and may_not_be_linear(args[0]):
            args = args[0], *self.for_each_member(list(args[1:]))
        return self._run_watched(func, types, args, kwargs)

    def _run_watched(self, func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if may_draw(func) or "generator" in kwargs:
            self._before_draw(args, kwargs)
        for target in args[:1] if func == GET_DATA else written_by(func, args, kwargs):
            for run in self.runs:
                run.before_write(target, func)
        try:
            result = self.run(func, types, args, kwargs)
        except Exception as error:
            result = self._after_failure(func, args, kwargs, error)
        for run in reversed(self.runs if result is not NotImplemented else []):
            result = run.after(func, args, kwargs, result)
            if run.owns_backward:  # It must do the same again when the outer runs are over.
                break
        return result

    def _before_draw(self, args: Any, kwargs: dict[str, Any]) -> None:
        device, generators = device_of_draw(args, kwargs), current_style().generators
        if generators is not None:
            generators.borrow(device)
        for run in self.runs:
            run.before_draw()
            run.draws.add(device)
            run.draws.add(kwargs.get("generator"))

    def _gradient_level(self, tensor: Tensor) -> int | None:
        """Return the level in which a tensor needs a gradient, as it would in a loop."""
        below = private.without_batching(tensor)
        if below.requires_grad:
            return private.level_of(below)
        levels = (run.hidden_gradient_level(tensor) for run in reversed(self.runs))
        return next((level for level in levels if level is not None), None)

    def _skips_hook(self, tensor: Tensor) -> bool:
        """Return whether a hook is left for a recomputation. Loop if it would see a sum."""
        level = self._gradient_level(tensor)
        if level is None:
            return False
        for run in self.runs:
            if run.levels and run.levels[0] > level:
                run.restart(Stop(blame(_NEEDS_ONE_GRADIENT)))
        return not private.without_batching(tensor).requires_grad

    def for_each_member(self, values: list[Any]) -> list[Any]:
        tensors = [value for value in values if isinstance(value, Tensor)]
        batched = {level for tensor in tensors for level in private.batch_levels(tensor)}
        with private.without_function_modes():
            for run in self.runs if torch.is_grad_enabled() else ():
                if run.levels and run.levels[0] not in batched:
                    values = [self._own(value, run) for value in values]
        return values

    def _own(self, value: Any, run: Run) -> Any:
        """Give each member a value of its own, if its gradient would be summed over them."""
        if not isinstance(value, Tensor):
            return value
        if any(level < run.levels[0] for level in private.gradient_levels(value)):
            return run.for_each_member(value)
        level = self._gradient_level(value)
        if level is not None and level < run.levels[0]:  # It comes from a later recomputation.
            run.restart(Stop(blame(_NEEDS_ONE_GRADIENT)))
        return value

    def _owner(self, level: int) -> Run | None:
        return next((run for run in reversed(self.runs) if level in run.levels), None)

    def _after_failure(self, func: Any, args: Any, kwargs: dict[str, Any], error: Exception) -> Any:
        """Return an operator's result on agreed masks and sizes, or have the members loop.

        Only a loop shows which members the error is meant for.
        """
        if is_out_of_memory(error):
            raise error
        tensors = [*tensors_in((args, kwargs)), *_slice_bounds(args)]
        levels = [level for tensor in tensors for level in private.batch_levels(tensor)]
        if levels and isinstance(error, RuntimeError) and func not in _BACKWARD:
            try:
                result = self._on_agreed_values(func, args, kwargs)
            except Restart:
                for run in self.runs if is_in_place(func) else ():  # A batched blank may help.
                    run.stop = run.stop and run.stop._replace(is_write=True)
                raise
            if result is not NotImplemented:
                return result
        stop = Stop(blame("cannot be batched", error), is_write=is_in_place(func))
        owner = self._owner(max(levels)) if levels else None
        if owner is not None:
            owner.restart(stop)
        # `vmap` also refuses some operators on shared tensors, such as draws.
        batched = [run for run in self.runs if run.levels]
        if batched and not levels and isinstance(error, RuntimeError):
            batched[-1].stop = batched[-1].stop or stop
        raise error

    def _on_agreed_values(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run an operator that failed on batched tensors, if only its masks or sizes were."""
        data = args[0] if args and (is_in_place(func) or func is Tensor.__getitem__) else None
        for may_steer in (_is_mask_or_size, _is_integral):
            args, kwargs = private.pytree.tree_map(
                functools.partial(self._fixed, may_steer, data), (args, kwargs)
            )
            try:
                return self.run(func, (), args, kwargs)
            except Exception:
                continue
        return NotImplemented

    def _fixed(self, may_steer: Callable[[Tensor], bool], data: Any, value: Any) -> Any:
        if isinstance(value, slice):
            bounds = value.start, value.stop, value.step
            return slice(*[self._fixed(may_steer, data, bound) for bound in bounds])
        steers = isinstance(value, Tensor) and value is not data and may_steer(value)
        return self._agreed(value) if steers else value

    def _agreed(self, tensor: Tensor) -> Tensor:
        """Return the value that all members have. If they differ, the run starts again."""
        levels = private.batch_levels(tensor)
        if not levels:
            return tensor
        for run in self.runs:
            run.before_read(levels)
        return self._first_of_equals(tensor, levels)

    @private.hidden
    def _first_of_equals(self, tensor: Tensor, levels: list[int]) -> Tensor:
        values = private.values_by_member(tensor)
        for level in levels:
            groups = _groups(values)
            if len(groups) > 1:
                owner = self._owner(level)
                if owner is None:
                    raise RuntimeError(_NOT_OURS)
                owner.restart(Stop(blame("reads a value on which the members differ"), groups))
            values = values[0]
        return values.clone()


def may_not_be_linear(function: type) -> bool:
    """Return whether the backward of an `autograd.Function` may clip, say. Ours never do."""
    return function.__module__.partition(".")[0] != __name__.partition(".")[0]


_NEEDS_ONE_GRADIENT = "needs the gradient of one member at a time"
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
    """Sort a function into "read", "attribute", "ordinary", "cast" and "special".

    A cast is ordinary unless autocast is on. A special function always needs a closer look.
    """
    if func in _READS:
        return "read"
    is_special = func in (*_BACKWARD, *_WATCH_GRADIENT, functional.multi_head_attention_forward)
    if is_special or func in REPLACEMENTS or may_write(func) or may_draw(func):
        return "special"
    if getattr(func, "__name__", "") == "__get__":
        return "attribute"
    return "cast" if stand_ins_for(func) else "ordinary"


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
