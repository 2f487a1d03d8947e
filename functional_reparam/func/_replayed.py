"""One call of the user's function, as a function of its tensors that can be repeated."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from .._base import torch_private as private
from ._following import Following
from ._replay import Replay, Start, changed_argument_error
from ._run import Run
from ._stand_ins.draws import memory_order
from ._stand_ins.style import Style, current_style, index_order
from ._trees import Skeleton, take_apart, watch_structure


class Replayed:
    """A call under `remat` or `eager`, while `torch.func` is running.

    Attributes:
        is_tracked: For each tensor among the arguments, whether it needs a gradient.
        drew: Whether the function draws random numbers.
    """

    def __init__(self, f: Callable[..., Any], arguments: Any, is_eager: bool) -> None:
        self._f, self._is_eager, self._name = f, is_eager, "eager" if is_eager else "remat"
        self._tensors, self._arguments = take_apart(arguments)
        levels = [private.gradient_levels(tensor) for tensor in self._tensors]
        self.is_tracked, self.drew = list(map(bool, levels)), False
        self._level = max((level for each in levels for level in each), default=0)
        style = eager_style() if is_eager else _remat_style()
        self._replay = Replay(f, self._tensors, style, self._name)
        self._results: Skeleton | None = None
        self._has_returned = False
        self._starts: dict[int, Start] = {}

    def take_tensors(self) -> list[Tensor]:
        """Return the tensors among the arguments, and hold them no longer."""
        tensors, self._tensors = self._tensors, []
        return tensors

    def batched_in_closure(self) -> list[str]:
        closure = self._replay.closure
        return [name for name, tensor in closure.items() if private.batch_levels(tensor)]

    def __call__(self, tensors: Sequence[Tensor], stream: int = 0) -> list[Tensor]:
        """Run the function. Runs with the same `stream` draw the same numbers."""
        args, kwargs = self._arguments.filled(tensors)
        if stream not in self._starts:
            return self._first(list(tensors), stream, args, kwargs)
        output = self._replay.again(lambda: self._f(*args, **kwargs), self._starts[stream])
        return self._tensors_of(output)

    def _first(self, tensors: list[Tensor], stream: int, args: Any, kwargs: Any) -> list[Tensor]:
        style, has_changed = self._replay.style, watch_structure((args, kwargs))[1]
        if self._is_eager:
            run = Run(tensors, style, owns_backward=True)
        else:
            run = Following(tensors, style, self.is_tracked, self._level)
        output, start = self._replay.first(run, lambda: self._f(*args, **kwargs))
        if set(run.written()) - (run.aliased if self._is_eager else set()) or has_changed():
            raise changed_argument_error(self._name)
        self._starts[stream], self.drew = start, self.drew or bool(start.draws.states)
        results = self._tensors_of(output)
        # A graph would hold them too, and shows that the closure is at fault.
        if isinstance(run, Following) and not any(map(private.gradient_levels, results)):
            run.refuse_kept(results)
        return results

    def _tensors_of(self, output: Any) -> list[Tensor]:
        """Return the tensors of one member's output, and keep the rest of it."""
        results, rest = take_apart(output)
        if self._results is None:
            self._results = rest
        elif not (self._has_returned or rest.is_like(self._results)):
            raise ValueError(
                "The function under fr.func.eager returns Python values or a structure that "
                "differ from member to member. Return tensors, or map it with fr.func.vmap."
            )
        return results

    def output(self, results: Sequence[Tensor]) -> Any:
        """Return the function's output, with these tensors in it."""
        assert self._results is not None
        self._has_returned = True
        return self._results.filled(results)


def _remat_style() -> Style:
    style = current_style()
    return style._replace(is_repeated=True, draw_order=style.draw_order or memory_order)


def eager_style() -> Style:
    """Return the style for plain tensors, in which a checkpoint can recompute at any time."""
    style = current_style()
    is_alone = style.generators is None or style.generators.level is None
    return style._replace(
        is_repeated=True,
        draw_order=style.draw_order and index_order,
        generators=style.generators if is_alone else None,
    )
