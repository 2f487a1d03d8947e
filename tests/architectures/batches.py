"""Compare rows=, Hessians and Wanda with a loop over single samples.

python -m tests.architectures.batches [WORD...]

The batch, the source, the target and the number of heads all have one size.
"""

import argparse
import contextlib
import re
import sys
import traceback
import warnings
from collections import Counter
from pathlib import Path

import torch
import transformers
from torch import nn

import functional_reparam as fr
from tests.architectures import catalogue
from tests.architectures.handover import compare, shaken

SIZE = catalogue.HEADS
LENGTHS = (SIZE, 2, 3, 1)
LINEAR = (nn.Linear, transformers.pytorch_utils.Conv1D)


def is_refusal(error):
    last = traceback.extract_tb(error.__traceback__)[-1]
    return Path(fr.__file__).parent in Path(last.filename).parents and last.line.startswith("raise")


def without_refused(check, names):
    """Return the verdict of `check`, on fewer names each time that it refuses some."""
    refused = []
    while names:
        try:
            verdict = check(names)
        except (ValueError, RuntimeError) as error:
            named = [name for name in names if repr(name) in str(error)]
            if not (named and is_refusal(error)):
                raise
            refused, names = [*refused, error], [name for name in names if name not in named]
        else:
            if verdict != "right" or not refused:
                return verdict
            break
    return f"refused {len(refused)} times: {refused[0]!s:.220}"


def reached(model, batch, types):
    """The weights of the layers that the batch runs."""
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, types)}
    uses = Counter(id(each) for _, each in model.named_parameters(remove_duplicate=False))
    seen = inputs_of(model, batch, layers)
    return [f"{name}.weight" for name in seen if uses[id(layers[name].weight)] == 1]


def inputs_of(model, batch, layers):
    seen = {}
    with contextlib.ExitStack() as hooks:
        for name, layer in layers.items():

            def keep(layer, args, name=name):
                seen.setdefault(name, []).extend(each.clone() for each in args[:1])

            hooks.enter_context(layer.register_forward_pre_hook(keep))
        model(**batch)
    return seen


def by_row(name, types):
    """Compare each row with the model that has its member written in."""
    model, batch = shaken(name).requires_grad_(False), catalogue.batch(name, LENGTHS)
    rows = torch.tensor([1, -1, 2, 0])

    def check(names):
        transforms = dict.fromkeys(names, fr.LoRA(2))
        params, buffers = fr.init(model, transforms)
        stacks = {key: 0.1 * torch.randn(3, *value.shape) for key, value in params.items()}
        net = fr.reparametrize(model, (stacks, buffers), transforms, rows=rows)
        traced, remembered, expected = net(**batch).logits, net(**batch).logits, []
        for row, member in enumerate(rows.tolist()):
            own = {key: value[member] * (member >= 0) for key, value in stacks.items()}
            alone = {key: value[row, None] for key, value in batch.items()}
            expected.append(fr.materialize(model, (own, buffers), transforms)(**alone).logits)
        real = batch.get("attention_mask", torch.ones(SIZE)).bool()
        found = torch.stack([traced[real], remembered[real]])
        return compare(found, torch.cat(expected)[real].expand_as(found))

    names = reached(model, batch, types)
    return without_refused(check, names) if names else "none"


def calibration(name):
    """Compare with the inputs of each sample alone, without its padding."""
    model, batch = shaken(name), catalogue.batch(name, LENGTHS)
    if catalogue.ARCHITECTURES[name] == "image":
        samples = [{k: v[row, None] for k, v in batch.items()} for row in range(SIZE)]
    else:
        samples = [{k: v[row, None, :n] for k, v in batch.items()} for row, n in enumerate(LENGTHS)]
        if catalogue.ARCHITECTURES[name] == "seq2seq":  # The target has padding of its own.
            targets = catalogue.batch(name, LENGTHS[::-1])["labels"]
            batch["labels"] = targets
            for sample, target, n in zip(samples, targets, LENGTHS[::-1], strict=True):
                sample["labels"] = target[None, :n]
    names = reached(model, batch, LINEAR)
    layers = {name: model.get_submodule(name.removesuffix(".weight")) for name in names}
    seen = [inputs_of(model, sample, layers) for sample in samples]

    def check(names):
        transforms = dict.fromkeys(names, fr.Mask())
        three = model, fr.init(model, transforms), transforms
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            hessians = fr.compress.hessians(*three, [batch], progress=False)
            scores = fr.prune.wanda_scores(*three, [batch], progress=False)
        warned = [name for name in names if any(repr(name) in str(w.message) for w in caught)]
        for name in [name for name in names if name not in warned]:
            x = torch.cat([x.reshape(-1, x.shape[-1]) for s in seen for x in s.get(name, [])])
            norms = x.norm(dim=0) if isinstance(layers[name], nn.Linear) else x.norm(dim=0)[:, None]
            wanda = compare(scores[name], layers[name].weight.abs() * norms)
            for verdict in {compare(hessians[name], x.T @ x), wanda} - {"right"}:
                return f"{verdict} at {name}" if is_alike() else "unlike its own loop"
        return f"warned of {warned}" if warned else "right"

    def is_alike():
        """Whether the model itself gives a padded sample what it gives that sample alone."""
        pairs = zip(model(**batch).logits, [model(**s).logits[0] for s in samples], strict=True)
        return all(compare(padded[: len(alone)], alone) == "right" for padded, alone in pairs)

    return without_refused(check, names) if names else "none"


JOBS = {
    "rows, linear layers and convolutions": lambda n: by_row(n, (*LINEAR, nn.Conv1d, nn.Conv2d)),
    "rows, embeddings": lambda name: by_row(name, nn.Embedding),
    "Hessians and Wanda": calibration,
}


def verdict_of(job, name):
    try:
        with torch.no_grad():
            return JOBS[job](name)
    except Exception as error:
        where = traceback.extract_tb(error.__traceback__)[-1]
        word = "refused" if is_refusal(error) else "raises"
        return f"{word}: {error!r:.200} in {Path(where.filename).name}:{where.lineno}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the names that match one of these")
    words = parser.parse_args().words
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()

    names = [n for n in catalogue.ARCHITECTURES if not words or any(re.match(w, n) for w in words)]
    counts = {job: Counter() for job in JOBS}
    for name in names:
        for job in JOBS:
            verdict = verdict_of(job, name)
            counts[job][verdict.split()[0].rstrip(":")] += 1
            if verdict not in ("right", "none"):
                print(f"{name}, {job}: {verdict}", flush=True)
    print(f"transformers {transformers.__version__}, {len(names)} architectures")
    for job, tally in counts.items():
        print(f"{job}: {dict(tally.most_common())}")
    return any(tally["WRONG"] or tally["raises"] for tally in counts.values())


if __name__ == "__main__":
    sys.exit(main())
