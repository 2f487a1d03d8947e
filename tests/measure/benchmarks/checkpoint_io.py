"""Time and memory of fr.save and fr.load, beside plain safetensors.

    python tests/measure/benchmarks/checkpoint_io.py [--megabytes 1024] [--repeats 7] [--folder DIR]

Both sides flush the file to the disk, and both end with tensors in memory of their own: safetensors
maps the file, so each of its tensors is copied once. The runs alternate, each in a fresh process.
Reads come from the page cache, where a checksum costs the most. Memory needs Linux.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import safetensors.torch
import torch

import functional_reparam as fr

LIBRARIES = ("safetensors", "functional_reparam")


def save(library, path, tensors):
    if library == "functional_reparam":
        return fr.save(path, tensors, {})
    safetensors.torch.save_file(tensors, path)
    with open(path, "r+b") as file:
        os.fsync(file.fileno())


def load(library, path):
    if library == "functional_reparam":
        return fr.load(path)[0]
    return {key: value.clone() for key, value in safetensors.torch.load_file(path).items()}


def resident(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) / 1024 for line in lines if line.startswith(field))


def measure(library, path, megabytes):
    """Seconds, and the growth of the resident set in MiB, for one save and one load."""
    tensors = {f"{i}.weight": torch.rand(2048, 2048) for i in range(megabytes // 16)}
    result = {}
    steps = {"save": lambda: save(library, path, tensors), "load": lambda: load(library, path)}
    for name, step in steps.items():
        before, start = resident("VmRSS"), time.perf_counter()
        loaded = step()
        result[name] = time.perf_counter() - start
        result[f"{name} memory"] = resident("VmHWM") - before
    assert all(torch.equal(loaded[key], value) for key, value in tensors.items())
    os.unlink(path)
    return result | {"both": result["save"] + result["load"]}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--megabytes", type=int, default=1024)
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--folder", help="on the disk to measure")
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        print(json.dumps(measure(*options.one, options.megabytes)))
        return
    runs = {library: [] for library in LIBRARIES}
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        for repeat in range(options.repeats):
            for library in LIBRARIES[:: -1 if repeat % 2 else 1]:
                command = [sys.executable, __file__, f"--megabytes={options.megabytes}", "--one"]
                output = subprocess.check_output([*command, library, os.path.join(folder, "file")])
                runs[library].append(json.loads(output))
    print(f"{options.megabytes} MiB, medians of {options.repeats}: {' and '.join(LIBRARIES)}")
    for name in ("save", "load", "both"):
        theirs, ours = ([run[name] for run in runs[library]] for library in LIBRARIES)
        ratios = sorted(a / b for a, b in zip(ours, theirs, strict=True))
        print(
            f"{name}: {statistics.median(theirs):.2f} s and {statistics.median(ours):.2f} s, "
            f"ratio {statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        )
    for name in ("save memory", "load memory"):
        theirs, ours = (max(run[name] for run in runs[library]) for library in LIBRARIES)
        print(f"{name}, at most: {theirs:.0f} MiB and {ours:.0f} MiB")


if __name__ == "__main__":
    main()
