"""Quantize against torch's fake quantization, and against its definition."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from transformers.pytorch_utils import Conv1D

import functional_reparam as fr

OPTIONS = st.builds(
    fr.Quantize,
    st.integers(2, 8),
    affine=st.booleans(),
    per=st.sampled_from(["tensor", "channel", 1, 4, 100]),
    learned=st.booleans(),
)


def holding(weight):
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False)
    layer.weight = nn.Parameter(weight)
    return layer


def quantized(layer, transform, originals=None):
    transforms = {"weight": transform}
    return fr.derive(layer, originals or fr.init(layer, transforms), transforms)["weight"]


@pytest.mark.parametrize(("bits", "affine"), list(itertools.product([2, 4, 8], [False, True])))
@pytest.mark.parametrize(("per", "rows"), [("tensor", 1), ("channel", 6), (4, 18)])
def test_computed_scales_match_torch(per, rows, bits, affine):
    weight = torch.randn(6, 12) + torch.linspace(-3, 3, 6)[:, None]
    theirs = weight.view(rows, -1).clone().requires_grad_()
    low, high = (0, 2**bits - 1) if affine else (1 - 2 ** (bits - 1), 2 ** (bits - 1) - 1)
    observer = torch.ao.quantization.PerChannelMinMaxObserver(
        dtype=torch.qint32,
        qscheme=torch.per_channel_affine if affine else torch.per_channel_symmetric,
        quant_min=low,
        quant_max=high,
    )
    observer(theirs)
    scale, zero = observer.calculate_qparams()
    expected = torch.fake_quantize_per_channel_affine(theirs, scale, zero.int(), 0, low, high)

    ours, probe = weight.clone().requires_grad_(), torch.randn(6, 12)
    found = quantized(holding(weight), fr.Quantize(bits, affine=affine, per=per), {"weight": ours})
    assert_close(found, expected.view(6, 12))
    found.backward(probe), expected.backward(probe.view(rows, -1))
    assert_close(ours.grad, theirs.grad.view(6, 12))


@pytest.mark.parametrize("affine", [False, True])
def test_learned_scales_match_torch(affine):
    layer, transform = holding(torch.randn(5, 40)), fr.Quantize(3, affine=affine, learned=True)
    params, _ = fr.init(layer, {"weight": transform})
    params["weight_log_scale"].data -= 0.7  # Now some entries are clamped.
    weight = layer.weight.detach().clone().requires_grad_()
    scale = params["weight_log_scale"].detach().exp().flatten().requires_grad_()
    zero = params.get("weight_zero_point", torch.zeros(5)).detach().flatten().requires_grad_()
    expected = torch._fake_quantize_learnable_per_channel_affine(
        weight, scale, zero, 0, *((0, 7) if affine else (-3, 3))
    )
    found, probe = quantized(layer, transform, params), torch.randn(5, 40)
    assert_close(found, expected)
    found.backward(probe), expected.backward(probe)
    assert (weight.grad == 0).any()
    assert_close(params["weight"].grad, weight.grad)
    assert_close(params["weight_log_scale"].grad.flatten(), scale.grad * scale)
    if affine:
        assert_close(params["weight_zero_point"].grad.flatten(), zero.grad)


@pytest.mark.parametrize("per", ["channel", 2])
def test_channels_follow_the_layout(per):
    transform = fr.Quantize(3, per=per)
    for layer, as_rows in [
        (Conv1D(3, 5), lambda w: w.T),
        (nn.Embedding(5, 3), lambda w: w.T),
        (nn.Conv2d(2, 3, 2), lambda w: w.flatten(1)),
        (
            nn.ConvTranspose1d(4, 6, 2, groups=2),
            lambda w: torch.cat([half.transpose(0, 1).flatten(1) for half in w.chunk(2)]),
        ),
    ]:
        expected = quantized(holding(as_rows(layer.weight.detach())), transform)
        assert_close(as_rows(quantized(layer, transform)), expected)


def test_a_short_last_group_has_its_own_scale():
    weight = torch.tensor([[3.0, 1.2, 0.6, 0.1, 0.05]])
    found = quantized(holding(weight), fr.Quantize(3, per=2))
    assert_close(found, torch.tensor([[3.0, 1.0, 0.6, 0.0, 0.05]]))


def test_a_vector_is_one_channel():
    originals = {"weight": torch.tensor([3.0, 1.2, -0.4])}
    found = quantized(nn.LayerNorm(3, bias=False), fr.Quantize(3), originals)
    assert_close(found, torch.tensor([3.0, 1.0, 0.0]))


@given(OPTIONS, st.sampled_from([torch.float32, torch.bfloat16]), st.floats(-3, 3))
def test_a_mask_keeps_its_zeros(transform, dtype, shift):
    layer, chain = holding((torch.randn(4, 10) + shift).to(dtype)), (fr.Mask(), transform)
    params, buffers = fr.init(layer, {"weight": chain})
    params = {k: (v + 3 * torch.randn_like(v)).detach().requires_grad_() for k, v in params.items()}
    mask = buffers["weight_mask"] = torch.rand(4, 10) < 0.5
    weight = quantized(layer, chain, (params, buffers))
    weight.sum().backward()
    assert not weight[~mask].any() and not params["weight"].grad[~mask].any()


@given(OPTIONS, st.lists(st.integers(-6, 6), min_size=6, max_size=6))
def test_quantizing_twice_changes_nothing(transform, values):
    """Small whole numbers make ties, at which both ends of an affine range could round inward."""
    once = quantized(holding(torch.tensor(values).view(2, 3).float()), transform).detach()
    assert_close(quantized(holding(once), transform), once)


@pytest.mark.parametrize("bits", [1, 2, 4])
def test_a_tie_still_uses_the_whole_grid(bits):
    half = 2 ** (bits - 1) - 0.5
    for low in (-half, -0.5):
        weight = torch.tensor([[low, low + 2 * half]])
        found = quantized(holding(weight), fr.Quantize(bits, affine=True))
        assert found.max() - found.min() == 2 * half
        assert (found - weight).abs().max() == 0.5


@pytest.mark.parametrize("affine", [False, True])
def test_a_learned_grid_is_found_again(affine):
    """After training, a channel need not reach the grid's ends."""
    levels = torch.tensor([[5, -3, 0, 2], [-7, 7, 1, 0], [3, 3, 2, 6], [0, 0, 0, 0]])
    weight, transform = levels * torch.rand(4, 1), fr.Quantize(4, affine=affine, learned=True)
    assert_close(quantized(holding(weight), transform), weight)


def test_assign_keeps_a_learned_scale_and_refuses_what_is_off_the_grid():
    layer, transforms = nn.Linear(9, 4), {"weight": fr.Quantize(4, learned=True)}
    params, _ = fr.init(layer, transforms)
    params["weight_log_scale"].data += 2
    weights = {"weight": quantized(layer, transforms["weight"], params).detach()}
    after = fr.assign(layer, params, transforms, weights)
    assert after["weight_log_scale"] is params["weight_log_scale"]
    with pytest.raises(ValueError, match="cannot reach"):
        fr.assign(layer, params, transforms, {"weight": torch.randn(4, 9)})


def test_a_channel_of_zeros_gets_a_scale_that_it_can_learn_under():
    weight = torch.tensor([[0.0, 0.0], [0.07, -0.02]])
    params, _ = fr.init(holding(weight), {"weight": fr.Quantize(4, learned=True)})
    assert_close(params["weight_log_scale"].exp(), torch.full((2, 1), 0.01))


@pytest.mark.parametrize("learned", [False, True])
def test_training_finds_a_weight_on_the_grid(learned):
    wanted, x = 0.3 * torch.randint(-1, 2, (4, 8)), torch.randn(64, 8)
    layer, transform = nn.Linear(8, 4, bias=False), fr.Quantize(2, learned=learned)
    params, _ = fr.init(layer, {"weight": transform})
    net = fr.reparametrize(layer, params, {"weight": transform})
    optimizer = torch.optim.Adam(params.values(), 0.02)
    for _ in range(150):
        optimizer.zero_grad()
        (net(x) - x @ wanted.T).square().mean().backward()
        optimizer.step()
    assert_close(quantized(layer, transform, params), wanted, atol=0.03, rtol=0)


def definition_of(transform):
    """The weight with the rounding error, and which entries are clamped, held constant."""

    def computed(tensors, held):
        layer = holding(held["weight"])
        return quantized(layer, transform, held) + tensors["weight"] - held["weight"]

    def learned(tensors, held):
        scale, steps = tensors["weight_log_scale"].exp(), 2**transform.bits - 1
        ratio = held["weight"] / held["weight_log_scale"].exp()
        low = moving = -(steps // 2)
        if transform.affine:
            low = -held["weight_zero_point"].round().clamp(0, steps)
            moving = low + held["weight_zero_point"] - tensors["weight_zero_point"]
        width = steps if transform.affine else steps - 1
        inside = tensors["weight"] + scale * (ratio.round() - ratio)
        above = torch.where(ratio.round() > low + width, scale * (moving + width), inside)
        return torch.where(ratio.round() < low, scale * moving, above)

    return learned if transform.learned else computed


@pytest.mark.parametrize(
    "transform",
    [
        fr.Quantize(2),
        fr.Quantize(2, affine=True, per=5),
        fr.Quantize(2, learned=True, per="tensor"),
        fr.Quantize(2, affine=True, learned=True),
    ],
    ids=repr,
)
def test_contract(transform):
    def has_few_values(weight, tolerance):
        groups = weight.split(transform.per, 1) if transform.per == 5 else [weight]
        rows = [weight] if transform.per == "tensor" else [row for g in groups for row in g]
        return all(len(row.unique()) <= 3 + transform.affine for row in rows)

    fr.testing.check_transform(
        transform,
        nn.Linear(8, 3),
        constraint=has_few_values,
        members=[0.3 * torch.tensor([1, -1, 0, 1, 0, -1, 1, 0]).double().repeat(3, 1)]
        * (not transform.affine),
        definition=definition_of(transform),
    )


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: fr.Quantize(0), "bits must be a whole number"),
        (lambda: fr.Quantize(4.0), "bits must be a whole number"),
        (lambda: fr.Quantize(32), "at most 16"),
        (lambda: fr.Quantize(1), "holds nothing but zero"),
        (lambda: fr.Quantize(4, per="group"), "'tensor', 'channel' or a group size"),
        (lambda: fr.Quantize(4, per=0), "'tensor', 'channel' or a group size"),
        (lambda: fr.Quantize(4, affine="no"), "affine"),
        (lambda: quantized(holding(torch.ones(2, 2) * 1j), fr.Quantize(4)), "is torch.complex64"),
    ],
)
def test_nonsense_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()
