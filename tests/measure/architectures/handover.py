"""Export and halve tiny transformers: python -m tests.measure.architectures.handover [WORD...]"""

import contextlib
import io
import itertools
import sys
import tempfile
import traceback
from pathlib import Path

import peft
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

import functional_reparam as fr
from tests.measure.architectures import catalogue
from tests.measure.architectures.command import sweep

TOLERANCE = 1e-3


def shaken(name):
    """Build a model with noise, since layers that start at zero or one hide mistakes."""
    torch.manual_seed(0)
    model = catalogue.build(name)
    for tensor in [each for each in model.parameters() if each.requires_grad]:
        tensor += 0.05 * torch.randn_like(tensor)
    return model


def compare(found, expected):
    if found.shape != expected.shape:
        return f"WRONG in shape {tuple(found.shape)}"
    error = (found - expected).abs().max() / expected.abs().max()
    return "right" if error < TOLERANCE else f"WRONG by {error:.1e}"


def export(name, grids):
    """Put the linear layers on these grids in turn, and load with and without the head."""
    model, batch = shaken(name), catalogue.batch(name)
    transforms = dict(zip(fr.select(model, "*.weight", types=nn.Linear), itertools.cycle(grids)))
    originals = fr.init(model, transforms)
    ours = fr.materialize(model, originals, transforms)
    with tempfile.TemporaryDirectory() as folder:
        try:
            fr.interop.to_compressed_tensors(model, originals, transforms, folder)
        except ValueError:
            assert not list(Path(folder).iterdir())
            raise
        verdict = compare(type(ours).from_pretrained(folder)(**batch).logits, ours(**batch).logits)
        if verdict != "right" or ours.base_model is ours:
            return verdict
        theirs = type(ours.base_model).from_pretrained(folder)
    del batch["labels"]
    if catalogue.ARCHITECTURES[name] == "seq2seq":
        batch["decoder_input_ids"] = batch["input_ids"]
    return compare(theirs(**batch)[0], ours.base_model(**batch)[0])


def halve(name):
    """Cut half of each group, and compare on another batch and through a few generated tokens."""
    model = shaken(name)
    groups = fr.prune.groups(model, catalogue.batch(name, (5, 3)))
    if not groups:
        return f"refused: {next(iter(groups.frozen.values()))}"
    transforms = dict.fromkeys(groups.tensors, fr.Mask())
    params, buffers = fr.init(model, transforms)
    buffers |= fr.prune.masks(model, (params, buffers), transforms, 0.5, pattern=groups)
    small = fr.prune.shrink(model, (params, buffers), transforms, groups)
    masked, batch = fr.materialize(model, (params, buffers), transforms), catalogue.batch(name)
    assert small.num_parameters() < model.num_parameters()
    verdict = compare(small(**batch).logits, masked(**batch).logits)
    if verdict != "right" or not model.can_generate():
        return verdict

    def generated(model):
        options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        steps = model.generate(batch["input_ids"][:2], max_new_tokens=3, num_beams=1, **options)
        return torch.stack(steps.logits)

    try:
        expected = generated(masked)
    except Exception:  # A few cannot generate from token ids at these sizes.
        return verdict
    return compare(generated(small), expected)


def to_peft(name):
    """Put a trained LoRA on each linear layer but the head, and have peft and us read its file."""
    model, batch = shaken(name).requires_grad_(False), catalogue.batch(name)
    head = model.get_output_embeddings()
    names = [
        f"{path}.weight"
        for path, layer in model.named_modules()
        if isinstance(layer, (nn.Linear, Conv1D)) and layer is not head
    ]
    transforms = dict.fromkeys(names, fr.LoRA(2))
    params, buffers = fr.init(model, transforms)
    originals = {key: 0.1 * torch.randn_like(value) for key, value in params.items()}, buffers
    expected = fr.materialize(model, originals, transforms)(**batch).logits
    with tempfile.TemporaryDirectory() as folder:
        fr.interop.to_peft(model, originals, transforms, folder)
        again = fr.reparametrize(model, *fr.interop.from_peft(model, folder))(**batch).logits
        try:
            theirs = peft.PeftModel.from_pretrained(model, folder)
        except ValueError as error:  # It has a list of layers that it does not adapt.
            return f"refused: by peft, with {error!r:.300}"
    verdict = compare(theirs(**batch).logits, expected)
    return verdict if verdict != "right" else compare(again, expected)


JOBS = {
    "one grid": lambda name: export(name, [fr.Quantize(4)]),
    "two grids": lambda name: export(name, [fr.Quantize(4), fr.Quantize(8, affine=True)]),
    "halve": halve,
    "peft": to_peft,
}


def verdict_of(job, name):
    """Return a line that starts with "right", "refused", "raises" or "WRONG"."""
    try:
        with torch.no_grad(), contextlib.redirect_stderr(io.StringIO()):  # Progress bars.
            return JOBS[job](name)
    except Exception as error:
        last = traceback.extract_tb(error.__traceback__)[-1]
        is_ours = Path(fr.__file__).parent in Path(last.filename).parents
        word = "refused" if is_ours and last.line.startswith("raise") else "raises"
        return f"{word}: {error!r:.300}"


if __name__ == "__main__":
    sys.exit(sweep(__doc__, JOBS, verdict_of))
