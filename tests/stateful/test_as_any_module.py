"""A result of `as_module` under what code does to any module: writes, subclasses and tracing."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import functional_reparam as fr
from tests.oracle import Pruned

X = torch.linspace(-1, 2, 12).view(3, 4)


def built(model, transforms, **options):
    return fr.as_module(model, fr.init(model, transforms, **options), transforms)


def into_rows(layer):
    with torch.no_grad():
        first, second = layer.weight.chunk(2)
        first.fill_(1)
        second.T[0] = 3


WRITES = {
    "reset_parameters": nn.Linear.reset_parameters,
    "nn.init": lambda layer: nn.init.trunc_normal_(layer.weight),
    "orthogonal": lambda layer: nn.init.orthogonal_(layer.weight),
    "through data": lambda layer: layer.weight.data.normal_().mul_(2),
    "assigned data": lambda layer: setattr(layer.weight, "data", torch.rand(4, 4)),
    "views": into_rows,
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("chain", [fr.WeightNorm(), fr.LoRA(2), (fr.Mask(), fr.LoRA(2))], ids=repr)
def test_a_write_takes_effect(chain, write):
    model = nn.Linear(4, 4).requires_grad_(False)
    plain, before = copy.deepcopy(model), model.weight.clone()
    net = built(model, {"weight": chain}, copy=False)
    net.load_originals({"bias": model.bias})
    for layer in (net, plain):
        torch.manual_seed(1)
        WRITES[write](layer)
    assert_close((net(X), net.weight), (plain(X), plain.weight))
    assert torch.equal(model.weight, before)


def test_a_write_leaves_pruned_entries_pruned():
    case = Pruned(lambda: nn.Linear(4, 4))
    net = fr.as_module(case.module, (case.params, case.buffers), case.transforms)
    nn.init.ones_(net.weight)
    assert_close(net.weight, case.mask("weight").float())


def test_a_write_in_a_method_of_a_stateful_model_takes_effect():
    class Model(nn.Sequential):
        def clear(self):
            nn.init.zeros_(self[0].weight)

    transforms = {"0.weight": fr.Mask(), "1.weight": fr.SpectralNorm()}
    net = built(Model(nn.Linear(4, 4), nn.Linear(4, 4)), transforms)
    net.clear()
    assert not net[0].weight.any()


def test_a_write_that_cannot_take_effect_raises():
    net = built(nn.Linear(4, 4), {"weight": fr.Orthogonal()})
    before = copy.deepcopy(net.state_dict())
    with pytest.raises(RuntimeError, match=r"'weight', but .* cannot give"):
        nn.init.ones_(net.weight)
    assert_close(net.state_dict(), before)
    old = net.weight.detach()
    net.weight.data.copy_(torch.eye(4))
    with pytest.raises(RuntimeError, match="out of date"):
        old.neg_()


def test_a_read_weight_is_an_ordinary_tensor_to_its_reader():
    net = built(nn.Linear(4, 4), {"weight": fr.WeightNorm()})
    before = net.weight.clone()
    for own in (net.weight * 1, copy.deepcopy(net.weight.detach()), nn.Parameter(net.weight.data)):
        own.data.zero_() if type(own) is torch.Tensor else nn.init.zeros_(own)
    assert_close(net.weight, before)
    assert repr(net.weight).startswith("tensor(")


def test_two_modules_never_share_their_originals():
    model, transforms = nn.Linear(4, 4), {"weight": fr.Mask()}
    originals = fr.init(model, transforms)
    first, second = (fr.as_module(model, originals, transforms) for _ in range(2))
    third = fr.as_module(model, first.originals(), transforms)
    first.load_originals(fr.apply(torch.zeros_like, first.originals()))
    assert_close([first(X), second(X), third(X)], [torch.zeros(3, 4), model(X), model(X)])


def test_an_optimizer_that_the_module_holds_trains_the_originals():
    model = nn.Linear(4, 4)
    model.optimizer = torch.optim.SGD(model.parameters(), 0.1)
    net = built(model, {"weight": fr.WeightNorm()})
    (group,) = net.optimizer.param_groups
    assert set(group["params"]) == set(net.parameters()) and len(group["params"]) == 3
    assert model.optimizer.param_groups[0]["params"][0] is model.weight


def test_a_class_whose_subclasses_need_a_keyword():
    class Registered(nn.Linear):
        def __init_subclass__(cls, name):
            cls.name = name

    class Dense(Registered, name="dense"):
        pass

    case = Pruned(lambda: Dense(4, 4))
    net = fr.as_module(case.module, (case.params, case.buffers), case.transforms)
    assert net.name == "dense"
    assert_close(net(X), case.plain(X))


def test_a_graph_module_compiles_its_own_code_anew():
    case = Pruned(lambda: torch.fx.symbolic_trace(nn.Sequential(nn.Linear(4, 4))))
    before = case.module(X)
    net = fr.as_module(case.module, (case.params, case.buffers), case.transforms)
    assert_close(net(X), case.plain(X))
    graph = copy.deepcopy(net.graph)
    output = list(graph.nodes)[-1]
    with graph.inserting_before(output):
        output.args = (graph.call_function(torch.neg, output.args),)
    net.graph = graph
    assert_close((net(X), case.module(X)), (-case.plain(X), before))


def test_a_trace_derives_the_weights_when_it_runs():
    class Reads(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.layer = nn.Parameter(torch.eye(4)), nn.Linear(4, 4)

        def forward(self, x):
            return self.layer(x @ self.weight) @ self.layer.weight

    net = built(Reads(), dict.fromkeys(["weight", "layer.weight"], fr.WeightNorm()))
    traced = torch.fx.symbolic_trace(net)
    assert set(traced.parameters()) == set(net.parameters())
    net.load_originals(fr.apply(torch.randn_like, net.originals()))
    assert_close(traced(X), net(X))
    with pytest.raises(RuntimeError, match=r"torch\.fx cannot trace a read of 'weight'"):
        torch.fx.symbolic_trace(built(Reads(), {"weight": fr.SpectralNorm()}))


def test_an_original_that_is_swapped_for_a_plain_attribute():
    net = built(nn.Linear(4, 4, bias=False), {"weight": fr.Mask()})
    expected = 2 * net(X)
    vars(net)["weight"] = 2 * net._parameters.pop("weight")
    assert_close(net(X), expected)
