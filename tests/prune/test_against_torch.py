"""Without ties, masks equal those of torch.nn.utils.prune."""

import copy
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils import prune as torch_prune

from functional_reparam import prune
from tests.prune.helpers import holding, masked

pytestmark = pytest.mark.filterwarnings("ignore:The new masks prune every")

SHAPES = st.lists(st.integers(1, 7), min_size=1, max_size=4)
MATRICES = st.lists(st.integers(1, 10), min_size=2, max_size=4)
# Twentieths often land on half an entry, where the rounding rule shows.
AMOUNTS = st.floats(0, 1) | st.integers(0, 20).map(lambda n: n / 20)


def pair(*shapes):
    model = holding(*[torch.randn(shape, dtype=torch.float64) for shape in shapes])
    return masked(model), copy.deepcopy(model)


def assert_like(masks, oracle):
    assert list(masks) == [name for name, _ in oracle.named_buffers()]
    for key, mask in oracle.named_buffers():
        assert masks[key].dtype == torch.bool and torch.equal(masks[key], mask.bool())


@given(SHAPES, AMOUNTS, st.booleans())
def test_l1_and_importance_scores(shape, amount, scored):
    three, oracle = pair(shape)
    score = torch.rand(shape, dtype=torch.float64) if scored else None
    torch_prune.l1_unstructured(oracle[0], "weight", amount, importance_scores=score)
    assert_like(prune.masks(*three, amount, scores={"0.weight": score} if scored else None), oracle)


@given(MATRICES, AMOUNTS, st.sampled_from([1, 2, 3.5, math.inf, -math.inf]), st.data())
def test_ln_structured(shape, amount, norm, data):
    dim = data.draw(st.integers(-len(shape), len(shape) - 1))
    score = torch.randn(shape, dtype=torch.float64) if data.draw(st.booleans()) else None
    three, oracle = pair(shape)
    torch_prune.ln_structured(oracle[0], "weight", amount, norm, dim, importance_scores=score)
    scores = None if score is None else {"0.weight": score}
    assert_like(
        prune.masks(*three, amount, scores=scores, pattern=prune.Channel(dim, norm)), oracle
    )


@given(st.lists(SHAPES, min_size=1, max_size=4), AMOUNTS, st.booleans(), st.booleans())
def test_global(shapes, amount, scored, large):
    three, oracle = pair(*shapes, *[(130, 130)] * large)
    scores = {name: torch.rand_like(weight) for name, weight in three[1][0].items()}
    weights = [(layer, "weight") for layer in oracle]
    theirs = dict(zip(weights, scores.values(), strict=True)) if scored else None
    torch_prune.global_unstructured(weights, torch_prune.L1Unstructured, theirs, amount=amount)
    assert_like(
        prune.masks(*three, amount, scores=scores if scored else None, over="global"), oracle
    )


@given(st.lists(MATRICES, min_size=1, max_size=3), st.lists(AMOUNTS, min_size=2, max_size=4))
def test_repeated_global_rounds_with_training_between(shapes, amounts):
    (model, (params, buffers), transforms), oracle = pair(*shapes)
    for amount in amounts:
        for name, layer in zip(params, oracle, strict=True):
            params[name] = torch.randn_like(params[name])
            layer.weight.data = params[name] * buffers[f"{name}_mask"]
        weights = [(layer, "weight") for layer in oracle]
        torch_prune.global_unstructured(weights, torch_prune.L1Unstructured, amount=amount)
        count = sum(int((mask == 0).sum()) for mask in oracle.buffers())
        buffers |= prune.masks(model, (params, buffers), transforms, count=count, over="global")
        assert_like(buffers, oracle)


@given(MATRICES, st.lists(AMOUNTS, min_size=2, max_size=3))
def test_repeated_channel_rounds_and_then_entries(shape, amounts):
    (model, (params, buffers), transforms), oracle = pair(shape)
    for index, amount in enumerate(amounts, 1):
        pattern = prune.Channel(0, 1) if index < len(amounts) else None
        if pattern:
            torch_prune.ln_structured(oracle[0], "weight", amount, 1, 0)
        else:
            torch_prune.l1_unstructured(oracle[0], "weight", amount)
        count = int((oracle[0].weight_mask == 0).sum())
        buffers |= prune.masks(model, (params, buffers), transforms, count=count, pattern=pattern)
        assert_like(buffers, oracle)
