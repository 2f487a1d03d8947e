import pytest
import torch
from torch import nn
from torch.func import grad
from torch.testing import assert_close

import functional_reparam as fr
from tests.oracle import Pruned, mlp


def test_structure_is_kept_and_only_what_is_assigned_is_new():
    case = Pruned(mlp)
    weight = torch.randn(6, 4) * case.mask("0.weight")
    arguments = (case.module, (case.params, case.buffers), case.transforms)
    params, buffers = fr.assign(*arguments, {"0.weight": weight, "2.bias": torch.ones(3)})
    assert [key for key in params if params[key] is not case.params[key]] == ["0.weight", "2.bias"]
    assert all(buffers[key] is case.buffers[key] for key in case.buffers)
    assert all(value.is_leaf and value.requires_grad for value in params.values())
    assert params["0.weight"].data_ptr() != weight.data_ptr()
    assert torch.equal(
        fr.derive(case.module, (params, buffers), case.transforms)["0.weight"], weight
    )
    assert type(fr.assign(case.module, params | buffers, case.transforms, {})) is dict


@pytest.mark.parametrize("link", [fr.LowRank(1), fr.SpectralNorm(), torch.tanh])
def test_an_unreachable_weight_raises_unless_projected(link):
    layer, transforms, weight = nn.Linear(4, 3), {"weight": link}, 3 * torch.randn(3, 4)
    originals = fr.init(layer, transforms)
    with pytest.raises(ValueError, match=r"cannot reach.*'weight'.*project=True"):
        fr.assign(layer, originals, transforms, {"weight": weight})
    projected = fr.assign(layer, originals, transforms, {"weight": weight}, project=True)
    u, s, vh = torch.linalg.svd(weight)
    expected = {fr.LowRank(1): s[0] * torch.outer(u[:, 0], vh[0]), fr.SpectralNorm(): weight / s[0]}
    assert_close(
        fr.derive(layer, projected, transforms)["weight"], expected.get(link, weight.tanh())
    )


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({"0.wieght": torch.ones(4, 4)}, "Did you mean '0.weight'"),
        ({"0.weight": torch.ones(4)}, r"shape \(4,\), but \(4, 4\)"),
        ({"0.bias": torch.ones(4).double()}, "dtype torch.float64"),
        ({"0.weight": torch.ones(4, 4), "1.weight": torch.zeros(4, 4)}, "two values for the tied"),
        ({"0.weight": 1.0}, "must be a tensor"),
    ],
)
def test_bad_weights(weights, message):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model[1].weight = model[0].weight
    transforms = {"0.weight": fr.WeightNorm()}
    originals = fr.init(model, transforms)
    with pytest.raises((ValueError, TypeError), match=message):
        fr.assign(model, originals, transforms, weights)
    assert_close(fr.assign(model, originals, transforms, model.state_dict()), originals)


def test_assign_refuses_to_cut_a_torch_func_gradient():
    layer = nn.Linear(2, 2)
    params, _ = fr.init(layer, {})
    with pytest.raises(RuntimeError, match="differentiating"):
        grad(lambda b: fr.assign(layer, params, {}, {"bias": b})["bias"].sum())(torch.ones(2))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_one_large_entry_does_not_excuse_the_rest(dtype):
    layer, transforms = nn.Linear(64, 64, dtype=dtype), {"weight": fr.Mask()}
    params, buffers = fr.init(layer, transforms)
    buffers["weight_mask"][1:] = False
    weight = torch.full((64, 64), {torch.float32: 1e-5}.get(dtype, 3e-3), dtype=dtype)
    weight[0, 0] = 1
    with pytest.raises(ValueError, match="cannot reach"):
        fr.assign(layer, (params, buffers), transforms, {"weight": weight})
