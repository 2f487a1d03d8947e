"""The remembered plan and stacked derivation give the plain path's results."""

import gc
import weakref

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.func import grad, vmap
from torch.nn.utils import prune
from torch.testing import assert_close

import functional_reparam as fr
from tests.oracle import Pruned, mlp, score, snapshot

X = torch.linspace(-1, 1, 8, dtype=torch.float64).view(2, 4)


def deep():
    return nn.Sequential(
        *[layer for _ in range(9) for layer in (nn.Linear(4, 4), nn.Tanh())]
    ).double()


def stacks_in(call):
    with torch.profiler.profile() as profile:
        call()
    return sum(event.name in ("aten::unbind", "aten::_foreach_mul") for event in profile.events())


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    "chain",
    [
        fr.Mask(),
        (fr.Mask(), fr.WeightNorm()),
        fr.WeightNorm(None),
        fr.SpectralNorm(),
        fr.Orthogonal(map="cayley"),
    ],
    ids=repr,
)
def test_a_stack_equals_its_members_to_second_order(chain, training):
    model = deep().train(training)
    transforms = dict.fromkeys(fr.select(model, "*.weight"), chain)
    params, buffers = fr.init(model, transforms)
    params = fr.apply(lambda t: t + 0.3 * torch.randn_like(t), params)
    buffers |= {k: torch.rand(v.shape) < 0.8 for k, v in buffers.items() if v.dtype == torch.bool}

    def call(lazy):  # Lazy weights are not stacked.
        return fr.reparametrize(
            model, (params, buffers), transforms, lazy=lazy, return_updates=True
        )(X)

    def derivatives(lazy):
        output, updates = call(lazy)
        once = torch.autograd.grad(score(output), list(params.values()), retain_graph=True)
        first = torch.autograd.grad(score(output), list(params.values()), create_graph=True)
        return output, updates, once, torch.autograd.grad(score(first), list(params.values()))

    assert stacks_in(lambda: call(False)) > stacks_in(lambda: call(True))
    assert_close(derivatives(False), derivatives(True))


@pytest.mark.parametrize("frozen", ["0.weight", "2.weight"])
def test_unlike_members_are_not_stacked(frozen):
    case = Pruned(deep)
    case.params[frozen].requires_grad_(False)
    case.plain.get_parameter(frozen).requires_grad_(False)
    case.check(X)


def test_members_of_a_stack_have_backward_passes_of_their_own():
    class Apart(nn.Sequential):
        def forward(self, x):
            return self[0](x), self[2](x)

    case = Pruned(lambda: Apart(*deep()))
    assert stacks_in(lambda: case.net()(X))
    for output in case.net()(X):
        score(output).backward()
    expected = case.plain_gradients(score(case.plain(X)))
    for name in ("0.weight", "2.weight"):
        assert_close(case.params[name].grad, expected[name])


def test_a_plan_is_made_once():
    class Counts(fr.Transform):
        asked = []  # noqa: RUF012

        def fields(self, ctx):
            self.asked.append(ctx.name)
            return {}

        def forward(self, x, own, ctx):
            return x

    model, transforms = mlp(), {"0.weight": Counts()}
    for _ in range(3):
        fr.reparametrize(model, dict(model.named_parameters()), transforms)(X.float())
    assert Counts.asked == ["0.weight"]


def test_a_remembered_plan_notices_a_changed_hyperparameter():
    class Scale(fr.Transform):
        stackable = True

        def __init__(self):
            self.factor = 1.0

        def forward(self, x, own, ctx):
            return x * self.factor

    model = deep()
    transforms = {name: Scale() for name in fr.select(model, "*.weight")}
    net = fr.reparametrize(model, fr.init(model, transforms), transforms)
    net(X)
    transforms["6.weight"].factor = 3.0
    model[6].weight.data *= 3
    assert_close(net(X), model(X))


def test_members_in_different_modes_are_not_stacked():
    model = deep()
    model[0].eval()
    transforms = dict.fromkeys(fr.select(model, "*.weight"), fr.SpectralNorm())
    _, updates = fr.reparametrize(
        model, fr.init(model, transforms), transforms, return_updates=True
    )(X)
    assert ("0.weight_u" in updates, "2.weight_u" in updates) == (False, True)


def test_a_layer_that_does_not_run_gets_no_gradient():
    class Short(nn.Sequential):
        def forward(self, x):
            return self[0](x)

    case = Pruned(lambda: Short(*deep()))
    case.check(X)
    assert case.params["2.weight"].grad is None


def test_a_global_hook_sees_only_the_replica():
    case = Pruned(mlp)
    before = snapshot(case.module)
    with nn.modules.module.register_module_forward_hook(lambda m, args, out: setattr(m, "seen", 1)):
        case.net()(X.float())
    assert snapshot(case.module) == before


def untie(model):
    model[2].weight = nn.Parameter(model[2].weight.detach().clone())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (untie, r"missing '2\.weight'"),
        (lambda m: m.append(nn.Linear(4, 4)), r"missing '3\.weight'"),
        (lambda m: setattr(m[0], "bias", None), r"has '0\.bias'"),
        (lambda m: m[1].register_buffer("late", torch.ones(1)), r"missing '1\.late'"),
        (lambda m: prune.identity(m[0], "weight"), "already manages"),
    ],
)
def test_a_remembered_plan_notices_surgery(change, message):
    def tied():
        model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)).double()
        model[2].weight = model[0].weight
        return model

    case = Pruned(tied)
    case.check(X)
    change(case.module)
    with pytest.raises(ValueError, match=message):
        case.net()(X)


def test_a_remembered_plan_notices_other_transforms():
    layer, x = nn.Linear(2, 2, bias=False), torch.ones(2)
    params, _ = fr.init(layer, {})
    assert fr.reparametrize(layer, params, {"weight": fr.Dropout(0.0)})(x).any()
    assert not fr.reparametrize(layer, params, {"weight": fr.Dropout(1.0)})(x).any()
    chain = [fr.Dropout(0.0)]
    net = fr.reparametrize(layer, params, {"weight": chain})
    chain.append(fr.Dropout(1.0))
    assert not net(x).any()


def test_a_remembered_plan_keeps_nothing_alive():
    case = Pruned(mlp)
    case.net()(X.float())
    weight, module = weakref.ref(case.module[0].weight), weakref.ref(case.module)
    gc.disable()
    try:
        case.module[0].weight = nn.Parameter(torch.ones(6, 4))
        assert weight() is None
        del case
        assert module() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("link", [fr.Mask(), fr.WeightNorm(), fr.WeightNorm(1)], ids=repr)
def test_a_large_weight_in_every_mode_of_differentiation(link):
    layer, transforms = nn.Linear(256, 256, bias=False).double(), {"weight": link}
    params, buffers = fr.init(layer, transforms)
    params = fr.apply(torch.randn_like, params)
    buffers |= {key: torch.rand(256, 256) < 0.5 for key in buffers}
    leaves, directions = list(params.values()), torch.randn(2, 256, 256).double()

    def by_hand(params):
        weight = params["weight"]
        if buffers:
            return torch.where(buffers["weight_mask"], weight, 0)
        return (
            weight
            * params["weight_magnitude"]
            / weight.norm(dim=0 if link.dim == 1 else 1, keepdim=True)
        )

    def ours(params):
        return fr.derive(layer, (params, buffers), transforms)["weight"]

    def results(derive):
        once = torch.autograd.grad(score(derive(params)), leaves)
        first = torch.autograd.grad(score(derive(params)), leaves, create_graph=True)
        second = torch.autograd.grad(score(first), leaves)
        summed = torch.autograd.grad(derive(params).T.sum(0)[:3].sum(), leaves)
        batched = torch.autograd.grad(derive(params), leaves, directions, is_grads_batched=True)
        weight = derive(params)
        mapped = vmap(lambda v: torch.autograd.grad(weight, leaves, v, retain_graph=True))(
            directions
        )
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(params["weight"], directions[0])
            tangent = forward_ad.unpack_dual(derive(params | {"weight": dual})).tangent
        functional = grad(lambda params: score(derive(params)))(params)
        return derive(params), once, first, second, summed, batched, mapped, tangent, functional

    assert_close(results(ours), results(by_hand))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_large_mask_compiled(backend):
    layer, transforms = nn.Linear(256, 256, bias=False), {"weight": fr.Mask()}
    params, _ = fr.init(layer, transforms)
    masks, x = torch.rand(256, 3, 256) < 0.5, torch.randn(2, 256)

    def ours(weight, mask):
        originals = {"weight": weight, "weight_mask": mask}
        return fr.reparametrize(layer, originals, transforms)(x).square().mean()

    def by_hand(weight, mask):
        return (x @ torch.where(mask, weight, 0).T).square().mean()

    def results(loss, wrap):
        value = wrap(loss)(params["weight"], masks[:, 0].T)
        batched = wrap(vmap(grad(loss), (None, 1)))(params["weight"].detach(), masks)
        return value, torch.autograd.grad(value, params["weight"]), batched

    compiled = results(ours, lambda f: torch.compile(f, fullgraph=True, backend=backend))
    assert_close(compiled, results(by_hand, lambda f: f))


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_large_mask_needs_no_operator_of_ours(strict):
    layer, transforms = nn.Linear(256, 256), {"weight": fr.Mask()}
    net = fr.as_module(layer, fr.init(layer, transforms), transforms)
    graph = torch.export.export(net, (torch.ones(256),), strict=strict).graph
    operators = [node.target for node in graph.nodes if node.op == "call_function"]
    assert {operator.namespace for operator in operators} == {"aten"}
