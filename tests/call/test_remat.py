"""`remat=` and transformers' switch, against the same call without them."""

import gc
import weakref

import pytest
import torch
import transformers as hf
from torch import nn
from torch.func import functional_call, grad, jvp
from torch.testing import assert_close

import functional_reparam as fr
from tests.measure.architectures import catalogue
from tests.oracle import Pruned, snapshot
from tests.stateful.models import start


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.norm, self.gru = nn.Linear(3, 3), nn.BatchNorm1d(3), nn.GRU(3, 3)
        self.register_buffer("count", torch.zeros(()))

    def forward(self, x, scale=1.0):
        self.count += 1
        hidden = nn.functional.dropout(self.norm(self.up(x)).tanh(), 0.2, self.training)
        return {"y": x + scale * self.gru(hidden)[0]}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.head = nn.ModuleList([Block(), Block()]), nn.Linear(3, 3)
        self.head.weight = self.blocks[0].up.weight

    def forward(self, x):
        for block in (*self.blocks, self.blocks[0]):
            x = block(x, scale=0.5)["y"]
        return self.head(x)


def by_backward(loss, params, x):
    value, updates = loss(params, x)
    return torch.autograd.grad(value, list(params.values())), updates


WAYS = {
    "backward": by_backward,
    "per sample": lambda loss, params, x: fr.func.vmap(
        grad(loss, has_aux=True), (None, 0), randomness="different"
    )(params, torch.stack([x, x.flip(0)])),
    "second order": lambda loss, params, x: jvp(
        lambda params: grad(loss, has_aux=True)(params, x)[0], (params,), (params,)
    ),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("remat", ["blocks.*", ["*.up", "*.norm"]])
@pytest.mark.parametrize(
    "chain",
    [(fr.LoRA(2), fr.Mask()), (fr.Mask(), fr.VeRA(2)), (fr.SpectralNorm(), fr.Dropout(0.3))],
    ids=repr,
)
def test_gradients_draws_and_state_are_those_without(chain, remat, way):
    model, x = Net().double(), torch.randn(3, 3).double()
    (params, buffers), transforms = start(model, chain)
    before = snapshot(model)

    def run(remat):
        def loss(params, x):
            options = {"remat": remat, "return_updates": True}
            output, updates = fr.reparametrize(model, (params, buffers), transforms, **options)(x)
            return output.sin().sum(), {key: updates[key] for key in sorted(updates)}

        torch.manual_seed(1)
        return WAYS[way](loss, params, x), torch.rand(1)

    assert_close(run(remat), run(()))
    assert snapshot(model) == before


def test_an_adapters_draw_from_an_explicit_generator_is_replayed():
    model, x = nn.Sequential(nn.Linear(9, 9), nn.Tanh()), torch.randn(9, 9)
    originals, transforms = start(model, fr.LoRA(2, dropout=0.5))

    def gradients(remat):
        options = {"generator": torch.Generator().manual_seed(1), "remat": remat}
        output = fr.reparametrize(model, originals, transforms, **options)(x)
        return torch.autograd.grad(output.sum(), list(originals[0].values()))

    assert_close(gradients("0"), gradients(()))


@pytest.mark.parametrize(("remat", "alive"), [((), 6), ("*", 0)])
def test_weights_are_derived_inside(remat, alive):
    made = []

    def noted(weight):
        weight = weight.tanh()
        made.append(weakref.ref(torch.func.debug_unwrap(weight).untyped_storage()))
        return weight

    model = nn.Sequential(*[nn.Linear(4, 4) for _ in range(6)])
    originals, transforms = start(model, noted)
    gc.disable()
    try:
        output = fr.reparametrize(model, originals, transforms, remat=remat)(torch.ones(4))
        assert output.requires_grad and sum(ref() is not None for ref in made) == alive
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("remat", "words"),
    [("blocks", r"write 'blocks\.\*'"), ("haed", "Did you mean 'head'"), (3, "takes one glob")],
)
def test_a_glob_that_names_no_block(remat, words):
    model = Net()
    with pytest.raises((ValueError, TypeError), match=words):
        fr.reparametrize(model, fr.init(model, {}), {}, remat=remat)


def test_a_cache_that_a_block_writes_is_written_once_or_refused():
    case, batch = Pruned(lambda: catalogue.build("llama")), catalogue.batch("llama")
    net = case.net(remat="model.layers.*")
    case.check(**batch, use_cache=False, net=net, tolerance=1e-4)
    output = net(**batch)
    found = torch.autograd.grad(output.loss, list(case.params.values()))
    expected = case.plain_gradients(case.plain(**batch).loss)
    assert_close(dict(zip(case.params, found, strict=True)), expected)
    assert output.past_key_values.get_seq_length() == batch["input_ids"].shape[1]
    with pytest.raises(RuntimeError, match="use_cache=False"):
        grad(lambda p: case.net(p, remat="model.layers.*")(**batch).loss)(case.params)


@pytest.mark.parametrize("shell", ["callable", "as_module"])
@pytest.mark.parametrize("name", ["llama", "t5", "mixtral"])
def test_transformers_checkpointing_under_torch_func(name, shell):
    model, batch, runs = catalogue.build(name).train(), catalogue.batch(name), []
    model.config.output_router_logits = name == "mixtral"
    names = [key for key, value in model.named_parameters() if value.ndim == 2]
    originals, transforms = start(model, fr.Mask(), names)
    block = next(m for m in model.modules() if isinstance(m, hf.GradientCheckpointingLayer))
    next(m for m in block.modules() if type(m) is nn.Linear).register_forward_pre_hook(
        lambda *_: runs.append(1)
    )

    def gradients():
        runs.clear()
        net = fr.as_module(model, fr.clone(originals), transforms)

        def loss(params, row):
            row = {key: value[None] for key, value in row.items()}
            if shell == "as_module":
                return functional_call(net, params, (), row).loss
            return fr.reparametrize(model, (params, originals[1]), transforms)(**row).loss

        torch.manual_seed(1)
        found = fr.func.vmap(grad(loss), (None, 0), randomness="same")(originals[0], batch)
        return found, len(runs)

    expected, once = gradients()
    model.gradient_checkpointing_enable()
    found, again = gradients()
    assert_close(found, expected, atol=1e-4, rtol=1e-3)
    assert (
        again == once if name == "mixtral" else again > once
    )  # Hooks collect its routers' logits.


def test_a_random_weight_is_one_draw_in_a_checkpointed_as_module():
    model, batch = catalogue.build("llama").train(), catalogue.batch("llama")
    originals, transforms = start(model, fr.Dropout(0.5), ["model.layers.1.mlp.up_proj.weight"])

    def gradient():
        net = fr.as_module(model, fr.clone(originals), transforms)
        torch.manual_seed(1)
        return grad(lambda params: functional_call(net, params, (), batch).loss)(originals[0])

    expected = gradient()
    model.gradient_checkpointing_enable()
    assert_close(gradient(), expected, atol=1e-4, rtol=1e-3)
