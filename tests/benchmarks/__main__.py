"""Time and peak memory as ratios to a peer: python -m tests.benchmarks [--device cuda] [WORD...]"""

import argparse
import statistics

import torch

from tests.benchmarks import workloads
from tests.benchmarks.harness import peak_bytes, ratio, times


def line(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(*cells):
    print()
    line(*cells)
    line(*["---"] * len(cells))


def table(rows, device, seconds):
    header("work", "peer", "time (quartiles)", "target", "floor", "peak memory", "peer's ms")
    for name, (peer, target, build) in rows.items():
        torch.manual_seed(0)
        sides = [side for side in build(device) if side is not None]
        ours, theirs, *floor = times(sides, device, seconds)
        middle, text = ratio(ours, theirs)
        verdict = (
            ""
            if target is None
            else f"{target} {'met' if round(middle, 2) <= target else 'missed'}"
        )
        memory = peak_bytes(sides[0], device) / peak_bytes(sides[1], device)
        least = f"{ratio(floor[0], theirs)[0]:.2f}" if floor else ""
        line(
            name,
            peer,
            text,
            verdict,
            least,
            f"{memory:.2f}",
            f"{1e3 * statistics.median(theirs):.1f}",
        )


def scaling(device, seconds):
    header("modules", "overhead a module, Sequential (µs)", "own class (µs)")
    for modules in (100, 1000, 10_000):
        cells = []
        for custom in (False, True):
            ours, plain = times(workloads.overhead(modules, custom, device), device, seconds / 4)
            extra = statistics.median(a - b for a, b in zip(ours, plain, strict=True))
            cells.append(f"{1e6 * extra / modules:.1f}")
        line(f"{modules:,}", *cells)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the rows that contain one of these")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--seconds", type=float, default=10, help="time spent on each row")
    options = parser.parse_args()
    torch.set_num_threads(1)

    def wanted(name):
        return not options.words or any(word in name for word in options.words)

    print(f"torch {torch.__version__} on {options.device}, one thread")
    rows = {name: row for name, row in workloads.rows().items() if wanted(name)}
    if rows:
        table(rows, options.device, options.seconds)
    if wanted("overhead"):
        scaling(options.device, options.seconds)


if __name__ == "__main__":
    main()
