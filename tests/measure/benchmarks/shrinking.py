"""Published models at half of every group: python -m tests.measure.benchmarks.shrinking

It downloads them. Latency is that of one input on one thread, as a ratio to the dense model's.
"""

import time
import warnings

import torch
import transformers

import functional_reparam as fr
from tests.measure.benchmarks.harness import ratio, times
from tests.measure.benchmarks.workloads import inferring

IMAGES = transformers.AutoModelForImageClassification, torch.randn(1, 3, 224, 224)
MODELS = {
    "microsoft/resnet-50": IMAGES,
    "google/vit-base-patch16-224": IMAGES,
    "distilbert/distilbert-base-uncased": (transformers.AutoModel, torch.randint(1000, (1, 128))),
}


def row(name, kind, x):
    model = kind.from_pretrained(name).eval()
    start = time.perf_counter()
    groups = fr.prune.groups(model, x)
    seconds = time.perf_counter() - start
    transforms = dict.fromkeys(groups.tensors, fr.Mask())
    params, buffers = fr.init(model, transforms)
    buffers |= fr.prune.masks(model, (params, buffers), transforms, 0.5, pattern=groups)
    small = fr.prune.shrink(model, (params, buffers), transforms, groups)
    latency = ratio(*times([inferring(lambda m=m: m(x)) for m in (small, model)], x.device, 6))[1]
    sizes = [sum(map(torch.numel, each.parameters())) / 1e6 for each in (small, model)]
    print(
        f"| {name} | {len(groups)} | {seconds:.0f} | {sizes[0]:.1f} of {sizes[1]:.1f} | {latency} |"
    )


if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "The config no longer")
    print(
        "| model | groups | seconds to find them | million parameters | latency |\n"
        + "|---" * 5
        + "|"
    )
    for name, (kind, x) in MODELS.items():
        row(name, kind, x)
