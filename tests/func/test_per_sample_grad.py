"""The statistics of `per_sample_grad` against a loop with ordinary autograd."""

import functools
import gc
import weakref

import pytest
import torch
import transformers
from torch import nn
from torch.func import grad
from torch.nn import functional as F
from torch.testing import assert_close

import functional_reparam as fr
from functional_reparam.func._per_sample import shared
from tests.func.helpers import counted, looped, of_gradients, of_stacks
from tests.func.programs import STEPS, Clipping

per_sample_grad, sum_grad = fr.func.per_sample_grad, fr.func.sum_grad
COUNT, WIDTH = 3, 12  # With three tokens, so that the factors are smaller than their product.


@pytest.fixture(autouse=True, params=[50, 2**18], ids=["small tiles", "one tile"])
def _tiles_in_double_precision(request, monkeypatch):
    monkeypatch.setattr(shared, "TILE", request.param)
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def by_loop(f, params, *batch):
    def one(*member):
        own = {key: value.detach().requires_grad_() for key, value in params.items()}
        value = f(own, *member)
        found = torch.autograd.grad(value, list(own.values()), materialize_grads=True)
        return dict(zip(own, found, strict=True)), value.detach()

    return looped(one, *batch)


def factored_and_right(f, params, *batch):
    """Compare with the loop, and return the keys that were factored."""
    gradients, values = per_sample_grad(f)(params, *batch)
    stacks, expected = by_loop(f, params, *batch)
    assert_close((of_gradients(gradients), values), (of_stacks(stacks), expected))
    return {key for key, is_factored in gradients.factored.items() if is_factored}


def of_module(model, transforms, call=lambda net, x: net(x).sin().sum(), **options):
    params, buffers = fr.init(model.eval(), transforms, requires_grad=False)
    params = {key: value + torch.randn_like(value) / 10 for key, value in params.items()}
    buffers |= {k: torch.rand(v.shape) < 0.6 for k, v in buffers.items() if k.endswith("_mask")}

    def f(params, *member):
        return call(fr.reparametrize(model, (params, buffers), transforms, **options), *member)

    return f, params


CHAINS = {
    "none": (),
    "mask": fr.Mask(),
    "weight norm": fr.WeightNorm(),
    "spectral norm": fr.SpectralNorm(),
    "orthogonal": fr.Orthogonal(),
    "quantized": fr.Quantize(4),
    "LoRA": fr.LoRA(2),
    "DoRA": fr.DoRA(2),
    "mask, then LoRA": (fr.Mask(), fr.LoRA(2)),
    "LoRA, then mask": (fr.LoRA(2), fr.Mask()),
}


@pytest.mark.parametrize("tokens", [(), (3,), (12, 3)])
@pytest.mark.parametrize("chain", CHAINS)
def test_linear_layers_are_factored_under_any_chain(chain, tokens):
    layers = nn.Linear(WIDTH, WIDTH), nn.ReLU(True), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 24)
    transforms = dict.fromkeys(["0.weight", "3.weight"] if CHAINS[chain] else [], CHAINS[chain])
    f, params = of_module(nn.Sequential(*layers), transforms)
    factored = factored_and_right(f, params, torch.randn(COUNT, *tokens, WIDTH))
    assert factored >= {key for key in params if key[0] != "2" and params[key].shape[1:] > (1,)}


CONVOLUTIONS = {
    "strided": (nn.Conv2d, 2, {"stride": 2, "padding": 1}),
    "dilated": (nn.Conv2d, 2, {"dilation": (1, 2), "padding": (0, 2), "padding_mode": "reflect"}),
    "same": (nn.Conv1d, 1, {"padding": "same", "dilation": 3}),
    "valid": (nn.Conv3d, 3, {"padding": "valid", "bias": False}),
    "transposed": (nn.ConvTranspose2d, 2, {"stride": 2, "padding": 1, "output_padding": 1}),
    "transposed, dilated": (nn.ConvTranspose1d, 1, {"dilation": 3, "output_padding": 2}),
    "grouped": (nn.Conv2d, 2, {"groups": 2}),
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("images", [(), (2,)])
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolutions(name, images):
    kind, count, options = CONVOLUTIONS[name]
    f, params = of_module(kind(WIDTH, WIDTH, 2, **options), {"weight": fr.Mask()})
    factored = factored_and_right(f, params, torch.randn(COUNT, *images, WIDTH, *[3] * count))
    assert factored == (set() if name == "grouped" else {"weight"})


@pytest.mark.parametrize("is_cross", [False, True])
def test_multi_head_attention_is_factored(is_cross):
    def call(net, x):
        memory = x.cos() if is_cross else x
        return net(x, memory, memory)[0].sin().sum()

    f, params = of_module(nn.MultiheadAttention(WIDTH, 3), {"in_proj_weight": fr.Mask()}, call)
    factored = factored_and_right(f, params, torch.randn(COUNT, 3, WIDTH))
    assert factored == {"in_proj_weight", "out_proj.weight"}


def test_a_recurrent_layer_is_exact():
    f, params = of_module(
        nn.LSTM(3, 3), {"weight_hh_l0": fr.Mask()}, lambda net, x: net(x)[0].sum()
    )
    factored_and_right(f, params, torch.randn(COUNT, 3, 3))


@pytest.mark.parametrize("remat", [(), "transformer.h.*"])
@pytest.mark.parametrize("table", ["none", "mask", "LoRA"])
def test_a_padded_batch_of_gpt2_with_its_tied_head(table, remat):
    def call(net, tokens, mask):
        logits = net(tokens[None], attention_mask=mask[None], use_cache=False).logits[0]
        return F.cross_entropy(logits[:-1], tokens.where(mask, -100)[1:])

    sizes = {"vocab_size": 48, "n_embd": 48, "n_layer": 1, "n_head": 2, "n_positions": 48}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
    transforms = dict.fromkeys(fr.select(model, "*.c_*.weight"), fr.Mask())
    transforms |= {"transformer.wte.weight": CHAINS[table]} if CHAINS[table] else {}
    f, params = of_module(model, transforms, call := counted(call), remat=remat)
    batch = torch.randint(3, (COUNT, 4)), torch.arange(4) < torch.tensor([[2], [4], [3]])
    matrices = {key for key in params if params[key].ndim == 2 and not (remat and ".h." in key)}
    assert factored_and_right(f, params, *batch) == matrices
    assert call.calls == 1 + COUNT  # One run, and the loop.


def written_after_use(p, x):
    weight = p["w"] * 1
    first = F.embedding(x.argmax(1), weight)
    return first + x @ weight.mul_(2)


def into_a_shared_tensor(p, x):
    return p["b"].repeat(3, 1).add_(x @ p["w"])


def inner_sum(p, x):
    step = sum_grad(lambda w, row: (row @ w).sin().sum())(p["w"], x)[0]
    return x @ (p["v"] - step)


# Each with the leaves that must be factored.
FUNCTIONS = {
    "tied and transposed": (lambda p, x: F.linear((x @ p["w"]).sin(), p["w"]) @ p["w"].T, "w"),
    "no true transpose": (lambda p, x: x @ p["w"].transpose(0, -2) @ p["w"].permute(0, 1), "w"),
    "from the left": (lambda p, x: p["w"] @ x[0] + (p["v"].mT @ x.T).T, "wv"),
    "raw and masked": (lambda p, x: (x @ p["w"]).sin() @ p["w"].tril(), "w"),
    "two leaves in one weight": (lambda p, x: x @ (p["w"] + p["v"]), "wv"),
    "a broadcast leaf": (lambda p, x: x @ (p["w"] * p["b"]), "wb"),
    "parts of a weight": (lambda p, x: torch.cat([x @ w.T for w in p["w"].chunk(3)], 1), "w"),
    "a member's own bias": (lambda p, x: torch.addmm(x * p["b"], x, p["w"]), "w"),
    "a bias for each token": (lambda p, x: torch.addmm(p["v"][:3], x, p["w"]), "w"),
    "a scaled product": (lambda p, x: torch.addmm(p["b"], x, p["w"], alpha=2), ""),
    "a penalty": (lambda p, x: x @ p["w"] @ p["v"] + p["v"].square().mean(), "wv"),
    "no data": (lambda p, x: p["w"] @ p["v"], ""),
    "a member's own weight": (lambda p, x: x @ (p["w"] * x[0]) @ p["v"], "v"),
    "a cast to the input": (lambda p, x: x @ p["w"].to(x), "w"),
    "a branch": (lambda p, x: x @ p["w" if x[0, 0] > 0 else "v"], "wv"),
    "an index": (lambda p, x: p["w"][x.argmax(1) % 2 - 1].cumsum(0), "w"),
    "a padding row": (lambda p, x: F.embedding(x.argmax(1) % 2, p["w"].exp(), -WIDTH), "w"),
    "the same positions": (lambda p, x: x * F.embedding(torch.arange(3), p["w"]), "w"),
    "a lookup and a head": (lambda p, x: F.linear(p["w"][x[:1].argmax(1)], p["w"]), "w"),
    "a lookup in a transpose": (lambda p, x: F.embedding(x.argmax(1), p["w"].T), "w"),
    "dead tokens": (lambda p, x: (x @ p["w"].sin()) * (x[:, :1] > 0) + (x @ p["v"])[1], "wv"),
    "written after use": (written_after_use, "w"),
    "into a shared tensor": (into_a_shared_tensor, ""),
    "a backward that clips": (lambda p, x: x @ Clipping.apply(p["w"]) @ p["v"], "v"),
    "an inner vmap": (lambda p, x: torch.vmap(lambda row: row @ p["w"])(x) @ p["v"], "v"),
    "an inner grad": (lambda p, x: grad(lambda x: (x @ p["w"]).sin().sum())(x) @ p["v"], ""),
    "a hook": (lambda p, x: STEPS["hook on a weight"](None, p, x, x, None), ""),
}


def a_problem(g):
    shapes = {"w": (WIDTH, WIDTH), "v": (WIDTH, WIDTH), "b": (WIDTH,), "unused": ()}
    x = torch.randn(COUNT, 3, WIDTH)
    x[:, 0, 0] = torch.tensor([1, -1, 1])
    params = {key: torch.randn(shape) / 3 for key, shape in shapes.items()}
    return lambda p, x: g(p, x).sin().sum(), params, x


@pytest.mark.filterwarnings("ignore:fr.func.per_sample_grad ran as a loop")
@pytest.mark.parametrize("name", FUNCTIONS)
def test_any_function_is_exact(name):
    g, factored = FUNCTIONS[name]
    assert factored_and_right(*a_problem(g)) == set(factored)


def test_an_inner_sum_grad_is_differentiated():
    def plain(p, x):
        return x @ (p["v"] - x.T @ (x @ p["w"]).cos())

    f, params, x = a_problem(inner_sum)
    expected = by_loop(lambda p, x: plain(p, x).sin().sum(), params, x)[0]
    assert_close(of_gradients(per_sample_grad(f)(params, x)[0]), of_stacks(expected))


def test_a_lone_member_is_factored():
    f, params, x = a_problem(lambda p, x: x @ p["w"])
    assert factored_and_right(f, params, x[:1]) == {"w"}


def test_complex_leaves():
    params, x = {"w": torch.randn(3, 3, dtype=torch.cdouble)}, torch.randn(3, 3).cdouble()
    factored_and_right(lambda p, x: (x @ p["w"]).sin().abs().sum(), params, x)


def test_an_outer_derivative_passes_through_the_statistics():
    f, params, x = a_problem(lambda p, x: x @ p["w"])

    def total(size):
        found = of_gradients(per_sample_grad(f)(params, size * x)[0])
        return found["norms"].sum() + found["dots"].sum() + (found["sum"]["w"] ** 2).sum()

    expected = (total(1 + 1e-6) - total(1 - 1e-6)) / 2e-6
    assert_close(grad(total)(torch.ones(())), expected, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_it_needs_no_recording_around_it(context):
    f, params, x = a_problem(lambda p, x: x @ p["w"].exp())
    with context():
        found = of_gradients(per_sample_grad(f)(params, x)[0])
    assert_close(found, of_stacks(by_loop(f, params, x)[0]))


@pytest.mark.parametrize("count", [0, 3])
@pytest.mark.parametrize(
    "transform",
    [
        per_sample_grad,
        functools.partial(sum_grad, chunk_size=2),
        functools.partial(sum_grad, chunk_size=2, max_norm=1),
    ],
)
def test_aux_is_stacked_and_has_no_graph(transform, count):
    def f(w, x):
        return (x @ w).sum(), {"outputs": x @ w, "shared": w[0]}

    w, x = torch.randn(3, 3, requires_grad=True), torch.randn(count, 3)
    _, (values, aux) = transform(f, has_aux=True)(w, x)
    assert_close(
        (values, aux), ((x @ w).sum(1), {"outputs": x @ w, "shared": w[0].expand(count, 3)})
    )
    assert not any(each.requires_grad for each in (values, *aux.values()))


def test_an_empty_batch():
    gradients, _ = per_sample_grad(torch.dot)(torch.ones(2), torch.ones(0, 2))
    assert gradients.norms().shape == (0,) and gradients.dots(torch.ones(4, 2)).shape == (0, 4)
    assert_close((gradients.sum(), gradients.sum_of_squares()), (torch.zeros(2),) * 2)


def test_norms_whose_gram_matrices_cancel():
    """Two tokens have large gradients that nearly undo each other."""
    w, x = torch.zeros(64, 64).float(), torch.randn(3, 1, 64).float()
    x = torch.cat([x, x + 1e-4 * torch.randn_like(x)], 1)

    def f(w, x):
        return (x @ w)[0].sum() - (x @ w)[1].sum()

    expected = 8 * (x[:, 0] - x[:, 1]).norm(dim=1)
    assert_close(per_sample_grad(f)(w, x)[0].norms(), expected, rtol=1e-3, atol=0)


@pytest.mark.parametrize("bad", [torch.inf, torch.nan])
@pytest.mark.parametrize("derive", [lambda w: w, torch.sin, torch.tril])
def test_an_input_that_is_not_finite_shows_even_at_a_token_without_a_gradient(derive, bad):
    w, x = torch.randn(WIDTH, WIDTH), torch.randn(3, 3, WIDTH)
    x[1, 2, -1] = bad
    gradients, _ = per_sample_grad(lambda w, x: (x @ derive(w))[0].sum())(w, x)
    assert gradients.norms().isfinite().tolist() == [True, False, True]
    assert not gradients.sum(torch.tensor([1.0, 0, 1])).isfinite().all()
    assert not gradients.sum_of_squares().isfinite().all()


@pytest.mark.parametrize("tokens", [1, 3])
def test_norms_whose_squares_overflow(tokens):
    w, x = torch.ones(WIDTH, WIDTH).float(), torch.ones(2, tokens, WIDTH).float()
    x[1] *= 1e30
    norms = per_sample_grad(lambda w, x: (x @ w).sum())(w, x)[0].norms()
    assert_close(norms, tokens * WIDTH * torch.tensor([1, 1e30]).float())


@pytest.mark.parametrize("derive", [lambda w: w, torch.sin, torch.tril])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_clipping_bounds_one_samples_influence_in_half_precision(dtype, derive):
    w, x = torch.zeros(8, 8, dtype=dtype), (torch.randn(2000, 8) + 3).to(dtype)
    total = sum_grad(lambda w, x: (x @ derive(w)).sum(), max_norm=1)
    moved = [(total(w, x)[0].double() - total(w, x[first:])[0]).norm() / first for first in (1, 2)]
    assert 0.9 < min(moved) <= max(moved) < 1.002


@pytest.mark.parametrize(
    ("ask", "words"),
    [
        (lambda g: g.sum(torch.ones(3, 1)), r"shape \(3,\), not \(3, 1\)"),
        (lambda g: g.sum([1, 1, 1]), "weights must be a real tensor"),
        (lambda g: g.dots({"w": torch.ones(3, 3)}), r"only one of them has .*params\['b'\]"),
        (lambda g: g.dots({"w": torch.ones(3, 3), "b": torch.ones(3, 3)}), r"\['w'\] must stack"),
        (lambda g: g.dots({"w": torch.ones(2, 3, 3), "b": torch.ones(1, 3)}), "the same k"),
    ],
)
def test_bad_weights_and_directions(ask, words):
    params = {"w": torch.ones(3, 3), "b": torch.ones(3)}
    gradients, _ = per_sample_grad(lambda p, x: x @ p["w"] @ p["b"])(params, torch.ones(3, 3))
    with pytest.raises((TypeError, ValueError), match=words):
        ask(gradients)


def test_the_batch_may_change_afterwards_but_no_input_of_a_layer():
    f, params, x = a_problem(lambda p, x: x @ p["w"])
    expected, (gradients, _) = by_loop(f, params, x)[0], per_sample_grad(f)(params, x)
    x.zero_()
    assert_close(of_gradients(gradients), of_stacks(expected))

    def with_input(w, x):
        return ((hidden := x.cos()) @ w).sum(), hidden

    gradients, (_, hidden) = per_sample_grad(with_input, has_aux=True)(params["w"], x)
    hidden.zero_()
    with pytest.raises(RuntimeError, match="changed in place since"):
        gradients.norms()


def test_all_is_freed_without_a_collection():
    f, params, x = a_problem(lambda p, x: x @ p["w"].sin())
    memories = [weakref.ref(each.untyped_storage()) for each in (x, params["w"])]
    gc.disable()
    try:
        per_sample_grad(f)(params, x)[0].norms()
        del x, params
        assert [memory() for memory in memories] == [None, None]
    finally:
        gc.enable()
