"""The factored path of linear layers: it builds no weight, and no caller can tell."""

import copy
import gc
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
import torch.nn.utils.prune
from torch import nn
from torch.func import grad, jvp, vmap
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from transformers.pytorch_utils import Conv1D

import functional_reparam as fr
from tests.interop.peft_models import TOKENS, gpt2

LORA = fr.LoRA(2, alpha=3)
ADAPTERS = [LORA, fr.DoRA(2, alpha=3), fr.IA3(), fr.IA3("in")]


class Net(nn.Module):
    """Two layers, and a `forward` that each test chooses."""

    def __init__(self, body=lambda self, x: self.second(self.first(x).tanh())):
        super().__init__()
        self.first, self.second, self.body = nn.Linear(7, 5), Conv1D(3, 5), body
        nn.init.normal_(self.second.weight)

    def forward(self, x):
        return self.body(self, x)


class Case:
    """A module under an adapter, by the factored path or with each weight built."""

    discard = ()

    def __init__(self, module, adapter=LORA, names=("first.weight", "second.weight")):
        self.module, self.transforms = module, dict.fromkeys(names, adapter)
        params, self.buffers = fr.init(module, self.transforms, requires_grad=False)
        self.params = {k: v + torch.randn_like(v) / 2 for k, v in params.items()}

    def factored(self, params, x):
        originals = params, self.buffers
        return fr.reparametrize(self.module, originals, self.transforms, discard=self.discard)(x)

    def built(self, params, x):
        """The oracle: a plain copy of the module that holds the derived weights for good."""
        with torch.autocast("cpu", enabled=False):
            weights = fr.derive(self.module, (params, self.buffers), self.transforms)
        plain = copy.deepcopy(self.module)
        for name, weight in weights.items():
            path, _, attribute = name.rpartition(".")
            plain.get_submodule(path)._parameters[attribute] = weight
        return plain(x)

    def step(self, path, x):
        params = {k: v.clone().requires_grad_() for k, v in self.params.items()}
        x = x.clone().requires_grad_(x.is_floating_point())
        output = path(params, x)
        output = getattr(output, "logits", output)
        output.sin().sum().backward()
        return output, x.grad, {k: v.grad for k, v in params.items()}

    def check(self, x, path=None, **tolerance):
        tolerance = tolerance or {"atol": 1e-4, "rtol": 1e-4}
        assert_close(self.step(path or self.factored, x), self.step(self.built, x), **tolerance)


class WritingCase(Case):
    discard = ("*.weight", "*.bias")


class Operators(TorchDispatchMode):
    """The results of the operators that compute something."""

    def __init__(self):
        super().__init__()
        self.shapes = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not func.is_view and "view" not in func.__name__:
            self.shapes.append(tuple(result.shape))
        return result

    def matrices(self):
        return [shape for shape in self.shapes if sorted(shape[-2:]) in ([5, 7], [3, 5])]


def loss_of(path):
    return lambda params, x: path(params, x).sin().sum()


@pytest.mark.parametrize("adapter", [LORA, fr.IA3(), fr.IA3("in")], ids=repr)
def test_no_matrix_is_built(adapter):
    case, x = Case(Net().requires_grad_(False), adapter), torch.randn(6, 4, 7)
    with Operators() as factored:
        case.step(case.factored, x)
        vmap(grad(loss_of(case.factored)), (None, 0))(case.params, x)
    with Operators() as built:
        case.step(case.built, x)
    assert built.matrices() and not factored.matrices()


def test_a_later_link_needs_the_matrix():
    case = Case(Net().requires_grad_(False), (LORA, fr.Mask()))
    case.buffers["first.weight_mask"] = torch.rand(5, 7) < 0.5
    case.check(torch.randn(4, 7))


@pytest.mark.parametrize("alpha", [2, 4])
@pytest.mark.parametrize("shape", [(6, 7), (6, 4, 7)])
def test_no_more_operators_than_peft(shape, alpha):
    model, x = nn.Sequential(nn.Linear(7, 7), nn.Linear(7, 7)), torch.randn(shape)
    config = peft.LoraConfig(r=2, lora_alpha=alpha, target_modules=["0", "1"])
    transforms = dict.fromkeys(["0.weight", "1.weight"], fr.LoRA(2, alpha))
    ours = fr.reparametrize(model, fr.init(model.requires_grad_(False), transforms), transforms)
    counts = []
    for net in (ours, peft.get_peft_model(copy.deepcopy(model), config)):
        with Operators() as operators:
            net(x).sum().backward()
        counts.append(len(operators.shapes))
    assert counts[0] < counts[1]


def read_without_grad_first(self, x):
    with torch.no_grad():
        size = self.first.weight.norm()
    return self.first(x) / size + x @ self.first.weight.T


READERS = {
    "attribute": lambda self, x: self.first(x) + x @ self.first.weight.T,
    "metadata": lambda self, x: self.first(x.to(self.first.weight.dtype)) * len(self.first.weight),
    "parameters": lambda self, x: self.first(x) * sum(p.sum() for p in self.parameters()),
    "named": lambda self, x: self.first(x) * dict(self.named_parameters())["first.weight"].sum(),
    "_parameters": lambda self, x: self.first(x) * self.first._parameters["weight"].sum(),
    "state_dict": lambda self, x: self.first(x) * self.state_dict()["second.weight"].sum(),
    "no_grad": read_without_grad_first,
    "class forward": lambda self, x: nn.Linear.forward(self.first, x),
    "twice": lambda self, x: self.first(x) * self.first(x.cos()),
    "in place": lambda self, x: self.second(self.first(x).relu_()).mul_(2),
    "view": lambda self, x: self.second(self.first(x.view(2, 2, 7))).view(-1),
    "functional_call": lambda self, x: (
        self.first(x) * torch.func.functional_call(self.first, {"weight": torch.ones(5, 7)}, x)
    ),
    "after functional_call": lambda self, x: (
        torch.func.functional_call(self.first, {"bias": torch.ones(5)}, x) * self.first(x)
    ),
    "shallow copy": lambda self, x: copy.copy(self.first)(x),
}


@pytest.mark.parametrize("body", READERS.values(), ids=READERS)
def test_code_that_reads_the_weight(body):
    Case(Net(body)).check(torch.randn(4, 7))


def test_arguments_by_keyword():
    Case(Net(lambda self, x: self.second(x=self.first(input=x)))).check(torch.randn(4, 7))


@pytest.mark.parametrize("shape", [(7,), (0, 7), (2, 0, 7), (2, 3, 2, 7)])
def test_any_batch_shape(shape):
    Case(Net()).check(torch.randn(shape))


def test_a_jagged_batch():
    case, rows = Case(nn.Linear(7, 5), names=["weight"]), [torch.randn(2, 7), torch.randn(3, 7)]
    found = case.factored(case.params, torch.nested.nested_tensor(rows, layout=torch.jagged))
    assert_close(found.values(), case.built(case.params, torch.cat(rows)))


def test_hooks_run_and_see_the_weight():
    net = Net()
    net.first.register_forward_pre_hook(lambda layer, args: args[0] * layer.weight.mean())
    net.second.register_forward_hook(lambda layer, args, output: output + layer.weight.sum())
    net.second.register_full_backward_hook(lambda layer, inputs, outputs: (2 * inputs[0],))
    Case(net).check(torch.randn(4, 7))


@pytest.mark.parametrize("layer", ["first", "second"])
@pytest.mark.parametrize("attribute", ["weight", "bias"])
def test_a_hook_that_replaces_a_tensor(layer, attribute):
    def replace(module, args):
        setattr(module, attribute, nn.Parameter(2 * getattr(module, attribute).detach()))

    net = Net()
    net.get_submodule(layer).register_forward_pre_hook(replace)
    WritingCase(net).check(torch.randn(4, 7))


def test_a_hook_that_makes_the_bias_a_plain_attribute():
    net = Net()
    torch.nn.utils.prune.l1_unstructured(net.first, "bias", 2)
    net.first.bias = net.first.bias.detach()
    Case(net).check(torch.randn(4, 7))


def clamp_in_place(self, x):
    with torch.no_grad():
        self.first.weight.clamp_(-0.1, 0.1)
    return self.first(x)


def clamp_data(self, x):
    self.first.weight.data = self.first.weight.data.clamp(-0.1, 0.1)
    return self.first(x)


@pytest.mark.parametrize("body", [clamp_in_place, clamp_data])
def test_code_that_writes_the_weight(body):
    case, x = WritingCase(Net(body)), torch.randn(4, 7)
    assert_close(case.factored(case.params, x), case.built(case.params, x))


def test_a_write_that_was_not_foreseen_is_refused():
    def fill(self, x):
        nn.init.constant_(self.first._parameters["weight"], 0.1)
        return self.first(x)

    case = Case(Net(fill))
    with pytest.raises(RuntimeError, match=r"wrote into 'first\.weight'.*torch\.clone"):
        case.factored(case.params, torch.randn(4, 7))


def test_a_hook_that_writes_the_weight():
    def clamp(layer, args):
        layer.weight.data.clamp_(-0.1, 0.1)

    net = Net()
    net.first.register_forward_pre_hook(clamp)
    case, x = WritingCase(net), torch.randn(4, 7)
    assert_close(case.factored(case.params, x), case.built(case.params, x))


def test_a_subclass_keeps_its_own_forward():
    class Squared(nn.Linear):
        def forward(self, x):
            return x @ self.weight.square().T

    net = Net()
    net.first = Squared(7, 5)
    Case(net).check(torch.randn(4, 7))


def test_a_stated_layout_is_followed():
    Case(Net(), fr.IA3(layout=fr.Layout(1, 0))).check(torch.randn(4, 7))


def test_a_tie_is_adapted_under_all_names():
    net = Net(lambda self, x: self.first(x) * self.twin(x.cos()) + self.again(x.sin()))
    net.twin, net.again = nn.Linear(7, 5), net.first
    net.twin.weight = net.first.weight
    Case(net, names=["twin.weight"]).check(torch.randn(4, 7))


def test_a_layer_under_two_names_is_factored():
    net = Net(lambda self, x: self.first(x) * self.again(x.sin())).requires_grad_(False)
    net.again = net.first
    case, x = Case(net, names=["again.weight"]), torch.randn(4, 7)
    case.check(x)
    with Operators() as operators:
        case.factored(case.params, x)
    assert not operators.matrices()


def test_a_list_of_weights_kept_by_the_module():
    net = Net(lambda self, x: self.first(x) + x @ self.kept[0].T)
    net.kept = [net.first.weight]
    case, x = Case(net), torch.randn(4, 7)
    weights = fr.derive(net, case.params, case.transforms)
    expected = 2 * x @ weights["first.weight"].T + weights["first.bias"]
    assert_close(case.factored(case.params, x), expected)


def test_a_plain_attribute_that_aliases_the_weight():
    net = Net(lambda self, x: self.first(x) + x @ self.alias.T)
    net.__dict__["alias"] = net.first.weight
    case, x = Case(net), torch.randn(4, 7)
    weights = fr.derive(net, case.params, case.transforms)
    expected = 2 * x @ weights["first.weight"].T + weights["first.bias"]
    assert_close(case.factored(case.params, x), expected)


@pytest.mark.parametrize("training", [False, True])
def test_attention_layers_that_bypass_their_linear_layers(training):
    layer = nn.TransformerEncoderLayer(4, 2, 6, dropout=0.0, batch_first=True).train(training)
    names = ["linear1.weight", "linear2.weight", "self_attn.out_proj.weight"]
    case, x = Case(layer, names=names), torch.randn(2, 3, 4)
    case.check(x)
    with torch.no_grad():
        assert_close(case.factored(case.params, x), case.built(case.params, x))


@pytest.mark.parametrize("adapter", [LORA, (fr.WeightNorm(), LORA), fr.DoRA(2)], ids=str)
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("reads", [False, True])
def test_checkpointing(reentrant, reads, adapter):
    def block(self, x):
        hidden = self.first(x) + (x @ self.first.weight.T if reads else 0)
        return self.second(hidden.tanh())

    def checkpointed(self, x):
        return checkpoint(lambda x: block(self, x), x, use_reentrant=reentrant)

    case, x = Case(Net(block), adapter), torch.randn(4, 7)
    expected = case.step(case.built, x)
    case.module.body = checkpointed
    assert_close(case.step(case.factored, x), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("checkpointing", [None, False, True])
def test_a_transformer(checkpointing):
    model = gpt2(attn_pdrop=0, embd_pdrop=0, resid_pdrop=0, use_cache=False).double().train()
    case = Case(model, names=fr.select(model, ["*.c_*.weight", "lm_head.weight"]))
    expected = case.step(case.built, TOKENS)
    if checkpointing is not None:
        model.gradient_checkpointing_enable({"use_reentrant": checkpointing})
    assert_close(case.step(case.factored, TOKENS), expected)


@pytest.mark.parametrize("adapter", ADAPTERS, ids=repr)
@pytest.mark.parametrize("base", [torch.float32, torch.bfloat16])
def test_autocast(base, adapter):
    case, x = Case(Net().to(base).requires_grad_(False), adapter), torch.randn(4, 7) / 4

    def cast(path):
        return torch.autocast("cpu", torch.bfloat16)(path)

    found = case.step(cast(case.factored), x)
    assert found[0].dtype == torch.bfloat16
    assert_close(found, case.step(cast(case.built), x), atol=0.25, rtol=0.05)


def test_autocast_does_not_reach_doras_norm():
    layer, transforms = nn.Linear(2, 1, bias=False), {"weight": fr.DoRA(1)}
    originals = {
        "weight": torch.tensor([[1000.0, 0.0]]),
        "weight_lora_A": torch.tensor([[-1001.0, 1.0]]),  # bfloat16 rounds it to -1000.
        "weight_lora_B": torch.ones(1, 1),
        "weight_magnitude": torch.ones(1),
    }
    with torch.autocast("cpu", torch.bfloat16):
        output = fr.reparametrize(layer, originals, transforms)(torch.tensor([0.0, 1.0]))
    assert output.item() == pytest.approx(0.5**0.5, abs=0.01)


@pytest.mark.parametrize("adapter", ADAPTERS, ids=repr)
def test_torch_func(adapter):
    case, x = Case(Net().double(), adapter), torch.randn(6, 4, 7).double()
    params = case.params
    tangent = {k: torch.randn_like(v) for k, v in params.items()}
    ensemble = {k: torch.stack([v, 2 * v]) for k, v in params.items()}

    def results(path):
        loss = loss_of(path)

        def after_a_step(params):
            slope = grad(loss)(params, x[0])
            return loss({k: v - 0.1 * slope[k] for k, v in params.items()}, x[1])

        return (
            vmap(grad(loss), (None, 0))(params, x),
            vmap(path, (0, None))(ensemble, x),
            grad(after_a_step)(params),
            jvp(lambda params: grad(loss)(params, x), (params,), (tangent,)),
        )

    assert_close(results(case.factored), results(case.built))


def test_compile():
    def body(self, x):
        return self.second(self.first(x[None]) + x @ self.first.weight.T)

    case = Case(Net(body))
    case.transforms["second.weight"] = fr.DoRA(2)
    case.params["second.weight_magnitude"] = torch.rand(3)
    compiled = torch.compile(case.factored, fullgraph=True, backend="aot_eager")
    case.check(torch.randn(4, 7), compiled)


def test_compiled_per_sample_gradients_build_no_matrix():
    case, x = Case(Net().requires_grad_(False)), torch.randn(6, 4, 7)

    def run(path):
        return vmap(grad(loss_of(path)), (None, 0))

    shapes = Counter()

    def record(graph, inputs):
        for node in graph.graph.nodes:
            value, is_view = node.meta.get("val"), getattr(node.target, "is_view", True)
            if isinstance(value, torch.Tensor) and not is_view:
                shapes[tuple(sorted(value.shape[-2:]))] += 1
        return graph.forward

    backend = torch._dynamo.backends.common.aot_autograd(fw_compiler=record)
    found = torch.compile(run(case.factored), fullgraph=True, backend=backend)(case.params, x)
    assert_close(found, run(case.built)(case.params, x), atol=1e-4, rtol=1e-4)
    assert shapes and not shapes[5, 7] and not shapes[3, 5]


def test_a_compiled_submodule():
    case, x = Case(Net()), torch.randn(4, 7)
    expected = case.step(case.built, x)
    case.module.first.compile(backend="aot_eager")
    assert_close(case.step(case.factored, x), expected, atol=1e-4, rtol=1e-4)


def test_export():
    case, x = Case(Net()), torch.randn(4, 7)

    class Wrapped(nn.Module):
        def forward(self, params, x):
            return case.factored(params, x)

    program = torch.export.export(Wrapped(), (case.params, x)).module()
    assert_close(program(case.params, x), case.built(case.params, x))


def test_nothing_waits_for_the_collector():
    derived = []

    def double(x):
        derived.append(weakref.ref(result := 2 * x))
        return result

    case, x = Case(Net(READERS["attribute"]), (double, LORA)), torch.randn(4, 7)
    gc.disable()
    try:
        case.step(case.factored, x)
        assert derived and not any(reference() is not None for reference in derived)
    finally:
        gc.enable()


def test_threads_share_a_module_and_leave_it_alone():
    case, x = Case(Net()), torch.randn(4, 7)
    members = [{k: v * n for k, v in case.params.items()} for n in range(8)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda params: case.factored(params, x), members))
    assert_close(found, [case.built(params, x) for params in members], atol=1e-3, rtol=1e-3)
    assert "forward" not in vars(case.module.first)
    assert type(case.module.first._parameters) is dict
