"""Per-sample gradient norms of the published DistilBERT, beside a loop with ordinary autograd.

python -m tests.measure.benchmarks.published_norms
"""

import functools

import torch
import transformers

import functional_reparam as fr
from tests.measure.benchmarks.harness import Side, ratio, times
from tests.measure.benchmarks.per_sample import member_loss

NAME, COUNT, TOKENS = "distilbert/distilbert-base-uncased", 16, 32


def by_loop(loss, params, batch):
    norms = []
    for tokens, mask, label in zip(*batch, strict=True):
        length = int(mask.sum())  # A loop needs no padding.
        value = loss(params, tokens[:length], mask[:length], label)
        norms.append(torch.nn.utils.get_total_norm(torch.autograd.grad(value, [*params.values()])))
    return torch.stack(norms)


def by_factors(loss, params, batch):
    return fr.func.per_sample_grad(loss)(params, *batch)[0].norms()


def main():
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(NAME).eval()
    mask = (torch.arange(TOKENS) < torch.linspace(8, TOKENS, COUNT)[:, None]).long()
    batch = torch.randint(1000, 30000, mask.shape) * mask, mask, torch.randint(2, (COUNT,))
    for kind, link, trainable in [("masked", fr.Mask(), None), ("LoRA", fr.LoRA(8), "*lora_*")]:
        transforms = dict.fromkeys(fr.select(model, "*lin*.weight"), link)
        params, buffers = fr.init(model, transforms, trainable=trainable)
        if kind == "masked":
            buffers |= fr.prune.masks(model, (params, buffers), transforms, 0.5)
        loss = member_loss(model, buffers, transforms)
        ways = [functools.partial(way, loss, params, batch) for way in (by_factors, by_loop)]
        error = (ways[0]() / ways[1]() - 1).abs().max()
        text = ratio(*times(list(map(Side, ways)), torch.device("cpu"), 1))[1]
        print(f"{kind}: {text} of a loop's time, and within {error:.0e} of its norms", flush=True)


if __name__ == "__main__":
    main()
