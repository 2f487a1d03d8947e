"""The library on a second device, with the same work on the CPU as the oracle."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.func import grad, jvp
from torch.utils._pytree import tree_leaves

import functional_reparam as fr
from tests.device.backend import DEVICE, Module, waits
from tests.func.helpers import looped, of_gradients
from tests.weights.helpers import CASES as SHARING

assert_close = functools.partial(torch.testing.assert_close, atol=1e-6, rtol=1e-6)
BOTH = ["0.weight", "2.weight"]
LINKS = [
    *(fr.Mask(), fr.Mask(real=True), fr.Mask(share="one"), fr.Dropout(0.5), fr.Gaussian()),
    *(fr.WeightNorm(), fr.Sphere(), fr.SpectralNorm(), fr.SpectralNorm(exact=True), fr.Shift()),
    *(fr.Symmetric(), fr.Skew(), fr.Triangular(), fr.Invertible(), fr.DeterminantOne()),
    *map(fr.Orthogonal, ["matrix_exp", "cayley", "householder"]),
    *(fr.BoundedSingularValues(0.5, 2), fr.LowRank(2), fr.FixedRank(2), fr.PositiveDefinite()),
    *(fr.PositiveSemidefinite(2), fr.LoRA(2, dropout=0.1), fr.LoRA(2, init="pissa"), fr.DoRA(2)),
    *(fr.IA3(), fr.VeRA(2), fr.TrainableTokens([2, 0]), fr.Quantize(4)),
    *(fr.prune.HardConcrete(fr.prune.Channel(), share="units"), fr.prune.TopK(0.5)),
    (fr.LoRA(2), fr.Mask(), fr.WeightNorm()),
]
TRANSFORMS = {repr(link): dict.fromkeys(BOTH, link) for link in LINKS}
# A weight with no tensor of its own is on its source's device, as a tied one is.
TRANSFORMS |= {k: v[0] for k, v in SHARING.items() if k not in ("a transpose", "two sources")}
MASKED = dict.fromkeys(BOTH, (fr.LoRA(2), fr.Mask()))
placements = pytest.mark.parametrize("placement", ["whole", "split", "moved"])


class Stages(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
        for layer in self[0], self[2]:
            layer.weight.data = layer.weight / 2 + torch.eye(4)
        self.double()

    def forward(self, x):
        hidden = self[1](self[0](x.to(self[0].bias.device)))
        return self[2](hidden.to(self[2].bias.device))


def placed(placement, transforms):
    """The arguments of `fr.reparametrize` in a placement, and their equals on the CPU."""
    plain = Stages()
    model = copy.deepcopy(plain)
    if placement != "moved":
        (model if placement == "whole" else model[2]).to(DEVICE)
    params, buffers = fr.init(model, transforms)
    params = fr.apply(lambda x: x + 0.1 * torch.randn_like(x), params)
    originals = fr.to((params, buffers), DEVICE) if placement == "moved" else (params, buffers)
    return (model, originals, transforms), (plain, fr.clone(on_host(originals)), transforms)


def on_host(tree):
    return fr.to(tree, "cpu")


def assert_same(found, expected):
    assert any(x.device == DEVICE for x in tree_leaves(found))
    assert_close(found, expected, check_device=False)


def inputs(placement, *shape):
    x = torch.randn(*shape, 4, dtype=torch.float64)
    return x if placement == "split" else x.to(DEVICE), x


def loss(net, x):
    return net(x).square().sum()


def test_the_device_refuses_mixing_and_logs_waits():
    x = torch.ones(2, 2, device=DEVICE)
    with pytest.raises(RuntimeError, match="devices"):
        torch.lerp(x, torch.ones(2, 2), 0.5)
    with pytest.raises(RuntimeError, match="generator"):
        x.normal_(generator=torch.Generator())
    with waits() as log:
        assert (x.sum().item(), x.cpu().sum(), len(x[x > 0])) == (4, 4, 4)
    assert [name for name, _ in log] == ["_local_scalar_dense", "copy_", "nonzero", "index"]


def test_the_links_cover_the_catalogue():
    assert {type(link).__name__ for link in LINKS} >= set(fr.transforms.__all__) - {
        "From",
        "Untied",
    }


@placements
@pytest.mark.parametrize("name", TRANSFORMS)
def test_outputs_gradients_and_assignment(name, placement):
    there, here = placed(placement, TRANSFORMS[name])
    x, host_x = inputs(placement, 3)

    def step(net, params, x):
        output = net(x)
        leaves = [params[key] for key in sorted(here[1][0])]
        return output, torch.autograd.grad(output.square().sum(), leaves, materialize_grads=True)

    expected = step(fr.reparametrize(*here, training=False), here[1][0], host_x)
    for lazy in (False, True):
        net = fr.reparametrize(*there, training=False, lazy=lazy)
        assert_same(step(net, there[1][0], x), expected)
    net = fr.as_module(*there).eval()
    assert_same(step(net, net.originals()[0], x), expected)
    assert_same(fr.materialize(*there).eval()(x), expected[0])

    def reassigned(model, originals, transforms):
        weight = {"2.weight": fr.derive(model, originals, transforms)["2.weight"].detach()}
        assigned = fr.assign(model, originals, transforms, weight, project=True)
        return fr.derive(model, assigned, transforms)

    assert_same(reassigned(*there), reassigned(*here))


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_training_step_never_waits(name):
    there, x = placed("whole", TRANSFORMS[name])[0], inputs("whole", 3)[0]
    pure = fr.reparametrize(*there, return_updates=True)
    for net in (lambda x: pure(x)[0], fr.as_module(*there)):
        loss(net, x).backward()
        with waits() as log:
            loss(net, x).backward()
        assert {each for each, _ in log} == ({"_linalg_eigh"} if "exact" in name else set())


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
@pytest.mark.parametrize("make", [fr.reparametrize, fr.as_module])
def test_a_recurrent_layer_moves(kind, make):
    layer, x = kind(4, 4, 2).double(), torch.randn(3, 2, 4).double()
    transforms = {"weight_hh_l0": fr.Orthogonal(), "weight_ih_l1": fr.WeightNorm()}
    originals = fr.init(layer, transforms)
    net = make(layer, fr.to(originals, DEVICE), transforms)
    assert_same(net(x.to(DEVICE)), fr.materialize(layer, originals, transforms)(x))


@placements
def test_fr_func(placement):
    def results(model, originals, transforms, x):
        params = fr.apply(torch.clone, originals[0])

        def of(params, x):
            net = fr.reparametrize(model, (params, originals[1]), transforms, remat=["0"])
            return loss(net, x[x > 0].sum() * x if x.sum() > 0 else x)

        params = {key: value.detach() for key, value in params.items()}
        each = [fr.func.vmap(grad(f), (None, 0))(params, x) for f in (of, fr.func.eager(of))]
        curved = jvp(lambda p: grad(fr.func.remat(of))(p, x[0]), (params,), (params,))
        return each, curved, fr.func.sum_grad(of, max_norm=0.1, chunk_size=2)(params, x)

    (there, here), (x, host_x) = placed(placement, MASKED), inputs(placement, 5)
    assert_same(results(*there, x), results(*here, host_x))


@pytest.mark.parametrize("wrap", [fr.func.remat, fr.func.eager])
def test_recomputation_replays_the_generator_of_the_device(wrap):
    x = torch.ones(64, device=DEVICE)
    slope, value = torch.func.grad_and_value(wrap(lambda x: (x * torch.rand_like(x)).sum()))(x)
    assert_close(slope.sum(), value, atol=1e-4)


def test_vmap_reads_the_device_only_where_the_function_does():
    x = torch.arange(1.0, 9.0, device=DEVICE).view(4, 2)
    with waits() as log:
        fr.func.vmap(grad(lambda x: x.sin().sum()))(x)
    assert log == []

    def branching(x):
        return x.sin() if x.sum() > 0 else x

    with waits() as log:
        found = fr.func.vmap(branching)(x)
    assert 0 < sum(size for _, size in log) <= 2 * len(x)  # A flag for each member.
    assert_same(found, looped(branching, x.cpu()))


@placements
def test_pruning(placement):
    def results(model, originals, transforms, x):
        three, data = (model, originals, transforms), [x, 2 * x]
        quiet = {"progress": False}
        scores = [
            fr.prune.gradient_scores(*three, data, loss, **quiet),
            fr.prune.fisher_scores(*three, data, loss, **quiet),
            fr.prune.wanda_scores(*three, data, **quiet),
        ]
        masks = [fr.prune.masks(*three, 0.5, scores=each) for each in (None, *scores)]
        masks += [fr.prune.masks(*three, 0.5, over="global")]
        pruned = model, (originals[0], originals[1] | masks[-1]), transforms
        vector, unravel = fr.ravel(*pruned)
        assert all(x.device == originals[0][key].device for key, x in unravel(vector).items())
        rewound = fr.prune.rewind(*pruned, fr.clone(on_host(originals)))
        output = fr.reparametrize(model, rewound, transforms)(x)
        return scores, masks, vector, unravel(2 * vector), output

    (there, here), (x, host_x) = placed(placement, MASKED), inputs(placement, 5)
    assert_same(results(*there, x), results(*here, host_x))


@placements
def test_compression_and_checkpoints(placement, tmp_path):
    def results(model, originals, transforms, x):
        fitted = fr.compress.one_shot(model, originals, transforms, [x], 0.5, progress=False)
        packed = fr.compress.pack(model, *fitted)
        fr.save(tmp_path / "packed", *packed)
        loaded = fr.load(tmp_path / "packed", device=x.device)
        return [fr.reparametrize(model, *each)(x) for each in (fitted, packed, loaded)]

    transforms = {"0.weight": fr.Quantize(4), "2.weight": fr.Mask()}
    (there, here), (x, host_x) = placed(placement, transforms), inputs(placement, 16)
    assert_same(results(*there, x), results(*here, host_x))


def test_calibration_copies_nothing_of_a_weights_size():
    model = nn.Sequential(nn.Linear(32, 64)).to(DEVICE)
    transforms, data = {"0.weight": fr.Mask()}, [torch.randn(2, 32, device=DEVICE)] * 3
    three = model, fr.init(model, transforms), transforms
    with waits() as log:
        fr.compress.hessians(*three, data, progress=False)
        fr.prune.wanda_scores(*three, data, progress=False)
        fr.compress.one_shot(*three, data, 0.5, progress=False)
    assert sum(size for name, size in log if name == "copy_") < model[0].weight.nbytes / 4


def test_analyses_leave_the_generator_of_the_device_alone():
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Linear(4, 4)).to(DEVICE)
    before = Module.generator.manual_seed(7).get_state()
    fr.prune.groups(model, torch.ones(2, 4, device=DEVICE))
    fr.testing.check_transform(fr.Mask(), torch.eye(2), checks="round_trip")
    assert torch.equal(Module.generator.get_state(), before)


@pytest.fixture
def fused_dropout():
    """Give the device a dropout kernel that draws otherwise than `bernoulli_`, as CUDA's does."""

    def kernel(x, p, train):
        kept = torch.rand(x.shape, device=x.device).flip(-1) >= p
        return x * kept / (1 - p), kept

    library = torch.library.Library("aten", "IMPL")
    library.impl("native_dropout", kernel, "PrivateUse1")
    yield
    library._destroy()


@pytest.mark.parametrize("outer", ["backward", "grad", "jacrev"])
def test_remat_repeats_dropout(outer, fused_dropout):
    """The function is linear, so its gradient gives its value back only with the same masks."""
    model = nn.Sequential(nn.Linear(8, 8, False), nn.Dropout(), nn.Linear(8, 8, False)).to(DEVICE)
    originals = fr.init(model, {}, requires_grad=False)

    def f(x):
        value = fr.reparametrize(model, originals, {}, remat=["1"])(x.mT).sum()
        return value, value

    x = torch.randn(8, 8).to(DEVICE)
    if outer == "backward":
        value = f(x.requires_grad_())[0]
        slope = torch.autograd.grad(value, x)[0]
    else:
        slope, value = getattr(torch.func, outer)(f, has_aux=True)(x)
    assert_close((slope * x).sum(), value, atol=1e-4)


def test_remat_takes_an_encoder_layer_in_training(fused_dropout):
    model = nn.Sequential(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)).to(DEVICE)
    (params, _), x = fr.init(model, {}), torch.randn(8, 8, 8).to(DEVICE)

    def value(size):
        torch.manual_seed(1)
        return fr.reparametrize(model, params, {}, remat="0")(size * x)[..., 0].sum()

    size = torch.ones((), device=DEVICE, requires_grad=True)
    expected = (value(size + 1e-3) - value(size - 1e-3)) / 2e-3
    assert_close(torch.autograd.grad(value(size), size)[0], expected, atol=0.1, rtol=0.05)


@pytest.mark.parametrize("start", ["cpu", DEVICE])
def test_the_same_draw_for_a_member_that_runs_alone(start, fused_dropout):
    def f(x):
        return nn.functional.dropout(x.to(DEVICE)) + torch.rand(64, device=DEVICE)

    found = fr.func.vmap(f, randomness="same", chunk_size=2)(torch.ones(3, 64, device=start)).cpu()
    assert torch.equal(found[0], found[1]) and torch.equal(found[0], found[2])


def test_a_generator_for_each_member_serves_the_device(fused_dropout):
    def drawn(seeds, chunk_size=None):
        generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        mapped = fr.func.vmap(nn.functional.dropout, 0, 0, generators, chunk_size=chunk_size)
        return mapped(torch.ones(len(seeds), 64, device=DEVICE)).cpu()

    found = drawn([1, 2, 3])
    assert not torch.equal(found[0], found[1])
    assert torch.equal(drawn([1, 2, 3], 2), found) and torch.equal(drawn([2])[0], found[1])


@placements
def test_per_sample_grad(placement):
    def results(model, originals, transforms, x):
        def of(params, x):
            return loss(fr.reparametrize(model, (params, originals[1]), transforms), x)

        gradients, _ = fr.func.per_sample_grad(of)(originals[0], x)
        assert all(gradients.factored[name] for name in transforms)
        return of_gradients(gradients)

    (there, here), (x, host_x) = placed(placement, MASKED), inputs(placement, 5)
    assert_same(results(*there, x), results(*here, host_x))
