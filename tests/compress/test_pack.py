"""Packed and sparse storage against the masked and fake-quantized weights that it replaces."""

import dataclasses

import pytest
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.func import grad, hessian, vmap
from torch.testing import assert_close

import functional_reparam as fr
from functional_reparam.compress import Packed, Sparse, _packed, pack

LAYERS = {
    "linear": (lambda: nn.Linear(21, 6), (2, 3, 21)),
    "conv1d of transformers": (lambda: hf.pytorch_utils.Conv1D(6, 21), (2, 3, 21)),
    "transposed": (lambda: nn.ConvTranspose1d(4, 6, 3, groups=2), (2, 4, 5)),
}
CHAINS = [
    fr.Mask(),
    (fr.WeightNorm(), fr.Mask(), fr.LoRA(2)),
    (fr.Mask(), fr.Quantize(3, affine=True, per=8), fr.LoRA(2), fr.IA3()),
    (fr.Quantize(4, learned=True, per="tensor"), fr.Mask(), fr.DoRA(2)),
]


def started(module, chain, density=0.3):
    transforms = {"weight": chain}
    params, buffers = fr.init(module, transforms)
    params = fr.apply(lambda t: t + 0.1 * torch.randn_like(t), params)
    buffers |= {k: torch.rand(v.shape) < density for k, v in buffers.items() if "mask" in k}
    return module, (params, buffers), transforms


@given(
    bits=st.integers(2, 16),
    affine=st.booleans(),
    learned=st.booleans(),
    per=st.sampled_from(["tensor", "channel", 1, 4, 64]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float64]),
    layer=st.sampled_from(list(LAYERS)),
)
def test_codes_give_the_same_bits(bits, affine, learned, per, dtype, layer):
    torch.manual_seed(bits)
    link = fr.Quantize(bits, affine=affine, learned=learned, per=per)
    module, *rest = started(LAYERS[layer][0]().to(dtype), (fr.Mask(), link))
    packed = pack(module, *rest)
    assert_close(fr.derive(module, *packed), fr.derive(module, *rest), atol=0, rtol=0)
    assert list(packed[0][0]) == ["bias"]


def test_codes_take_their_bits_and_no_more():
    for bits in (1, 3, 4, 11):
        (_, buffers), _ = pack(*started(nn.Linear(64, 10), fr.Quantize(bits, affine=True)))
        assert buffers["weight_codes"].nbytes * 8 == 640 * bits


@pytest.mark.parametrize("chain", CHAINS, ids=str)
@pytest.mark.parametrize("layer", LAYERS)
def test_every_way_to_run(layer, chain, tmp_path, monkeypatch):
    monkeypatch.setattr(_packed, "_TILE", 90)
    module, *before = started(LAYERS[layer][0]().double(), chain)
    after, x = pack(module, *before), torch.randn(LAYERS[layer][1]).double().requires_grad_()
    kept = [key for key in after[0][0] if key in before[0][0]]
    assert all(after[0][0][key] is before[0][0][key] for key in kept)

    def derivatives(originals, transforms):
        net, leaves = (
            fr.reparametrize(module, originals, transforms),
            [x, *map(originals[0].get, kept)],
        )
        once = torch.autograd.grad(net(x).sin().sum(), leaves)
        first = torch.autograd.grad(net(x).sin().sum(), leaves, create_graph=True)
        second = torch.autograd.grad(first[0].square().sum(), leaves)
        return net(x), once, second, vmap(grad(lambda x: net(x[None]).sin().sum()))(x)

    expected = derivatives(*before)
    assert_close(derivatives(*after), expected)
    fr.save(tmp_path / "file", *after)
    for net in (
        fr.reparametrize(module, *fr.load(tmp_path / "file")),
        fr.as_module(module, *after),
        fr.materialize(module, *after),
        torch.compile(fr.reparametrize(module, *after), backend="eager", fullgraph=True),
    ):
        assert_close(net(x), expected[0])
    single = fr.reparametrize(module, fr.to(after[0], torch.float32), after[1])(x.float())
    assert_close(single, expected[0].float(), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("density", [0.0, 0.1, 0.9])
@pytest.mark.parametrize("batch", [1, 5, 200])
def test_each_sparse_kernel_trains_the_values(batch, density):
    module, (params, buffers), transforms = started(nn.Linear(9, 7).double(), fr.Mask(), density)
    (packed, indices), sparse = pack(module, (params, buffers), transforms)
    x, mask = torch.randn(batch, 9).double().requires_grad_(), buffers["weight_mask"]
    leaf = params["weight"].detach()[mask].requires_grad_()

    def plain(values):
        return (
            nn.functional.linear(
                x, torch.zeros(7, 9).double().index_put((mask,), values), params["bias"]
            )
            .sin()
            .sum()
        )

    def ours(values):
        return (
            fr.reparametrize(module, (packed | {"weight_values": values}, indices), sparse)(x)
            .sin()
            .sum()
        )

    def derivatives(f):
        once = torch.autograd.grad(f(leaf), [leaf, x])
        (first,) = torch.autograd.grad(f(leaf), x, create_graph=True)
        return f(leaf), once, torch.autograd.grad(first.square().sum(), leaf)

    assert_close(packed["weight_values"], leaf)
    assert packed["weight_values"].requires_grad
    assert_close(derivatives(ours), derivatives(plain))
    if density:
        assert_close(hessian(ours)(leaf), torch.autograd.functional.hessian(plain, leaf))


def test_backward_keeps_no_weight():
    module, *rest = started(nn.Linear(64, 32).requires_grad_(False), (fr.Quantize(4), fr.LoRA(2)))
    saved, net = [], fr.reparametrize(module, *pack(module, *rest))
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.nbytes), print):
        net(torch.ones(1, 64, requires_grad=True))
    assert max(saved) == 64 * 32 // 2


@pytest.mark.parametrize("link", [fr.Quantize(3, affine=True, per="tensor"), fr.Mask()], ids=repr)
def test_a_stack_of_experts(link):
    module = nn.ParameterDict({"weight": torch.randn(3, 4, 6)})
    three = started(
        module, (dataclasses.replace(link, layout=fr.Layout(1, 2, batch_dims=1)), fr.LoRA(1))
    )
    assert_close(fr.derive(module, *pack(*three)), fr.derive(*three), atol=0, rtol=0)


@pytest.mark.parametrize("link", [Packed(4, affine=True), Sparse()], ids=repr)
def test_the_contract(link):
    checks = "round_trip", "purity", "copies", "compile", "linear"
    fr.testing.check_transform(
        (link, fr.LoRA(1)), nn.Linear(4, 3), checks=checks, dtypes=[torch.float64]
    )


def test_masks_start_from_the_zeros_of_a_checkpoint():
    three = started(nn.Linear(9, 7), fr.Mask())
    _, buffers = fr.init(fr.materialize(*three), {"weight": fr.Mask(from_zeros=True)})
    assert_close(buffers, three[1][1])


def test_refusals():
    layer = nn.Linear(4, 4)
    with pytest.raises(ValueError, match="nothing to pack"):
        pack(*started(layer, fr.LoRA(1)))
    (params, buffers), transforms = pack(*started(layer, fr.Mask(), 1.0))
    buffers["weight_columns"][-1] = 99
    with pytest.raises(ValueError, match="weight_columns"):
        fr.reparametrize(layer, (params, buffers), transforms)(torch.ones(4))
    layer.weight.data[0, 0] = torch.inf
    with pytest.raises(ValueError, match="NaN or infinity"):
        pack(layer, dict(layer.named_parameters()), {"weight": fr.Quantize(4)})
