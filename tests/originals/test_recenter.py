import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import functional_reparam as fr
from tests.transforms import properties as has
from tests.transforms.helpers import randn


def trained(transform, layer=None):
    """A layer, and originals far from the base."""
    layer, transforms = layer or nn.Linear(4, 4).double(), {"weight": transform}
    params, buffers = fr.init(layer, transforms)
    for value in params.values():
        value.data += torch.randn_like(value) / 2
    return layer, (params, buffers), transforms


@pytest.mark.parametrize("make", [lambda: nn.Linear(4, 4), lambda: nn.ConvTranspose1d(2, 4, 2)])
@pytest.mark.parametrize(
    "transform",
    [
        fr.Orthogonal("cayley"),
        fr.FixedRank(2),
        fr.BoundedSingularValues(0.5, 2),
        fr.Invertible(),
        fr.DeterminantOne(),
        (fr.Mask(), fr.Orthogonal(), fr.WeightNorm()),
    ],
    ids=repr,
)
def test_weights_stay_offsets_vanish_and_the_arguments_are_left_alone(transform, make):
    layer, originals, transforms = trained(transform, make().double())
    before = copy.deepcopy(originals)
    params, buffers = fr.recenter(layer, originals, transforms, inplace=False)
    assert_close(originals, before, atol=0, rtol=0)
    assert_close(
        fr.derive(layer, (params, buffers), transforms), fr.derive(layer, before, transforms)
    )
    for key, value in params.items():
        if key in ("weight", "weight_left", "weight_right"):
            assert value.is_leaf and value.requires_grad and not value.any()
        else:
            assert value is originals[0][key]


def test_in_place_keeps_the_optimizer_and_an_earlier_callable_right():
    layer, originals, transforms = trained(fr.Orthogonal("cayley"))
    net, x = fr.reparametrize(layer, originals, transforms), randn(2, 4)
    optimizer, before = torch.optim.SGD(originals[0].values(), lr=0.1), net(x)
    result = fr.recenter(layer, originals, transforms, inplace=True)
    assert_close(net(x), before)
    net(x).sum().backward()
    optimizer.step()
    assert result[0]["weight"].any()
    assert_close(fr.reparametrize(layer, result, transforms)(x), net(x))


def test_it_reaches_what_the_cayley_map_alone_cannot():
    layer, transforms = nn.Linear(2, 2, bias=False), {"weight": fr.Orthogonal("cayley")}
    nn.init.eye_(layer.weight)
    errors = []
    for recenters in (False, True):
        params, buffers = fr.init(layer, transforms)
        params["weight"].data[1, 0] = 0.5
        optimizer = torch.optim.SGD(params.values(), lr=0.1)
        for step in range(60):
            optimizer.zero_grad()
            weight = fr.derive(layer, (params, buffers), transforms)["weight"]
            (error := (weight + torch.eye(2)).square().sum()).backward()
            optimizer.step()
            if recenters and step % 5 == 0:
                fr.recenter(layer, (params, buffers), transforms, inplace=True)
        errors.append(error.item())
    assert errors[0] > 0.1 and errors[1] < 1e-6


@pytest.mark.parametrize(
    ("transform", "holds"),
    [(fr.Orthogonal(), has.orthogonal), (fr.DeterminantOne(), has.determinant_one)],
)
def test_rounding_does_not_add_up(transform, holds):
    layer, transforms = nn.Linear(6, 6).bfloat16(), {"weight": transform}
    nn.init.eye_(layer.weight)
    params, buffers = fr.init(layer, transforms, requires_grad=False)
    for _ in range(200):
        params["weight"] = 0.02 * torch.randn_like(params["weight"])
        params, buffers = fr.recenter(layer, (params, buffers), transforms)
    assert holds(buffers["weight_base"].double(), 0.015).all()


def test_names_choose_tensors():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    transforms = dict.fromkeys(["0.weight", "1.weight"], fr.Orthogonal())
    params, buffers = fr.init(model, transforms)
    tensors = params | buffers | dict.fromkeys(transforms, torch.ones(2, 2))
    result = fr.recenter(model, tensors, transforms, "1.weight")
    assert [key for key in result if result[key] is not tensors[key]] == [
        "1.weight",
        "1.weight_base",
    ]


def test_refusals_change_nothing():
    layer, (params, buffers), transforms = trained(fr.Orthogonal())
    before = copy.deepcopy((params, buffers))

    def call(changed=None, **options):
        return fr.recenter(layer, (params | (changed or {}), buffers), transforms, **options)

    with pytest.raises(ValueError, match="'weight', which an optimizer may hold"):
        call()
    with pytest.raises(TypeError, match="inplace must be True or False"):
        call(inplace="yes")
    with pytest.raises(ValueError, match="'bias' has no base to move"):
        call(names=["weight", "bias"], inplace=True)
    for weight in (layer.weight, params["weight"] * 2):
        with torch.no_grad(), pytest.raises(ValueError, match="own tensor or not a leaf"):
            call({"weight": weight}, inplace=True)
    with pytest.raises(RuntimeError, match="recenter"):
        torch.func.grad(lambda w: call({"weight": w}, inplace=False))(params["weight"])
    with pytest.raises(ValueError, match="None of transforms has a base"):
        fr.recenter(layer, params, {})
    with pytest.raises(ValueError, match="needs them to give zeros"):
        fr.recenter(*trained((fr.Sphere(), fr.Orthogonal())), inplace=True)
    assert_close((params, buffers), before, atol=0, rtol=0)
