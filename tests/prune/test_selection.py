"""Exact counts and ties, against a stable sort."""

import math

import pytest
import torch
from torch.func import vmap

from functional_reparam import prune
from tests.prune.helpers import holding, joined, masked

SPECIAL = torch.tensor([-math.inf, -3e38, -1.0, -1e-45, -0.0, 0.0, 1e-45, 1.0, 3e38, math.inf])
DRAWS = {
    "normal": torch.randn,
    "constant": torch.ones,
    "bfloat16": lambda shape: torch.randn(shape).bfloat16(),
    "float64": lambda shape: 1 + 1e-13 * torch.randn(shape, dtype=torch.float64),
    "spread float64": lambda shape: torch.randn(shape, dtype=torch.float64),
    "special": lambda shape: SPECIAL[torch.randint(len(SPECIAL), shape)],
    "integers": lambda shape: 2**40 + torch.randint(50, shape),
    "bool": lambda shape: torch.rand(shape) < 0.5,
    "strided": lambda shape: torch.randn(shape[::-1]).T,
}


def by_sorting(scores, alive, count):
    order = scores.argsort(stable=True)
    kept = alive.clone()
    kept[order[alive[order]][: count - int((~alive).sum())]] = False
    return kept


@pytest.mark.parametrize("shapes", [[(7, 5), (3, 9)], [(300, 450), (3, 9)]], ids=["small", "large"])
@pytest.mark.parametrize("kind", DRAWS)
def test_rounds_equal_a_stable_sort(kind, shapes):
    model, (params, buffers), transforms = masked(holding(*map(torch.randn, shapes)))
    buffers["1.weight_mask"][0, 0] = False
    size = len(joined(buffers))
    for count in (1, 2, size // 3, size // 2):
        scores = {name: DRAWS[kind](params[name].shape) for name in transforms}
        expected = by_sorting(joined(scores), joined(buffers), count)
        three = (model, (params, buffers), transforms)
        buffers |= prune.masks(*three, count=count, scores=scores, over="global")
        assert torch.equal(joined(buffers), expected)


@pytest.mark.parametrize("rows", [3, 200])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.complex64])
def test_magnitudes_of_mixed_dtypes(dtype, rows):
    three = masked(holding(torch.randn(rows, 50).to(dtype), torch.randn(rows, 50)))
    scores = torch.cat(
        [weight.detach().abs().double().flatten() for weight in three[1][0].values()]
    )
    expected = by_sorting(scores, joined(three[1][1]), 70 * rows)
    assert torch.equal(joined(prune.masks(*three, 0.7, over="global")), expected)


def test_one_row_larger_than_a_piece():
    three = masked(holding(torch.ones(2, 140_000)))
    kept = joined(prune.masks(*three, count=275_001))
    assert torch.equal(kept, torch.arange(280_000) >= 275_001)


@pytest.mark.filterwarnings("ignore:The new masks prune every")
@pytest.mark.parametrize("kind", DRAWS)
def test_vmap_over_counts_equals_a_stable_sort(kind):
    three = masked(holding(torch.randn(4, 5), torch.randn(2, 3)))
    three[1][1]["0.weight_mask"][2] = False
    scores = {name: DRAWS[kind](weight.shape) for name, weight in three[1][0].items()}
    counts = torch.arange(5, 27)
    found = vmap(lambda n: joined(prune.masks(*three, count=n, scores=scores, over="global")))(
        counts
    )
    for count, kept in zip(counts.tolist(), found, strict=True):
        assert torch.equal(kept, by_sorting(joined(scores), joined(three[1][1]), count))
