"""`rows=` and padding behind the layers for which a GPU has operators of its own."""

import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import functional_reparam as fr
from tests.compress.helpers import SMALL
from tests.cuda.helpers import CLOSE, on_each_device

pytestmark = on_each_device
N = 8  # Every size, so that none can be told from another.


class Before(nn.Module):
    """A head after some function of a layer."""

    def __init__(self, layer, function):
        super().__init__()
        self.layer, self.function, self.head = layer, function, nn.Linear(N, N)

    def forward(self, x, attention_mask=None):
        return self.head(self.function(self.layer, x))


def first(layer, x):
    return layer(x)[0]


def plainly(layer, x):
    return layer(x)


def attention(dtype):
    def attend(layer, x):
        heads = x[:, None].expand(-1, N, -1, -1).to(dtype)
        return F.scaled_dot_product_attention(heads, heads, heads).mean(1).float()

    return attend


def resampled(layer, x):
    grid = F.affine_grid(x[:, :2, :3], (len(x), 1, N, N), align_corners=True)
    return F.grid_sample(x[:, None], grid, align_corners=True)[:, 0]


def from_a_state(layer, x):
    steps = torch.ones(len(x), N, N, device=x.device).cumsum(0) * 0
    return layer(steps, x[None, :, 0].contiguous())[0]


BY_TOKEN = {
    "GRU": lambda: Before(nn.GRU(N, N, 2, batch_first=True), first),
    "LSTM": lambda: Before(nn.LSTM(N, 2 * N, proj_size=N, batch_first=True), first),
    "RNN": lambda: Before(nn.RNN(N, N // 2, bidirectional=True, batch_first=True), first),
    "RMSNorm": lambda: Before(nn.RMSNorm(N), plainly),
    "LogSigmoid": lambda: Before(nn.LogSigmoid(), plainly),
    "attention": lambda: Before(None, attention(torch.float32)),
    "half attention": lambda: Before(None, attention(torch.bfloat16)),
    "index on the CPU": lambda: Before(None, lambda _, x: x[:, :, torch.arange(N).flip(0)]),
}
BY_ROW = BY_TOKEN | {
    "last state": lambda: Before(nn.GRU(N, N), lambda m, x: m(x.transpose(0, 1))[1][0]),
    "first state": lambda: Before(nn.GRU(N, N, batch_first=True), from_a_state),
    "GRUCell": lambda: Before(nn.GRUCell(N, N), lambda m, x: m(x[:, 0], x[:, 1])),
    "LSTMCell": lambda: Before(nn.LSTMCell(N, N), lambda m, x: m(x[:, 0])[1]),
    "BatchNorm": lambda: Before(nn.BatchNorm1d(N), plainly),
    "InstanceNorm": lambda: Before(nn.InstanceNorm1d(N, affine=True), plainly),
    "depthwise": lambda: Before(nn.Conv1d(N, N, 3, padding=1, groups=N), plainly),
    "resampling": lambda: Before(None, resampled),
    "encoder": lambda: Before(nn.TransformerEncoderLayer(N, 2, N, batch_first=True), plainly),
}


def members(model, transforms):
    """Stacks of two members, the buffers, and each member as a plain model."""
    params, buffers = fr.init(model.requires_grad_(False), transforms)
    stacks = {key: torch.randn(2, *x.shape, device=x.device) / 4 for key, x in params.items()}
    each = [({key: x[i] for key, x in stacks.items()}, buffers) for i in range(2)]
    return stacks, buffers, [fr.materialize(model, own, transforms) for own in each]


@pytest.mark.parametrize("name", BY_ROW)
def test_rows(device, name):
    model, transforms = BY_ROW[name]().to(device).eval(), {"head.weight": fr.LoRA(2)}
    stacks, buffers, plain = members(model, transforms)
    x, rows = torch.randn(N, N, N, device=device), torch.arange(N) % 2
    expected = torch.cat([plain[member](row) for member, row in zip(rows, x.split(1), strict=True)])
    net = fr.reparametrize(model, (stacks, buffers), transforms, rows=rows)
    assert_close([net(x), net(x)], [expected, expected], **CLOSE)


@pytest.mark.parametrize("name", BY_TOKEN)
def test_padding(device, name):
    model, transforms = BY_TOKEN[name]().to(device).eval(), {"head.weight": fr.Mask()}
    x = torch.randn(N, N, N, device=device)
    real = torch.ones(N, N, device=device).tril().bool()
    three = model, fr.init(model, transforms), transforms
    found = fr.compress.hessians(*three, [(x, real)], progress=False)["head.weight"]
    inputs = model.function(model.layer, x)[real].detach()
    assert_close(found, inputs.T @ inputs, atol=0.05, rtol=0.01)


def test_generating_by_row(device):
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**SMALL)).to(device).eval()
    transforms = dict.fromkeys(fr.select(model, "*proj.weight"), fr.LoRA(2))
    stacks, buffers, plain = members(model, transforms)
    tokens = torch.randint(3, 16, (2, 3), device=device)
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "pad_token_id": 0}
    expected = torch.cat([plain[i].generate(tokens[i, None], **options) for i in range(2)])
    rows = torch.arange(2, device=device)
    net = fr.reparametrize(model, (stacks, buffers), transforms, rows=rows, method="generate")
    assert_close([net(tokens, **options), net(tokens, **options)], [expected, expected])
