"""`sum_grad` against a Python loop with ordinary autograd."""

import functools
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.func import grad, jacfwd
from torch.nn import functional as F
from torch.testing import assert_close

import functional_reparam as fr
from tests.func.helpers import looped

sum_grad = fr.func.sum_grad


def loss(params, x, mask, scale=1.0):
    hidden = (params["w"] @ x + params["b"]).tanh()
    return scale * (hidden if mask.all() else hidden[mask]).square().sum()


def after_a_step(params, x, mask, scale=1.0):
    step = grad(loss)(params, x, mask)
    return loss({key: params[key] - 0.1 * step[key] for key in params}, x.flip(0), mask, scale)


def by_loop(f, params, batch, max_norm=None):
    def one(*member):
        own = {key: value.detach().requires_grad_() for key, value in params.items()}
        value = f(own, *member)
        found = torch.autograd.grad(value, list(own.values()), materialize_grads=True)
        norm = torch.cat([each.flatten() for each in found]).norm()
        share = 1 if max_norm is None or norm <= max_norm else max_norm / norm
        return {key: each * share for key, each in zip(own, found, strict=True)}, value.detach()

    gradients, values = looped(one, *batch)
    return {key: each.sum(0) for key, each in gradients.items()}, values


def case(size=3):
    shapes = {"w": (3, 3), "b": (3,), "unused": ()}
    params = {key: torch.randn(shape).double().requires_grad_() for key, shape in shapes.items()}
    return params, (torch.randn(size, 3).double(), torch.rand(size, 3) < 0.8)


@given(
    st.sampled_from([loss, after_a_step, fr.func.remat(after_a_step), fr.func.eager(loss)]),
    st.integers(1, 7),
    st.sampled_from([None, 1, 2, 3]),
    st.sampled_from([None, 0.5, 100, float("inf")]),
    st.booleans(),
)
def test_it_equals_a_loop(f, size, chunk_size, max_norm, has_gradients):
    params, batch = case(size)
    with torch.set_grad_enabled(has_gradients):
        found = sum_grad(f, chunk_size=chunk_size, max_norm=max_norm)(params, *batch)
    assert_close(found, by_loop(f, params, batch, max_norm))
    assert not any(each.requires_grad for each in (*found[0].values(), found[1]))
    assert all(value.grad is None for value in params.values())


@pytest.mark.parametrize("max_norm", [None, 0.5])
def test_dimensions_keywords_and_an_outer_vmap(max_norm):
    members, (_, (x, mask)) = [case()[0] for _ in range(3)], case()
    stacked = {key: torch.stack([each[key] for each in members]) for key in members[0]}
    summed = sum_grad(loss, (1, None), max_norm=max_norm, chunk_size=2)
    found = fr.func.vmap(lambda params: summed(params, x.T, mask[0], scale=2.0))(stacked)

    def expected(params):
        return by_loop(lambda p, x: loss(p, x, mask[0], 2.0), params, (x,), max_norm)

    assert_close(found, looped(expected, stacked))


def test_an_empty_batch_gives_zeros():
    params, batch = case(0)
    gradient, values = sum_grad(loss, max_norm=1)(params, *batch)
    assert_close(gradient, {key: torch.zeros_like(value) for key, value in params.items()})
    assert values.shape == (0,)


@pytest.mark.parametrize("bad", [torch.inf, torch.nan])
def test_clipping_does_not_hide_a_gradient_that_is_not_finite(bad):
    x = torch.tensor([[1.0, 2.0], [bad, 1.0]])
    assert not sum_grad(torch.dot, max_norm=1)(torch.ones(2), x)[0].isfinite().all()


@pytest.mark.parametrize(("dtype", "size"), [(torch.float32, 1e30), (torch.float16, 1e4)])
def test_a_gradient_whose_square_overflows_is_clipped(dtype, size):
    x = torch.tensor([[3 * size, 4 * size], [0.0, 0.0], [0.1, 0.0]], dtype=dtype)
    found = sum_grad(torch.dot, max_norm=1)(torch.zeros(2, dtype=dtype), x)[0]
    assert_close(found, torch.tensor([0.7, 0.8]), atol=1e-4, rtol=0)


def test_half_precision_is_summed_in_single():
    ones = torch.ones(600, 1, dtype=torch.bfloat16)
    assert sum_grad(torch.dot, chunk_size=2)(ones[0], ones)[0] == 600


@pytest.mark.parametrize("max_norm", [None, 1e3])
@pytest.mark.parametrize("chunk_size", [None, 1, 2])
def test_randomness(chunk_size, max_norm):
    def values(randomness):
        options = {"chunk_size": chunk_size, "max_norm": max_norm, "randomness": randomness}
        summed = sum_grad(lambda w, x: F.dropout(w * x, 0.5).sum(), **options)
        gradient, found = summed(torch.ones(99), torch.rand(99).expand(4, 99))
        assert_close(gradient.sum(), found.sum())
        return len(found.unique())

    assert (values("same"), values("different")) == (1, 4)
    with pytest.raises(RuntimeError, match="randomness"):
        values("error")


@pytest.mark.parametrize("max_norm", [None, 1])
def test_one_chunk_is_alive_at_a_time(max_norm):
    made, alive = [], []

    def f(w, x):
        alive.append(sum(ref() is not None for ref in made))
        hidden = (w * x).exp()
        made.append(weakref.ref(torch.func.debug_unwrap(hidden).untyped_storage()))
        return hidden.sin().sum()

    sum_grad(f, chunk_size=2, max_norm=max_norm)(torch.ones(2), torch.ones(6, 2))
    assert alive == [0, 0, 0]


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: sum_grad(torch.dot, chunk_size=0), "chunk_size must be a positive"),
        (lambda: sum_grad(torch.dot, chunk_size=1.5), "chunk_size must be a positive"),
        (lambda: sum_grad(torch.dot, max_norm=0), "max_norm must be a positive"),
        (lambda: sum_grad(torch.dot, max_norm=torch.nan), "max_norm must be a positive"),
        (lambda: sum_grad(torch.dot, randomness="any"), "randomness"),
        (lambda: sum_grad(loss)(case()[0], case(2)[1][0], case(3)[1][1]), r"same size.*\[2, 3\]"),
        (lambda: sum_grad(torch.dot, (None, 0))(*torch.ones(2, 2)), "no entry for it"),
        (lambda: sum_grad(torch.mul)(torch.ones(2), torch.ones(3)), r"scalar, not .* \(2,\)"),
        (lambda: sum_grad(loss)({"m": torch.ones(1).bool()}, torch.ones(3)), r"params\['m'\]"),
        (lambda: sum_grad(loss)({}, torch.ones(3)), "holds no tensor"),
    ],
)
def test_bad_input(call, words):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=words):
        call()


def test_a_gradient_is_laid_out_as_its_parameter_is():
    gradient, _ = sum_grad(lambda w, x: (w.T * x).sum())(torch.ones(3, 4), torch.ones(5, 4, 3))
    assert gradient.is_contiguous()


@pytest.mark.parametrize("outer", [grad, jacfwd])
@pytest.mark.parametrize("max_norm", [None, 0.5])
@pytest.mark.parametrize("route", ["params", "batch", "keyword", "closure"])
def test_an_outer_derivative_passes_through(route, max_norm, outer):
    params, (x, mask) = case()
    params = fr.apply(torch.detach, params)

    def total(scale):
        moved = {key: value * scale for key, value in params.items()}
        f = functools.partial(loss, scale=scale) if route == "closure" else loss
        keywords = {"scale": scale} if route == "keyword" else {}
        gradient, values = sum_grad(f, chunk_size=2, max_norm=max_norm)(
            moved if route == "params" else params,
            x * scale if route == "batch" else x,
            mask,
            **keywords,
        )
        return gradient["w"].sin().sum() + values.sum()

    at = torch.tensor(1.0).double()
    expected = (total(at + 1e-6) - total(at - 1e-6)) / 2e-6
    assert expected.abs() > 0.01
    assert_close(outer(total)(at), expected, atol=1e-6, rtol=1e-6)
