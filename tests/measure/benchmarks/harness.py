"""Interleaved timing and peak memory of several ways to do the same work."""

import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch


@dataclass
class Side:
    """One way to do the work, and the tensors that it keeps between steps."""

    step: Callable[[], object]
    stored: Iterable[torch.Tensor] = ()


def _clock(device):
    if device.type == "cuda":
        torch.cuda.synchronize(device)
        return time.perf_counter()
    return time.process_time()


def _seconds(side, repeats, device):
    start = _clock(device)
    for _ in range(repeats):
        side.step()
    return (_clock(device) - start) / repeats


def times(sides, device, seconds):
    """Seconds a step for each side, in rounds that take turns for about `seconds` in all."""
    for side in sides:
        _seconds(side, 3, device)
    once = sum(_seconds(side, 1, device) for side in sides)
    repeats = max(1, round(0.1 / once))
    found = [[] for _ in sides]
    for turn in range(max(9, round(seconds / (once * repeats)))):
        for offset in range(len(sides)):
            index = (turn + offset) % len(sides)
            found[index].append(_seconds(sides[index], repeats, device))
    return found


def ratio(ours, theirs):
    """The median ratio of paired rounds, with its quartiles, as text."""
    low, middle, high = statistics.quantiles([a / b for a, b in zip(ours, theirs, strict=True)])
    return middle, f"{middle:.2f} ({low:.2f} to {high:.2f})"


def peak_bytes(side, device):
    """What a side stores, plus the most that two steps have allocated at any moment."""
    storages = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in side.stored}
    if device.type == "cuda":
        before = torch.cuda.memory_allocated(device)
        torch.cuda.reset_peak_memory_stats(device)
        _seconds(side, 2, device)
        return sum(storages.values()) + torch.cuda.max_memory_allocated(device) - before
    with torch.profiler.profile(profile_memory=True) as profile:
        _seconds(side, 2, device)
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held = max(0, held + event.nbytes())
        peak = max(peak, held)
    return sum(storages.values()) + peak
