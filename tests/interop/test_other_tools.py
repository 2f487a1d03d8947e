"""Quantized and offloaded bases, Opacus, and the way back to torch's own tools."""

import copy

import accelerate
import opacus
import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.testing import assert_close
from torchao import quantization

import functional_reparam as fr
from tests.pickles.cases import Gain
from tests.stateful.models import Tied, start

pytestmark = pytest.mark.filterwarnings("ignore")
X = torch.linspace(-1, 1, 96).view(3, 32)


def mlp():
    return nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 32), nn.Linear(32, 16))


@pytest.mark.parametrize("link", [fr.LoRA(2), fr.DoRA(2), (fr.LoRA(2), fr.Mask())], ids=repr)
@pytest.mark.parametrize("config", ["Int8WeightOnlyConfig", "Float8WeightOnlyConfig"])
def test_an_adapter_trains_over_torchao(config, link):
    model = mlp().requires_grad_(False)
    plain = copy.deepcopy(model)
    quantization.quantize_(model, getattr(quantization, config)())
    plain.load_state_dict({k: v.dequantize() for k, v in model.state_dict().items()})
    (params, buffers), transforms = start(model, link, ["0.weight", "2.weight"])
    assert type(buffers["0.weight"]) is type(model[0].weight)
    dense = buffers | dict(plain.state_dict())

    def results(net, leaves):
        return net(X), torch.autograd.grad(net(X).sin().sum(), list(leaves))

    expected = results(fr.reparametrize(plain, (params, dense), transforms), params.values())
    net = fr.as_module(model, (params, buffers), transforms)
    close = {"atol": 1e-4, "rtol": 1e-4}
    assert_close(results(net, net.originals()[0].values()), expected, **close)
    assert_close(
        results(fr.reparametrize(model, (params, buffers), transforms), params.values()),
        expected,
        **close,
    )
    assert_close(fr.materialize(model, (params, buffers), transforms)(X), expected[0], **close)


def test_folding_a_link_keeps_the_subclass_that_it_returns():
    class Tagged(torch.Tensor):
        pass

    layer, transforms = (
        nn.Linear(2, 2).requires_grad_(False),
        {"weight": lambda x: x.as_subclass(Tagged)},
    )
    (_, buffers), _ = fr.remove_transforms(layer, fr.init(layer, transforms), transforms, "weight")
    assert type(buffers["weight"]) is Tagged


@pytest.mark.parametrize("buffers_too", [False, True])
@pytest.mark.parametrize("link", [fr.LoRA(2), fr.WeightNorm(), fr.Mask(), fr.LowRank(2)], ids=repr)
def test_as_module_can_be_offloaded(link, buffers_too):
    model = mlp()
    originals, transforms = start(model, link)
    expected = fr.reparametrize(model, originals, transforms)(X)
    net = fr.as_module(model, fr.clone(originals), transforms)
    net = accelerate.cpu_offload(net, "cpu", offload_buffers=buffers_too)
    assert_close([net(X), net(X)], [expected, expected])


def test_what_offloading_would_get_wrong_is_refused():
    model = mlp()
    originals, transforms = start(model, fr.Mask())
    fr.reparametrize(model, originals, transforms)(X)
    accelerate.cpu_offload(model, "cpu")
    for function in (fr.materialize, fr.as_module, lambda *three: fr.reparametrize(*three)(X)):
        with pytest.raises(ValueError, match="offloaded by accelerate"):
            function(model, originals, transforms)
    tied = nn.Sequential(Tied().embed, nn.Linear(4, 7))
    tied[1].weight = tied[0].weight
    net = accelerate.cpu_offload(fr.as_module(tied, fr.init(tied, {}), {}), "cpu")
    with pytest.raises(ValueError, match=r"offloaded '0\.weight'"):
        net(torch.tensor([1]))


def test_a_method_on_the_callable_points_to_the_option():
    with pytest.raises(AttributeError, match="method='forward'"):
        fr.reparametrize(nn.Tanh(), {}, {}).forward(X)


@pytest.mark.parametrize("link", [fr.LoRA(2), fr.Mask(real=True), fr.WeightNorm()], ids=repr)
def test_opacus_gets_per_sample_gradients(link):
    model = mlp()
    (params, buffers), transforms = start(model, link)
    buffers = {key: value.float() for key, value in buffers.items()}
    net = fr.as_module(model, (params, buffers), transforms)
    opacus.GradSampleModule(net, loss_reduction="sum")(X).sin().sum().backward()

    def loss(params, x):
        return fr.reparametrize(model, (params, buffers), transforms)(x).sin().sum()

    expected = torch.func.vmap(torch.func.grad(loss), (None, 0))(params, X)
    assert_close({key: value.grad_sample for key, value in net.originals()[0].items()}, expected)


def then(*tools):
    return lambda layer: [tool(layer) for tool in tools]


def pruning(name):
    return lambda layer: prune.l1_unstructured(layer, name, 0.5)


TOOLS = {
    "prune": pruning("weight"),
    "old weight norm": nn.utils.weight_norm,
    "weight norm": lambda layer: parametrizations.weight_norm(layer, dim=None),
    "old spectral norm": nn.utils.spectral_norm,
    "spectral norm": parametrizations.spectral_norm,
    "both": then(parametrizations.weight_norm, parametrizations.spectral_norm),
    "pruned parts": then(nn.utils.weight_norm, pruning("weight_v"), pruning("weight_g")),
    "orthogonal": lambda layer: parametrizations.orthogonal(layer, orthogonal_map="cayley"),
    "a module": lambda layer: parametrize.register_parametrization(layer, "bias", nn.PReLU()),
    "two inputs": lambda layer: parametrize.register_parametrization(layer, "weight", Gain()),
}


@pytest.mark.parametrize("index", [0, 3])
@pytest.mark.parametrize("tool", TOOLS)
def test_a_converted_model_goes_home(tool, index):
    live = mlp()
    TOOLS[tool](live[index])
    model, (params, buffers), transforms = fr.interop.from_torch(live.eval())
    originals = fr.apply(lambda t: t + 0.05 * torch.randn_like(t), params), buffers
    live.load_state_dict(
        fr.interop.to_state_dict(model, originals, transforms, like=live.state_dict())
    )
    live(X)  # torch's stacked hooks act one call late.
    assert_close(live(X), fr.reparametrize(model, originals, transforms)(X), atol=1e-4, rtol=1e-4)


def test_wav2vec2_goes_home_with_an_adapter_folded_in():
    sizes = {
        "hidden_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 8,
    }
    convolutions = {
        "conv_dim": [4],
        "conv_stride": [2],
        "conv_kernel": [3],
        "num_conv_pos_embedding_groups": 2,
    }
    live = hf.Wav2Vec2Model(hf.Wav2Vec2Config(**sizes, **convolutions)).eval()
    model, originals, transforms = fr.interop.from_torch(live)
    added = dict.fromkeys([*transforms, "encoder.layers.0.attention.q_proj.weight"], fr.LoRA(2))
    originals, transforms = fr.add_transforms(model, originals, transforms, added)
    originals = fr.apply(lambda t: t + 0.05 * torch.randn_like(t), originals)
    live.load_state_dict(
        fr.interop.to_state_dict(model, originals, transforms, like=live.state_dict())
    )
    assert_close(live(X)[0], fr.reparametrize(model, originals, transforms)(X)[0])


@pytest.mark.parametrize("tool", ["spectral norm", "old spectral norm", "a module"])
def test_a_chain_that_has_no_such_form(tool):
    live, model = mlp(), mlp()
    TOOLS[tool](live[0])
    with pytest.raises(ValueError, match="cannot be written"):
        fr.interop.to_state_dict(model, fr.init(model, {}), {}, like=live.state_dict())
