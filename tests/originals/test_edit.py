import pytest
import torch
from torch import nn
from torch.testing import assert_close

import functional_reparam as fr
from tests.oracle import Pruned, mlp, score
from tests.originals.helpers import Shift

X = torch.linspace(-1, 1, 8).view(2, 4)


def trains(optimizer, module, originals, transforms):
    """Whether one step of the optimizer changes the first derived weight."""
    before = fr.derive(module, originals, transforms)["0.weight"].clone()
    score(fr.reparametrize(module, originals, transforms, training=False)(X)).backward()
    optimizer.step()
    return not torch.equal(before, fr.derive(module, originals, transforms)["0.weight"])


def test_adding_keeps_the_leaves_the_output_and_the_optimizer():
    case = Pruned(mlp, ["0.weight"])
    optimizer = torch.optim.SGD(case.params.values(), lr=0.1)
    added = {"0.weight": fr.WeightNorm(), "2.weight": fr.Mask()}
    originals, transforms = fr.add_transforms(
        case.module, (case.params, case.buffers), case.transforms, added
    )
    assert transforms == {"0.weight": (fr.Mask(), fr.WeightNorm()), "2.weight": fr.Mask()}
    assert case.transforms == {"0.weight": fr.Mask()}
    assert all(originals[0][key] is value for key, value in case.params.items())
    assert originals[0]["0.weight_magnitude"].requires_grad
    assert list(originals[1]) == ["0.weight_mask", "2.weight_mask"]
    assert_close(fr.reparametrize(case.module, originals, transforms)(X), case.plain(X))
    assert trains(optimizer, case.module, originals, transforms)


def test_adding_an_adapter_over_a_frozen_weight():
    model = mlp().requires_grad_(False)
    added = {"0.weight": (fr.WeightNorm(), Shift())}
    (params, buffers), _ = fr.add_transforms(model, fr.init(model, {}), {}, added)
    assert list(params) == ["0.weight_shift"]
    assert params["0.weight_shift"].requires_grad
    assert not buffers["0.weight_magnitude"].requires_grad


def test_adding_starts_from_the_originals_not_the_module():
    case = Pruned(mlp, [])
    originals, transforms = fr.add_transforms(
        case.module, case.params, {}, {"0.weight": fr.LowRank(4)}
    )
    assert "0.weight" not in originals
    assert_close(fr.reparametrize(case.module, originals, transforms)(X), case.plain(X))


def test_a_plain_attribute_comes_and_stays():
    layer = nn.Linear(2, 2)
    layer.table = torch.ones(3)
    originals, transforms = fr.add_transforms(layer, fr.init(layer, {}), {}, {"table": torch.neg})
    originals, transforms = fr.remove_transforms(layer, originals, transforms, "table")
    assert fr.derive(layer, originals, transforms)["table"].tolist() == [-1, -1, -1]
    assert layer.table.tolist() == [1, 1, 1]


def test_folding_in_place_keeps_the_output_and_the_optimizer():
    case = Pruned(mlp)
    optimizer = torch.optim.SGD(case.params.values(), lr=0.1)
    originals, transforms = fr.remove_transforms(
        case.module, (case.params, case.buffers), case.transforms, case.transforms, inplace=True
    )
    assert (originals[1], transforms) == ({}, {})
    assert all(originals[0][key] is value for key, value in case.params.items())
    assert_close(fr.reparametrize(case.module, originals, transforms)(X), case.plain(X))
    assert trains(optimizer, case.module, originals, transforms)


def test_a_fold_that_changes_a_leaf_needs_a_choice():
    case = Pruned(mlp)
    before = fr.clone(case.params)
    arguments = (case.module, (case.params, case.buffers), case.transforms, "0.weight")
    with pytest.raises(ValueError, match=r"'0\.weight'.*inplace=True.*inplace=False"):
        fr.remove_transforms(*arguments)
    (params, _), _ = fr.remove_transforms(*arguments, inplace=False)
    assert torch.equal(params["0.weight"], case.plain[0].weight)
    assert params["2.weight"] is case.params["2.weight"]
    assert_close(case.params, before, atol=0, rtol=0)


def test_dropping_restores_the_raw_weight():
    case = Pruned(mlp)
    originals, transforms = fr.remove_transforms(
        case.module, (case.params, case.buffers), case.transforms, ["0.weight"], fold=False
    )
    assert fr.derive(case.module, originals, transforms)["0.weight"] is case.params["0.weight"]


def test_folding_one_link_keeps_the_others_and_never_writes_a_shared_base():
    model, transforms = mlp().requires_grad_(False), {"0.weight": (Shift(), fr.Mask())}
    own = model[0].weight.clone()
    params, buffers = fr.init(model, transforms, copy=False)
    buffers["0.weight_mask"] = torch.rand(6, 4) < 0.5
    removed = {"0.weight": transforms["0.weight"][0]}
    originals, left = fr.remove_transforms(
        model, (params, buffers), transforms, removed, inplace=True
    )
    assert left == {"0.weight": fr.Mask()}
    assert_close(originals[1]["0.weight"], own + params["0.weight_shift"])
    assert originals[1]["0.weight_mask"] is buffers["0.weight_mask"]
    assert torch.equal(model[0].weight, own)


def test_folding_several_inputs_gives_one_trainable_leaf():
    model, transforms = mlp(), {"0.weight": fr.LowRank(2)}
    params, buffers = fr.init(model, transforms)
    (folded, _), _ = fr.remove_transforms(model, (params, buffers), transforms, "0.weight")
    assert_close(folded["0.weight"], params["0.weight_left"] @ params["0.weight_right"])
    assert folded["0.weight"].requires_grad


def test_removals_that_cannot_be_done():
    shift = Shift()
    model, transforms = mlp(), {"0.weight": (fr.LowRank(1), shift)}
    arguments = (model, fr.init(model, transforms), transforms)
    with pytest.raises(ValueError, match="cannot reach"):
        fr.remove_transforms(*arguments, {"0.weight": shift}, inplace=True)
    with pytest.raises(ValueError, match="fold=True"):
        fr.remove_transforms(*arguments, "0.weight", fold=False)
    with pytest.raises(ValueError, match="no transform"):
        fr.remove_transforms(*arguments, "2.weight")
    with pytest.raises(ValueError, match="not a link"):
        fr.remove_transforms(*arguments, {"0.weight": fr.Mask()})
    with pytest.raises(ValueError, match="module's own tensor"):
        own = dict(model.named_parameters())
        fr.remove_transforms(model, own, {"0.bias": torch.neg}, "0.bias", inplace=True)
