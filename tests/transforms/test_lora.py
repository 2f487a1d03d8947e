"""LoRA, DoRA and IA3 against their formulas, on every kind of weight."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from transformers.pytorch_utils import Conv1D

import functional_reparam as fr

ALL_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16, torch.complex128)
ADAPTERS = [fr.LoRA(2, alpha=3), fr.DoRA(2), fr.IA3(), fr.IA3("in")]


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64)


# The layer, its weight's name, (out, in) of that weight, and an input.
LAYERS = {
    "linear": (lambda: nn.Linear(6, 4), "weight", (4, 6), lambda: normal(3, 6)),
    "conv1d": (lambda: Conv1D(4, 6), "weight", (4, 6), lambda: normal(2, 3, 6)),
    "conv": (lambda: nn.Conv2d(3, 4, 2), "weight", (4, 12), lambda: normal(2, 3, 3, 3)),
    "grouped": (lambda: nn.Conv1d(4, 6, 3, groups=2), "weight", (6, 6), lambda: normal(2, 4, 5)),
    "transposed": (
        lambda: nn.ConvTranspose1d(4, 6, 3, groups=2),
        "weight",
        (6, 6),
        lambda: normal(2, 4, 5),
    ),
    "embedding": (lambda: nn.Embedding(7, 4), "weight", (4, 7), lambda: torch.tensor([[1, 6, 1]])),
    "attention": (
        lambda: nn.TransformerEncoderLayer(4, 2, 4, dropout=0.0),
        "self_attn.in_proj_weight",
        (12, 4),
        lambda: normal(3, 2, 4),
    ),
    "attention-out": (
        lambda: nn.TransformerEncoderLayer(4, 2, 4, dropout=0.0),
        "self_attn.out_proj.weight",
        (4, 4),
        lambda: normal(3, 2, 4),
    ),
    "recurrent": (lambda: nn.LSTM(3, 2), "weight_hh_l0", (8, 2), lambda: normal(4, 3)),
}


def first(output):
    return output[0] if isinstance(output, tuple) else output


def shaken(layer, transforms):
    params, buffers = fr.init(layer, transforms)
    return {
        k: (v + torch.randn_like(v) / 2).detach().requires_grad_() for k, v in params.items()
    }, buffers


def product(kind, a, b):
    """`B A` in the layout of each layer, written out by hand."""
    if kind in ("conv1d", "embedding"):
        return a.T @ b.T
    if kind == "transposed":
        return torch.einsum("gor,rik->giok", b.view(2, 3, -1), a.view(-1, 2, 3)).reshape(4, 3, 3)
    return b @ a


@pytest.mark.parametrize("stabilized", [False, True])
@pytest.mark.parametrize("kind", LAYERS)
def test_lora_is_the_layer_with_the_product_added(kind, stabilized):
    make, name, (outputs, inputs), example = LAYERS[kind]
    layer, x = make().double().requires_grad_(False), example()
    transforms = {name: fr.LoRA(3, alpha=5, rank_stabilized=stabilized)}
    params, buffers = shaken(layer, transforms)
    a, b = params.values()
    assert list(params) == [f"{name}_lora_A", f"{name}_lora_B"]
    assert (a.shape, b.shape) == ((3, inputs), (outputs, 3))

    plain = copy.deepcopy(layer)
    weight = plain.get_parameter(name)
    update = (5 / math.sqrt(3) if stabilized else 5 / 3) * product(kind, a, b).view_as(weight)
    weight += update.detach()
    expected = first(plain.requires_grad_()(x))
    found = first(fr.reparametrize(layer, (params, buffers), transforms)(x))
    assert_close(found, expected)
    probe = torch.randn_like(found)
    assert_close(
        torch.autograd.grad(found, (a, b), probe),
        torch.autograd.grad(update, (a, b), torch.autograd.grad(expected, weight, probe)),
    )


@pytest.mark.parametrize("kind", ["linear", "conv1d", "conv", "grouped", "transposed"])
def test_gains_scale_the_layers_channels(kind):
    make, _, _, example = LAYERS[kind]
    layer, x = make().double().requires_grad_(False), example()
    layer.bias.zero_()
    dim = -1 if kind == "conv1d" else 1

    def scaled(tensor, gain):
        return (tensor.movedim(dim, -1) * gain).movedim(-1, dim)

    for side in ("out", "in"):
        originals = shaken(layer, {"weight": fr.IA3(side)})
        gain = originals[0]["weight_ia3_l"]
        expected = scaled(layer(x), gain) if side == "out" else layer(scaled(x, gain))
        assert_close(fr.reparametrize(layer, originals, {"weight": fr.IA3(side)})(x), expected)

    params, buffers = fr.init(layer, {"weight": fr.DoRA(2)})
    gain = torch.rand_like(params["weight_magnitude"])
    params["weight_magnitude"] = params["weight_magnitude"] * gain
    found = fr.reparametrize(layer, (params, buffers), {"weight": fr.DoRA(2)})(x)
    assert_close(found, scaled(layer(x), gain))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("adapter", ADAPTERS, ids=repr)
@pytest.mark.parametrize("kind", LAYERS)
def test_init_keeps_the_very_weight(kind, adapter, dtype):
    make, name, _, _ = LAYERS[kind]
    layer = make().to(dtype).requires_grad_(False)
    params, buffers = fr.init(layer, {name: adapter}, copy=False)
    weight = layer.get_parameter(name)
    assert buffers[name].data_ptr() == weight.data_ptr()
    assert {p.dtype for p in params.values()} == {torch.float32}
    assert torch.equal(fr.derive(layer, (params, buffers), {name: adapter})[name], weight)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", ["linear", "conv1d"])
def test_the_first_output_is_exact(kind, dtype):
    layer, x = LAYERS[kind][0]().to(dtype), LAYERS[kind][3]().to(dtype)
    transforms = {"weight": fr.LoRA(2)}
    assert torch.equal(fr.reparametrize(layer, fr.init(layer, transforms), transforms)(x), layer(x))


def test_init_draws_from_the_generator_as_linear_does():
    layer, transforms = nn.Linear(400, 3), {"weight": fr.LoRA(8)}
    state = torch.get_rng_state()
    one, two = (
        fr.init(layer, transforms, generator=torch.Generator().manual_seed(1))[0]["weight_lora_A"]
        for _ in range(2)
    )
    assert torch.equal(one, two) and torch.equal(torch.get_rng_state(), state)
    assert 0.049 < one.max() <= 0.05 and -0.05 <= one.min() < -0.049


def test_padding_and_unseen_tokens_do_not_move():
    layer = nn.Embedding(5, 3, padding_idx=0).requires_grad_(False)
    transforms = {"weight": fr.LoRA(2)}
    params, buffers = fr.init(layer, transforms)
    net = fr.reparametrize(layer, (params, buffers), transforms)
    optimizer = torch.optim.AdamW(params.values(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        net(torch.tensor([0, 1, 2])).sum().backward()
        optimizer.step()
    moved = (net(torch.arange(5)) != layer.weight).any(1)
    assert moved.tolist() == [False, True, True, False, False]


@pytest.mark.parametrize("adapter", ADAPTERS, ids=repr)
def test_assign_keeps_the_factors_and_solves_for_the_base(adapter):
    layer, transforms = nn.Linear(6, 4).requires_grad_(False), {"weight": adapter}
    params, buffers = shaken(layer, transforms)
    wanted = torch.randn(4, 6)
    after = fr.assign(layer, (params, buffers), transforms, {"weight": wanted})
    assert_close(fr.derive(layer, after, transforms)["weight"], wanted)
    assert all(after[0][key] is params[key] for key in params if "magnitude" not in key)


def test_the_order_of_a_mask_decides_sparsity():
    layer, mask = nn.Linear(6, 4).requires_grad_(False), torch.rand(4, 6) < 0.5
    for chain, kept in (((fr.LoRA(2), fr.Mask()), mask), ((fr.Mask(), fr.LoRA(2)), mask | True)):
        params, buffers = shaken(layer, {"weight": chain})
        weight = fr.derive(layer, (params, buffers | {"weight_mask": mask}), {"weight": chain})
        assert torch.equal(weight["weight"] != 0, kept)


def test_two_named_adapters_add_up():
    layer = nn.Linear(6, 4).requires_grad_(False)
    transforms = {"weight": (fr.LoRA(1, name="a"), fr.LoRA(2, name="b"))}
    params, buffers = shaken(layer, transforms)
    updates = [params[f"weight_{n}_lora_B"] @ params[f"weight_{n}_lora_A"] for n in "ab"]
    found = fr.reparametrize(layer, (params, buffers), transforms)(torch.eye(6))
    assert_close(found, (layer.weight + sum(updates)).T + layer.bias)


def test_float32_factors_carry_an_update_too_small_for_the_base():
    layer = nn.Linear(2, 1, bias=False, dtype=torch.bfloat16)
    originals = {
        "weight": torch.ones(1, 2, dtype=torch.bfloat16),
        "weight_lora_A": torch.tensor([[1e-4, 0.0]]),
        "weight_lora_B": torch.ones(1, 1),
    }
    x = torch.tensor([1.0, -1.0], dtype=torch.bfloat16)
    output = fr.reparametrize(layer, originals, {"weight": fr.LoRA(1)})(x)
    assert_close(output, torch.tensor([1e-4], dtype=torch.bfloat16), atol=0, rtol=0)


def dora_definition(tensors, held):
    def direction(t):
        return t["weight"] + 1.5 * t["weight_lora_B"] @ t["weight_lora_A"]

    norm = torch.linalg.vector_norm(direction(held), dim=1)
    return (tensors["weight_magnitude"] / norm)[:, None] * direction(tensors)


@pytest.mark.parametrize(
    ("adapter", "kind", "options"),
    [
        (fr.LoRA(2, alpha=3), "linear", {"dtypes": ALL_DTYPES}),
        (fr.LoRA(2, rank_stabilized=True), "conv1d", {"checks": "linear"}),
        (fr.LoRA(2), "transposed", {}),
        (fr.DoRA(2, 3), "linear", {"dtypes": ALL_DTYPES, "definition": dora_definition}),
        (fr.DoRA(2, detach_norm=False), "conv1d", {}),
        (fr.DoRA(2, detach_norm=False), "transposed", {"checks": ["round_trip", "vmap"]}),
        (fr.IA3(), "linear", {"dtypes": [torch.float32, torch.bfloat16, torch.complex128]}),
        (fr.IA3("in"), "conv1d", {"checks": ["round_trip", "linear"]}),
        (fr.IA3("in"), "grouped", {"checks": ["round_trip", "vmap"]}),
    ],
    ids=lambda value: "" if isinstance(value, dict) else str(value),
)
def test_contract(adapter, kind, options):
    layer = LAYERS[kind][0]()
    fr.testing.check_transform(adapter, layer, members=[normal(*layer.weight.shape)], **options)


def test_alpha_defaults_to_the_rank():
    assert fr.LoRA(4) == fr.LoRA(4, alpha=4) != fr.DoRA(4)
    assert (fr.LoRA(4).scaling, fr.DoRA(4, rank_stabilized=True).scaling) == (1, 2)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: fr.LoRA(0), "rank must be a whole number"),
        (lambda: fr.DoRA(2.0), "rank must be a whole number"),
        (lambda: fr.LoRA(2, alpha="16"), "alpha must be a finite number"),
        (lambda: fr.LoRA(2, alpha=math.nan), "alpha must be a finite number"),
        (lambda: fr.LoRA(2, rank_stabilized="no"), "rank_stabilized"),
        (lambda: fr.DoRA(2, detach_norm=None), "detach_norm"),
        (lambda: fr.IA3(0), "dim"),
        (lambda: fr.init(nn.LayerNorm(3), {"weight": fr.LoRA(2)}), r"'weight' has shape \(3,\)"),
        (lambda: fr.init(nn.LayerNorm(3), {"weight": fr.IA3("in")}), "2 or more dimensions"),
        (
            lambda: fr.init(
                nn.Embedding.from_pretrained(torch.ones(2, 2).long()), {"weight": fr.LoRA(1)}
            ),
            "'weight' is torch.int64",
        ),
    ],
)
def test_nonsense_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()
