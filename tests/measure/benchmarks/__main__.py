"""Time and peak memory as ratios to a peer.

python -m tests.measure.benchmarks [--device cuda] [WORD...]
"""

import argparse
import gc
import os
import statistics
import sys

import torch

from tests.measure.benchmarks import (
    clipping,
    global_pruning,
    meta_learning,
    per_sample,
    unbuilt,
    workloads,
)
from tests.measure.benchmarks.harness import peak_bytes, ratio, times

PRUNING = "global pruning, 50 million weights"


def line(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(*cells):
    print()
    line(*cells)
    line(*["---"] * len(cells))


def row(name, peer, build, device, seconds):
    torch.manual_seed(0)
    sides = [side for side in build(device) if side is not None]
    ours, theirs, *floor = times(sides, device, seconds)
    time, text = ratio(ours, theirs)
    memory = peak_bytes(sides[0], device) / peak_bytes(sides[1], device)
    least = f"{ratio(floor[0], theirs)[0]:.2f}" if floor else ""
    milliseconds = f"{1e3 * statistics.median(theirs):,.1f}"
    line(name, peer, text, least, f"{memory:.2f}", milliseconds)
    return time, memory


def plot(results, file):
    import matplotlib.pyplot as plt

    figure, panels = plt.subplots(1, 2, sharey=True, figsize=(10, 1 + len(results) / 4))
    for column, title in enumerate(["time", "peak memory"]):
        panel, ratios = panels[column], [result[column] for result in results.values()]
        colours = ["tab:blue" if each <= 1 else "tab:orange" for each in ratios]
        panel.barh(list(results), [each - 1 for each in ratios], left=1, color=colours)
        panel.axvline(1, color="black", linewidth=1)
        panel.set(xscale="log", xlabel=f"{title}, as a ratio to the peer")
        ticks = [0.125, 0.25, 0.5, 1, 2, 4, 8]
        panel.set_xticks(ticks, map(str, ticks))
        panel.minorticks_off()
    panels[0].invert_yaxis()
    figure.savefig(file, dpi=100, bbox_inches="tight")


def pruning_row():
    """Each side runs in a fresh process, because its peak of resident memory is the measure."""
    runs = [global_pruning.compare() for _ in range(3)]
    ours, theirs = ([run[side]["seconds"] for run in runs] for side in ("ours", "torch"))
    _, text = ratio(ours, theirs)
    peaks = [found["weights_mib"] + found["extra_mib"] for found in runs[0].values()]
    milliseconds = f"{1e3 * statistics.median(theirs):,.0f}"
    memory = f"{peaks[0] / peaks[1]:.2f}"
    line(PRUNING, "torch prune", text, "", memory, milliseconds)


def overhead(modules, device, seconds):
    ours, plain = times(workloads.overhead(modules, device), device, seconds)
    extra = statistics.median(a - b for a, b in zip(ours, plain, strict=True))
    return f"{1e6 * extra / modules:.0f}"


def scaling(device, seconds):
    header("modules", "collector on", "collector off")
    for modules in (100, 1000, 10_000):
        cells = []
        for switch in (gc.enable, gc.disable):
            switch()
            cells += [overhead(modules, device, seconds / 4)]
        gc.enable()
        line(f"{modules:,}", *cells)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the rows that contain one of these")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--seconds", type=float, default=10, help="time spent on each row")
    parser.add_argument("--plot", help="an image file to draw the ratios in")
    options = parser.parse_args()
    torch.set_num_threads(1)
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The memory profiler logs each start and stop.

    def wanted(name):
        return not options.words or any(word in name for word in options.words)

    print(f"torch {torch.__version__} on {options.device}, one thread")
    header("work", "peer", "time (quartiles)", "floor", "peak memory", "peer's ms")
    results = {}
    rows = workloads.rows() | unbuilt.rows() | per_sample.rows() | clipping.rows()
    rows |= meta_learning.rows()
    for name, (peer, build) in rows.items():
        if wanted(name):
            results[name] = row(name, peer, build, options.device, options.seconds)
    if options.plot:
        plot(results, options.plot)
    if wanted(PRUNING) and options.device.type == "cpu" and sys.platform == "linux":
        pruning_row()
    if wanted("overhead"):
        print("\nThe overhead of a call, in µs a module:")
        scaling(options.device, options.seconds)


if __name__ == "__main__":
    main()
