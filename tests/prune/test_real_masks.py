"""A `Mask(real=True)` stays real through all of pruning, and selects what a bool one does."""

import pytest
import torch
from torch import nn
from torch.func import vmap

import functional_reparam as fr
from functional_reparam import prune
from tests.prune.helpers import assert_same, masked, mlp

REAL = fr.Mask(real=True)


def cast(masks, dtype):
    return {key: mask.to(dtype) for key, mask in masks.items()}


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize(
    "choice", [{}, {"over": "global"}, {"pattern": prune.NofM(2, 4)}, {"pattern": prune.Channel()}]
)
def test_masks_keep_their_dtype(dtype, choice):
    model = mlp().to(dtype)
    real, plain = masked(model, REAL), masked(model)
    found, expected = prune.masks(*real, 0.5, **choice), prune.masks(*plain, 0.5, **choice)
    assert_same(found, cast(expected, dtype))
    real[1][1].update(found)
    assert_same(prune.current_masks(*real), found)
    assert_same(prune.rewind(*real, fr.init(model, real[2]))[1], found)
    assert prune.sparsity(found) == 0.5 and prune.overlap(found, expected) == 1
    ours, theirs = (
        prune.shuffle(masks, generator=torch.Generator().manual_seed(1))
        for masks in (found, expected)
    )
    assert_same(ours, cast(theirs, dtype))


def test_coupled_groups_and_a_mix_of_kinds_under_vmap():
    model = mlp()
    groups = prune.groups(model, torch.ones(2, 8))
    plain = dict.fromkeys(groups.tensors, fr.Mask())
    mixed = plain | {"0.weight": REAL}
    expected = prune.masks(model, fr.init(model, plain), plain, 0.5, pattern=groups)
    expected["0.weight_mask"] = expected["0.weight_mask"].float()
    three = model, fr.init(model, mixed), mixed
    assert_same(prune.masks(*three, 0.5, pattern=groups), expected)
    levels = torch.tensor([0.25, 0.5], dtype=torch.float64)
    sweep = vmap(lambda level: prune.masks(*three, level))(levels)
    shuffled = vmap(prune.shuffle, randomness="different")(sweep)
    assert shuffled["0.weight_mask"].dtype == torch.float32
    assert torch.equal(vmap(prune.sparsity)(shuffled), levels)


@pytest.mark.parametrize("share", [0.0, 0.5])
@pytest.mark.parametrize("trains", [False, True])
def test_a_pruner_keeps_the_values_of_the_kept_entries(share, trains):
    layer, transforms = nn.Linear(4, 4), {"weight": REAL}
    values = (torch.rand(4, 4) + 0.5).requires_grad_(trains)
    originals = fr.init(layer, transforms)[0] | {"weight_mask": values}
    size = (layer.weight * values).abs()
    expected = values * (size > size.median())
    pruner = prune.Pruner(layer, transforms, 0.5, end=0, regrow=share)
    mask = pruner.update(originals, 0)[0]["weight_mask"]
    assert torch.equal(mask, expected) and mask.is_leaf and mask.requires_grad == trains
    net = fr.as_module(layer, fr.clone(originals), transforms)
    with pruner.step(net, torch.optim.SGD(net.parameters()), 0):
        assert torch.equal(net.weight_mask, expected)


def test_other_values_are_not_taken_for_a_mask():
    with pytest.raises(TypeError, match=r"'scale' has other values.*current_masks"):
        prune.sparsity({"mask": torch.ones(2), "scale": torch.tensor([1, 0.5])})
