import pytest
import torch
from torch import nn
from torch.func import vmap
from torch.nn.utils import parametrizations
from torch.testing import assert_close

import functional_reparam as fr
from tests.oracle import mlp, score, snapshot
from tests.originals.helpers import Shift


def test_leaves_are_fresh_and_split_by_trainability():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 2).requires_grad_(False))
    transforms = {"0.weight": fr.SpectralNorm(), "2.weight": (fr.WeightNorm(), Shift())}
    params, buffers = fr.init(model, transforms)
    assert list(params) == ["0.weight", "0.bias", "1.weight", "1.bias", "2.weight_shift"]
    assert {"0.weight_u", "1.running_mean", "2.weight", "2.weight_magnitude"} < set(buffers)
    assert all(value.is_leaf and value.requires_grad for value in params.values())
    assert not any(value.requires_grad for value in buffers.values())
    memory = [
        t.data_ptr() for t in (*params.values(), *buffers.values(), *model.state_dict().values())
    ]
    assert len(set(memory)) == len(memory)


def test_trainable_overrides_the_module_but_never_trains_state():
    model = nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.BatchNorm1d(4))
    transforms = {"0.weight": (fr.Mask(), fr.SpectralNorm())}
    assert list(fr.init(model, transforms, trainable="0.*")[0]) == ["0.weight", "0.bias"]
    assert list(fr.init(model, transforms, trainable=["1.*"])[0]) == ["1.weight", "1.bias"]
    assert not fr.init(model, transforms, trainable=())[0]
    with pytest.raises(ValueError, match="matches no key"):
        fr.init(model, transforms, trainable="*lora*")
    with pytest.raises(ValueError, match=r"Mask\(real=True\)"):
        fr.init(model, transforms, trainable="*_mask")


def test_a_real_mask_is_differentiable():
    layer, transforms, x = nn.Linear(3, 1), {"weight": fr.Mask(real=True)}, torch.randn(3)
    params, buffers = fr.init(layer, transforms, trainable="*_mask")
    fr.reparametrize(layer, (params, buffers), transforms)(x).backward()
    assert_close(params["weight_mask"].grad, layer.weight * x)


def test_requires_grad_false_keeps_the_split():
    params, buffers = fr.init(mlp(), {"0.weight": fr.Mask()}, requires_grad=False)
    assert (len(params), len(buffers)) == (4, 1)
    assert not any(value.requires_grad for value in params.values())


def test_copy_false_shares_only_frozen_tensors():
    model = mlp()
    model[0].requires_grad_(False)
    params, buffers = fr.init(model, {"0.weight": (Shift(), fr.Mask())}, copy=False)
    assert buffers["0.weight"].data_ptr() == model[0].weight.data_ptr()
    assert params["2.weight"].data_ptr() != model[2].weight.data_ptr()


def test_a_generator_decides_the_draws_and_spares_the_global_one():
    model, transforms = mlp(), {"0.weight": Shift()}
    state = torch.get_rng_state()
    one, two = (
        fr.init(model, transforms, generator=torch.Generator().manual_seed(3)) for _ in "12"
    )
    assert_close(one, two, atol=0, rtol=0)
    assert torch.equal(torch.get_rng_state(), state)


def test_an_ensemble_starts_under_vmap():
    model, transforms = mlp(), {"0.weight": (fr.WeightNorm(), Shift())}
    start = vmap(lambda _: fr.init(model, transforms, requires_grad=False), randomness="different")
    shifts = start(torch.zeros(2))[0]["0.weight_shift"]
    assert not torch.equal(shifts[0], shifts[1])


def test_state_is_fitted_to_what_the_earlier_links_give():
    layer, transforms = nn.Linear(6, 5), {"weight": (torch.sin, torch.abs, fr.SpectralNorm())}
    weight = fr.derive(layer, fr.init(layer, transforms), transforms)["weight"]
    assert_close(torch.linalg.matrix_norm(weight, 2), torch.tensor(1.0))


def test_a_tie_has_one_original_and_the_named_alias_gives_the_layout():
    model = nn.Sequential(nn.Embedding(7, 3), nn.Linear(3, 7, bias=False))
    model[1].weight = model[0].weight
    for alias, shape in (("0.weight", (1, 3)), ("1.weight", (7, 1))):
        transforms = {alias: fr.WeightNorm()}
        params, _ = fr.init(model, transforms)
        assert list(params) == ["0.weight", "0.weight_magnitude"]
        assert params["0.weight_magnitude"].shape == shape
        derived = fr.derive(model, params, transforms)
        assert derived["0.weight"] is derived["1.weight"]


def test_a_stated_layout_overrides_the_modules():
    transforms = {"weight": (fr.Mask(layout=fr.Layout(-1, 0)), fr.WeightNorm())}
    assert fr.init(nn.Linear(3, 2), transforms)[0]["weight_magnitude"].shape == (1, 3)


def test_a_plain_attribute_joins_only_when_named():
    layer = nn.Linear(2, 2)
    layer.table = torch.ones(3)
    assert not fr.init(layer, {})[1]
    assert list(fr.init(layer, {"table": fr.Mask()})[1]) == ["table", "table_mask"]


def test_a_parametrization_module_owns_its_tensors_and_is_not_changed():
    inner = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).eval()
    layer, transforms = nn.Linear(4, 3).eval(), {"weight": inner}
    before = snapshot(inner)
    params, buffers = fr.init(layer, transforms)
    assert {"weight_0_weight", "weight_1_bias"} < set(params)
    assert "weight_1_running_mean" in buffers
    net = fr.reparametrize(layer, (params, buffers), transforms, training=True, return_updates=True)
    output, updates = net(torch.eye(4))
    score(output).backward()
    assert snapshot(inner) == before
    expected = inner.train()(layer.weight).T + layer.bias
    score(expected).backward()
    assert_close(output, expected)
    assert_close(updates["weight_1_running_var"], inner[1].running_var)
    assert_close(params["weight_0_weight"].grad, inner[0].weight.grad)


@pytest.mark.parametrize("register", [parametrizations.orthogonal, parametrizations.spectral_norm])
def test_torchs_own_parametrizations_serve_as_transforms(register):
    theirs, x = register(nn.Linear(4, 4)).eval(), torch.randn(2, 4)
    link = theirs.parametrizations.weight[0]
    layer = nn.Linear(4, 4)
    layer.load_state_dict({"weight": theirs.weight, "bias": theirs.bias})
    if hasattr(link, "base"):
        link = type(link)(layer.weight, link.orthogonal_map)  # Its base starts as None.
    before = snapshot(link)
    transforms = {"weight": link}
    net = fr.reparametrize(layer, fr.init(layer, transforms), transforms, return_updates=True)
    found, _ = net(x)
    assert snapshot(link) == before
    assert_close(found, theirs.train()(x), atol=1e-2, rtol=0)


def test_a_missing_input_of_a_parametrization_is_named():
    class Sum(nn.Module):
        def forward(self, a, b):
            return a + b

        def right_inverse(self, weight):
            return weight, torch.zeros_like(weight)

    layer, transforms = nn.Linear(2, 2), {"weight": Sum()}
    params, _ = fr.init(layer, transforms)
    del params["weight_original1"]
    with pytest.raises(ValueError, match="missing 'weight_original1'"):
        fr.derive(layer, params, transforms)


def test_a_transform_must_declare_what_it_makes():
    class Undeclared(Shift):
        def fields(self, ctx):
            return {}

    with pytest.raises(ValueError, match=r"declares the keys.*weight_shift"):
        fr.init(nn.Linear(2, 2), {"weight": Undeclared()})


def test_a_subclass_with_its_own_forward_loses_the_parents_fast_paths():
    class Doubled(fr.Mask):
        def forward(self, x, own, ctx):
            return x * x.sum()

    assert (fr.Mask.stackable, Doubled.stackable) == (True, False)


def test_two_parameters_on_the_same_memory_are_refused():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model[1].weight = nn.Parameter(model[0].weight.T)
    with pytest.raises(ValueError, match=r"'0\.weight' and '1\.weight'.*same memory"):
        fr.init(model, {})
    whole = torch.randn(5, 8)
    model[0].weight, model[1].weight = nn.Parameter(whole[:4, :4]), nn.Parameter(whole[1:, :4])
    with pytest.raises(ValueError, match="same memory"):
        fr.init(model, {})
    model[1].weight = nn.Parameter(whole[:4, 4:])  # Between the other's rows, but none of them.
    assert_close(fr.init(model, {})[0]["1.weight"], whole[:4, 4:])


def test_a_seed_in_place_of_a_generator():
    layer, transforms = nn.Linear(4, 4), {"weight": fr.LoRA(2)}
    with pytest.raises(TypeError, match="manual_seed"):
        fr.init(layer, transforms, generator=0)
    with pytest.raises(TypeError, match="manual_seed"):
        fr.reparametrize(layer, fr.init(layer, transforms), transforms, generator=0)
