"""Shared keys, `From` and chains on owned tensors, against formulas written out by hand."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.func import grad, vmap
from torch.nn import functional as F
from torch.testing import assert_close

import functional_reparam as fr
from tests.weights.helpers import BOTH, CASES

X = torch.linspace(-1, 1, 20, dtype=torch.float64).view(5, 4)


def model():
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)).double()


def moved(module, transforms):
    params, buffers = fr.init(module, transforms)
    return fr.apply(lambda t: t + 0.3 * torch.randn_like(t), params), buffers


def by_hand(weights, t):
    first, second = weights(t)
    return F.linear(F.linear(X, first, t["0.bias"]).tanh(), second, t["2.bias"])


each_case = pytest.mark.parametrize(("transforms", "weights"), CASES.values(), ids=CASES)


@each_case
def test_every_way_to_run_gives_the_formula(transforms, weights, tmp_path):
    module = model()
    params, buffers = originals = moved(module, transforms)
    expected = by_hand(weights, params | buffers)
    gradients = torch.autograd.grad(expected.sin().sum(), list(params.values()))
    gradients = dict(zip(params, gradients, strict=True))

    def loss(params, **options):
        return fr.reparametrize(module, (params, buffers), transforms, **options)(X).sin().sum()

    assert_close(grad(loss)(params), gradients)
    for lazy in (False, True):
        found = torch.autograd.grad(loss(params, lazy=lazy), list(params.values()))
        assert_close(found, list(gradients.values()))
    pair = {key: torch.stack([value, value]) for key, value in params.items()}
    assert_close(vmap(loss)(pair)[1], expected.sin().sum())
    assert_close(fr.materialize(module, originals, transforms)(X), expected)

    net = fr.as_module(module, fr.clone(originals), transforms)
    assert {key.removesuffix("_is_original") for key in net.state_dict()} == set(params | buffers)
    for twin in (net, copy.deepcopy(net), pickle.loads(pickle.dumps(net))):
        twin(X).sin().sum().backward()
        assert_close({key: value.grad for key, value in twin.originals()[0].items()}, gradients)
        twin.zero_grad()

    fr.save(tmp_path / "file", originals, transforms)
    loaded = fr.load(tmp_path / "file", types=[torch.t, torch.add, torch.neg])
    assert_close(fr.reparametrize(module, *loaded)(X), expected)
    total = fr.summary(module, originals, transforms).total
    assert total.trainable + total.fixed == sum(t.numel() for t in (params | buffers).values())


@each_case
def test_compile(transforms, weights):
    module = model()
    params, buffers = originals = moved(module, transforms)
    for make in (fr.as_module, fr.reparametrize):
        net = torch.compile(make(module, originals, transforms), backend="eager", fullgraph=True)
        assert_close(net(X), by_hand(weights, params | buffers))


@each_case
def test_adding_is_init_and_folding_keeps_the_output(transforms, weights):
    module = model()
    torch.manual_seed(1)
    started = fr.init(module, transforms)
    torch.manual_seed(1)
    added, _ = fr.add_transforms(module, fr.init(module, {}), {}, transforms, inplace=False)
    assert_close(added[0] | added[1], started[0] | started[1])

    params, buffers = originals = moved(module, transforms)
    left = transforms
    for name in [name for name in BOTH if name in transforms]:
        originals, left = fr.remove_transforms(module, originals, left, name, inplace=False)
        assert_close(
            fr.reparametrize(module, originals, left)(X), by_hand(weights, params | buffers)
        )
    assert left == {}
    assert (originals[0] | originals[1]).keys() == module.state_dict().keys()


@each_case
def test_a_meta_module_gives_meta_originals(transforms, weights):
    module = model()
    real, hollow = fr.init(module, transforms), fr.init(fr.skeleton(module), transforms)
    assert_close(fr.to(real, "meta"), hollow)


def test_later_owners_invert_around_the_first():
    module, lora = model(), fr.LoRA(2, init="pissa", share={"lora_A": "A"})
    originals = fr.init(module, dict.fromkeys(BOTH, lora))
    alone = fr.init(module, {"0.weight": fr.LoRA(2, init="pissa")})[0]
    assert_close(originals[0]["A"], alone["0.weight_lora_A"])
    assert_close(fr.reparametrize(module, originals, dict.fromkeys(BOTH, lora))(X), module(X))


def test_a_projected_factor_still_starts_at_the_weight():
    module = model()
    transforms = {"0.weight": fr.LoRA(2, init="pissa"), "0.weight_lora_A": fr.Orthogonal()}
    assert_close(fr.reparametrize(module, fr.init(module, transforms), transforms)(X), module(X))


def test_assign_leaves_what_others_use():
    module, new = model(), torch.randn(4, 4).double()
    transforms = dict.fromkeys(BOTH, fr.LoRA(2, share="all"))
    originals = moved(module, transforms)
    assigned = fr.assign(module, originals, transforms, {"0.weight": new})
    before, after = (fr.derive(module, each, transforms) for each in (originals, assigned))
    assert_close([after[name] for name in BOTH], [new, before["2.weight"]])

    for transforms, relied_on in [
        (dict.fromkeys(BOTH, fr.WeightNorm(share="one")), "one_magnitude"),
        ({"0.weight": fr.From("2.weight")}, "2.weight"),
    ]:
        with pytest.raises(ValueError, match=f"may not change '{relied_on}'"):
            fr.assign(module, fr.init(module, transforms), transforms, {"0.weight": new})


class Reports(nn.Sequential):
    def forward(self, saving):
        def second(x):
            return self[2].weight * x

        one = torch.ones((), requires_grad=True)
        run = torch.utils.checkpoint.checkpoint
        return self[0].weight, run(second, one, use_reentrant=False) if saving else second(one)


@pytest.mark.parametrize("saving", [False, True])
@pytest.mark.parametrize("make", [fr.reparametrize, fr.as_module])
def test_from_sees_its_sources_draw_and_iteration_once(make, saving):
    module, source = Reports(*model()), (fr.SpectralNorm(), fr.Dropout(0.5))
    transforms = {"0.weight": source, "2.weight": fr.From("0.weight", torch.t)}
    params, buffers = moved(module, transforms)
    u = F.normalize(params["0.weight"] @ buffers["0.weight_v"], dim=0).detach()
    if make is fr.reparametrize:
        (first, second), state = make(module, (params, buffers), transforms, return_updates=True)(
            saving
        )
    else:
        net = make(module, (params, buffers), transforms)
        (first, second), (params, state) = net(saving), net.originals()
    assert_close((second, state["0.weight_u"]), (first.T, u))
    assert not first.all()
    (difference,) = torch.autograd.grad((second.T - first).sum(), params["0.weight"])
    assert_close(difference, torch.zeros_like(difference))


class Scales(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.gain = gain

    def forward(self, x):
        return x * self.gain


def test_modules_that_hold_one_parameter_tie_it(tmp_path):
    module, gain = model(), nn.Parameter(torch.tensor(2.0).double())
    transforms = {"2.weight": Scales(gain), "0.weight": Scales(gain)}
    params, _ = fr.init(module, transforms)
    assert [key for key in params if "gain" in key] == ["0.weight_gain"]
    theirs = copy.deepcopy(module)
    for index in (0, 2):
        nn.utils.parametrize.register_parametrization(theirs[index], "weight", Scales(gain))
    theirs(X).sum().backward()
    fr.save(tmp_path / "file", params, transforms)
    _, loaded = fr.load(tmp_path / "file", types=[Scales])
    fr.reparametrize(module, params, loaded)(X).sum().backward()
    assert_close(params["0.weight_gain"].grad, gain.grad)

    apart = params | {"2.weight_gain": torch.tensor(5.0).double()}
    assert_close(fr.derive(module, apart, transforms)["2.weight"], 5 * params["2.weight"])
    template, _ = fr.init(module, dict.fromkeys(BOTH, Scales(gain)))
    assert {"0.weight_gain", "2.weight_gain"} < template.keys()


@pytest.mark.parametrize(
    ("transforms", "message"),
    [
        (
            {"0.weight": fr.LoRA(2, share="s"), "2.weight": fr.LoRA(3, share="s")},
            r"'0.weight' and '2.weight' share 's_lora_A'.*\(2, 4\).*\(3, 4\)",
        ),
        ({"0.weight": fr.Mask(share={"mask": "2.bias"})}, "'2.bias' is claimed by a link of '0.w"),
        (
            {"0.weight": fr.Mask(share={"mask": "2.weight_mask"}), "2.weight": fr.Mask()},
            "links of '0.weight' and '2.weight'",
        ),
        (
            {"0.weight": fr.From("2.weight"), "2.weight": fr.From("0.weight")},
            "'0.weight' -> '2.weight' -> '0.weight'",
        ),
        ({"0.weight": fr.From("0.weight")}, "'0.weight' -> '0.weight'"),
        ({"0.weight": fr.From("2.wieght")}, "'0.weight' starts from '2.wieght'.*'2.weight'"),
        ({"0.weight": (fr.Mask(), fr.From("2.weight"))}, "first link"),
        ({"0.weight": fr.From("2.bias")}, r"gave shape \(4,\)"),
        ({"0.weight": fr.SpectralNorm(share="s")}, "running state 'u'"),
        ({"0.weight": fr.LoRA(2, share={"A": "s"})}, "names 'A'.*'lora_A'"),
        ({"0.weight": fr.SpectralNorm(), "0.weight_u": fr.Mask()}, "running state"),
        ({"0.weight": fr.LoRA(2), "0.weight_lora_C": fr.Mask()}, "Did you mean '0.weight_lora_"),
    ],
)
def test_an_error_names_both_sides(transforms, message):
    with pytest.raises(ValueError, match=message):
        fr.init(model(), transforms)


def test_owners_of_different_dtypes():
    module = model()
    module[2].float()
    with pytest.raises(ValueError, match=r"'2.weight' needs 's_lora_.' as torch.float32") as error:
        fr.init(module, dict.fromkeys(BOTH, fr.LoRA(2, share="s")))
    assert "with '0.weight', its first owner" in error.value.__notes__[-1]


def test_a_mask_on_a_factor_is_pruned():
    module, transforms = model(), {"0.weight": fr.LoRA(2), "0.weight_lora_A": fr.Mask()}
    params, buffers = fr.init(module, transforms)
    masks, size = (
        fr.prune.masks(module, (params, buffers), transforms, 0.5),
        params["0.weight_lora_A"].abs(),
    )
    assert_close(masks, {"0.weight_lora_A_mask": size > size.median()})
