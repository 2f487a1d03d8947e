"""Hooks, and every reference that leads back to the original tree."""

import collections
import copy
import functools
import types
import weakref

import pytest
import torch
from torch import nn
from torch.func import grad
from torch.fx.immutable_collections import immutable_list
from torch.testing import assert_close

import functional_reparam as fr
from tests.oracle import Pruned, mlp, score, snapshot

X = torch.linspace(-1, 1, 8).view(2, 4)


class Indirect(nn.Module):
    """Reaches its layer only through what `make` returns."""

    def __init__(self, make, use=lambda route, x: route(x)):
        super().__init__()
        self.layer = nn.Linear(4, 4)
        self.route, self.use = make(self), use

    def scaled(self, x, scale=2):
        return self.layer(x) * scale

    def forward(self, x):
        return self.use(self.route, x)


class Helper:
    def __init__(self, owner):
        self.owner, self.myself = owner, self.__call__

    def __call__(self, x):
        return self.owner.layer(x)


class Slotted:
    __slots__ = ("layer",)

    def __init__(self, owner):
        self.layer = owner.layer


def recursive(owner):
    def descend(x, depth=1):
        return descend(x, depth - 1) if depth else owner.layer(x)

    return descend


def through_a_global(owner):
    return eval("lambda x: model.layer(x)", {"model": owner})


Pair = collections.namedtuple("Pair", "layer scale")
TRACEABLE = {
    "bound method": (lambda m: m.scaled,),
    "partial": (lambda m: functools.partial(m.scaled, scale=3),),
    "partial of a weight": (
        lambda m: functools.partial(nn.functional.linear, weight=m.layer.weight),
    ),
    "list of layers": (lambda m: [m.layer], lambda route, x: route[0](x)),
    "list of parameters": (lambda m: list(m.parameters()), lambda r, x: x @ r[0] + r[1]),
    "beside a queue": (lambda m: vars(m).update(queue=collections.deque([1])) or m.scaled,),
    "nested": (lambda m: {"a": [({"b": m.layer},)]}, lambda r, x: r["a"][0][0]["b"](x)),
}
ROUTES = TRACEABLE | {
    "closure": (lambda m: lambda x: m.layer(x),),
    "recursive closure": (recursive,),
    "default argument": (lambda m: lambda x, layer=m.layer: layer(x),),
    "global": (through_a_global,),
    "helper": (Helper,),
    "helper's method": (lambda m: Helper(m).myself,),
    "namespace": (lambda m: types.SimpleNamespace(layer=m.layer), lambda r, x: r.layer(x)),
    "a weight's method": (lambda m: m.layer.weight.matmul, lambda route, x: route(x.T)),
    "slots": (Slotted, lambda route, x: route.layer(x)),
    "named tuple": (lambda m: Pair(m.layer, 2), lambda r, x: r.layer(x) * r.scale),
    "weak reference": (weakref.ref, lambda route, x: route().layer(x)),
    "weak method": (lambda m: weakref.WeakMethod(m.scaled), lambda route, x: route()(x)),
    "weak proxy": (lambda m: [weakref.proxy(m)], lambda route, x: route[0].layer(x)),
    "unregistered module": (lambda m: [nn.Sequential(m.layer)], lambda r, x: r[0](x)),
}


@pytest.mark.parametrize("route", ROUTES)
def test_references_reach_the_derived_weights(route):
    case = Pruned(lambda: Indirect(*ROUTES[route]))
    case.check(X)
    arguments = (case.module, (case.params, case.buffers), case.transforms)
    assert_close(fr.materialize(*arguments)(X), case.plain(X))
    assert_close(fr.reparametrize(fr.skeleton(case.module), *arguments[1:])(X), case.plain(X))
    assert_close(copy.deepcopy(case.net())(X), case.plain(X))


@pytest.mark.parametrize("route", TRACEABLE)
def test_references_under_compile(route):
    case = Pruned(lambda: Indirect(*ROUTES[route]))
    case.check(X, net=torch.compile(case.net(), fullgraph=True, backend="eager"))


@pytest.mark.parametrize("route", ["closure", "helper", "global"])
def test_what_compile_cannot_redirect_is_refused_or_runs_outside_the_graph(route):
    case = Pruned(lambda: Indirect(*ROUTES[route]))
    with pytest.raises(Exception, match="'route' refers back"):
        torch.compile(case.net(), fullgraph=True, backend="eager")(X)
    if route == "closure":
        case.check(X, net=torch.compile(case.net(), backend="eager"))


def patched(style):
    model = mlp()
    old = model[0].forward
    model[0].forward = {
        "method": types.MethodType(lambda self, x: 2 * old(x) + self.bias, model[0]),
        "partial": functools.update_wrapper(functools.partial(nn.Linear.forward, model[0]), old),
        "closure": lambda x: old(x).relu(),
    }[style]
    return model


@pytest.mark.parametrize("style", ["method", "partial", "closure"])
def test_a_replaced_forward(style):
    Pruned(lambda: patched(style)).check(X)


def test_a_class_that_closes_over_a_layer():
    def build():
        layer = nn.Linear(4, 4)

        class Closed(nn.Sequential):
            def forward(self, x):
                return layer(super().forward(x))

        return Closed(layer)

    Pruned(build).check(X)


@pytest.mark.parametrize("style", ["root", "child", "in place"])
def test_compiled_modules(style):
    def build():
        model = mlp()
        if style == "in place":
            model.compile(backend="eager")
        elif style == "child":
            model[0] = torch.compile(model[0], backend="eager")
        return torch.compile(model, backend="eager") if style == "root" else model

    case = Pruned(build)
    case.check(X)
    expected = case.plain_gradients(score(case.plain(X)))
    assert_close(grad(lambda p: score(case.net(p)(X)))(case.params), expected)
    folded = fr.materialize(case.module, (case.params, case.buffers), case.transforms)
    assert_close(folded(X), case.plain(X))


def test_hooks_run_and_see_derived_weights():
    def build():
        model = mlp()
        model[0].register_forward_pre_hook(
            lambda m, a, k: ((a[0] * m.weight[0],), k), with_kwargs=True
        )
        model[2].register_forward_hook(lambda m, args, out: out + model[0].weight.sum())
        model[2].register_full_backward_hook(lambda m, inputs, outputs: (2 * inputs[0],))
        return model

    Pruned(build).check(X)


class Recorder:
    """Holds the model and collects on itself, as Grad-CAM helpers do."""

    def __init__(self, model):
        self.model, self.layers = model, [model[0]]
        model[2].register_forward_hook(self.on_forward)
        model[2].register_full_backward_hook(self.on_backward)

    def on_forward(self, layer, args, output):
        self.output, self.weight = output, self.model[0].weight
        self.layers.append(layer)

    def on_backward(self, layer, inputs, outputs):
        self.gradient = outputs[0]


def test_collectors_stay_the_users_own():
    case, seen = Pruned(mlp), collections.defaultdict(list)
    names = {layer: name for name, layer in case.module.named_modules()}
    case.module[0].register_forward_hook(lambda m, args, out: seen[names[m]].append(out))
    recorder = Recorder(case.module)
    case.net()(X).sum().backward()
    assert_close(dict(seen), {"0": [case.plain[0](X)]})
    assert_close((recorder.output, recorder.weight), (case.plain(X), case.plain[0].weight.data))
    assert recorder.gradient.shape == (2, 3)
    assert (recorder.model, recorder.layers) == (case.module, [case.module[0], case.module[2]])


class Stop(Exception):
    pass


class Catcher:
    """Holds the model, and collects from a hook on a tensor or just before it stops the forward."""

    def __init__(self, model, stops):
        self.model, self.stops, self.gone = model, stops, None
        model[0].register_forward_hook(self.on_forward)

    def on_forward(self, layer, args, output):
        self.output = output.detach()
        del self.gone
        if self.stops:
            raise Stop
        output.register_hook(lambda gradient: setattr(self, "gradient", gradient))


def test_a_collector_gets_what_is_stored_in_backward():
    case = Pruned(mlp)
    ours, plain = Catcher(case.module, False), Catcher(case.plain, False)
    case.net()(X).sum().backward()
    case.plain(X).sum().backward()
    assert_close(ours.gradient, plain.gradient)
    assert (type(ours), vars(ours).keys(), ours.model) == (Catcher, vars(plain).keys(), case.module)


def test_a_collector_gets_what_is_stored_before_an_exception():
    case = Pruned(mlp)
    catcher = Catcher(case.module, True)
    with pytest.raises(Stop):
        case.net()(X)
    assert_close(catcher.output, case.plain[0](X))


def test_globals_cells_and_slots_that_a_hook_assigns():
    class Last:
        __slots__ = ("layer", "output")

    case, last = Pruned(mlp), Last()
    scope, latest = {"model": case.module, "untouched": 0}, case.module[0]
    exec("def hook(m, args, out):\n global kept\n kept = out + model[0].weight.sum()", scope)
    last.layer = latest

    def hook(layer, args, output):
        nonlocal latest
        latest, last.output = layer, output

    case.module[2].register_forward_hook(scope["hook"])
    case.module[2].register_forward_hook(hook)
    case.net()(X)
    assert_close(scope["kept"], case.plain(X) + case.plain[0].weight.sum())
    assert_close(last.output, case.plain(X))
    assert (scope["model"], latest, last.layer) == (case.module, case.module[2], case.module[0])


class Busy(nn.Module):
    """Changes its own containers and hooks as it runs."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)
        self.calls = 0
        self.features = self.layer.features = features = []
        self.once = self.layer.register_forward_hook(lambda m, args, out: features.append(out))

    def forward(self, x):
        self.calls += 1
        self.layer.register_forward_hook(lambda m, args, out: 2 * out)
        output = self.layer(x)
        self.once.remove()
        return output + self.features[-1] + self.layer.features[-1]


def test_what_a_forward_stores_on_the_module_is_per_call():
    case = Pruned(Busy)
    case.check(X, net=case.net(discard=["calls", "features"]))


def test_attributes_that_cannot_be_changed_or_followed_are_shared():
    model = Indirect(lambda m: m.scaled)
    model.frozen, model.gone = immutable_list([object()]), [weakref.proxy(set())]
    assert_close(fr.reparametrize(model, fr.init(model, {}), {})(X), model(X))


def test_a_wrapper_that_cannot_be_rebuilt_is_refused():
    model = Indirect(lambda m: functools.cache(m.scaled))
    with pytest.raises(TypeError, match="cannot be redirected"):
        fr.reparametrize(model, fr.init(model, {}), {})(X)


def test_a_stock_layer_that_borrows_a_weight():
    def build(borrow=lambda weight: weight):
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        del model[1].weight
        vars(model[1])["weight"] = borrow(model[0].weight)
        return model

    Pruned(build).check(X)
    with pytest.raises(ValueError, match="view of"):
        Pruned(lambda: build(torch.t)).net()(X)


def test_a_named_attribute_of_a_stock_layer_is_seated_on_a_copy():
    model, transforms = mlp(), {"1.table": torch.neg}
    model[1].table = torch.ones(2)
    before = snapshot(model)
    fr.reparametrize(model, fr.init(model, transforms), transforms)(X)
    assert snapshot(model) == before


def test_a_view_of_a_parameter_is_refused():
    model = Indirect(lambda m: m.layer.weight.T, lambda route, x: x @ route)
    with pytest.raises(ValueError, match=r"view of 'layer\.weight'.*inside forward"):
        fr.reparametrize(model, fr.init(model, {}), {})(X)


@pytest.mark.parametrize("under_grad", [False, True])
def test_a_reference_that_escapes_is_noticed(under_grad):
    class Registry:
        pass

    model = Indirect(lambda m: None, lambda route, x: Registry.layer(x))
    Registry.layer = model.layer
    params, _ = fr.init(model, {})
    before = snapshot(model)

    def loss(params):
        return score(fr.reparametrize(model, params, {})(X))

    with pytest.raises(RuntimeError, match=r"module's own 'layer\.(weight|bias)'"):
        (grad(loss) if under_grad else loss)(params)
    assert snapshot(model) == before


def test_inputs_and_originals_may_come_from_the_module():
    model = Indirect(lambda m: m.scaled)
    inner = {name: 2 * value for name, value in model.named_parameters()}
    x = model(X)
    assert_close(fr.reparametrize(model, inner, {})(x), 2 * model(x))
