"""The callable's options, and the layers that need care."""

import pytest
import torch
from torch import nn
from torch.func import grad, vmap
from torch.testing import assert_close

import functional_reparam as fr
from tests.call.helpers import Containers, encoder, renormed, shared
from tests.oracle import Pruned, mlp, score


def test_the_callable_holds_the_very_dicts():
    case, x = Pruned(mlp), torch.randn(2, 4)
    net = case.net()
    case.buffers |= {"2.weight_mask": torch.zeros(3, 6, dtype=torch.bool)}
    assert torch.equal(net(x), case.params["2.bias"].expand(2, 3))


def test_each_weight_is_derived_once_per_call():
    layer, calls = nn.Linear(2, 2), []
    model, transforms = nn.Sequential(layer, layer), {"1.weight": lambda w: calls.append(1) or w}
    net = fr.reparametrize(model, fr.init(model, transforms), transforms)
    calls.clear()
    net(torch.ones(2))
    assert len(calls) == 1


class Coder(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = mlp()

    def encode(self, x, *, self_scale=1, module=0):
        return self.body(x) * self_scale + module


def test_method():
    case, x = Pruned(Coder), torch.randn(2, 4)
    found = case.net(method="encode")(x, self_scale=2, module=1)
    assert_close(found, case.plain.encode(x, self_scale=2, module=1))
    assert_close(case.net(method="body.0")(x), case.plain.body[0](x))
    with pytest.raises(ValueError, match="Did you mean 'encode'"):
        case.net(method="encdoe")


def test_training_overrides_the_modes_and_none_follows_them():
    model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False), nn.Dropout(1.0))
    transforms, x = {"0.weight": fr.Dropout(1.0)}, torch.ones(4)
    arguments = (model, fr.init(model, transforms), transforms)
    following = fr.reparametrize(*arguments)
    assert fr.reparametrize(*arguments, training=False)(x).any()
    assert model.training
    model.eval()
    assert following(x).any()
    assert not fr.reparametrize(*arguments, training=True)(x).any()
    model[0].train()
    assert not following(x).any()


def test_an_explicit_generator_spares_the_global_one():
    layer, transforms, x = nn.Linear(8, 8), {"weight": fr.Dropout(0.5)}, torch.ones(8)
    originals, state = fr.init(layer, transforms), torch.get_rng_state()
    one, two = (
        fr.reparametrize(layer, originals, transforms, generator=torch.Generator().manual_seed(1))
        for _ in "12"
    )
    assert torch.equal(one(x), two(x))
    assert not torch.equal(one(x), one(x))
    assert torch.equal(torch.get_rng_state(), state)


def test_strict_false_reads_the_rest_detached():
    model, x = mlp(), torch.randn(2, 4)
    bias = torch.zeros(3, requires_grad=True)
    output = fr.reparametrize(model, {"2.bias": bias}, {}, strict=False)(x)
    output.sum().backward()
    assert_close(output, model(x) - model[2].bias)
    assert bias.grad.tolist() == [2, 2, 2]
    assert model[0].weight.grad is None
    with pytest.raises(ValueError, match=r"missing '0\.weight_mask'"):
        fr.reparametrize(model, {}, {"0.weight": fr.Mask()}, strict=False)


def test_the_modules_own_parameters_may_be_the_originals():
    model = Coder()
    net = fr.reparametrize(model, dict(model.named_parameters()), {}, method="encode")
    net(torch.ones(4)).sum().backward()
    assert model.body[2].bias.grad.tolist() == [1, 1, 1]


class OddBuffers(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4, bias=False)
        self.register_buffer("scale", torch.randn(4), persistent=False)
        self.register_buffer("absent", None)
        self.register_buffer("sparse", torch.eye(4).to_sparse())
        self.register_module("nothing", None)

    def forward(self, x):
        assert self.absent is None
        return (self.sparse @ self.layer(x).T).T * self.scale


@pytest.mark.parametrize(
    ("build", "x"),
    [
        (shared, torch.ones(2, 4)),
        (Containers, torch.ones(2, 3)),
        (OddBuffers, torch.ones(2, 4)),
        (lambda: nn.Linear(4, 3, dtype=torch.cfloat), torch.full((2, 4), 0.3 + 0.2j)),
        (lambda: mlp().bfloat16(), torch.ones(2, 4).bfloat16()),
        (lambda: torch.fx.symbolic_trace(mlp()), torch.ones(2, 4)),
    ],
)
def test_equals_an_ordinary_module(build, x):
    Pruned(build).check(x)


def test_channels_last_is_kept():
    case = Pruned(lambda: nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last))
    x = torch.randn(2, 3, 5, 5)
    case.check(x)
    assert case.net()(x).stride() == case.plain(x).stride() != case.plain(x).contiguous().stride()


def test_autocast_casts_derived_weights_like_any_other():
    model, transforms, x = mlp(), {"0.weight": fr.LowRank(2)}, torch.randn(2, 4)
    originals = fr.init(model, transforms)
    plain = fr.materialize(model, originals, transforms)
    with torch.autocast("cpu", torch.bfloat16):
        found = fr.reparametrize(model, originals, transforms)(x)
        assert_close(found, plain(x), atol=0, rtol=0)
        assert_close(fr.init(model, transforms), originals)
    assert found.dtype == torch.bfloat16


def test_inference_mode():
    case = Pruned(lambda: nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))
    x = torch.randn(3, 4)
    with torch.inference_mode():
        output, updates = case.net(*fr.clone((case.params, case.buffers)), return_updates=True)(x)
    assert_close(output, case.plain(x))
    assert_close(updates["1.running_mean"], case.plain[1].running_mean)


@pytest.mark.parametrize("options", [{}, {"kdim": 4, "vdim": 4, "add_bias_kv": True}])
def test_attention_reads_its_weights_directly(options):
    memory = torch.randn(5, 2, options.get("kdim", 8))
    case = Pruned(lambda: nn.MultiheadAttention(8, 2, dropout=0.2, **options))
    case.check(torch.randn(3, 2, 8), memory, memory)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("padded", [False, True])
def test_the_encoders_inference_fast_path(padded):
    case, x = Pruned(lambda: encoder().eval()), torch.randn(2, 3, 8)
    padding = torch.tensor([[False, False, True], [False] * 3]) if padded else None
    with torch.no_grad(), torch.profiler.profile() as profile:
        found = case.net()(x, src_key_padding_mask=padding)
    assert "aten::_transformer_encoder_layer_fwd" in {event.name for event in profile.events()}
    with torch.no_grad():
        assert_close(found, case.plain(x, src_key_padding_mask=padding))
    case.check(x, src_key_padding_mask=padding)


def test_an_encoder_in_eval_mode_keeps_its_gradients_under_vmap():
    case, xs = Pruned(lambda: encoder().double().eval()), torch.randn(2, 1, 3, 8).double()
    stacked = {key: value.expand(2, *value.shape) for key, value in case.params.items()}
    loss = score(vmap(lambda params, x: case.net(params)(x))(stacked, xs))
    found = dict(
        zip(case.params, torch.autograd.grad(loss, list(case.params.values())), strict=True)
    )
    assert_close(found, case.plain_gradients(score(case.plain(xs[:, 0]))))


@pytest.mark.parametrize("names", [[], ["0.weight"]])
def test_max_norm_writes_a_copy(names):
    case, x = Pruned(renormed, names), torch.tensor([0, 2, 2])
    before = fr.clone(case.params)
    case.check(x, net=case.net(discard="0.weight"))
    assert_close(case.params, before, atol=0, rtol=0)


@pytest.mark.parametrize(
    "build",
    [
        renormed,
        lambda: nn.EmbeddingBag(6, 4, max_norm=1.0),
        lambda: nn.Embedding(6, 4, max_norm=1.0, norm_type=1),
    ],
)
@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_max_norm_under_per_sample_gradients(build):
    case, xs = Pruned(build), torch.tensor([[[0, 2]], [[1, 1]]])
    found = vmap(grad(lambda p, x: score(case.net(p, discard="*weight")(x))), (None, 0))(
        case.params, xs
    )
    for index, x in enumerate(xs):
        fresh = Pruned(build)
        expected = fresh.plain_gradients(score(fresh.plain(x)))
        assert_close({key: value[index] for key, value in found.items()}, expected)


class ThroughData(nn.Linear):
    def forward(self, x):
        self.weight.data *= 0.5
        return super().forward(x)


class Reassigned(nn.Linear):
    def forward(self, x):
        self.shrink()
        return super().forward(x)

    def shrink(self):
        self.weight.data = self.weight.data.clamp(-0.1, 0.1)


class UnderNoGrad(nn.Sequential):
    def forward(self, x):
        with torch.no_grad():
            for parameter in self.parameters():
                parameter.clamp_(-0.1, 0.1)
        return super().forward(x)


def hooked():
    layer = nn.Linear(4, 4)
    layer.register_forward_pre_hook(lambda m, args: (m.weight.data.mul_(0.5), None)[1])
    return layer


@pytest.mark.parametrize(
    "build",
    [
        lambda: ThroughData(4, 4),
        lambda: Reassigned(4, 4),
        lambda: UnderNoGrad(nn.Linear(4, 4)),
        hooked,
    ],
)
def test_a_forward_that_writes_a_parameter_writes_a_copy(build):
    case = Pruned(build, [])
    before = fr.clone(case.params)
    case.check(torch.randn(2, 4), net=case.net(discard=["*weight", "*bias"]))
    assert_close(case.params, before, atol=0, rtol=0)


class Head(nn.Linear):
    def clipped(self, x):
        self.weight.data.clamp_(-0.1, 0.1)
        return self(x)


class Parent(nn.Sequential):
    def forward(self, x):
        return self[0].clipped(x)


@pytest.mark.parametrize("method", [None, "0.clipped"])
def test_a_method_that_is_called_from_outside_writes_a_copy(method):
    case, x = Pruned(lambda: (nn.Sequential if method else Parent)(Head(4, 4)), []), torch.ones(4)
    before = fr.clone(case.params)
    assert_close(case.net(method=method, discard="0.weight")(x), case.plain[0].clipped(x))
    assert_close(case.params, before, atol=0, rtol=0)


def test_a_write_that_was_not_foreseen_goes_to_a_copy():
    class Hidden(nn.Linear):
        def forward(self, x):
            nn.init.constant_(self._parameters["bias"], 1.0)
            return super().forward(x)

    layer = Hidden(2, 2)
    params, _ = fr.init(layer, {})
    for transforms in ({"bias": torch.clone}, {}):
        fr.reparametrize(layer, params, transforms, discard="bias")(torch.ones(2))
        assert torch.equal(params["bias"], layer.bias)
