"""State outside buffers, writes into parameters, and graphs that are cut."""

import copy
import dataclasses

import pytest
import torch
import transformers as hf
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import functional_reparam as fr
from functional_reparam._call.writes import find_writes
from functional_reparam._modules.survey import Survey
from tests.compress.helpers import SMALL

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
X = torch.ones(4)


def layer(forward, **attributes):
    return type("Layer", (nn.Linear,), {"forward": forward} | attributes)(4, 4)


def clamp(tensor):
    tensor.data.clamp_(-0.01, 0.01)


def clamp_weight(module):
    module.weight.data.clamp_(-0.01, 0.01)


def by_local_name(self, x):
    weight = self.weight
    weight.data.mul_(0)
    return x @ weight


def in_a_loop(self, x):
    for each in (self.weight, self.bias):
        each.detach()[0] = 0
    return x @ self.weight


def by_helper(self, x):
    clamp(self.weight)
    return x @ self.weight


def by_helper_of_the_module(self, x):
    clamp_weight(self)
    return nn.Linear.forward(self, x)


def by_method(self, x):
    self.clamp(self.weight)
    return x @ self.weight


def by_out(self, x):
    torch.tanh(self.weight.data, out=self.weight.data)
    return x @ self.weight


@pytest.mark.parametrize(
    "forward", [by_local_name, in_a_loop, by_helper, by_helper_of_the_module, by_method, by_out]
)
def test_a_write_is_returned_discarded_or_refused(forward):
    module = layer(forward, clamp=staticmethod(clamp))
    params, _ = fr.init(module, {})
    plain = copy.deepcopy(module)
    output, updates = fr.reparametrize(module, params, {}, return_updates=True)(X)
    assert_close((output, params | updates), (plain(X), dict(plain.named_parameters())))
    assert_close(fr.reparametrize(module, params, {}, discard=["weight", "bias"])(X), output)
    with pytest.raises(RuntimeError, match=r"writes the parameter 'weight'.*discard='weight'"):
        fr.reparametrize(module, params, {})(X)
    assert_close(params, dict(module.named_parameters()))


def test_reading_is_not_writing():
    class Reads(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = nn.Linear(4, 4), nn.Linear(4, 4)

        def forward(self, x):
            x += self.scale()
            return self.b(x.detach().to(self.b.weight.dtype))

        def scale(self):
            return self.a.weight.detach().norm()

    assert find_writes(Survey(Reads())).parameters == {}


def averaged(self, x):
    self.code.data.lerp_(x, 0.5)
    return self.code.sum()


def averaged_plainly(self, x):
    code = self.code
    code[:] = (code + x) / 2
    return code.sum()


def rebound(self, x):
    self.code = nn.Parameter((self.code + x) / 2, requires_grad=False)
    return self.code.sum()


@pytest.mark.parametrize("forward", [averaged, averaged_plainly, rebound])
def test_a_frozen_parameter_is_running_state(forward):
    module = layer(forward)
    module.code = nn.Parameter(torch.zeros(4), requires_grad=False)
    plain, (params, buffers) = copy.deepcopy(module), fr.init(module, {})
    for _ in range(3):
        output, updates = fr.reparametrize(module, (params, buffers), {}, return_updates=True)(X)
        buffers |= updates
        assert_close(output, plain(X))
    with pytest.raises(RuntimeError, match=r"'code'.*return_updates"):
        fr.reparametrize(module, (params, buffers), {})(X)


class MaxNorm(nn.Linear):
    def forward(self, x):
        self.weight.data = self.weight.data.renorm(2, 0, 0.3)
        return super().forward(x)


@pytest.mark.parametrize("shell", ["callable", "as_module"])
@pytest.mark.parametrize("transforms", [{}, {"weight": fr.Mask()}], ids=["plain", "masked"])
def test_a_max_norm_layer_trains_as_it_would_by_itself(transforms, shell):
    module, x, mask = MaxNorm(4, 4), torch.randn(8, 4), torch.ones(4, 4).tril().bool()
    plain, (params, buffers) = copy.deepcopy(module), fr.init(module, transforms)
    if transforms:
        buffers["weight_mask"] = mask
        plain.weight.data *= mask
        plain.weight.register_hook(lambda gradient: gradient * mask)
    net = fr.as_module(module, fr.clone((params, buffers)), transforms)
    params = net.originals()[0] if shell == "as_module" else params
    optimizer = torch.optim.SGD([*params.values(), *plain.parameters()], 0.1)
    for sign in (1, 1, 1, -1, -1):
        call = fr.reparametrize(module, (params, buffers), transforms, return_updates=True)
        output, updates = (net(x), {}) if shell == "as_module" else call(x)
        assert_close(output, expected := plain(x))
        optimizer.zero_grad()
        (sign * (output + expected)).sum().backward()
        with torch.no_grad():
            for key, value in updates.items():
                params[key].copy_(value)
        optimizer.step()


def test_a_write_that_the_chain_cannot_give_is_refused():
    module, transforms = MaxNorm(4, 4), {"weight": fr.Orthogonal()}
    originals = fr.init(module, transforms)
    with pytest.raises(RuntimeError, match=r"'weight', but .* cannot give"):
        fr.reparametrize(module, originals, transforms, return_updates=True)(X)
    with pytest.raises(RuntimeError, match=r"'weight', but .* cannot give"):
        fr.as_module(module, originals, transforms)(X)


def test_a_compiled_call_returns_a_frozen_parameter_or_raises():
    module = layer(averaged)
    module.code = nn.Parameter(torch.zeros(4), requires_grad=False)
    originals, options = fr.init(module, {}), {"fullgraph": True, "backend": "eager"}
    net = fr.reparametrize(module, originals, {}, return_updates=True)
    assert_close(torch.compile(net, **options)(X)[1], {"code": X / 2})
    with pytest.raises(RuntimeError, match="writes the parameter 'code'"):
        torch.compile(fr.reparametrize(module, originals, {}), **options)(X)


@pytest.mark.parametrize("returned", [False, True])
def test_dynamic_rope(returned):
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}
    options = {"max_position_embeddings": 16, "initializer_range": 0.3, "rope_parameters": rope}
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**SMALL, **options)).eval()
    plain, (params, buffers) = copy.deepcopy(model), fr.init(model, {})
    for length in (12, 60, 12):
        ids = torch.randint(32, (1, length))
        output = fr.reparametrize(model, (params, buffers), {}, return_updates=returned)(ids)
        buffers |= output[1] if returned else {}
        assert_close((output[0] if returned else output).logits, plain(ids).logits)


def test_eval_mode_is_not_advised_in_eval_mode():
    module = layer(lambda self, x: x + self.count.data.add_(1)).eval()
    module.register_buffer("count", torch.zeros(()))
    with pytest.raises(RuntimeError, match="'count'") as error:
        fr.reparametrize(module, fr.init(module, {}), {})(X)
    assert "eval" not in str(error.value)


def test_a_transforms_state_carries_no_graph():
    @dataclasses.dataclass(frozen=True)
    class Averages(fr.Transform):
        def fields(self, ctx):
            return {"mean": fr.Field(ctx.shape, "state")}

        def init(self, weight, ctx):
            return weight, {"mean": torch.zeros_like(weight)}

        def step(self, x, own, ctx):
            return x - own["mean"], {"mean": (x + own["mean"]) / 2}

    module, transforms = nn.Linear(4, 4), {"weight": Averages()}
    _, updates = fr.reparametrize(
        module, fr.init(module, transforms), transforms, return_updates=True
    )(X)
    assert_close(copy.deepcopy(updates), {"weight_mean": module.weight / 2})


def test_a_cut_graph_is_refused():
    made = {"weight": 2 * torch.ones(2, requires_grad=True)}
    assert fr.to(made, torch.float32)["weight"] is made["weight"]
    for cut in (lambda: fr.to(made, torch.bfloat16), lambda: fr.apply(torch.neg, made)):
        with pytest.raises(RuntimeError, match=r"\['weight'\].*optree\.tree_map"):
            cut()
        with torch.no_grad():
            assert cut()["weight"].is_leaf


def test_frozen_weights_stay_parameters():
    module = nn.ModuleDict(
        {"online": nn.Linear(4, 4), "target": nn.Linear(4, 4).requires_grad_(False)}
    )
    net = fr.as_module(module.bfloat16(), fr.init(module, {}), {})
    assert [each.dtype for each in net["target"].parameters()] == [torch.bfloat16] * 2
    net["target"].requires_grad_()(torch.ones(4).bfloat16()).sum().backward()
    assert_close(net["target"].bias.grad, torch.ones(4).bfloat16())
    net = fr.as_module(module, fr.init(module, {}), {}, frozen_as_parameters=False)
    assert list(net["target"].parameters()) == []
    with pytest.raises(TypeError, match="True or False"):
        fr.as_module(module, fr.init(module, {}), {}, frozen_as_parameters=None)


class Waits(TorchDispatchMode):
    """Records the operators after which a GPU would have to be waited for."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen += {func.overloadpacket.__name__} & {
            "_local_scalar_dense",
            "equal",
            "nonzero",
            "is_nonzero",
        }
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("kind", ["resnet", "llama"])
def test_a_step_waits_no_more_than_the_plain_model(kind, training):
    if kind == "llama":
        model, x = hf.LlamaModel(hf.LlamaConfig(**SMALL)), torch.tensor([[1, 2, 3]])
        transforms = dict.fromkeys(fr.select(model, "*proj.weight"), fr.LoRA(2))
    else:
        config = hf.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1])
        model, x = hf.ResNetModel(config), torch.ones(2, 3, 16, 16)
        transforms = dict.fromkeys(fr.select(model, "*convolution.weight"), fr.Mask())
    originals = fr.init(model.train(training), transforms)
    net = fr.as_module(model, fr.clone(originals), transforms)
    with Waits() as ours:
        output, _ = fr.reparametrize(model, originals, transforms, return_updates=True)(x)
        (output[0].sum() + net(x)[0].sum()).backward()
    with Waits() as theirs:
        (model(x)[0].sum() + model(x)[0].sum()).backward()
    assert ours.seen == theirs.seen
