"""Penalties, samples and flat vectors."""

import math

import pytest
import torch
from torch import nn
from torch.distributions import Normal, kl_divergence
from torch.func import hessian, vmap
from torch.testing import assert_close

import functional_reparam as fr
from tests.oracle import Pruned, mlp

GATE = fr.prune.HardConcrete(fr.prune.Channel(), share="units", initial=0.0)


def test_the_gaussian_penalty_is_the_divergence():
    layer, transforms = (
        nn.Linear(3, 2),
        {"weight": (fr.Sphere(), fr.Gaussian(0.5)), "bias": fr.Mask()},
    )
    params, buffers = fr.init(layer, transforms)
    params["weight_log_std"] = torch.randn(2, 3, requires_grad=True)
    mean = params["weight"] / params["weight"].norm(dim=1, keepdim=True)
    expected = kl_divergence(Normal(mean, params["weight_log_std"].exp()), Normal(0, 0.5)).sum()
    found = fr.penalties(layer, (params, buffers), transforms)
    assert_close(found, {"weight": expected})
    leaves = [params["weight"], params["weight_log_std"]]
    assert_close(*(torch.autograd.grad(value, leaves) for value in (found["weight"], expected)))


def test_a_sample_follows_its_generator():
    layer, transforms = nn.Linear(3, 2), {"weight": fr.Gaussian(initial_std=0.3)}
    originals, seeded = fr.init(layer, transforms), lambda: torch.Generator().manual_seed(3)
    sample = fr.derive(layer, originals, transforms, training=True, generator=seeded())
    assert_close(sample["weight"], layer.weight + 0.3 * torch.randn(2, 3, generator=seeded()))
    assert_close(fr.derive(layer, originals, transforms)["weight"], layer.weight)


def test_the_expected_number_kept_is_what_draws_keep():
    layer, transforms = nn.Linear(4, 50), {"weight": GATE, "bias": GATE}
    params, _ = fr.init(layer, transforms)
    params["units_log_alpha"] = torch.linspace(-4, 3, 50)

    def kept(_):
        weights = fr.derive(layer, params, transforms, training=True)
        return {name: (weight != 0).sum().float() for name, weight in weights.items()}

    means = {k: v.mean() for k, v in vmap(kept, randomness="different")(torch.ones(2000)).items()}
    assert_close(fr.penalties(layer, params, transforms), means, rtol=0.02, atol=0)


@pytest.mark.parametrize("make", [fr.reparametrize, fr.as_module])
def test_a_weight_and_its_bias_use_one_draw(make):
    layer, transforms, x = nn.Linear(4, 50), {"weight": GATE, "bias": GATE}, torch.randn(2, 4)
    net = make(layer, fr.init(layer, transforms), transforms)
    first, second = net(x) / layer(x), net(x) / layer(x)
    assert_close(first[0], first[1], atol=1e-3, rtol=1e-3)
    assert (first == 0).any()
    assert not torch.allclose(first, second)


def test_current_masks_reads_learned_masks():
    model = mlp()
    transforms = {"0.weight": GATE, "2.weight": fr.prune.TopK(0.5), "2.bias": fr.Mask()}
    params, buffers = fr.init(model, transforms)
    params["units_log_alpha"] = torch.tensor([-3.0, 1, -9, 0, -2, 5])
    weights = fr.derive(model, (params, buffers), transforms)
    found = fr.prune.current_masks(model, (params, buffers), transforms)
    assert_close(found, {f"{name}_mask": weights[name] != 0 for name in transforms})
    assert found["0.weight_mask"].sum() == 16


@pytest.mark.parametrize("learned", [False, True])
def test_global_top_k_is_global_magnitude_pruning(learned):
    model, names, x = mlp(), ["0.weight", "2.weight"], torch.randn(3, 4)
    model[0].weight.data *= 2
    fixed = dict.fromkeys(names, fr.Mask())
    params, buffers = fr.init(model, fixed)
    buffers |= fr.prune.masks(model, (params, buffers), fixed, 0.6, over="global")
    transforms = dict.fromkeys(names, fr.prune.TopK(0.6, over="global", learned=learned))
    originals = fr.init(model, transforms)
    assert_close(fr.prune.current_masks(model, originals, transforms), buffers)
    for make in (fr.reparametrize, fr.as_module):
        net = make(model, originals, transforms)
        for each in (net, torch.compile(net, backend="eager", fullgraph=True)):
            assert_close(each(x), fr.reparametrize(model, (params, buffers), fixed)(x))
    with pytest.raises(ValueError, match="Remove all of them together"):
        fr.remove_transforms(model, originals, transforms, "0.weight", inplace=False)


def test_a_penalty_must_be_a_scalar():
    class Wrong(fr.Mask):
        def penalty(self, x, own, ctx):
            return x.abs()

    layer, transforms = nn.Linear(3, 2), {"weight": Wrong()}
    with pytest.raises(TypeError, match=r"'weight' must be a scalar.*\(2, 3\)"):
        fr.penalties(layer, fr.init(layer, transforms), transforms)


def test_a_hessian_over_the_kept_entries():
    case, x = Pruned(lambda: mlp().double()), torch.randn(5, 4).double()
    vector, unravel = fr.ravel(case.module, (case.params, case.buffers), case.transforms)
    assert_close(unravel(vector), case.params)
    kept = [torch.ones_like(v).mul(case.mask(k)).bool().flatten() for k, v in case.params.items()]
    kept = torch.cat(kept)

    def dense(flat):
        parts = flat.split([value.numel() for value in case.params.values()])
        named = {k: p.view_as(v) for (k, v), p in zip(case.params.items(), parts, strict=True)}
        return torch.func.functional_call(case.plain, named, x).sin().sum()

    expected = hessian(dense)(nn.utils.parameters_to_vector(case.plain.parameters()))
    found = hessian(lambda v: case.net(unravel(v))(x).sin().sum())(vector)
    assert_close(found, expected[kept][:, kept])
    assert_close(
        vmap(unravel)(torch.stack([vector, vector]))["0.weight"][1], case.params["0.weight"]
    )
    with pytest.raises(ValueError, match=f"{len(vector)} entries"):
        unravel(vector[1:])


@pytest.mark.parametrize(
    ("chain", "count"),
    [
        ((fr.Mask(), fr.WeightNorm()), 3 + 2),
        ((fr.WeightNorm(), fr.Mask()), 8 + 2),
        ((fr.LoRA(1), fr.Mask()), 3 + 6),
        ((fr.Gaussian(), fr.Mask()), 3 + 3),
    ],
    ids=str,
)
def test_only_entries_without_effect_are_left_out(chain, count):
    layer, transforms = nn.Linear(4, 2, bias=False), {"weight": chain}
    params, _ = fr.init(layer, transforms)
    buffers = {"weight_mask": torch.tensor([[1, 0, 0, 1], [0, 0, 1, 0]]).bool()}
    assert math.prod(fr.ravel(layer, (params, buffers), transforms)[0].shape) == count
