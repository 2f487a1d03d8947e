"""Check masked models of other libraries against a twin with the weights written in.

    pip install -e ".[libraries]" && python -m tests.measure.libraries [WORD...]

After each job the user's module must equal its snapshot, and the library must not have warned.
"""

import argparse
import copy
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from pathlib import Path

import torch
from torch.utils._pytree import tree_map

import functional_reparam as fr
from functional_reparam._base.tensors import tensors_in
from tests.measure.libraries.catalogue import MODELS
from tests.oracle import snapshot

RATE, TOLERANCE = 1e-4, 2e-3
LIBRARY = str(Path(fr.__file__).parent)


class Case:
    """One model with masks on its matrices, or on its vectors if it has none."""

    def __init__(self, name):
        self.name = name
        self.model, self.args, self.method = self.built()
        trained = {k: v for k, v in self.model.named_parameters() if v.requires_grad and v.numel()}
        names = [key for key in trained if trained[key].ndim > 1] or list(trained)
        self.transforms = dict.fromkeys(names, fr.Mask())
        self.params, self.buffers = fr.init(self.model, self.transforms)
        self.masks = {key: torch.rand(trained[key].shape) < 0.9 for key in names}
        self.buffers |= {f"{key}_mask": mask for key, mask in self.masks.items()}

    def built(self):
        torch.manual_seed(0)
        model, args, *method = MODELS[self.name]()
        return model.train(), args, (*method, None)[0]

    def twin(self):
        twin = self.built()[0]
        with torch.no_grad():
            for key, mask in self.masks.items():
                twin.get_parameter(key).mul_(mask)
        return twin

    def originals(self):
        return fr.clone((self.params, self.buffers))

    def call(self, net, seed=1, args=None):
        is_module = isinstance(net, torch.nn.Module)
        torch.manual_seed(seed)
        run = getattr(net, self.method) if is_module and self.method else net
        return run(*copy.deepcopy(args or self.args))

    def net(self, originals, **options):
        return fr.reparametrize(
            self.model, originals, self.transforms, method=self.method, **options
        )


def numbers(output):
    return [each for each in tensors_in(output) if each.is_floating_point() and each.numel()]


def loss_of(output):
    return sum(each.sin().mean() for each in numbers(output))


def gradients(output, params, masks=None):
    found = torch.autograd.grad(
        loss_of(output), list(params.values()), materialize_grads=True, retain_graph=True
    )
    return {k: g * (masks or {}).get(k, 1) for k, g in zip(params, found, strict=True)}


def require_close(found, expected):
    pairs = list(zip(tensors_in(found), tensors_in(expected), strict=True))
    floor = max([b.double().norm() for _, b in pairs], default=0) / 100
    for a, b in pairs:
        distance = (a.detach().double() - b.detach().double()).norm()
        assert a.shape == b.shape and distance <= TOLERANCE * max(b.double().norm(), floor, 1e-9)


def two_steps(case, step, params, state):
    """Compare outputs, gradients and buffers with the twin's."""
    twin = case.twin()
    own = {key: twin.get_parameter(key) for key in params}
    for seed in (1, 2):
        output, expected = step(seed), case.call(twin, seed)
        require_close(numbers(output), numbers(expected))
        wanted = gradients(expected, own, case.masks)
        require_close(gradients(output, params), wanted)
        saved = {k: v for k, v in twin.named_buffers() if k in state() and k in twin.state_dict()}
        require_close({key: state()[key] for key in saved}, saved)
        yield
        with torch.no_grad():
            for key, gradient in wanted.items():
                params[key] -= RATE * gradient.clamp(-1, 1)
                own[key] -= RATE * gradient.clamp(-1, 1)


def trained_callable(case):
    params, buffers = case.originals()
    updates = {}

    def step(seed):
        output, new = case.call(case.net((params, buffers), return_updates=True), seed)
        updates.update(new)
        return output

    for _ in two_steps(case, step, params, lambda: buffers | updates):
        for key in list(updates):
            value = updates.pop(key)
            params[key].data.copy_(value) if key in params else buffers.update({key: value})


def trained_module(case):
    net = fr.as_module(case.model, case.originals(), case.transforms)
    for _ in two_steps(case, lambda s: case.call(net, s), net.originals()[0], net.state_dict):
        pass


def per_sample(case):
    """Two members, each the whole call, of which the second has other values."""
    twin, params = case.twin().eval(), case.originals()[0]
    members = [case.args, tree_map(lambda x: x * 0.9 if x.is_floating_point() else x, case.args)]
    if not loss_of(case.call(twin)).requires_grad if numbers(case.call(twin)) else True:
        return
    expected = []
    for args in members:
        twin = case.twin().eval()
        own = {key: twin.get_parameter(key) for key in params}
        expected.append(gradients(case.call(twin, args=args), own, case.masks))

    def loss(params, *args):
        net = case.net((params, case.buffers), training=False, return_updates=True)
        return loss_of(net(*args)[0])

    batch = tree_map(lambda *parts: torch.stack(parts), *members)
    seeds = [torch.Generator().manual_seed(1) for _ in members]
    try:
        found, _ = fr.func.per_sample_grad(loss, randomness=seeds)(params, *batch)
    except RuntimeError as error:
        if "fr.func.eager" not in str(error):
            raise
        print(f"{case.name} has per-sample gradients only through fr.func.eager")
        seeds = [torch.Generator().manual_seed(1) for _ in members]
        found, _ = fr.func.per_sample_grad(fr.func.eager(loss), randomness=seeds)(params, *batch)
    require_close([found.sum(weights) for weights in torch.eye(2)], expected)


def saved(case):
    with tempfile.TemporaryDirectory() as folder:
        fr.save(Path(folder, "model.safetensors"), case.originals(), case.transforms)
        originals = fr.load(Path(folder, "model.safetensors"))[0]
    with torch.no_grad():
        found = case.call(case.net(originals, training=False, return_updates=True))[0]
        require_close(numbers(found), numbers(case.call(case.twin().eval())))


def materialized(case):
    """From a module that has run on its dense weights, and so has filled its caches."""
    used = case.built()[0].eval()
    with torch.no_grad():
        case.call(used)
        buffers = {k: v for k, v in used.named_buffers() if v.shape != case.buffers[k].shape}
        originals = case.params, case.buffers | buffers
        plain = fr.materialize(used, originals, case.transforms)
        twin = case.twin().eval()
        expected = (
            torch.func.functional_call(twin, fr.clone(buffers), case.args) if buffers else None
        )
        require_close(numbers(case.call(plain)), numbers(expected if buffers else case.call(twin)))
        fr.materialize(case.model, case.originals(), case.transforms)


JOBS = [trained_callable, trained_module, per_sample, saved, materialized]


def verdict(case, job):
    """One of "right", "refused ...", "WRONG ..." and "obscure ..."."""
    before = snapshot(case.model)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            job(case)
            found = "right"
        except Exception as error:
            last = traceback.extract_tb(error.__traceback__)[-1]
            is_ours = last.filename.startswith(LIBRARY) and last.line.startswith("raise ")
            is_ours = is_ours and last.line != "raise error"
            kind = "WRONG" if last.name == "require_close" else "refused" if is_ours else "obscure"
            found = f"{kind} {last.name}: {' '.join(str(error).split())[:240]}"
    if snapshot(case.model) != before:
        return "WRONG, as the module has changed"
    alarms = [str(w.message) for w in caught if "fr." in str(w.message)]
    alarms = [each for each in alarms if "ran as a loop" not in each]
    return f"obscure warning: {alarms[0]}" if alarms else found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the names that contain one of these")
    words, counts = parser.parse_args().words, Counter()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    for name in [name for name in MODELS if not words or any(word in name for word in words)]:
        try:
            case = Case(name)
            found = {job.__name__: verdict(case, job) for job in JOBS}
        except (TypeError, ValueError) as error:
            found = {"init": f"refused {error}"}
        for job, text in found.items():
            print(f"{name}, {job}: {text}", flush=True) if text != "right" else None
        kinds = [text.split()[0].rstrip(",") for text in found.values()]
        counts[
            next(kind for kind in ("WRONG", "obscure", "refused", "right") if kind in kinds)
        ] += 1
    print(f"torch {torch.__version__}, {counts.total()} models by their worst job: {dict(counts)}")
    return bool(counts["WRONG"] or counts["obscure"])


if __name__ == "__main__":
    sys.exit(main())
