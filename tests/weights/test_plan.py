"""Bad input names its cause and changes nothing."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import functional_reparam as fr
from tests.oracle import Pruned, mlp, snapshot


def tied():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model[1].weight = model[0].weight
    return model


@pytest.mark.parametrize(
    ("transforms", "message"),
    [
        (
            {"0.wieght": fr.Mask()},
            r"'0\.wieght'.*not a tensor of Sequential\. Did you mean '0\.weight'",
        ),
        ({"*.weight": fr.Mask()}, r"fr\.select\(module, '\*\.weight'\)"),
        ({"0": fr.Mask()}, r"submodule.*'0\.weight'"),
        ({0: fr.Mask()}, "tensor names"),
        ({"0.weight": fr.Mask}, r"class Mask, not an instance\. Write Mask\(\.\.\.\)"),
        ({"0.weight": (fr.Mask(), nn.Tanh)}, "class Tanh"),
        ({"0.weight": "mask"}, "not a transform"),
        ({"0.weight": None}, "None, which is not a transform"),
        (fr.Mask(), "must be a dict"),
        ({"0.weight": fr.Mask(), "1.weight": fr.Mask()}, "one tied tensor"),
        ({"0.weight": (fr.Mask(), fr.Mask())}, r"'0\.weight_mask'.*name="),
        ({"0.weight": fr.Mask(layout=fr.Layout(0, 2))}, "does not fit"),
        ({"0.weight": fr.Mask(layout=fr.Layout(0, -2))}, "different dimensions"),
        ({"0.weight": nn.ReLU(inplace=True)}, "changes its input in place"),
        ({"0.weight": fr.Transform()}, "must define forward"),
    ],
)
def test_bad_transforms(transforms, message):
    model = tied()
    before = snapshot(model)
    with pytest.raises((TypeError, ValueError, NotImplementedError), match=message):
        fr.init(model, transforms)
    assert snapshot(model) == before


def without(tensors, key):
    return {name: value for name, value in tensors.items() if name != key}


@pytest.mark.parametrize("use", [fr.reparametrize, fr.derive, fr.materialize, fr.summary])
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda t: without(t, "0.bias") | {"0.bais": t["0.bias"]}, r"Did you mean '0\.bias'"),
        (lambda t: without(t, "0.bias"), r"missing '0\.bias'.*strict=False"),
        (lambda t: without(t, "0.weight_mask"), r"missing '0\.weight_mask'"),
        (lambda t: t | {"0.weight_mask": torch.ones(4)}, r"shape \(4,\), but \(4, 4\)"),
        (lambda t: t | {"0.bias": torch.ones(3, 4)}, "use torch.func.vmap"),
        (lambda t: t | {"1.weight": torch.ones(4, 4)}, r"tied to '0\.weight'"),
        (lambda t: t | {"0.bias": torch.ones(4, device="meta")}, r"'0\.bias' on the meta device"),
        (lambda t: t | {"0.bias": [0.0] * 4}, "must be a tensor"),
        (lambda t: (t, {"0.bias": t["0.bias"]}), r"'0\.bias' in two of its dicts"),
        (lambda t: list(t.values()), "must be a dict"),
    ],
)
def test_bad_originals(use, spoil, message):
    model, transforms = tied(), {"0.weight": fr.Mask()}
    params, buffers = fr.init(model, transforms)
    with pytest.raises((TypeError, ValueError), match=message):
        use(model, spoil(params | buffers), transforms)


def test_each_call_checks_the_originals_anew():
    case = Pruned(mlp)
    net = case.net()
    net(torch.ones(4))
    case.buffers["0.weight_mask"] = torch.ones(4, dtype=torch.bool)
    with pytest.raises(ValueError, match=r"0\.weight_mask"):
        net(torch.ones(4))


def test_each_call_sees_changes_to_the_module_and_the_transforms():
    case, x = Pruned(mlp), torch.randn(2, 4)
    net = case.net()
    net(x)
    case.module[1], case.plain[1] = nn.ReLU(), nn.ReLU()
    case.check(x, net=net)
    case.transforms["2.bias"] = torch.zeros_like
    assert torch.allclose(net(x), case.plain(x) - case.plain[2].bias, atol=1e-6)
    case.module[2].weight.data = torch.ones(5, 6)
    with pytest.raises(ValueError, match=r"\(5, 6\) is expected"):
        net(x)


def test_a_key_that_the_module_already_has():
    layer = nn.Linear(2, 2)
    layer.register_buffer("weight_mask", torch.ones(2, 2))
    with pytest.raises(ValueError, match=r"'weight_mask'.*name="):
        fr.init(layer, {"weight": fr.Mask()})
    assert "weight_ours_mask" in fr.init(layer, {"weight": fr.Mask(name="ours")})[1]


def test_a_lazy_module_must_have_run():
    model = nn.Sequential(nn.LazyLinear(3))
    with pytest.raises(ValueError, match=r"'0\.weight'.*lazy.*example input"):
        fr.init(model, {})
    model(torch.ones(4))
    assert torch.equal(
        fr.reparametrize(model, fr.init(model, {}), {})(torch.ones(4)), model(torch.ones(4))
    )


def test_meta_tensors_with_no_values():
    model = mlp()
    params, _ = fr.init(model, {})
    hollow = fr.skeleton(model)
    with pytest.raises(ValueError, match="meta device"):
        fr.init(nn.Sequential(hollow, mlp()), {})
    with pytest.raises(ValueError, match=r"'0\.bias'.*meta device"):
        fr.reparametrize(hollow, without(params, "0.bias"), {}, strict=False)
    net = fr.reparametrize(model, fr.to(params, "meta"), {})
    assert net(torch.ones(5, 4, device="meta")).shape == (5, 3)
    with pytest.raises(ValueError, match="input is real"):
        net(torch.ones(5, 4))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    ("wrap", "message"),
    [
        (lambda m: torch.jit.script(m), "scripted.*original"),
        (lambda m: nn.Sequential(torch.jit.trace(m, torch.ones(4))), "submodule '0' is scripted"),
        (nn.DataParallel, r"DataParallel.*\.module"),
    ],
)
def test_unsupported_modules(wrap, message):
    if "scripted" in message and not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
    with pytest.raises(TypeError, match=message):
        fr.init(wrap(mlp()), {})


def test_a_sharded_module(tmp_path):
    from torch import distributed
    from torch.distributed.fsdp import fully_shard

    store = distributed.FileStore(str(tmp_path / "store"), 1)
    distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        model = mlp()
        originals = fr.init(model, {})
        fully_shard(model[0], mesh=distributed.init_device_mesh("cpu", (1,)))
        with pytest.raises(TypeError, match=r"'0' is under fully_shard.*as_module"):
            fr.reparametrize(model, originals, {})
    finally:
        distributed.destroy_process_group()


MANAGERS = pytest.mark.parametrize(
    "manage",
    [
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
    ],
)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@MANAGERS
def test_a_tensor_that_torch_manages(manage):
    def build():
        model = mlp().eval()
        manage(model[0])
        return model.eval()

    with pytest.raises(ValueError, match=r"'0\.weight'.*already manages.*from_torch"):
        fr.init(build(), {"0.weight": fr.Mask()})
    Pruned(build, ["2.weight"]).check(torch.randn(2, 4))


def test_parametrize_cached_is_refused():
    layer = parametrizations.weight_norm(nn.Linear(2, 2))
    net = fr.reparametrize(layer, fr.init(layer, {}), {})
    with parametrize.cached(), pytest.raises(TypeError, match="cached"):
        net(torch.ones(2))


class WithATable(nn.Module):
    def __init__(self, wrap, unwrap):
        super().__init__()
        self.layer, self.unwrap = nn.Linear(4, 4), unwrap
        self.table, self.unused = wrap(torch.randn(4, 4)), torch.ones(3)

    def forward(self, x):
        return self.layer(x) @ self.unwrap(self.table)


def compiled(*three):
    return torch.compile(fr.reparametrize(*three), backend="eager")


@pytest.mark.parametrize("make", [fr.reparametrize, fr.as_module, compiled])
@pytest.mark.parametrize(
    "place",
    [
        (lambda t: t, lambda t: t),
        (lambda t: [t], lambda t: t[0]),
        (lambda t: {0: t}, lambda t: t[0]),
    ],
    ids=["attribute", "list", "dict"],
)
def test_a_constant_of_a_module_that_was_built_on_the_meta_device(place, make):
    """torch's product with a meta tensor returns uninitialised memory."""
    model, x = WithATable(*place), torch.randn(4, 4)
    with torch.device("meta"):
        hollow = WithATable(*place)
    with pytest.raises(ValueError, match=r"'table' is on the meta device.*fr\.skeleton"):
        make(hollow, fr.init(model, {}), {})(x)
    assert make(hollow, fr.init(hollow, {}), {})(x.to("meta")).shape == (4, 4)
    hollow.table = model.table
    torch.testing.assert_close(make(hollow, fr.init(model, {}), {})(x), model(x))


def test_a_meta_constant_that_the_originals_hold():
    def same(tensor):
        return tensor

    model, x, transforms = WithATable(same, same), torch.randn(4, 4), {"table": ()}
    with torch.device("meta"):
        hollow = WithATable(same, same)
    for make in (fr.reparametrize, fr.as_module, compiled):
        net = make(hollow, fr.init(model, transforms), transforms)
        torch.testing.assert_close(net(x), model(x))
