"""Time and extra memory of global pruning, against torch's `global_unstructured`.

    python tests/measure/benchmarks/global_pruning.py [--millions 50] [--large 500]

Each figure comes from a fresh process on one thread: CPU time, and the rise of resident memory to
its peak (Linux with glibc). The exit status is 1 if a goal is missed.
"""

import argparse
import ctypes
import json
import math
import re
import subprocess
import sys
import time
import warnings
from pathlib import Path

import torch
from torch import nn
from torch.nn.utils import prune as torch_prune

import functional_reparam as fr

SPARSITY = 0.9
MIB = 2**20
FILLS = {
    "normal": lambda x: x.normal_(),
    "constant": lambda x: x.fill_(1),
    "two values": lambda x: x.bernoulli_(0.5),
    "heavy tail": lambda x: x.log_normal_(0, 10),
    "narrow": lambda x: x.uniform_(1, 1.0001),
    "descending": lambda x: torch.linspace(1, 0, x.numel(), out=x.view(-1)),
}
CASES = [*FILLS, "signed scores", "second round", "one tensor", "bfloat16", "float64"]


def compare(millions: int = 50, case: str = "normal") -> dict[str, dict[str, float]]:
    """Return `{"ours": ..., "torch": ...}`, each as `measure` gives it."""
    return {side: measure(side, millions, case) for side in ("ours", "torch")}


def measure(side: str, millions: int = 50, case: str = "normal") -> dict[str, float]:
    """Return `seconds`, `extra_mib` and `weights_mib` for "ours" or "torch"."""
    root = str(Path(fr.__file__).parents[1])
    code = (
        f"import runpy, sys; sys.path.insert(0, {root!r}); "
        f"runpy.run_path({__file__!r})['run_here']({side!r}, {millions}, {case!r})"
    )
    done = subprocess.run([sys.executable, "-c", code], stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout)


def resident(field: str) -> float:
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def run_here(side: str, millions: int, case: str) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    warnings.filterwarnings("ignore", "The new masks prune every entry")
    dtype = {"bfloat16": torch.bfloat16, "float64": torch.float64}.get(case, torch.float32)
    count = 1 if case == "one tensor" else math.ceil(millions / 5)
    shape = (2000, millions * 500 // count)
    model = nn.ModuleList([nn.Module() for _ in range(count)])
    for layer in model:
        weight = FILLS.get(case, FILLS["normal"])(torch.empty(shape, dtype=dtype))
        layer.weight = nn.Parameter(weight, requires_grad=False)
    entries = count * math.prod(shape)

    if side == "ours":
        transforms = dict.fromkeys(fr.select(model), fr.Mask())
        _, tensors = fr.init(model, transforms, copy=False)
        scores = {name: tensors[name] for name in transforms} if case == "signed scores" else None
        if case == "second round":
            for name in transforms:
                tensors[f"{name}_mask"] = tensors[name] > 0

    ctypes.CDLL(None).malloc_trim(0)  # Or freed pages, still resident, would be reused unseen.
    Path("/proc/self/clear_refs").write_text("5")  # Forget the peak so far.
    before, start = resident("VmRSS"), time.process_time()
    if side == "ours":
        masks = fr.prune.masks(model, tensors, transforms, SPARSITY, scores=scores, over="global")
    else:
        weights = [(layer, "weight") for layer in model]
        torch_prune.global_unstructured(weights, torch_prune.L1Unstructured, amount=SPARSITY)
        masks = dict(model.named_buffers())
    seconds, extra = time.process_time() - start, resident("VmHWM") - before

    check(list(model.parameters()), list(masks.values()), case)
    size = entries * dtype.itemsize / MIB
    print(json.dumps({"seconds": seconds, "extra_mib": extra, "weights_mib": size}))


def check(weights: list[torch.Tensor], masks: list[torch.Tensor], case: str) -> None:
    """The count is exact, and no score that was pruned is above one that is kept."""
    entries = sum(weight.numel() for weight in weights)
    pruned = entries - sum(int(mask.count_nonzero()) for mask in masks)
    assert pruned == round(SPARSITY * entries), "The count is not exact."
    lowest_kept, highest_pruned = math.inf, -math.inf
    for weight, mask in zip(weights, masks, strict=True):
        scores = weight if case == "signed scores" else weight.abs()
        if case == "second round":
            scores = scores * (weight > 0)
        lowest_kept = min(lowest_kept, scores.where(mask != 0, math.inf).min())
        highest_pruned = max(highest_pruned, scores.where(mask == 0, -math.inf).max())
    assert highest_pruned <= lowest_kept, "The wrong entries were pruned."


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--millions", type=int, default=50, help="weights, in millions")
    parser.add_argument("--large", type=int, default=500, help="the size that shows growth, or 0")
    args = parser.parse_args()

    peer = measure("torch", args.millions)
    print(f"{'':24}{'seconds':>8}{'/ torch':>9}{'extra MiB':>11}{'/ weights':>11}")

    def row(title: str, found: dict[str, float], scale: float = 1) -> bool:
        speed = found["seconds"] / peer["seconds"] / scale
        memory = found["extra_mib"] / found["weights_mib"]
        versus = f"{speed:.3f}" if scale == 1 else ""
        print(
            f"{title:24}{found['seconds']:8.2f}{versus:>9}{found['extra_mib']:11.0f}{memory:11.2f}"
        )
        return speed <= 0.1 and memory <= 1

    row("torch, normal", peer)
    ours, met = {}, []
    for case in CASES:
        ours[case] = measure("ours", args.millions, case)
        met.append(row(case, ours[case]))
    if args.large:
        large, scale = measure("ours", args.large), args.large / args.millions
        met.append(row(f"normal, {args.large} million", large, scale))
        growth = large["seconds"] / ours["normal"]["seconds"]
        print(f"{scale:g} times the weights take {growth:.1f} times as long.")
        met.append(growth <= 1.5 * scale)
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
