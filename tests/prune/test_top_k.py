import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import functional_reparam as fr
from functional_reparam import prune
from tests.prune.helpers import holding, masked


@pytest.mark.parametrize(
    ("transform", "pool"),
    [
        (prune.TopK(0.5), 24),
        (prune.TopK(0.5, over="output", learned=False), 8),
        (prune.TopK(0.5, over=4), 4),
    ],
    ids=str,
)
def test_contract(transform, pool):
    def definition(tensors, held):
        scores = held["weight_scores"] if transform.learned else held["weight"].abs()
        mask = (scores.reshape(-1, pool).argsort().argsort() >= pool // 2).reshape(3, 8)
        if transform.learned:
            return tensors["weight"] * (mask + (tensors["weight_scores"] - scores))
        return tensors["weight"] - held["weight"] * ~mask

    fr.testing.check_transform(
        transform,
        nn.Linear(8, 3),
        constraint=lambda weight, _: (weight.reshape(-1, pool) == 0).sum(1) >= pool // 2,
        members=[torch.randn(3, 8).double() * (torch.arange(8) % 2)],
        definition=definition,
    )


def test_counts_are_exact_on_ties_and_nan():
    model, originals, transforms = masked(holding(torch.ones(10).bfloat16()), prune.TopK(0.3))
    assert fr.derive(model, originals, transforms)["0.weight"].tolist() == [0] * 3 + [1] * 7
    model, originals, transforms = masked(
        holding(torch.tensor([math.nan, 1, 2])), prune.TopK(1 / 3, learned=False)
    )
    assert (fr.derive(model, originals, transforms)["0.weight"] == 0).tolist() == [0, 1, 0]


def test_assign_keeps_learned_scores_where_it_can():
    model, (params, _), transforms = masked(holding(torch.ones(4)), prune.TopK(0.5))
    params["0.weight_scores"] = torch.tensor([-1.0, 5, 0, 7])
    same = fr.assign(model, params, transforms, {"0.weight": torch.tensor([0.0, 2, 0, 3])})
    assert same["0.weight_scores"].tolist() == [-1, 5, 0, 7]
    moved = fr.assign(model, params, transforms, {"0.weight": torch.tensor([2.0, 3, 0, 0])})
    assert fr.derive(model, moved, transforms)["0.weight"].tolist() == [2, 3, 0, 0]


def test_scores_alone_find_a_subnetwork_of_frozen_weights():
    layer, transforms = nn.Linear(12, 1, bias=False), {"weight": prune.TopK(0.75)}
    layer.weight.requires_grad_(False).copy_(torch.linspace(0.5, 1, 12))
    teacher, x = layer.weight * (torch.arange(12) < 3), torch.randn(256, 12)
    params, buffers = fr.init(layer, transforms)
    assert list(params) == ["weight_scores"]
    net = fr.reparametrize(layer, (params, buffers), transforms)
    optimizer = torch.optim.SGD(params.values(), 0.1)
    for _ in range(30):
        optimizer.zero_grad()
        (net(x) - x @ teacher.T).square().mean().backward()
        optimizer.step()
    assert_close(fr.derive(layer, (params, buffers), transforms)["weight"], teacher)


def test_refusals():
    for options in ({"sparsity": 50}, {"over": "model"}, {"over": 0}, {"learned": "no"}):
        with pytest.raises(ValueError, match=f"TopK's {next(iter(options))}"):
            prune.TopK(**{"sparsity": 0.5} | options)
    with pytest.raises(ValueError, match="multiple of 4"):
        masked(nn.Linear(6, 4), prune.TopK(0.5, over=4))
    with pytest.raises(ValueError, match="layout="):
        masked(holding(torch.ones(4, 4)), prune.TopK(0.5, over="output"))
