"""What a call decides by observation, and what it must not keep or leave behind."""

import copy
import gc
import inspect
import itertools
import weakref
from dataclasses import dataclass, make_dataclass

import pytest
import torch
from torch import nn
from torch.func import grad
from torch.nn import functional as F
from torch.nn.utils import parametrizations, stateless
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import functional_reparam as fr
from functional_reparam._base import torch_private as private
from tests.call import writers
from tests.call.helpers import interrupted
from tests.measure.architectures import catalogue
from tests.oracle import Pruned, mlp

X = torch.linspace(-1, 1, 8).view(2, 4)
SHELLS = pytest.mark.parametrize("shell", [fr.reparametrize, fr.as_module])


def test_derived_weights_go_through_functional_call(monkeypatch):
    seen, inner = {}, stateless._functional_call

    def spy(module, tensors, *args, **kwargs):
        seen.update(tensors)
        return inner(module, tensors, *args, **kwargs)

    monkeypatch.setattr(stateless, "_functional_call", spy)
    case = Pruned(mlp)
    case.net()(X)
    assert_close(seen, {name: case.plain.get_parameter(name) for name in case.transforms})


@pytest.mark.parametrize("name", ["llama", "bert"])
def test_transformers_compile_as_one_graph(name):
    case, batch = Pruned(lambda: catalogue.build(name), []), catalogue.batch(name)
    compiled = torch.compile(case.net(), fullgraph=True, backend="eager")
    assert_close(compiled(**batch).logits, case.plain(**batch).logits)


class Writes(nn.Linear):
    """No reading of this code can tell what `jobs` does."""

    def forward(self, x):
        for job in self.jobs:
            job(self)
        return super().forward(x)


def writing(*jobs):
    layer = Writes(4, 4)
    layer.jobs = jobs
    return layer


WRITERS = [value for value in vars(writers).values() if inspect.isfunction(value)]
WAYS = [(job, under) for job in WRITERS for under in (False, True)]


@pytest.mark.parametrize(
    ("job", "under_grad"), [way for way in WAYS if way != (writers.set_data, True)]
)
def test_a_write_by_code_that_cannot_be_read_goes_to_a_copy(job, under_grad):
    layer = writing(job)
    plain, (params, _) = copy.deepcopy(layer), fr.init(layer, {})
    expected = torch.autograd.grad(plain(X).sin().sum(), list(plain.parameters()))

    def loss(params):
        return fr.reparametrize(layer, params, {}, discard="weight")(X).sin().sum()

    for _ in range(2):
        found = grad(loss)(params).values() if under_grad else None
        found = found or torch.autograd.grad(loss(params), list(params.values()))
        assert_close(tuple(found), expected)
        assert_close(params, dict(layer.named_parameters()), atol=0, rtol=0)


def test_a_write_that_only_a_later_call_makes_is_reported():
    layer = writing()
    net, layer.jobs = fr.reparametrize(layer, fr.init(layer, {}), {}), []
    net(X)
    layer.jobs.append(writers.zero_a_row)
    with pytest.raises(RuntimeError, match=r"wrote into the originals 'weight'.*torch\.clone"):
        net(X)


@SHELLS
@pytest.mark.parametrize("job", [writers.limit, writers.set_data, writers.zero_a_row])
@pytest.mark.parametrize(("link", "lazy"), [(fr.LoRA(2), False), (fr.Mask(), True)], ids=repr)
def test_a_hidden_write_into_a_deferred_weight_is_refused(link, lazy, job, shell):
    class Parent(nn.Sequential):
        def forward(self, x):
            self.jobs[0](self[0])
            return self[0](x)

    model, transforms = Parent(nn.Linear(4, 4)), {"0.weight": link}
    model.jobs = [job]
    with pytest.raises(RuntimeError, match=r"wrote into '0\.weight'"):
        shell(model, fr.init(model, transforms), transforms, lazy=lazy)(X)


@pytest.mark.parametrize(
    "count",
    [
        lambda self: self.total.add_(1),
        lambda self: setattr(self, "total", self.total + 1),
    ],
)
def test_a_counter_beside_a_record_is_state(count):
    class Counts(nn.Module):
        def forward(self, x):
            self.count(self)
            self.last_shape = x.shape
            return x * self.total

    model = Counts()
    model.count = count
    model.register_buffer("total", torch.zeros(()), persistent=False)
    assert fr.reparametrize(model, fr.init(model, {}), {}, return_updates=True)(X)[1] == {
        "total": 1
    }


class Noisy(fr.Transform):
    def forward(self, x, own, ctx):
        return x * (1 + ctx.randn(ctx.shape, x))

    def on_input(self, x, own, ctx, input, bias):
        return F.linear(input, self.forward(x.build(), own, ctx), bias)


@SHELLS
@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("chain", [(Noisy(),), (Noisy(), fr.Mask()), (Noisy(), fr.LoRA(1))])
def test_a_random_link_with_on_input_draws_once(chain, lazy, shell):
    layer, transforms = nn.Linear(4, 4, bias=False), {"0.weight": chain}
    model = nn.Sequential(layer, layer)
    params, buffers = fr.init(model, transforms)
    net = shell(model, (params, buffers), transforms, lazy=lazy)
    leaf = net.get_parameter("0.weight") if shell is fr.as_module else params["0.weight"]
    torch.manual_seed(1)
    weight = leaf * (1 + torch.randn(4, 4))
    torch.manual_seed(1)
    outputs = net(X), X @ weight.T @ weight.T
    assert_close(*[(y, torch.autograd.grad(y.square().sum(), leaf)) for y in outputs])


def test_a_hook_of_a_later_call_does_not_reach_an_earlier_checkpoint():
    class Steered(nn.Sequential):
        def forward(self, x, shift=None):
            if shift:
                self[0].register_forward_hook(lambda layer, args, output: output + shift)
            return checkpoint(lambda x: self[1](self[0](x).tanh()), x, use_reentrant=False)

    case = Pruned(lambda: Steered(nn.Linear(4, 4), nn.Linear(4, 4)))
    first, shifted = case.net()(X), case.net()(X, shift=3.0)
    found = torch.autograd.grad(first.sum(), list(case.params.values()))
    assert_close(found, tuple(case.plain_gradients(case.plain(X).sum()).values()))
    assert_close(shifted, case.plain(X, shift=3.0))


@dataclass(frozen=True)
class Apply(fr.Transform):
    function: object

    def forward(self, x, own, ctx):
        return self.function(x)


def by_a_bound_method():
    class Squashes(nn.Linear):
        def squash(self, weight):
            return weight.tanh()

    layer = Squashes(4, 4)
    return layer, {"weight": Apply(layer.squash)}


def by_the_class_of_a_link():
    class Knows(fr.Transform):
        def forward(self, x, own, ctx):
            return x * layer.in_features

    layer = nn.Linear(4, 4)
    return layer, {"weight": Knows()}


def by_the_class_of_the_module():
    class Knows(nn.Linear):
        def describe(self):
            return repr(layer)

    layer = Knows(4, 4)
    return layer, {"weight": fr.LoRA(1)}


@SHELLS
@pytest.mark.parametrize(
    "make",
    [
        by_a_bound_method,
        by_the_class_of_a_link,
        by_the_class_of_the_module,
        lambda: (parametrizations.weight_norm(nn.Linear(4, 4)), {"bias": fr.Mask()}),
    ],
)
def test_no_cache_keeps_a_model_alive(make, shell):
    def call():
        layer, transforms = make()
        shell(layer, fr.init(layer, transforms), transforms)(X)
        return weakref.ref(layer)

    layer = call()
    gc.collect(), gc.collect()
    assert layer() is None


@SHELLS
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_interrupt_at_any_line_of_a_lazy_call_leaves_no_hook(shell):
    layer, transforms = nn.Linear(2, 2), {"weight": fr.Mask()}
    net = shell(layer, fr.init(layer, transforms), transforms, lazy=True)
    for line in itertools.count():
        if not interrupted(lambda: net(torch.ones(2)), line):
            break
        assert private.saving_hook() is None, line
    assert line > 100


@SHELLS
def test_lazy_weights_live_one_at_a_time_and_a_source_once(shell):
    model, made = nn.Sequential(*[nn.Linear(4, 4) for _ in range(8)]), []

    def noted(weight):
        made.append(weakref.ref((weight := weight.tanh()).untyped_storage()))
        return weight

    transforms = {f"{i}.weight": (fr.From("0.weight"), noted) if i else noted for i in range(8)}
    output = shell(model, fr.init(model, transforms), transforms, lazy=True)(X)
    assert output.requires_grad and sum(ref() is not None for ref in made) == 1


def test_a_chain_of_sources_is_derived_in_linear_time():
    model, calls = nn.Sequential(*[nn.Linear(4, 4) for _ in range(40)]), []

    def mean(a, b):
        calls.append(1)
        return (a + b) / 2

    transforms = {
        f"{i}.weight": fr.From((f"{i - 1}.weight", f"{i - 2}.weight"), mean) for i in range(2, 40)
    }
    net = fr.as_module(model, fr.init(model, transforms), transforms)
    assert net[39].weight.shape == (4, 4) and net(X).shape == X.shape
    assert len(calls) <= 8 * len(transforms)


def test_a_source_that_the_forward_changes_has_the_value_from_before():
    model, transforms = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 4)), {}
    transforms["1.bias"], plain = fr.From("0.running_mean"), copy.deepcopy(model)
    net = copy.deepcopy(fr.as_module(model, fr.init(model, transforms), transforms))
    for _ in range(2):
        plain[1].bias.data = plain[0].running_mean.clone()
        assert_close(net(X + 5), plain(X + 5))


def test_shared_gates_share_their_draw_on_a_stack_of_experts():
    model = nn.ParameterDict({"up": torch.ones(4, 4, 4), "gate": torch.ones(4, 4, 4)})
    layout = fr.Layout(1, 2, batch_dims=1)
    link = fr.prune.HardConcrete(fr.prune.Channel(), initial=0.0, share="units", layout=layout)
    transforms = dict.fromkeys(model, link)
    up, gate = fr.derive(model, fr.init(model, transforms), transforms, training=True).values()
    assert torch.equal(up, gate) and torch.equal(up[0], up[1]) and len(up.unique()) > 1


def test_as_module_with_a_shared_key_on_an_rnn_can_be_copied():
    model, transforms = nn.Sequential(nn.RNN(4, 4)), {"0.weight_ih_l0": fr.VeRA(2)}
    net = fr.as_module(model, fr.init(model, transforms), transforms)
    assert_close(copy.deepcopy(net)(X), model(X))


def test_vera_sizes_its_matrices_for_all_links_that_use_them():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 8))
    transforms = {"0.weight": fr.VeRA(2), "1.weight": fr.VeRA(2, share={"vera_lambda_d": "d"})}
    assert_close(fr.reparametrize(model, fr.init(model, transforms), transforms)(X), model(X))


@SHELLS
def test_an_adapted_layer_takes_its_keywords_in_any_order(shell):
    layer, transforms = nn.ConvTranspose1d(2, 2, 3, stride=2), {"weight": fr.LoRA(1)}
    net = shell(layer, fr.init(layer, transforms), transforms)
    assert_close(net(output_size=[10], input=X), layer(X, [10]))


@pytest.mark.parametrize("has_run", [False, True])
def test_an_adapter_on_a_model_whose_loader_offloads_it(tmp_path, has_run):
    model, tokens = catalogue.build("llama"), torch.tensor([[3, 4, 5]])
    grids = {"model.layers.0.self_attn.q_proj.weight": fr.Quantize(4, per=16)}
    fr.interop.to_compressed_tensors(model, fr.init(model, grids), grids, tmp_path)
    plain = fr.materialize(model, fr.init(model, grids), grids).requires_grad_(False)
    loaded = type(model).from_pretrained(tmp_path).requires_grad_(False)
    if has_run:
        loaded(tokens)
    transforms = {"model.layers.0.mlp.up_proj.weight": fr.LoRA(2)}
    params, buffers = fr.init(loaded, transforms)
    params = fr.apply(torch.randn_like, params)
    expected = fr.materialize(plain, (params, fr.init(plain, transforms)[1]), transforms)(tokens)
    found = fr.reparametrize(loaded, (params, buffers), transforms)(tokens)
    assert_close(found.logits, expected.logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["traits", "forward_many", "penalty", "on_input", "share"])
def test_a_hyperparameter_with_a_name_of_the_protocol_is_refused(name):
    body = {"forward": lambda self, x, own, ctx: x}
    cls = make_dataclass(
        "Mine", [(name, float, 0.5)], bases=(fr.Transform,), namespace=body, frozen=True
    )
    with pytest.raises(TypeError, match=name):
        fr.init(nn.Linear(4, 4), {"weight": cls()})


def test_the_protocol_has_no_private_hook():
    assert [name for name in vars(fr.Transform) if name[0] == "_" and name[:2] != "__"] == []


@pytest.mark.parametrize("change", ["mask", "weight"])
def test_as_module_sees_an_original_that_a_hook_changes_after_the_call_began(change):
    model = nn.Sequential(*[nn.Linear(4, 4) for _ in range(9)])
    transforms = dict.fromkeys(fr.select(model, "*.weight"), fr.Mask())
    net = fr.as_module(model, fr.init(model, transforms), transforms)
    assert_close(net(X), model(X))

    @torch.no_grad()
    def clear(layer, args):
        if change == "mask":
            layer.weight_mask = torch.zeros(4, 4, dtype=torch.bool)
        else:
            layer.get_parameter("weight").zero_()

    net[8].register_forward_pre_hook(clear)
    assert_close(net(X), model[8].bias.expand(2, 4))
