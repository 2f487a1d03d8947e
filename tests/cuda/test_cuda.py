"""What only a GPU can show, most important first. Each test also runs on the CPU."""

import contextlib
import copy

import pytest
import torch
import transformers as hf
from torch import nn
from torch.testing import assert_close

import functional_reparam as fr
from tests.compress.helpers import SMALL
from tests.cuda.helpers import CLOSE, on_each_device
from tests.measure.benchmarks.workloads import resnet20
from tests.prune.architectures import DenseNet, pixels, shaken

pytestmark = on_each_device


@pytest.mark.parametrize("make", [fr.reparametrize, fr.as_module])
@pytest.mark.parametrize("link", [fr.Mask(), fr.Orthogonal(), fr.WeightNorm()], ids=repr)
def test_a_derived_gru(device, link, make):
    gru, x = nn.GRU(28, 4, 2).to(device), torch.randn(5, 3, 28, device=device)
    transforms, seen = {"weight_ih_l0": link}, []
    originals = fr.init(gru, transforms)
    addresses = {key: value.data_ptr() for key, value in originals[0].items()}

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.extend(args[2] if func is torch.gru else ())
            return func(*args, **(kwargs or {}))

    net = make(gru, originals, transforms)
    with Watch():
        output = net(x)[0]
    output.sum().backward()
    assert_close(output, fr.materialize(gru, originals, transforms)(x)[0], **CLOSE)
    assert seen
    assert all(weight.is_contiguous() for weight in seen)
    held = net.originals()[0] if make is fr.as_module else originals[0]
    assert {key: value.data_ptr() for key, value in held.items()} == addresses


def test_a_run_moves_to_the_device_and_back(device):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).eval(), torch.randn(3, 4)
    transforms = {"0.weight": (fr.Mask(), fr.SpectralNorm())}
    originals = fr.init(model, transforms)
    optimizer = torch.optim.Adam(originals[0].values())
    fr.reparametrize(model, originals, transforms)(x).sum().backward()
    optimizer.step()
    moved, state = fr.to((originals, optimizer.state_dict()), device)
    output = fr.reparametrize(model, moved, transforms)(x.to(device))
    assert_close(output.cpu(), fr.reparametrize(model, originals, transforms)(x), **CLOSE)
    assert_close(fr.to(moved, "cpu"), originals)
    assert state["state"][0]["exp_avg"].device.type == device
    assert fr.to(optimizer.state_dict(), "meta")["state"][0]["step"].is_cpu


def test_a_tree_of_recurrent_layers_is_scored_in_eval_mode(device):
    gru, transforms = nn.GRU(4, 4).to(device).eval(), {"weight_hh_l0": fr.Mask()}
    x, plain = torch.randn(5, 3, 4, device=device), copy.deepcopy(gru).train()
    scores = fr.prune.gradient_scores(
        gru, fr.init(gru, transforms), transforms, [x], lambda f, x: f(x)[0].sum()
    )
    plain(x)[0].sum().backward()
    assert_close(scores["weight_hh_l0"], plain.weight_hh_l0.grad.abs(), **CLOSE)


@contextlib.contextmanager
def never_waiting(device):
    if device == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("kind", ["resnet", "llama"])
def test_a_step_never_waits(device, kind, training):
    if kind == "llama":
        model, link, types = (
            hf.LlamaModel(hf.LlamaConfig(**SMALL, use_cache=False)),
            fr.LoRA(2),
            nn.Linear,
        )
        # With a mask of four dimensions, transformers reads no values itself.
        args = torch.tensor([[1, 2, 3]]), torch.ones(1, 1, 3, 3, dtype=torch.bool).tril()
    else:
        (model, x, types), link = resnet20(), fr.Mask()
        args = (x[:2],)
    model, args = model.to(device).train(training), fr.to(args, device)
    transforms = dict.fromkeys(fr.select(model, "*.weight", types=types), link)
    net = fr.reparametrize(model, fr.init(model, transforms), transforms, return_updates=True)
    net(*args)
    with never_waiting(device):
        output = net(*args)[0][0]
        output.sum().backward()
    assert_close(output, model(*args)[0], **CLOSE)


def test_trainable_tokens_copy_nothing_in_a_step(device):
    table, transforms = nn.Embedding(9, 4).to(device), {"weight": fr.TrainableTokens([7, 2])}
    params, buffers = fr.init(table.requires_grad_(False), transforms)
    net, made = fr.reparametrize(table, (params, buffers), transforms), []
    tokens = torch.tensor([2, 3, 2], device=device)

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            made.extend(args if func is torch.tensor else ())
            return func(*args, **(kwargs or {}))

    with torch.inference_mode():
        net(tokens)
    with never_waiting(device), Watch():
        output = net(tokens)
    output.sum().backward()
    assert not made
    assert params["weight_tokens"].grad.tolist() == [[0] * 4, [2] * 4]


def test_assign_under_tf32(device):
    layer, transforms = nn.Linear(64, 64).to(device), {"weight": fr.LowRank(8)}
    originals = fr.init(layer, transforms)
    weight = fr.derive(layer, originals, transforms)["weight"].detach()
    rounded = {"weight": weight * (1 + 2**-11 * torch.randn_like(weight))}
    with pytest.raises(ValueError, match="cannot reach"):
        fr.assign(layer, originals, transforms, rounded)
    torch.set_float32_matmul_precision("high")
    try:
        assigned = fr.assign(layer, originals, transforms, rounded)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert_close(fr.derive(layer, assigned, transforms)["weight"], weight, **CLOSE)


def test_a_large_tensor_is_pruned_exactly(device):
    layer, transforms = nn.Linear(1024, 1024).to(device), {"weight": fr.Mask()}
    (mask,) = fr.prune.masks(layer, fr.init(layer, transforms), transforms, 0.75).values()
    assert mask.sum() == 512 * 512
    assert layer.weight[mask].abs().min() >= layer.weight[~mask].abs().max()


def test_the_device_survives_dropped_state_in_a_compiled_call(device):
    class Counts(nn.Module):
        def forward(self, x):
            return x + self.count.add_(1)

    module = Counts()
    module.register_buffer("count", torch.zeros((), device=device))
    net = torch.compile(
        fr.reparametrize(module, fr.init(module, {}), {}), backend="aot_eager", fullgraph=True
    )
    with pytest.raises(Exception, match="would be lost"):
        net(torch.ones(2, device=device))
    assert torch.ones(2, device=device).sum() == 2


def test_shrinking_calibrating_and_packing(device):
    model, x = shaken(DenseNet).to(device), pixels(4).to(device)
    groups = fr.prune.groups(model, x)
    transforms = dict.fromkeys(groups.tensors, fr.Mask())
    params, buffers = fr.init(model, transforms)
    buffers |= fr.prune.masks(model, (params, buffers), transforms, 0.5, pattern=groups)
    small = fr.prune.shrink(model, (params, buffers), transforms, groups)
    transforms = {"stem.weight": fr.Mask(), "head.weight": fr.Quantize(4)}
    fitted = fr.compress.one_shot(
        small, fr.init(small, transforms), transforms, [x], 0.5, progress=False
    )
    packed = fr.compress.pack(small, *fitted)
    assert_close(fr.reparametrize(small, *packed)(x), fr.reparametrize(small, *fitted)(x), **CLOSE)
