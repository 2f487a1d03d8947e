"""Compare rows=, Hessians and Wanda with a loop over single samples.

python -m tests.measure.architectures.batches [WORD...]

The batch, the source, the target and the number of heads all have one size.
"""

import contextlib
import sys
import traceback
from collections import Counter
from pathlib import Path

import torch
import transformers
from torch import nn

import functional_reparam as fr
from tests.measure.architectures import catalogue
from tests.measure.architectures.command import sweep
from tests.measure.architectures.handover import compare, shaken

SIZE = catalogue.HEADS
LENGTHS = (SIZE, 2, 3, 1)
LINEAR = (nn.Linear, transformers.pytorch_utils.Conv1D)
SEQ2SEQ = [name for name, kind in catalogue.ARCHITECTURES.items() if kind == "seq2seq"]
# These read their padding or put it back, so each sample keeps it, and its real rows are picked.
KEEP_PADDING = ("convbert", "fnet", "longformer", "mobilebert", "nystromformer", "yoso")
NO_LOOP = {
    "funnel": "it cannot run so few tokens alone",
    "pegasus_x": "it pads each sample to a block of its own",
    "prophetnet": "its decoder gives a sample other values in a padded batch",
}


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
                inputs = [each.clone() for each in args[:1] if isinstance(each, torch.Tensor)]
                seen.setdefault(name, []).extend(inputs)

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


def with_targets(model, name, batch):
    """Give a model with a decoder a target whose padding is not the source's."""
    target = catalogue.batch(name, LENGTHS[::-1])
    model.config.use_cache = False  # With a cache, FSMT's decoder attends to its padding.
    if hasattr(model, "prepare_decoder_input_ids_from_labels") and name != "fsmt":
        return batch | {"labels": target["labels"]}
    source = {key: batch[key] for key in ("input_ids", "attention_mask")}
    return source | {f"decoder_{key}": target[key] for key in source}


def real_inputs(model, name, batch, layers):
    """By layer, the rows that a loop over single samples gives it, padding aside."""
    is_target = {k: k.startswith("decoder") or (k == "labels" and name in SEQ2SEQ) for k in batch}
    found = {key: [] for key in layers}
    for row, length in enumerate(LENGTHS):
        sample = {key: value[row, None] for key, value in batch.items()}
        if "input_ids" in batch and name not in KEEP_PADDING:
            sample = {
                k: v[:, : LENGTHS[~row] if is_target[k] else length] for k, v in sample.items()
            }
        for key, inputs in inputs_of(model, sample, layers).items():
            rows = [x.reshape(-1, x.shape[-1]) for x in inputs]
            found[key] += [x[:length] for x in rows] if name in KEEP_PADDING else rows
    # What all samples share is computed once for the batch, and counts once.
    together = inputs_of(model, batch, layers)
    is_shared = {
        k: len(v) == SIZE and all(together[k][0].flatten(0, -2).equal(x) for x in v)
        for k, v in found.items()
    }
    return {k: torch.cat(rows[:1] if is_shared[k] else rows) for k, rows in found.items() if rows}


def calibration(name):
    """Compare Hessians and Wanda's scores with those of the inputs that a loop sees."""
    model, batch = shaken(name), catalogue.batch(name, LENGTHS)
    if name in NO_LOOP:
        return f"unchecked: {NO_LOOP[name]}"
    batch = with_targets(model, name, batch) if name in SEQ2SEQ else batch
    names = reached(model, batch, LINEAR)
    layers = {key: model.get_submodule(key.removesuffix(".weight")) for key in names}
    inputs = real_inputs(model, name, batch, layers)

    def check(names):
        transforms = dict.fromkeys(names, fr.Mask())
        three = model, fr.init(model, transforms), transforms
        hessians = fr.compress.hessians(*three, [batch], progress=False)
        scores = fr.prune.wanda_scores(*three, [batch], progress=False)
        for key in names:
            x, layer = inputs[key], layers[key]
            norms = x.norm(dim=0) if isinstance(layer, nn.Linear) else x.norm(dim=0)[:, None]
            wanda = compare(scores[key], layer.weight.abs() * norms)
            for verdict in {compare(hessians[key], x.T @ x), wanda} - {"right"}:
                return f"{verdict} at {key}"
        return "right"

    return without_refused(check, list(inputs)) if inputs else "none"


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


if __name__ == "__main__":
    sys.exit(sweep(__doc__, JOBS, verdict_of))
