"""Noting the state of the random generators, to draw the same numbers again."""

import contextlib
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import numpy
import torch
from torch import Tensor

from . import torch_private as private

_Result = TypeVar("_Result")
# A device stands for its global generator, and a module for that of Python or of numpy.
_CPU, _HOSTS = torch.device("cpu"), (random, numpy.random)


class Draws:
    """The state of some generators at one moment.

    Args:
        sources: Explicit generators, and devices for their global one and the CPU's.
        hosts: Whether the global generators of torch's CPU, Python and numpy count too.
    """

    def __init__(self, sources: Iterable[Any] = (), hosts: bool = False) -> None:
        self._states: dict[Any, Any] = {}
        for source in (*sources, *((_CPU, *_HOSTS) if hosts else ())):
            self.add(source)

    def add(self, source: Any) -> None:
        """Note a generator as it is now, unless it is known."""
        if isinstance(source, torch.device) and source != _CPU:
            self.add(_CPU)
            source = None if source.type in ("cpu", "meta") else source
        if source is not None and source not in self._states:
            self._states[source] = _state_of(source)

    def now(self) -> "Draws":
        """Return the present state of the same generators."""
        return Draws(self._states)

    def torch_drew(self) -> bool:
        """Return whether one of torch's generators has moved since."""
        return any(self._has_moved(each) for each in self._states if each not in _HOSTS)

    def host_drew(self) -> bool:
        """Return whether Python's or numpy's generator has moved since."""
        return any(self._has_moved(each) for each in self._states if each in _HOSTS)

    def _has_moved(self, source: Any) -> bool:
        return bool(_comparable(self._states[source]) != _comparable(_state_of(source)))

    def rewind(self) -> None:
        """Put the generators back."""
        for source, state in self._states.items():
            _set_state(source, state)

    def replay(self, function: Callable[[], _Result]) -> _Result:
        """Run `function` from this state, and leave the generators that have moved on as they are.

        One that a checkpoint has brought back to this state goes on, as it did the first time.
        """
        present = {each: _state_of(each) for each in self._states if self._has_moved(each)}
        try:
            self.rewind()
            return function()
        finally:
            for source, state in present.items():
                _set_state(source, state)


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


def _state_of(source: Any) -> Any:
    if source in _HOSTS:
        return random.getstate() if source is random else numpy.random.get_state()
    with private.without_modes_or_transforms():
        if isinstance(source, torch.Generator):
            return source.get_state()
        if source == _CPU:
            return torch.get_rng_state()
        return torch.get_device_module(source).get_rng_state(source)


def _set_state(source: Any, state: Any) -> None:
    with private.without_modes_or_transforms():
        if source is random:
            random.setstate(state)
        elif source is numpy.random or isinstance(source, torch.Generator):
            source.set_state(state)
        elif source == _CPU:
            torch.set_rng_state(state)
        else:
            torch.get_device_module(source).set_rng_state(state, source)


def _comparable(state: Any) -> Any:
    if isinstance(state, Tensor):
        with private.without_modes_or_transforms():
            return state.numpy().tobytes()
    parts = state.values() if isinstance(state, dict) else state
    return [part.tobytes() if isinstance(part, numpy.ndarray) else part for part in parts]
