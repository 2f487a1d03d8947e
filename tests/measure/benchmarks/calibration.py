"""Perplexity after one_shot: python -m tests.measure.benchmarks.calibration CALIBRATE MEASURE...

It downloads the model, and reads 2,048 tokens from each text file, in windows of 256.
"""

import argparse
import time
from pathlib import Path

import torch
import transformers

import functional_reparam as fr

CASES = {
    "70% sparse": (fr.Mask(), {"sparsity": 0.7}),
    "2:4": (fr.Mask(), {"pattern": fr.prune.NofM(2, 4)}),
    "4 bits": (fr.Quantize(4, affine=True, per=128), {}),
    "3 bits": (fr.Quantize(3, affine=True, per=128), {}),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calibrate", type=Path)
    parser.add_argument("measure", type=Path, nargs="+")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--blocks", help="a glob such as 'transformer.h.*', to go block by block")
    options = parser.parse_args()
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    names = [name for name, weight in model.named_parameters() if weight.ndim == 2]
    names = [name for name in names if ".h." in name or ".layers." in name]

    def batches(file):
        text = " ".join(file.read_text("utf-8").split())
        return (
            tokenizer(text[:20_000], return_tensors="pt").input_ids[:, :2048].view(8, 256).split(2)
        )

    @torch.no_grad()
    def perplexity(net):
        means = [
            torch.stack([net(x, labels=x).loss for x in batches(f)]).mean() for f in options.measure
        ]
        return ", ".join(f"{mean.exp():.1f}" for mean in means)

    print(f"dense: {perplexity(model)}\n| | simple | one_shot | seconds |\n|---|---|---|---|")
    for title in options.cases:
        link, amount = CASES[title]
        transforms = dict.fromkeys(names, link)
        params, buffers = fr.init(model, transforms)
        masks = fr.prune.masks(model, (params, buffers), transforms, **amount) if amount else {}
        simple = perplexity(fr.materialize(model, (params, buffers | masks), transforms))
        start = time.perf_counter()
        result = fr.compress.one_shot(
            model,
            (params, buffers),
            transforms,
            batches(options.calibrate),
            **amount,
            progress=False,
            blocks=options.blocks,
        )
        seconds = time.perf_counter() - start
        ours = perplexity(fr.materialize(model, *result))
        print(f"| {title} | {simple} | {ours} | {seconds:.0f} |", flush=True)


if __name__ == "__main__":
    main()
