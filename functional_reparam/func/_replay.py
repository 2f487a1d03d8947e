"""Running a function again under the conditions of its first run."""

import contextlib
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base import torch_private as private
from .._base.code import global_names
from .._base.draws import Draws
from ._observing import observe
from ._run import Run
from ._stand_ins.style import Order, Style, index_order


class Start(NamedTuple):
    """How a first run drew: the earlier state of its generators, and the order of each draw."""

    draws: Draws
    orders: list[Order]


class Replay:
    """What a recomputation must find as the first run did: closure, autocast, style and draws.

    Attributes:
        style: That of the first run.
        closure: By name, the tensors that the function reads from outside.
    """

    def __init__(
        self, f: Callable[..., Any], tensors: Sequence[Tensor], style: Style, name: str
    ) -> None:
        self._f, self.style, self._name = f, style, name
        self._generators = style.generators
        if self._generators is not None and self._generators.level is None:
            self._generators = None  # A member that runs alone has the global generators.
        self.closure = _tensors_in_closure(f)
        self._versions = private.versions(self.closure.values())
        kinds = {"cpu", *(tensor.device.type for tensor in tensors)} - {"meta"}
        self._autocast = [
            (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
            for kind in kinds
        ]

    def first(self, run: Run, function: Callable[[], Any]) -> tuple[Any, Start]:
        """Return the function's output, and what a recomputation needs for the same draws."""
        choose, orders = self.style.draw_order or index_order, []

        def noted(tensor: Tensor) -> Order:
            orders.append(choose(tensor))
            return orders[-1]

        run.style = self._ordering(run.style, noted)
        for member in self._generators.members if self._generators else ():
            run.draws.add(member)
        output, used = observe(run, function), run.generators_used()
        if self._generators is not None:  # The global ones have only been lent to the members.
            used = [source for source in used if not isinstance(source, torch.device)]
        return output, Start(run.draws.only(used), orders)

    def _ordering(self, style: Style, order: Callable[[Tensor], Order]) -> Style:
        """Return a style that draws in this order, where a recomputation's memory may differ."""
        return (
            style if style.draw_order in (None, index_order) else style._replace(draw_order=order)
        )

    def again(self, function: Callable[[], Any], start: Start) -> Any:
        """Return the function's output once more, with the draws that follow `start`."""
        now = _tensors_in_closure(self._f)
        for (name, tensor), version in zip(self.closure.items(), self._versions, strict=True):
            if now.get(name) is not tensor or private.version(tensor) != version:
                raise RuntimeError(
                    f"fr.func.{self._name} is recomputing a function that reads {name!r} from its "
                    "closure, but that has changed since the call. Pass it as an argument."
                )
        orders = iter(start.orders)
        style = self._ordering(self.style, lambda tensor: next(orders, index_order(tensor)))
        run = Run([], style._replace(generators=self._generators), owns_backward=True)
        with contextlib.ExitStack() as stack:
            for kind, dtype, enabled in self._autocast:
                if enabled or torch.is_autocast_enabled(kind):
                    stack.enter_context(torch.autocast(kind, dtype, enabled, cache_enabled=False))
            return start.draws.replay(lambda: observe(run, function))


def _tensors_in_closure(f: Any) -> dict[str, Tensor]:
    """Return the tensors that a function reads by name from enclosing scopes and globals."""
    if not inspect.isfunction(f):
        return {}
    named = {name: f.__globals__.get(name) for name in global_names(f.__code__)}
    for name, cell in zip(f.__code__.co_freevars, f.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # It is not assigned yet.
            named[name] = cell.cell_contents
    return {name: value for name, value in named.items() if isinstance(value, Tensor)}


def closure_error(name: str, kind: str, what: str = "a tensor") -> RuntimeError:
    return RuntimeError(
        f"The function under fr.func.{name} reads {what} that is {kind}, but is none of its "
        "arguments: it comes from a closure, a global or a module. Pass it as an argument, or "
        "detach it."
    )


def changed_argument_error(name: str) -> RuntimeError:
    return RuntimeError(
        f"The function under fr.func.{name} changes one of its arguments, and would do so again "
        "when it is recomputed. Work on a copy and return it. For a cache of transformers, pass "
        "use_cache=False."
    )
