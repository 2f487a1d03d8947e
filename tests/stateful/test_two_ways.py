"""The callable beside `as_module`: what is the same, and each difference that the manual lists."""

import copy

import pytest
import torch
from torch import nn
from torch.func import functional_call, grad, vmap
from torch.testing import assert_close

import functional_reparam as fr
from tests.stateful.models import Blocks, Tied, flat, matrices, start

X = torch.linspace(-1, 1, 12).view(2, 6)


def both(module, transforms, originals=None):
    originals = originals or fr.init(module, transforms)
    net = fr.as_module(module, fr.clone(originals), transforms)
    return fr.reparametrize(module, originals, transforms, return_updates=True), net


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    "chain",
    [
        (fr.Mask(), fr.WeightNorm()),
        fr.SpectralNorm(),
        (fr.Quantize(4), fr.LoRA(2), fr.IA3()),
        (fr.SpectralNorm(), fr.DoRA(2)),
        nn.utils.parametrizations._WeightNorm(0),
    ],
    ids=repr,
)
@pytest.mark.parametrize("make", [Blocks, Tied])
def test_outputs_gradients_and_state_agree(make, chain, training):
    module, x = make().train(training), X if make is Blocks else torch.tensor([[1, 2, 6]])
    (params, buffers), transforms = start(module, chain)
    call, net = both(module, transforms, (params, buffers))
    for _ in range(2):
        (output, updates), other = call(x), net(x)
        (output.sin().sum() + other.sin().sum()).backward()
        buffers |= updates
        assert_close(output, other)
    assert_close(flat(net.originals()), params | buffers)
    assert_close(
        {k: v.grad for k, v in net.originals()[0].items()}, {k: v.grad for k, v in params.items()}
    )


def test_both_run_a_gru_under_vmap():
    module, x = nn.GRU(6, 3), torch.stack([X, 2 * X])
    call, net = both(module, {"weight_hh_l0": fr.WeightNorm()})
    expected = torch.stack([module(each)[0] for each in x])
    assert_close([vmap(call)(x)[0][0], vmap(net)(x)[0]], [expected, expected])


def test_the_callable_draws_first_and_as_module_as_it_reads():
    module = nn.Sequential(nn.Dropout(0.5), nn.Linear(6, 6, bias=False))
    call, net = both(module, {"1.weight": fr.Dropout(0.5)})

    def weight():
        return module[1].weight * 2 * (torch.rand(6, 6) >= 0.5)

    for run, by_hand in [
        (lambda: call(X)[0], lambda: (weight() @ module[0](X).T).T),
        (lambda: net(X), lambda: module[0](X) @ weight().T),
    ]:
        torch.manual_seed(1)
        found = run()
        torch.manual_seed(1)
        assert_close(found, by_hand())


def test_a_root_hook_sees_the_calls_draw_only_in_the_callable():
    module, seen = nn.Linear(6, 6), []
    module.register_forward_hook(lambda layer, args, output: seen.append(layer.weight))
    call, net = both(module, {"weight": fr.Dropout(0.5)})
    assert_close(call(X)[0], X @ seen[0].T + module.bias)
    net(X)
    assert_close(seen[1], module.weight)


class Recorder:
    def __init__(self):
        self.outputs = []

    def __call__(self, layer, args, output):
        self.outputs.append(output.detach())


def test_as_module_has_its_own_copy_of_a_recorder():
    module, recorder = Blocks(), Recorder()
    module.head.register_forward_hook(recorder)
    call, net = both(module, dict.fromkeys(matrices(module), fr.Mask()))
    net(X)
    assert recorder.outputs == []
    net.head.register_forward_hook(recorder)
    assert_close([call(X)[0], net(X)], recorder.outputs)


def test_max_norm_is_stored_only_by_as_module():
    module, ids = nn.Embedding(3, 6, max_norm=0.1), torch.tensor([1])
    call, net = both(module, {})
    plain = copy.deepcopy(module)
    output, updates = call(ids)
    assert_close([output, net(ids)], [plain(ids)] * 2)
    assert_close([updates["weight"], net.weight], [plain.weight] * 2)
    assert_close(call.originals[0]["weight"], module.weight)


@pytest.mark.parametrize("table", [(), fr.Mask()], ids=repr)
def test_a_head_from_a_renormalised_table_has_its_value_from_before(table):
    module = nn.Sequential(nn.Embedding(3, 3, max_norm=0.1), nn.Linear(3, 3, bias=False))
    call, net = both(
        module, {"1.weight": fr.From("0.weight")} | ({"0.weight": table} if table else {})
    )
    ids, weight = torch.tensor([1]), module[0].weight
    assert_close([call(ids)[0], net(ids)], [weight.renorm(2, 0, 0.1)[ids] @ weight.T] * 2)


def test_only_the_callable_advances_state_under_grad():
    call, net = both(nn.Linear(6, 6), {"weight": fr.SpectralNorm()})
    assert grad(lambda x: call(x)[0].sum())(X).any()
    with pytest.raises(RuntimeError, match="mutate a captured Tensor"):
        grad(lambda params: functional_call(net, params, X).sum())(net.originals()[0])


def test_only_torchs_bookkeeping_reads_the_stored_tensor():
    module, transforms = nn.Sequential(nn.Linear(6, 6)), {"0.weight": torch.tril}
    _, net = both(module, transforms)
    assert_close(nn.Sequential(net).get_parameter("0.0.weight"), module[0].weight)
    assert_close(
        torch.fx.Interpreter(net, graph=torch.fx.Graph()).fetch_attr("0.weight"),
        module[0].weight.tril(),
    )
    assert_close(torch.export.export(net, (X,)).module()(X), net(X))
