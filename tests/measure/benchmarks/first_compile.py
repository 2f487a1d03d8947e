"""What the first compiled step costs on the small masked DistilBERT, with an empty cache.

python -m tests.measure.benchmarks.first_compile
"""

import os
import tempfile
import time

import torch

import functional_reparam as fr
from tests.measure.benchmarks.per_sample import distilbert


def main():
    torch.set_num_threads(1)
    model, (tokens, mask, labels) = distilbert("cpu")
    transforms = dict.fromkeys(fr.select(model, "*lin*.weight"), fr.Mask())
    net = fr.reparametrize(model, fr.init(model, transforms), transforms)
    compiled = torch.compile(net, fullgraph=True, options={"compile_threads": 1})
    for call in ("first", "second"):
        start, cpu = time.monotonic(), sum(os.times()[:4])
        compiled(tokens, attention_mask=mask, labels=labels).loss.backward()
        seconds, cpu = time.monotonic() - start, sum(os.times()[:4]) - cpu
        print(f"{call} step: {seconds:.2f} s, and {cpu:.2f} CPU seconds with the C++ compiler's")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
        main()
