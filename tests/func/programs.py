"""Small random programs, each in two spellings: with `fr.func`, and in plain Python.

A step takes the tools, the parameters, a hidden state and the member's data. Every size is 3.
"""

import functools
from types import SimpleNamespace

import torch
from hypothesis import strategies as st
from torch.nn import functional as F

import functional_reparam as fr
from tests.func.helpers import looped


def _plain_grad(f):
    def gradient(x):
        with torch.enable_grad():
            x = x.view_as(x) if x.requires_grad else x.detach().requires_grad_()
            return torch.autograd.grad(f(x), x, create_graph=True)[0]

    return gradient


OURS = SimpleNamespace(
    remat=fr.func.remat,
    eager=fr.func.eager,
    grad=torch.func.grad,
    vmap=functools.partial(fr.func.vmap, randomness="same"),
)
PLAIN = SimpleNamespace(
    remat=lambda f: f, eager=lambda f: f, grad=_plain_grad, vmap=lambda f: lambda x: looped(f, x)
)


class Clipping(torch.autograd.Function):
    """Its backward is not linear, so it must see each member's gradient."""

    generate_vmap_rule = True
    forward = staticmethod(lambda x: x.clone())
    setup_context = staticmethod(lambda ctx, inputs, output: None)
    backward = staticmethod(lambda ctx, gradient: (gradient / 0.1).tanh() * 0.1)


def handler(t, p, h, x, k):
    try:
        return h @ torch.linalg.cholesky(x[0].diag() + 1)
    except:  # noqa: E722
        return -h


def lookup(t, p, h, x, k):
    try:
        return h + F.embedding(k, p["w"], padding_idx=0)
    except IndexError:
        return h / 2


def hook(t, p, h, x, k):
    h = h * p["b"]
    if h.requires_grad:
        h.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
    return h


def hook_on_a_weight(t, p, h, x, k):
    weight = p["w"].sin()
    if weight.requires_grad:
        weight.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
    return F.linear(h, weight)


def write(t, p, h, x, k):
    h = F.linear(h, p["w"], p["b"])
    h[0] = x[1]
    return h.mul_(2).relu_()


def fill(t, p, h, x, k):
    total = torch.zeros(3, 3, dtype=h.dtype)
    total[1:] += h[:2] * p["b"]
    return total + h


def autocast(t, p, h, x, k):
    # On a grid, so that only the gradient is rounded.
    given = [v + ((2 * v.clamp(-2, 2)).round() / 2 - v).detach() for v in (h, p["w"], p["b"])]
    with torch.autocast("cpu", torch.bfloat16):
        y = F.linear(*[each.float() for each in given])
    return y.double() / y.element_size()


def attention(t, p, h, x, k):
    options = 3, 1, p["w"].repeat(3, 1), None, None, None, False, 0.0, p["v"], p["b"]
    return F.multi_head_attention_forward(h, h, h, *options, need_weights=False)[0]


STEPS = {
    "linear": lambda t, p, h, x, k: F.linear(h, p["w"], p["b"]).tanh(),
    "transposed": lambda t, p, h, x, k: h @ p["w"],
    "from the left": lambda t, p, h, x, k: p["v"] @ h,
    "masked": lambda t, p, h, x, k: F.linear(h, p["w"] * torch.ones(3, 3).tril()),
    "low rank": lambda t, p, h, x, k: torch.addmm(p["b"], h, p["w"] @ p["v"]).sin(),
    "convolution": lambda t, p, h, x, k: F.conv1d(h, p["v"][..., None].exp(), p["b"]) / 4,
    "einsum": lambda t, p, h, x, k: torch.einsum("ij,jk->ik", h, p["v"]),
    "penalty": lambda t, p, h, x, k: h + p["w"].square().sum() / 9,
    "norm": lambda t, p, h, x, k: F.layer_norm(h + x, (3,), p["b"], p["b"].cos()),
    "attention": attention,
    "branch": lambda t, p, h, x, k: h.sin() if x[0, 0] > 0 else h @ p["v"],
    "item": lambda t, p, h, x, k: h * (1 + k[0].item() % 2),
    "boolean index": lambda t, p, h, x, k: h + h[x > 0].sum() / 4,
    "handler": handler,
    "lookup": lookup,
    "write": write,
    "fill": fill,
    "inner grad": lambda t, p, h, x, k: t.grad(lambda h: (h @ p["w"]).sin().sum())(h),
    "inner vmap": lambda t, p, h, x, k: t.vmap(lambda r: r @ p["v"] if r[0] > 0 else r)(x) + h,
    "autocast": autocast,
    "dropout": lambda t, p, h, x, k: F.dropout(h.contiguous(), 0.3),
    "noise": lambda t, p, h, x, k: h + torch.randn(3, dtype=h.dtype) * p["b"],
    "branch on a draw": lambda t, p, h, x, k: h if torch.rand(()) < 0.5 else h.cos(),
    "hook": hook,
    "hook on a weight": hook_on_a_weight,
    "custom backward": lambda t, p, h, x, k: Clipping.apply(h * p["b"]),
    "custom backward of a weight": lambda t, p, h, x, k: F.linear(h, Clipping.apply(p["v"])),
}
programs = st.lists(
    st.tuples(st.sampled_from(list(STEPS)), st.sampled_from([None, None, "remat", "eager"])),
    min_size=1,
    max_size=4,
)


def run(program, tools, params, x, k):
    h = x
    for name, wrapper in program:
        step = functools.partial(STEPS[name], tools)
        h = (getattr(tools, wrapper)(step) if wrapper else step)(params, h, x, k)
    return (h + params["b"]).sin().sum()


def tolerance(program):
    size = 0.05 if any(name == "autocast" for name, _ in program) else 1e-8
    return {"rtol": size, "atol": size}


def problem(seed, count):
    """Return parameters, a batch, and a function that makes the members' generators."""
    torch.manual_seed(seed)
    shapes = {"w": (3, 3), "v": (3, 3), "b": (3,), "unused": (3,)}
    params = {key: torch.randn(shape).double() / 2 for key, shape in shapes.items()}
    tokens = torch.randint(3, (count, 3)) + (torch.rand(count, 3) < 0.1)
    batch = torch.randn(count, 3, 3).double(), tokens
    return params, batch, lambda: [torch.Generator().manual_seed(seed + i) for i in range(count)]


def by_loop(program, params, batch, generators):
    """Return each member's gradient and value, from a seeded run under ordinary autograd."""
    states = iter(generators)

    def one(*member):
        torch.set_rng_state(next(states).get_state())
        own = {key: value.clone().requires_grad_() for key, value in params.items()}
        value = run(program, PLAIN, own, *member)
        found = torch.autograd.grad(value, list(own.values()), materialize_grads=True)
        return dict(zip(own, found, strict=True)), value.detach()

    return looped(one, *batch)
