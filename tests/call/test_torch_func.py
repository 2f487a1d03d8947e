"""The call under torch.func, torch.compile and torch.export."""

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.func import grad, hessian, jacfwd, jacrev, vmap
from torch.testing import assert_close

import functional_reparam as fr
from tests.call.helpers import (
    STATEFUL,
    WAYS_OUT,
    Custom,
    after_convolution,
    encoder,
    renormed,
    shared,
    state_of,
)
from tests.oracle import Pruned, mlp, score, snapshot


def by_hand(params, buffers, x):
    hidden = torch.tanh(x @ (params["0.weight"] * buffers["0.weight_mask"]).T + params["0.bias"])
    return hidden @ (params["2.weight"] * buffers["2.weight_mask"]).T + params["2.bias"]


@pytest.mark.parametrize("transform", [grad, jacrev, jacfwd, hessian])
def test_derivatives(transform):
    case, x = Pruned(lambda: mlp().double()), torch.randn(2, 4).double()
    found = transform(lambda p: score(case.net(p)(x)))(case.params)
    assert_close(found, transform(lambda p: score(by_hand(p, case.buffers, x)))(case.params))


def test_nested_vmap_over_params_masks_and_inputs():
    case, xs = Pruned(mlp), torch.randn(5, 4)
    params = {key: torch.randn(2, *value.shape) for key, value in case.params.items()}
    masks = {key: torch.rand(3, *value.shape) < 0.5 for key, value in case.buffers.items()}

    def nested(call):
        return vmap(vmap(vmap(call, (None, None, 0)), (None, 0, None)), (0, None, None))

    found = nested(lambda p, b, x: case.net(p, b)(x))(params, masks, xs)
    assert_close(found, nested(by_hand)(params, masks, xs))


@pytest.mark.parametrize("generator", [None, torch.Generator()])
@pytest.mark.parametrize("randomness", ["same", "different"])
def test_randomness(randomness, generator):
    layer, transforms = nn.Linear(16, 16), {"weight": fr.Dropout(0.5)}
    net = fr.reparametrize(layer, fr.init(layer, transforms), transforms, generator=generator)
    one, two = vmap(net, randomness=randomness)(torch.ones(2, 16))
    assert torch.equal(one, two) == (randomness == "same")


def test_attention_to_second_order_with_batched_masks():
    case = Pruned(lambda: encoder().double().eval())
    x, direction = torch.randn(2, 1, 3, 8).double()
    paddings = torch.tensor([[[False, False, True]], [[False, True, True]]])

    def loss(x, padding, net=None):
        return score((net or case.net())(x, src_key_padding_mask=padding))

    def plain_gradient(x, padding):
        return torch.autograd.grad(loss(x.requires_grad_(), padding, case.plain), x)[0]

    found = vmap(hessian(loss), (None, 0))(x, paddings)
    for matrix, padding in zip(found, paddings, strict=True):
        up, down = (plain_gradient(x + h * direction, padding) for h in (1e-6, -1e-6))
        assert_close(
            torch.tensordot(matrix, direction, 3), (up - down) / 2e-6, atol=1e-6, rtol=1e-5
        )


@pytest.mark.parametrize(
    ("build", "x"),
    [
        (mlp, torch.ones(2, 4)),
        (shared, torch.ones(2, 4)),
        (renormed, torch.tensor([1, 2])),
        (lambda: encoder().double(), torch.arange(24).double().sin().view(1, 3, 8)),
    ],
)
def test_compile_the_callable(build, x):
    case = Pruned(build)
    before, net = fr.clone(case.params), case.net(discard="0.weight" if build is renormed else ())
    case.check(x, net=torch.compile(net, fullgraph=True, backend="aot_eager"))
    assert_close(case.params, before, atol=0, rtol=0)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_new_masks_and_weights_do_not_recompile(backend):
    case, xs = Pruned(mlp), torch.randn(5, 4)
    counter = CompileCounterWithBackend(backend)

    def per_sample(call):
        return vmap(grad(lambda p, b, x: score(call(p, b, x))), (None, None, 0))

    def call(params, buffers, x):
        return fr.reparametrize(case.module, (params, buffers), case.transforms)(x)

    net = torch.compile(case.net(), fullgraph=True, backend=counter)
    gradients = torch.compile(per_sample(call), fullgraph=True, backend=counter)
    for _ in range(3):
        case.params |= fr.apply(torch.randn_like, case.params)
        case.buffers |= {key: torch.rand(v.shape) < 0.5 for key, v in case.buffers.items()}
        arguments = (case.params, case.buffers, xs)
        assert_close(net(xs), by_hand(*arguments))
        assert_close(gradients(*arguments), per_sample(by_hand)(*arguments))
    assert counter.frame_count == 2


def test_a_compiled_callable_follows_the_modules_mode():
    layer, transforms = nn.Linear(4, 4, bias=False), {"weight": fr.Dropout(1.0)}
    net = fr.reparametrize(layer, fr.init(layer, transforms), transforms)
    compiled = torch.compile(net, fullgraph=True, backend="eager")
    assert not compiled(torch.ones(4)).any()
    layer.eval()
    assert_close(compiled(torch.ones(4)), layer(torch.ones(4)))


def test_a_graph_break_inside_the_module():
    class Breaking(nn.Sequential):
        def forward(self, x):
            x = self[0](x)
            torch._dynamo.graph_break()
            return self[1](x)

    case = Pruned(lambda: Breaking(nn.Linear(4, 4), nn.Linear(4, 4)))
    net = torch.compile(case.net(), backend="aot_eager")
    for _ in range(3):
        case.check(torch.randn(2, 4), net=net)


def test_a_compiled_call_after_one_that_was_refused():
    case, x = Pruned(lambda: nn.Linear(4, 4)), torch.randn(2, 4)
    hollow = case.net(*fr.to((case.params, case.buffers), "meta"))
    with pytest.raises(ValueError, match="input is real"):
        torch.compile(hollow, backend="eager")(x)
    case.check(x, net=torch.compile(case.net(), backend="eager"))


@pytest.mark.parametrize("kind", ["batch", "instance", "functional", "rebound"])
def test_state_under_compile(kind):
    case, x = after_convolution(STATEFUL[kind]), torch.randn(5, 2, 6)
    before = fr.clone(case.buffers)
    net = torch.compile(case.net(return_updates=True), fullgraph=True, backend="aot_eager")
    output, updates = net(x)
    assert_close(output, case.plain(x))
    assert_close({key: (before | updates)[key] for key in state_of(case)}, state_of(case))
    with pytest.raises(Exception, match=WAYS_OUT):
        torch.compile(case.net(), fullgraph=True, backend="aot_eager")(x)
    assert_close(case.buffers, before, atol=0, rtol=0)


@pytest.mark.parametrize("kind", ["batch", "functional", "rebound", "none"])
def test_dropping_state_raises_in_a_compiled_ensemble(kind):
    case = after_convolution(STATEFUL.get(kind, lambda: Custom(lambda m, x: None)))
    stacked = fr.apply(lambda t: torch.stack([t, t]), (case.params, case.buffers))
    gradients = vmap(grad(lambda p, b: score(case.net(p, b)(torch.ones(5, 2, 6)))))
    compiled = torch.compile(gradients, fullgraph=True, backend="aot_eager")
    if kind == "none":
        assert_close(compiled(*stacked), gradients(*stacked))
    else:
        with pytest.raises(Exception, match=WAYS_OUT):
            compiled(*stacked)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    "build", [mlp, shared, lambda: nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).eval()]
)
def test_export(build, strict):
    case, x = Pruned(build), torch.randn(2, 4)
    before = snapshot(case.module)

    class Program(nn.Module):
        def forward(self, params, buffers, x):
            return fr.reparametrize(case.module, (params, buffers), case.transforms)(x)

    blank = fr.apply(torch.ones_like, (case.params, case.buffers))
    exported = torch.export.export(Program(), (*blank, x), strict=strict).module()
    assert_close(exported(case.params, case.buffers, x), case.plain(x))
    assert snapshot(case.module) == before
