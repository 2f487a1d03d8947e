import math
import warnings

import pytest
import torch
from torch import nn

import functional_reparam as fr
from functional_reparam.checkpoint import _compact, _entries
from tests.checkpoint.helpers import assert_same, round_trip

MASK = {"weight": fr.Mask()}


def pruned(chain=MASK["weight"], size=(6, 5), sparsity=0.5):
    layer, transforms = nn.Linear(*size), {"weight": chain}
    params, buffers = fr.init(layer, transforms)
    with torch.no_grad():
        for tensor in params.values():
            tensor.normal_()
    for key in [key for key in buffers if key.endswith("mask")]:
        buffers[key] = (torch.rand(size[::-1]) > sparsity).to(buffers[key].dtype)
    return layer, params, buffers, transforms


def assert_kept_whole(folder, tree, transforms, types=()):
    with pytest.warns(UserWarning, match="drops nothing"):
        assert_same(round_trip(folder, tree, transforms, types, compact=True), tree)


def test_at_90_percent_the_file_is_at_most_15_percent(tmp_path):
    layer, params, buffers, transforms = pruned(size=(256, 256), sparsity=0.9)
    fr.save(tmp_path / "compact", (params, buffers), transforms, compact=True)
    fr.save(tmp_path / "dense", dict(layer.state_dict()), {})
    assert (tmp_path / "compact").stat().st_size <= 0.15 * (tmp_path / "dense").stat().st_size


def builtin(name):
    return getattr(fr, name)(
        *{"Dropout": [0.5], "LoRA": [2], "DoRA": [2], "Quantize": [4]}.get(name, []), name="x"
    )


@pytest.mark.parametrize(
    ("before", "after"),
    [([], [])]
    + [([n], []) for n in _compact._ENTRYWISE]
    + [([], [n]) for n in _compact._SIGN_BLIND],
    ids=lambda chain: repr(chain).partition(" of type")[0],
)
def test_values_are_dropped_and_outputs_and_gradients_stay(tmp_path, monkeypatch, before, after):
    monkeypatch.setattr(_entries, "PIECE", 7)
    chain = (*map(builtin, before), fr.Mask(), *map(builtin, after))
    layer, params, buffers, transforms = pruned(chain)
    loaded = round_trip(tmp_path, (params, buffers), transforms, compact=True)
    assert (loaded[0]["weight"] == 0).sum() >= (~buffers["weight_mask"]).sum() > 0

    def run(originals, training):
        torch.manual_seed(1)
        net = fr.reparametrize(layer, originals, transforms, training=training, return_updates=True)
        output, updates = net(torch.randn(4, 6))
        return output, updates, torch.autograd.grad(output.sum(), list(originals[0].values()))

    for training in (False, True):
        torch.testing.assert_close(
            run(loaded, training), run((params, buffers), training), rtol=0, atol=0
        )


class Unmask(fr.Mask):
    def forward(self, x, own, ctx):
        return x


@pytest.mark.parametrize(
    "chain",
    [
        (fr.WeightNorm(), fr.Mask()),
        (fr.SpectralNorm(), fr.Mask()),
        (fr.DoRA(2), fr.Mask()),
        (fr.LowRank(2), fr.Mask()),
        (fr.Mask(), torch.angle),
        fr.Mask(real=True),
        Unmask(),
    ],
    ids=lambda chain: repr(chain).partition(" of type")[0],
)
def test_values_that_may_matter_stay(tmp_path, chain):
    _, params, buffers, transforms = pruned(chain)
    assert_kept_whole(tmp_path, (params, buffers), transforms, [Unmask, torch.angle])


@pytest.mark.parametrize("value", [math.inf, math.nan])
def test_a_value_that_shows_through_its_mask_stays(tmp_path, value):
    tree = {"weight": torch.tensor([1.0, value]), "weight_mask": torch.tensor([True, False])}
    assert_kept_whole(tmp_path, tree, MASK)


@pytest.mark.parametrize(
    "tree",
    [
        lambda p, b: (p | {"other": p["weight"]}, b),
        lambda p, b: (p | {"other": p["weight"].detach()}, b),
        lambda p, b: (p | {"row": p["weight"].detach()[0]}, b),
        lambda p, b: [(p, b), (p, {"weight_mask": ~b["weight_mask"]})],
        lambda p, b: {"originals": (p, b), "again": p},
        lambda p, b: {"start": p, "masks": b},
        lambda p, b: (p, b, {"weight_mask": ~b["weight_mask"]}),
        lambda p, b: (p, {"weight_mask": b["weight_mask"][0]}),
    ],
)
def test_values_with_another_use_stay(tmp_path, tree):
    _, params, buffers, transforms = pruned()
    assert_kept_whole(tmp_path, tree(params, buffers), transforms)


@pytest.mark.parametrize(
    "wrap", [lambda p, b: (p, b), lambda p, b: p | b, lambda p, b: {"params": p, "buffers": b}]
)
def test_only_the_originals_of_a_larger_tree_lose_values(tmp_path, wrap):
    _, params, buffers, transforms = pruned()
    params["weight"] = params["weight"].detach().T.contiguous().T
    rewind = fr.clone(params)
    loaded = round_trip(tmp_path, [wrap(params, buffers), rewind, 3], transforms, compact=True)
    params["weight"] = params["weight"].where(buffers["weight_mask"], 0)
    assert_same(loaded, [wrap(params, buffers), rewind, 3])


def test_a_tie_in_the_module_has_one_masked_value(tmp_path):
    model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 5))
    model[1].weight = model[0].weight
    transforms = {"0.weight": fr.Mask()}
    params, buffers = fr.init(model, transforms)
    buffers["0.weight_mask"][::2] = False
    with warnings.catch_warnings(action="error"):
        loaded = round_trip(tmp_path, (params, buffers), transforms, compact=True)
    nets = [fr.reparametrize(model, each, transforms) for each in (loaded, (params, buffers))]
    assert torch.equal(*[net(torch.arange(5)) for net in nets])
    assert_kept_whole(tmp_path, (params, buffers), {"1.weight": fr.Mask()})


@pytest.mark.parametrize("kept", [False, True])
def test_an_ensemble_that_is_all_pruned_or_not_at_all(tmp_path, kept):
    tree = {"weight": torch.randn(3, 2, 2).bfloat16(), "weight_mask": torch.full((3, 2, 2), kept)}
    loaded = round_trip(tmp_path, tree, MASK, compact=True)
    assert torch.equal(loaded["weight"], tree["weight"] * kept)


@pytest.mark.parametrize("mask", [fr.Mask(), fr.Mask(name="a"), fr.Mask(share="both")], ids=str)
def test_values_that_a_derived_mask_shows_stay(tmp_path, mask):
    _, params, buffers, transforms = pruned(mask, size=(4, 4))
    (key,) = buffers
    assert_kept_whole(tmp_path, (params, buffers), transforms | {key: torch.t}, [torch.t])


@pytest.mark.parametrize(
    "readers",
    [
        {"2.weight": fr.From("0.weight", torch.angle)},
        {"2.weight": (fr.From("0.weight"), torch.angle)},
        {"2.weight": fr.From("1.weight", torch.angle)},
        {"2.weight": fr.From("0.weight"), "3.weight": fr.From("2.weight", torch.angle)},
    ],
    ids=["function", "link", "tie", "through another"],
)
def test_values_whose_sign_another_chain_reads_stay(tmp_path, readers):
    model = nn.Sequential(*[nn.Linear(4, 4) for _ in range(4)])
    model[1].weight = model[0].weight
    transforms = {"0.weight": fr.Mask()} | readers
    params, buffers = fr.init(model, transforms)
    buffers["0.weight_mask"][::2] = False
    assert_kept_whole(tmp_path, (params, buffers), transforms, [torch.angle])


@pytest.mark.parametrize("share", [None, "all", {"shift": "weight_shift"}])
def test_an_owned_tensor_stays_if_its_owner_may_read_its_signs(tmp_path, share):
    key = "all_shift" if share == "all" else "weight_shift"
    transforms = {"weight": (fr.Shift(share=share), torch.angle), key: fr.Mask()}
    params, buffers = fr.init(nn.Linear(4, 4), transforms)
    assert_kept_whole(tmp_path, (params, buffers), transforms, [torch.angle])
