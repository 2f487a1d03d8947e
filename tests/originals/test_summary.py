import pytest
import torch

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
