"""Patterns and layouts, against the layout that each layer's own Jacobian reveals."""

import pytest
import torch
from torch import nn

import functional_reparam as fr
from functional_reparam import prune
from tests.prune.helpers import LAYERS, holding, jacobian, joined, layer_and_input, masked


def wiring(kind):
    """A layer, and for each entry of its weight the output and the input that it connects."""
    layer, x = layer_and_input(kind)
    dim, shape = LAYERS[kind][2], layer.weight.shape

    def reached(x):
        return jacobian(layer, x).flatten(-len(shape)).ne(0)

    found = reached(x)
    outputs = found.movedim(dim % (found.ndim - 1), 0).flatten(1, -2).any(1).int().argmax(0)
    if kind == "Embedding":
        probes = torch.arange(8)[:, None]
    else:
        probes = [
            torch.zeros_like(x).index_fill(dim, torch.tensor(i), 1) for i in range(x.shape[dim])
        ]
    inputs = torch.stack([reached(probe).flatten(0, -2).any(0) for probe in probes]).int().argmax(0)
    return layer, outputs.reshape(shape), inputs.reshape(shape)


def assert_keeps_highest(mask, scores, pools, share):
    for pool in pools.unique():
        kept, values = mask[pools == pool], scores[pools == pool]
        assert kept.sum() == len(kept) * share
        assert values[kept].min() > values[~kept].max()


@pytest.mark.parametrize("kind", LAYERS)
def test_real_layouts(kind):
    layer, outputs, inputs = wiring(kind)
    three, size = masked(layer), layer.weight.detach().abs()

    def mask(*args, **kwargs):
        return prune.masks(*three, *args, **kwargs)["weight_mask"]

    assert_keeps_highest(mask(0.75, over="output"), size, outputs, 0.25)
    taps = torch.arange(size[0, 0].numel()).reshape(size.shape[2:])
    runs = (outputs * 100 + inputs // 4) * 100 + taps
    assert_keeps_highest(mask(pattern=prune.NofM(1, 4)), size, runs, 0.25)
    for side, channels in (("out", outputs), ("in", inputs)):
        norms = torch.stack([size[channels == c].sum() for c in channels.unique()])
        expected = torch.isin(channels, norms.topk(len(norms) // 2).indices)
        assert torch.equal(mask(0.5, pattern=prune.Channel(side, norm=1)), expected)
    for over, expected in (
        ("output", mask(0.5, over="output")),
        (4, mask(pattern=prune.NofM(2, 4))),
    ):
        learned = masked(layer, prune.TopK(0.5, over=over))
        assert torch.equal(fr.derive(*learned)["weight"] != 0, expected)


@pytest.mark.parametrize(
    "choice",
    [{"over": "output"}, {"pattern": prune.NofM(2, 4)}, {"pattern": prune.Channel("in")}],
    ids=str,
)
def test_an_unknown_layout_is_refused_and_can_be_stated(choice):
    linear = nn.Linear(8, 4)
    model = holding(linear.weight.detach().T)
    with pytest.raises(ValueError, match=r"'0.weight'.*fr.Mask\(layout="):
        prune.masks(*masked(model), 0.5, **choice)
    stated = masked(model, fr.Mask(layout=fr.Layout(out_dim=1, in_dim=0)))
    expected = prune.masks(*masked(linear), 0.5, **choice)["weight_mask"].T
    assert torch.equal(prune.masks(*stated, 0.5, **choice)["0.weight_mask"], expected)


@pytest.mark.parametrize("norm", [1, 2])
def test_blocks_with_the_lowest_norms_go(norm):
    weight = torch.randn(4, 9, 2)
    mask = joined(
        prune.masks(*masked(holding(weight)), 0.3, pattern=prune.Block([2, 3], norm=norm))
    )
    blocks = [
        (slice(i, i + 2), slice(j, j + 3), k) for i in (0, 2) for j in (0, 3, 6) for k in (0, 1)
    ]
    expected = torch.ones(4, 9, 2, dtype=torch.bool)
    for block in sorted(blocks, key=lambda block: weight[block].flatten().norm(norm))[:4]:
        expected[block] = False
    assert torch.equal(mask, expected.flatten())


@pytest.mark.parametrize("amount", [{"sparsity": 0.25}, {"count": 4}], ids=str)
def test_blocks_per_output(amount):
    layer = nn.Linear(16, 6)
    mask = prune.masks(*masked(layer), **amount, pattern=prune.Block((2, 4)), over="output")
    norms = nn.functional.avg_pool2d(layer.weight.square()[None], (2, 4))[0]
    expected = (norms > norms.amin(1, keepdim=True)).repeat_interleave(2, 0).repeat_interleave(4, 1)
    assert torch.equal(mask["weight_mask"], expected)


@pytest.mark.parametrize("sparsity", [0.1, 0.33, 0.5, 0.61])
def test_global_channels_of_unequal_size_come_nearest_and_repeat(sparsity):
    model, (params, buffers), transforms = masked(holding(torch.randn(9, 7), torch.randn(12, 5)))
    buffers["0.weight_mask"][:5, 0] = False
    rows = [(key, i) for key, mask in buffers.items() for i in range(len(mask))]
    rows.sort(key=lambda r: (params[r[0][:-5]] * buffers[r[0]])[r[1]].norm().item())
    trial, prefixes = fr.clone(buffers), []
    for key, i in rows:
        trial[key][i] = False
        prefixes.append(joined(trial))
    expected = min(prefixes, key=lambda kept: abs((~kept).sum() - sparsity * 123))
    for _ in range(2):
        three = (model, (params, buffers), transforms)
        buffers |= prune.masks(*three, sparsity, pattern=prune.Channel(0), over="global")
        assert torch.equal(joined(buffers), expected)


def test_patterns_count_exactly_on_constants():
    layer = nn.Linear(8, 4).bfloat16()
    nn.init.ones_(layer.weight)
    three, index = masked(layer), torch.arange(32)
    assert torch.equal(joined(prune.masks(*three, pattern=prune.NofM(1, 4))), index % 4 == 3)
    assert torch.equal(joined(prune.masks(*three, count=3, over="output")), index % 8 >= 3)
    assert torch.equal(joined(prune.masks(*three, 0.5, pattern=prune.Channel())), index >= 16)


def test_n_of_m_revives_nothing_and_tightens():
    model, (params, buffers), transforms = masked(nn.Linear(8, 1))
    buffers["weight_mask"] = torch.tensor([[0, 0, 0, 1, 1, 1, 1, 1]]).bool()
    scores = {"weight": -torch.arange(8.0)[None]}
    for n, expected in ((2, [0, 0, 0, 1, 1, 1, 0, 0]), (1, [0, 0, 0, 1, 1, 0, 0, 0])):
        three = (model, (params, buffers), transforms)
        buffers |= prune.masks(*three, scores=scores, pattern=prune.NofM(n, 4))
        assert joined(buffers).tolist() == expected
