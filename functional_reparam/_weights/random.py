"""Reading and rewinding torch's global generators."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from .._base.torch_private import unobserved

REDRAWN = (
    "Activation checkpointing is recomputing this call, but it does not rewind an explicit "
    "generator, so the gradient would belong to other random numbers. Pass generator=None, or "
    "checkpoint inside the module."
)


def random_state(device: torch.device) -> list[Tensor]:
    """The state of the global generators that a transform on this device may draw from."""
    states = [torch.get_rng_state()]
    if device.type not in ("cpu", "meta"):
        states.append(torch.get_device_module(device).get_rng_state(device))
    return states


def same_random_state(one: list[Tensor], other: list[Tensor]) -> bool:
    with unobserved():
        return all(map(torch.equal, one, other))


@contextlib.contextmanager
def rewound(device: torch.device, states: list[Tensor]) -> Iterator[None]:
    """Run from an earlier random state, and leave the generators as they were."""

    def restore(states: list[Tensor]) -> None:
        torch.set_rng_state(states[0])
        if len(states) > 1:
            torch.get_device_module(device).set_rng_state(states[1], device)

    now = random_state(device)
    try:
        restore(states)
        yield
    finally:
        restore(now)


class Replay:
    """Repeats a draw from an explicit generator, which checkpointing does not rewind."""

    def __init__(self, generator: torch.Generator, title: str) -> None:
        self.generator, self.title = generator, title
        self.starts: list[Tensor] = []

    @contextlib.contextmanager
    def around(self, recomputing: bool) -> Iterator[None]:
        before = self.generator.get_state()
        if not recomputing:
            yield
            if not same_random_state([before], [self.generator.get_state()]):
                self.starts.append(before)
            return
        if len(self.starts) > 1:
            raise RuntimeError(
                f"Activation checkpointing is recomputing {self.title}, which drew from the "
                f"explicit generator {len(self.starts)} times in this call, and it is not known "
                "which draw to repeat. Pass generator=None."
            )
        try:
            self.generator.set_state(self.starts[0] if self.starts else before)
            yield
            # With no record, the whole call is being made anew.
            if not self.starts and not same_random_state([before], [self.generator.get_state()]):
                raise RuntimeError(REDRAWN)
        finally:
            self.generator.set_state(before)
