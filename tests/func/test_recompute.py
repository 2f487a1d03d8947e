"""`remat` and `eager` against the plain function and finite differences."""

import functools
import gc
import weakref
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.autograd.function import once_differentiable
from torch.func import functional_call, grad, hessian, jacfwd, jacrev, jvp
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import functional_reparam as fr
from tests.func.helpers import Cube, a_point, counted, looped, wrong_compositions
from tests.measure.derivatives.compositions import compositions

remat, eager, vmap = fr.func.remat, fr.func.eager, fr.func.vmap
same_jacfwd = functools.partial(jacfwd, randomness="same")
BOTH = pytest.mark.parametrize("wrap", [remat, eager], ids=["remat", "eager"])
pytestmark = pytest.mark.filterwarnings("error:fr.func.vmap ran as a loop")


class Once(Cube):
    backward = staticmethod(once_differentiable(Cube.backward))


class ThroughNumpy(Cube):
    @staticmethod
    def backward(ctx, gradient):
        return torch.from_numpy(Cube.backward(ctx, gradient).detach().numpy())


def layer(params, x, cube=lambda x: x**3):
    """With an output of the parameters alone, an integer one and one that is an input."""
    hidden = F.layer_norm(x @ params["w"], [3]).sin()
    return {"y": cube(hidden), "w": params["w"].cos(), "index": (x > 9).long(), "x": x}


def inner_step(params, x):
    step = grad(lambda params: layer(params, x)["y"].sum())(params)
    return layer({"w": params["w"] - 0.01 * step["w"]}, x)


def scored(f):
    def score(point):
        found = f(point[0], x=point[1][0])
        return (found["y"] @ found["w"] + found["index"] + found["x"]).sin().sum()

    return score


WRAPPED = {
    "remat": (remat(layer), layer),
    "remat of an inner step": (remat(inner_step), inner_step),
    "remat twice": (remat(remat(layer)), layer),
    "eager": (eager(lambda p, x: layer(p, x, Cube.apply)), layer),
    "eager checkpoint": (eager(lambda p, x: checkpoint(layer, p, x, use_reentrant=False)), layer),
    "eager of an inner step": (eager(inner_step), inner_step),
    "eager in remat": (remat(lambda p, x: layer(p, x, eager(Cube.apply))), layer),
}


@pytest.mark.parametrize("name", WRAPPED)
def test_every_nesting_to_second_order(name):
    chosen = compositions()[:: 1 if name in ("remat", "eager") else 5]
    assert wrong_compositions(*map(scored, WRAPPED[name]), a_point(), chosen) == {}


@BOTH
def test_inside_a_vmap_that_splits(wrap):
    def f(w, x):
        return (w * x).sin().sum() if x[0] > 0 else (w * x).exp().sum()

    w, xs = torch.randn(4), torch.randn(4, 4) * 0.1 + torch.tensor([1, -1, 1, -1])[:, None]
    expected = looped(lambda x: hessian(f)(w, x), xs)
    assert_close(vmap(hessian(wrap(f)), (None, 0))(w, xs), expected)
    assert_close(hessian(lambda w: vmap(wrap(f), (None, 0))(w, xs).sum())(w), expected.sum(0))


def noisy(w, x, generator=None):
    """The noise is also the derivative in w."""
    noise = F.dropout(x.expand(3, 3).T, 0.5) + torch.rand(3, 3, generator=generator)
    return (w * noise).sum(), noise


@BOTH
@pytest.mark.parametrize("generator", [None, torch.Generator()])
def test_draws_are_replayed(wrap, generator):
    f, w, x = wrap(noisy), torch.ones(3, 3, requires_grad=True), torch.randn(3, 3)
    value, noise = f(w, x, generator)
    state = torch.get_rng_state()
    assert_close(torch.autograd.grad(value, w)[0], noise)
    assert torch.equal(state, torch.get_rng_state())
    for derivative in (grad, jacrev):
        assert_close(*derivative(f, has_aux=True)(w, x, generator))
    assert_close(*jacfwd(f, has_aux=True, randomness="same")(w, x, generator))


@BOTH
@pytest.mark.parametrize("dims", [(0, 0), (0, None), (None, None)])
@pytest.mark.parametrize("randomness", ["same", "different"])
def test_draws_under_vmap(wrap, randomness, dims):
    w, x = (torch.ones(3, 3, 3) if dim == 0 else torch.ones(3, 3) for dim in dims)

    def mapped(f, randomness=randomness):
        return lambda w: vmap(lambda w, x, _: f(w, x), (*dims, 0), 0, randomness)(w, x, x)

    for derivative in (grad, jacrev):
        found, noise = mapped(derivative(wrap(noisy), has_aux=True))(w)
        assert_close(found, noise)
        assert len(noise.unique(dim=0)) == (1 if randomness == "same" else 3)
    found, noise = jacrev(mapped(wrap(noisy)), has_aux=True)(w)
    assert_close(found.sum(1) if dims[0] == 0 else found, noise)
    with pytest.raises(RuntimeError, match="randomness"):
        mapped(wrap(noisy), "error")(w)


@BOTH
def test_autocast_is_replayed(wrap):
    w, x = torch.randn(8, 8), torch.randn(8, 8)

    def loss(w, wrap):
        with torch.autocast("cpu", torch.bfloat16):
            return wrap(lambda w, x: (x @ w).sin())(w, x).float().sum()

    assert torch.equal(grad(loss)(w, wrap), grad(loss)(w, lambda f: f))


@BOTH
@pytest.mark.parametrize(
    "outer",
    [
        grad,
        lambda f: lambda w: jvp(f, (w,), (w,)),
        lambda f: grad(grad(f)),
        lambda f: vmap(grad(f)),
    ],
)
def test_a_differentiated_tensor_in_the_closure_is_refused(wrap, outer):
    def f(w):
        hidden = [w.sin()]
        return wrap(lambda x: x * hidden[0])(w).sum()

    with pytest.raises(RuntimeError, match="Pass it as an argument"):
        outer(f)(
            torch.ones(2) if outer(f).__name__ == "f" and outer is not grad else torch.ones(())
        )


@BOTH
def test_a_modules_own_parameters_are_refused_and_constants_are_not(wrap):
    module, x = nn.Linear(2, 1), torch.ones(2)
    with pytest.raises(RuntimeError, match="Pass it as an argument"):
        grad(lambda x: wrap(module)(x).sum())(x)

    def f(x):
        constant = torch.arange(2.0)
        return wrap(lambda y: (module(y) * constant).sum())(x)

    module.requires_grad_(False)
    assert_close(vmap(grad(f))(torch.ones(2, 2)), module.weight.expand(2, 2))


@BOTH
def test_a_batched_tensor_in_the_closure_is_refused(wrap):
    def total(w):
        return torch.vmap(lambda x: wrap(lambda w: (w * x).sin())(w))(torch.arange(3.0)).sum()

    with pytest.raises(RuntimeError, match=r"batched.*Pass it as an argument"):
        grad(total)(torch.ones(()))


@BOTH
def test_a_closure_that_has_changed_since_the_call_is_refused(wrap):
    def rebinds(w):
        for x in torch.tensor([1.0, 1.0001]):
            w = wrap(lambda w: w * x)(w)  # noqa: B023
        return w

    with pytest.raises(RuntimeError, match="'x' from its closure"):
        grad(rebinds)(torch.ones(()))
    scales = iter([1.0, 2.0])
    with pytest.raises(RuntimeError, match="another result"):
        grad(wrap(lambda w: w * next(scales)))(torch.ones(()))


@dataclass(slots=True)
class Cache:
    entries: list


@BOTH
def test_tensors_in_any_object_are_arguments_and_results(wrap):
    f = wrap(lambda cache: Cache([cache.entries[0].sin(), "name"]))
    assert_close(grad(lambda w: f(Cache([w])).entries[0])(torch.zeros(())), torch.ones(()))


@BOTH
@pytest.mark.parametrize(
    "write",
    [
        lambda w, state: state["cache"].entries.append(w),
        lambda w, state: state.update(more=1),
        lambda w, state: state["count"].add_(1),
    ],
)
def test_a_write_into_an_argument_is_refused(wrap, write):
    f = wrap(lambda w, state: (write(w, state), w * 2)[1])
    with pytest.raises(RuntimeError, match="changes one of its arguments"):
        grad(lambda w: f(w, {"cache": Cache([]), "count": torch.zeros(())}))(torch.ones(()))


@pytest.mark.parametrize("outer", [grad, lambda f: vmap(grad(f))])
def test_remat_keeps_no_activation(outer):
    made, most = [], []

    def block(x):
        most.append(sum(ref() is not None for ref in made))
        hidden = x.exp()
        made.append(weakref.ref(torch.func.debug_unwrap(hidden).untyped_storage()))
        return hidden.sin()

    def deep(x, wrap):
        for _ in range(8):
            x = wrap(block)(x)
        return x.sum()

    gc.disable()
    try:
        found = outer(lambda x: deep(x, remat))(torch.zeros(2, 2))
    finally:
        gc.enable()
    assert most == [0] * 16
    assert_close(found, outer(lambda x: deep(x, lambda f: f))(torch.zeros(2, 2)))
    assert most[-1] == 7


@BOTH
def test_with_nothing_to_do_the_function_runs_once(wrap):
    f = counted(torch.sin)
    with torch.no_grad():
        assert_close(wrap(f)(torch.ones(2)), torch.ones(2).sin())
    assert f.calls == 1
    with pytest.raises(TypeError, match="takes a function"):
        wrap(torch.ones(2))


def test_eager_carries_writes_to_data():
    def binary(w, x):
        w.data.clamp_(-0.5, 0.5)
        hidden = x * w
        hidden.data = hidden.data.sign()
        return (hidden * w).square().sum()

    def by_autograd(x):
        own = w.clone().requires_grad_()
        (first,) = torch.autograd.grad(binary(own, x), own, create_graph=True)
        return first, torch.autograd.grad(first.sum(), own)[0]

    w, xs = torch.tensor([2.0, 0.1, -0.3]), torch.randn(3, 3)
    first = grad(eager(binary))
    found = vmap(lambda x: (first(w, x), grad(lambda w: first(w, x).sum())(w)))(xs)
    assert_close(found, looped(by_autograd, xs))
    assert w[0] == 2


def test_eager_takes_a_forward_that_runs_autograd():
    def force(w, x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad((w * x**3).sum(), x, create_graph=True)[0].sum()

    xs = torch.randn(3, 3)
    assert_close(vmap(grad(eager(force)), (None, 0))(torch.ones(3), xs), 3 * xs**2)


@pytest.mark.parametrize(
    ("f", "words"),
    [
        (lambda x: Once.apply(x) * x, "once_differentiable"),
        (lambda x: checkpoint(lambda x: x**4, x, use_reentrant=True), "use_reentrant=False"),
    ],
)
def test_eager_refuses_a_second_derivative_that_would_be_zero(f, words):
    x, f = torch.tensor([1.0, 2.0]), eager(f)
    assert_close(vmap(grad(lambda x: f(x[None]).sum()))(x), 4 * x**3)
    assert_close(grad(lambda x: vmap(lambda x: f(x[None]))(x).sum())(x), 4 * x**3)
    for second in (lambda g: jacrev(jacrev(g)), jacfwd):
        with pytest.raises(RuntimeError, match=words):
            second(f)(x)


def test_eager_refuses_forward_mode_through_a_backward_outside_autograd():
    with pytest.raises(RuntimeError, match="no forward mode"):
        jacfwd(eager(lambda x: ThroughNumpy.apply(x) + x))(torch.ones(2))


def test_eager_names_members_of_different_shapes():
    with pytest.raises(ValueError, match=r"member 0.*member 1"):
        torch.func.vmap(eager(lambda x: x[x > 0]))(torch.tensor([[1.0], [-1.0]]))


def test_remat_of_a_module_under_backward():
    module, x = nn.TransformerEncoderLayer(4, 2, 4, dropout=0.3).double(), torch.randn(3, 3, 4)
    params, found = dict(module.named_parameters()), []
    for wrap in (
        remat,
        lambda f: lambda *args: grad(lambda _: (_, f(*args)), has_aux=True)(x.sum())[1],
    ):
        torch.manual_seed(1)
        output = wrap(lambda p, x: functional_call(module, p, x))(params, x.double())
        found.append(torch.autograd.grad(output.sin().sum(), list(params.values())))
    assert_close(*found)


def test_remat_refuses_to_lose_the_gradient_of_what_is_left_behind():
    kept = []

    def f(w, keep):
        kept.append(keep(w.sin()))
        return w.cos()

    assert grad(lambda w: remat(f)(w, torch.detach))(torch.ones(())) < 0
    with pytest.raises(RuntimeError, match=r"leaves a tensor.*Return it, or detach it"):
        grad(lambda w: remat(f)(w, torch.neg) + kept[-1])(torch.ones(()))


@BOTH
@pytest.mark.parametrize("is_mapped", [False, True])
def test_an_unused_argument_has_no_gradient(wrap, is_mapped):
    used, idle = torch.ones(2, 2, requires_grad=True), torch.ones(2, 2, requires_grad=True)
    f = wrap(lambda used, idle: used.exp())
    (vmap(f) if is_mapped else f)(used, idle).sum().backward()
    assert_close(used.grad, used.exp())
    assert idle.grad is None


@pytest.mark.parametrize("f", [Cube.apply, nn.Linear(3, 3), lambda x: x * x.sum().item()])
def test_under_backward_remat_takes_what_torchs_checkpoint_takes(f):
    x = torch.randn(3, 3, requires_grad=True)
    expected = torch.autograd.grad(checkpoint(f, x, use_reentrant=False).sin().sum(), x)
    assert_close(torch.autograd.grad(remat(f)(x).sin().sum(), x), expected)


def test_without_gradients_remat_leaves_the_fused_kernels_alone():
    layer, x = nn.LSTM(3, 3), torch.randn(3, 3, 3)
    with torch.no_grad(), torch.profiler.profile() as profile:
        remat(layer)(x)
    assert "aten::lstm" in {event.name for event in profile.events()}


@pytest.mark.parametrize("outer", ["backward", "grad"])
def test_remat_repeats_an_adapters_dropout_after_a_batch_first_lstm(outer):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm, self.head = nn.LSTM(4, 4, batch_first=True), nn.Linear(4, 4)

        def forward(self, x):
            return self.head(self.lstm(x)[0])

    model, transforms = nn.Sequential(Block()).double(), {"0.head.weight": fr.LoRA(2, dropout=0.5)}
    (params, buffers), x = fr.init(model, transforms), torch.randn(4, 4, 4).double()
    params = fr.apply(lambda each: torch.randn_like(each.detach()), params)

    def loss(size):
        torch.manual_seed(1)
        scaled = {key: size * value for key, value in params.items()}
        return fr.reparametrize(model, (scaled, buffers), transforms, remat="0")(x).sin().sum()

    size = torch.ones((), dtype=torch.double, requires_grad=outer == "backward")
    found = grad(loss)(size) if outer == "grad" else torch.autograd.grad(loss(size), size)[0]
    assert_close(found, (loss(size + 1e-6) - loss(size - 1e-6)) / 2e-6, atol=1e-6, rtol=1e-6)


def test_remat_under_autocast_gives_the_plain_gradient():
    model = nn.Sequential(nn.TransformerEncoderLayer(16, 2, 16, 0.0, batch_first=True))
    params, _ = fr.init(model, {}, requires_grad=False)

    @torch.autocast("cpu", torch.bfloat16)
    def loss(x, blocks):
        return fr.reparametrize(model, params, {}, remat=blocks)(x).sin().sum()

    for x in 3 * torch.randn(5, 2, 8, 16):
        assert_close(grad(loss)(x, "0"), grad(loss)(x, ()), atol=0.03, rtol=0.03)


def test_a_changed_closure_shows_beside_an_infinite_result():
    scale, x = [1.0], torch.ones(3, requires_grad=True)
    logits = remat(lambda x: (x * scale[0]).sin() + torch.tensor([0, 0, -torch.inf]))(x)
    scale[0] = 2.0
    with pytest.raises(RuntimeError, match="another result"):
        logits[0].backward()


def test_remat_takes_torchs_functional_call_of_a_recurrent_layer():
    layer, x = nn.GRU(3, 3), torch.randn(3, 3)
    params = {key: value.detach() for key, value in layer.named_parameters()}

    def loss(params):
        return functional_call(layer, {k: v.sin() for k, v in params.items()}, x)[0].sum()

    assert_close(grad(remat(loss))(params), grad(loss)(params))


def test_a_python_result_of_eager_is_each_members_own():
    best, rows = eager(lambda x: int(x.numpy().argmax())), torch.eye(3)
    with pytest.warns(UserWarning, match="ran as a loop"):
        assert_close(vmap(lambda x: x[best(x)])(rows), torch.ones(3))


@pytest.mark.skipif(torch.__version__ < "2.13", reason="there torch's grad needs autograd to be on")
def test_eager_has_gradients_in_inference_mode():
    with torch.inference_mode():
        assert_close(
            grad(eager(lambda x: Cube.apply(x).sum()))(torch.ones(2)), torch.full([2], 3.0)
        )


@BOTH
@pytest.mark.parametrize("outer", [jacrev, same_jacfwd, lambda f: same_jacfwd(jacrev(f))])
@pytest.mark.parametrize("draw", [F.dropout, lambda x: x * torch.randn_like(x)])
def test_a_transposed_tensor_gets_the_draws_of_a_plain_call(wrap, outer, draw):
    def f(x):
        return draw(x).sin().sum()

    x = torch.randn(5, 5).T
    torch.manual_seed(1)
    noise = draw(torch.ones_like(x))
    torch.manual_seed(1)
    assert_close(outer(wrap(f))(x), outer(lambda x: (x * noise).sin().sum())(x))
