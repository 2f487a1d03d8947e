import pytest
import torch
from torch import nn

import functional_reparam as fr
from tests.oracle import mlp


@pytest.mark.parametrize("requires_grad", [True, False])
def test_summary_counts(requires_grad):
    model, transforms = mlp(), {"0.weight": (fr.LowRank(2), fr.Mask())}
    params, buffers = fr.init(model, transforms, requires_grad=requires_grad)
    buffers["0.weight_mask"] = torch.arange(24).view(6, 4) < 6
    table = fr.summary(model, (params, buffers), transforms)
    row = table.rows["0.weight"]
    assert (row.chain, row.shape) == ("LowRank(rank=2) -> Mask()", (6, 4))
    assert (row.trainable, row.fixed, row.sparsity, row.bytes) == (20, 24, 0.75, 20 * 4 + 24)
    assert (table.total.trainable, table.total.sparsity) == (20 + 6 + 18 + 3, 18 / 51)
    assert "75.0%" in str(table).splitlines()[1]


def test_the_callables_repr():
    model, transforms = mlp(), {"0.weight": (fr.Mask(name="a"), torch.tanh)}
    net = fr.reparametrize(model, fr.init(model, transforms), transforms, training=False)
    assert repr(net) == (
        "reparametrize(\n  Sequential,\n  0.weight: Mask(name='a') -> tanh,\n  training=False,\n)"
    )


def test_a_large_model_prints_in_a_few_lines():
    model = nn.Sequential(*[nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)) for _ in range(100)])
    chain = fr.Mask(), fr.Quantize(4, affine=True), fr.LoRA(2)
    transforms = dict.fromkeys(fr.select(model, "*.0.weight"), chain)
    table = fr.summary(model, fr.init(model, transforms), transforms)
    lines = str(table).splitlines()
    assert (len(table.rows), len(lines)) == (700, 9)
    assert lines[1].split()[:5] == ["*.*.weight", "×100", "[1]", "(4,", "4)"]
    assert lines[-1].startswith("[1] Mask() -> Quantize")


def test_zeros_in_biases_and_statistics_are_not_sparsity():
    norm = nn.BatchNorm1d(4)
    assert fr.summary(norm, fr.init(norm, {}), {}).total.sparsity == 0
