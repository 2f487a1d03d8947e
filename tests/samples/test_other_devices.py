"""Operators that only CUDA or MPS show to a tracer, each given a kernel on the CPU."""

import contextlib

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import functional_reparam as fr

aten, N = torch.ops.aten, 4
EMPTY, WEIGHT = torch.empty(0), torch.arange(16.0).view(N, N).cos()


def running_sum(x, *rest):
    """A stand-in for a recurrent layer with the batch first: its outputs, and its last state."""
    return x.cumsum(1), x.sum(1)[None]


def cudnn_rnn(x):
    options = 3, N, 0, 1, True, 0.0, False, False, [], None
    return aten._cudnn_rnn(x, [WEIGHT], 4, None, x.new_zeros(1, len(x), N), None, *options)


def lstm_mps(x):
    state = [x.new_zeros(1, len(x), N)] * 2
    return aten._lstm_mps(x, state, [WEIGHT], False, 1, 0.0, False, False, True)


def heads_last(q, k, v, *rest, **options):
    output = F.scaled_dot_product_attention(*(each.transpose(1, 2) for each in (q, k, v)))
    return output.transpose(1, 2).contiguous(), *[EMPTY] * 4


def flash(x):
    heads = x[:, :, None]
    return aten._flash_attention_forward(heads, heads, heads, None, None, N, N, 0.0, False, False)[
        0
    ]


# By operator: its kernel, and a function of (batch, tokens, width) that runs it.
BY_TOKEN = {
    "linear": (
        lambda x, w, b=None: x @ w.T + (0 if b is None else b),
        lambda x: F.linear(x, WEIGHT),
    ),
    "_cudnn_rnn": (lambda *a: (*running_sum(*a), EMPTY, EMPTY, WEIGHT), lambda x: cudnn_rnn(x)[0]),
    "_lstm_mps": (lambda *a: (*running_sum(*a), *[EMPTY] * 4), lambda x: lstm_mps(x)[0]),
    "_flash_attention_forward": (heads_last, lambda x: flash(x)[:, :, 0]),
    "_thnn_fused_gru_cell": (
        lambda a, b, state, *biases: (a * b + state, a.repeat(1, 5)),
        lambda x: aten._thnn_fused_gru_cell(*[x.flatten(0, 1)] * 3)[0].view_as(x),
    ),
    "_thnn_fused_lstm_cell": (
        lambda a, b, state, *biases: (a * b, a + state, a.repeat(1, 4)),
        lambda x: aten._thnn_fused_lstm_cell(*[x.flatten(0, 1)] * 3)[1].view_as(x),
    ),
    "_weight_int4pack_mm": (
        lambda x, weight, *rest: x @ weight,
        lambda x: aten._weight_int4pack_mm(x.flatten(0, 1), WEIGHT, N, WEIGHT).view_as(x),
    ),
}
BY_ROW = BY_TOKEN | {
    "cudnn_grid_sampler": (
        lambda x, grid: F.grid_sample(x, grid, align_corners=True),
        lambda x: aten.cudnn_grid_sampler(
            WEIGHT.expand(len(x), 1, N, N), x[..., None].repeat(1, 1, 1, 2)
        ),
    ),
    "miopen_batch_norm": (
        lambda x, *rest: (2 * x, EMPTY, EMPTY),
        lambda x: aten.miopen_batch_norm(x, WEIGHT[0], None, None, None, False, 0.1, 1e-5)[0],
    ),
}


class Before(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.head = function, nn.Linear(N, N)

    def forward(self, x, attention_mask=None):
        return self.head(self.function(x))


@contextlib.contextmanager
def with_kernel(name):
    kernel, function = BY_ROW[name]
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl(name, kernel, "CPU")
        yield Before(function).requires_grad_(False)


@pytest.mark.parametrize("name", BY_ROW)
def test_rows(name):
    transforms, x = {"head.weight": fr.LoRA(2)}, torch.randn(N, N, N)
    with with_kernel(name) as model:
        params, buffers = fr.init(model, transforms, requires_grad=False)
        stacks = {key: torch.randn(N, *value.shape) for key, value in params.items()}
        found = fr.reparametrize(model, (stacks, buffers), transforms, rows=torch.arange(N))(x)
        for row in range(N):
            member = {key: value[row] for key, value in stacks.items()}, buffers
            expected = fr.materialize(model, member, transforms)(x[row, None])
            assert_close(found[row, None], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", BY_TOKEN)
def test_padding(name):
    transforms, x, real = {"head.weight": fr.Mask()}, torch.randn(N, N, N), WEIGHT > 0
    with with_kernel(name) as model:
        three = model, fr.init(model, transforms), transforms
        found = fr.compress.hessians(*three, [(x, real)], progress=False)["head.weight"]
        inputs = model.function(x)[real]
    assert_close(found, inputs.T @ inputs, atol=1e-4, rtol=1e-4)
