"""Noting the state of the random generators, to draw the same numbers again."""

import contextlib
import hashlib
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import numpy
import torch
from torch import Tensor

from . import torch_private as private

_Result = TypeVar("_Result")
# A device stands for its global generator, and a module for that of Python or of numpy.
CPU, HOSTS = torch.device("cpu"), (random, numpy.random)


class Draws:
    """The state of some generators at one moment.

    Args:
        sources: Objects with `get_state` and `set_state`, and devices. A device stands for its
            global generator and the CPU's.
        hosts: Whether the global generators of torch's CPU, Python and numpy count too.
    """

    def __init__(self, sources: Iterable[Any] = (), hosts: bool = False) -> None:
        self.states: dict[Any, Any] = {}
        for source in (*sources, *((CPU, *HOSTS) if hosts else ())):
            self.add(source)

    def add(self, source: Any) -> None:
        """Note a generator as it is now, unless it is known."""
        source = CPU if source is torch.default_generator else source
        if isinstance(source, torch.device) and source != CPU:
            self.add(CPU)
            source = None if source.type in ("cpu", "meta") else with_index(source)
        if source is not None and source not in self.states:
            self.states[source] = state_of(source)

    def only(self, sources: Iterable[Any]) -> "Draws":
        """Return the noted state of these generators alone."""
        draws = Draws()
        draws.states = {source: self.states[source] for source in sources}
        return draws

    def moved(self) -> list[Any]:
        """Return the generators that have moved since."""
        return [source for source in self.states if self._has_moved(source)]

    def torch_drew(self) -> bool:
        """Return whether one of torch's generators has moved since."""
        return any(self._has_moved(each) for each in self.states if each not in HOSTS)

    def _has_moved(self, source: Any) -> bool:
        return not is_same_state(self.states[source], state_of(source))

    def rewind(self) -> None:
        """Put the generators back."""
        for source, state in self.states.items():
            set_state(source, state)

    def replay(self, function: Callable[[], _Result]) -> _Result:
        """Run `function` from this state, and leave the generators that have moved on as they are.

        One that a checkpoint has brought back to this state goes on, as it did the first time.
        """
        present = Draws()
        present.states = {source: state_of(source) for source in self.moved()}
        try:
            self.rewind()
            return function()
        finally:
            present.rewind()


@contextlib.contextmanager
def undoing_draws() -> Iterator[None]:
    """Put every global generator back afterwards, also those that `torch.manual_seed` reaches."""
    kind, devices = torch.accelerator.current_accelerator(check_available=True), []
    if kind is not None:
        count = torch.get_device_module(kind).device_count()
        devices = [torch.device(kind.type, index) for index in range(count)]
    before = Draws(devices, hosts=True)
    try:
        yield
    finally:
        before.rewind()


def with_index(device: torch.device) -> torch.device:
    """Return the very device that a name such as "cuda" stands for now."""
    if device.type in ("cpu", "meta"):
        return torch.device(device.type)
    return torch.empty(0, device=device).device if device.index is None else device


@private.hidden
def state_of(source: Any) -> Any:
    if source is random:
        return random.getstate()
    if not isinstance(source, torch.device):
        return source.get_state()
    if source == CPU:
        return torch.get_rng_state()
    return torch.get_device_module(source).get_rng_state(source)


@private.hidden
def set_state(source: Any, state: Any) -> None:
    if source is random:
        random.setstate(state)
    elif not isinstance(source, torch.device):
        source.set_state(state)
    elif source == CPU:
        torch.set_rng_state(state)
    else:
        torch.get_device_module(source).set_rng_state(state, source)


@private.hidden
def seed_from(source: Any, state: Any) -> None:
    """Start a generator on a stream of its own, which some generator's state decides."""
    seed = int.from_bytes(
        hashlib.blake2b(repr(_comparable(state)).encode(), digest_size=4).digest()
    )
    if source in HOSTS:
        source.seed(seed)
    elif not isinstance(source, torch.device):
        source.manual_seed(seed)
    elif source == CPU:
        torch.default_generator.manual_seed(seed)
    else:
        module = torch.get_device_module(source)
        with module.device(source.index) if hasattr(module, "device") else contextlib.nullcontext():
            module.manual_seed(seed)


@private.hidden
def is_same_state(one: Any, other: Any) -> bool:
    if isinstance(one, Tensor):
        return bool(one.numpy().tobytes() == other.numpy().tobytes())
    return bool(_comparable(one) == _comparable(other))


def _comparable(state: Any) -> Any:
    if isinstance(state, Tensor):
        return state.numpy().tobytes()
    parts = state.values() if isinstance(state, dict) else state
    return [_comparable(p) if isinstance(p, Tensor) else _as_bytes(p) for p in parts]


def _as_bytes(part: Any) -> Any:
    return part.tobytes() if isinstance(part, numpy.ndarray) else part
