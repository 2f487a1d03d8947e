"""The three ways to know where a layer gets the rows: given, remembered, or traced."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Generator, Hashable, Iterator
from types import GeneratorType
from typing import Any

import torch
from torch import Tensor, nn

from ..._base import torch_private as private
from ..._base.tensors import tensors_in
from ..._call import Forward
from ...func._stand_ins.mode import in_mode
from .memory import Memory
from .places import Place, Places, refusal
from .route import Route
from .row_tracer import RowTracer

RunLayer = Callable[[Place], Tensor]


class NewRoute(BaseException):
    """Ends a call that has left the known routes. A module's own handlers let it pass."""


class Locator:
    """Takes the places as given, by the shape of each layer's input.

    That serves a compiled graph, the meta device, and whatever backward runs again.
    """

    def __init__(self, count: int, places: Places) -> None:
        self.count, self.places = count, places

    def prepare(self, modules: list[nn.Module], other_linear: list[int]) -> None:
        """Take note of the replica, and of the indices of its linear layers without adapters."""

    def run(self, forward: Forward, args: Any, kwargs: Any) -> Any:
        return forward(args, kwargs)

    def layer(self, name: str, x: Tensor, leading: int, run: RunLayer) -> Tensor:
        """Return `run` of the place that the rows have among so many leading dimensions of `x`."""
        place = self.places.get((name, tuple(x.shape)))
        if place is None and x.is_meta:  # No number can be wrong.
            place = Place(repeat="new" if len(x) % self.count else "")
        if place is None:
            raise refusal(
                name,
                f"its layer gets an input of shape {tuple(x.shape)}, which the traced call did not "
                "give it",
            )
        return run(place)


class OnRoute(Locator):
    """A locator that knows which route the forward is taking.

    Attributes:
        route: That of the forward, once it has started.
    """

    route: Route

    def __init__(self, count: int, kind: Hashable) -> None:
        super().__init__(count, {})
        self.kind, self._is_running = kind, False

    def prepare(self, modules: list[nn.Module], other_linear: list[int]) -> None:
        self._is_compiled = any(map(private.is_compile_wrapper, modules))
        # The replica holds this object, and a cycle would keep the derived weights alive.
        self._other_linear = [weakref.proxy(modules[index]) for index in other_linear]

    def layer(self, name: str, x: Tensor, leading: int, run: RunLayer) -> Tensor:
        if not self._is_running:
            return super().layer(name, x, leading, run)
        digest = self.route.enter_layer(name, x)

        def run_and_note(place: Place) -> Tensor:
            if self.places.setdefault((name, tuple(x.shape)), place) != place:
                raise refusal(name, "its layer gets one shape with the rows in two orders")
            return run(place)

        return self.route.as_one_step(lambda: self._adapted(digest, name, x, leading, run_and_note))

    def _adapted(self, digest: int, name: str, x: Tensor, leading: int, run: RunLayer) -> Tensor:
        raise NotImplementedError

    def _unadapted(self, x: Tensor, run: Callable[[], Tensor]) -> Tensor:
        return run()

    def _linear(self, forward: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
        """Run a linear layer as one step. A packed weight takes other kernels when it is traced."""
        x = next(tensors_in((args, kwargs)))
        self.route.enter_layer("", x)
        return self.route.as_one_step(lambda: self._unadapted(x, lambda: forward(*args, **kwargs)))

    def _follow(self, function: Callable[[], Any]) -> Any:
        """Run a part of the forward, and add it to the route."""
        with contextlib.ExitStack() as undo:
            undo.callback(setattr, self, "_is_running", False)
            self._is_running = True
            if self._is_compiled:
                undo.enter_context(torch.compiler.set_stance("force_eager"))
            for layer in self._other_linear:
                state = vars(layer)
                if "forward" in state:
                    undo.callback(state.update, forward=state["forward"])
                else:
                    undo.callback(state.pop, "forward")
                state["forward"] = functools.partial(self._linear, layer.forward)
            return in_mode(self.route, function)


class Remembered(OnRoute):
    """Takes the places of earlier calls, and raises `NewRoute` where they do not hold."""

    def __init__(self, count: int, kind: Hashable, memory: Memory) -> None:
        super().__init__(count, kind)
        self._memory = memory

    def run(self, forward: Forward, args: Any, kwargs: Any) -> Any:
        self.route = Route(self.kind, (args, kwargs))
        output = self._follow(lambda: forward(args, kwargs))
        if self.route.digest not in self._memory.ends or isinstance(output, GeneratorType):
            raise NewRoute
        return output

    def _adapted(self, digest: int, name: str, x: Tensor, leading: int, run: RunLayer) -> Tensor:
        place = self._memory.places.get(digest)
        if place is None:
            raise NewRoute
        return run(place)


class Traced(OnRoute):
    """Finds the places by following the rows.

    Attributes:
        by_route: The places by the hash of the route up to their layers.
        is_reusable: Whether they hold for every call that takes this route.
    """

    def __init__(self, count: int, kind: Hashable) -> None:
        super().__init__(count, kind)
        self.by_route: dict[int, Place] = {}
        self.is_reusable = False
        self._tracer = RowTracer(count)

    def prepare(self, modules: list[nn.Module], other_linear: list[int]) -> None:
        super().prepare(modules, other_linear)
        self._indices = list(_index_tensors(modules))

    def run(self, forward: Forward, args: Any, kwargs: Any) -> Any:
        args, kwargs = self._tracer.mark((args, kwargs), self._indices)
        self.route = Route(self.kind, (args, kwargs))
        output = self._trace(lambda: forward(args, kwargs))
        if isinstance(output, GeneratorType):
            return self._trace_each_step(output)
        self.is_reusable = not self._tracer.depends_on_values
        return output

    def _trace(self, function: Callable[[], Any]) -> Any:
        return self._tracer.run(lambda: self._follow(function))

    def _trace_each_step(self, steps: Generator[Any, Any, Any]) -> Any:
        """Trace the code of a generator, which runs after its call has returned."""
        sent = None
        with contextlib.closing(steps):
            while True:
                try:
                    value = self._trace(functools.partial(steps.send, sent))
                except StopIteration as end:
                    return end.value
                sent = yield value

    def _adapted(self, digest: int, name: str, x: Tensor, leading: int, run: RunLayer) -> Tensor:
        output = self._tracer.layer(name, x, leading, run)
        self.by_route[digest] = self.places[name, tuple(x.shape)]
        return output

    def _unadapted(self, x: Tensor, run: Callable[[], Tensor]) -> Tensor:
        return self._tracer.linear(x, run)


def _index_tensors(modules: list[nn.Module]) -> Iterator[Tensor]:
    """Yield the integer buffers and attributes, whose values may decide where a row goes."""
    for module in modules:
        state = vars(module)
        for value in (*state.values(), *state[private.BUFFERS].values()):
            is_tensor = issubclass(type(value), Tensor)  # It may be a dead weak proxy.
            if is_tensor and value.dtype in (torch.int32, torch.int64):
                yield value
