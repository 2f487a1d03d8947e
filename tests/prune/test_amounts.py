"""ERK and the schedules."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.func import vmap

from functional_reparam import prune
from tests.prune.helpers import holding, joined, masked, mlp


def erk_by_capping(shapes, sparsity, power):
    """Solve for the scale, make dense whatever overflows, and solve again."""
    free, budget = dict(enumerate(shapes)), (1 - sparsity) * sum(map(math.prod, shapes))
    while free:
        ratios = {i: (sum(shape) / math.prod(shape)) ** power for i, shape in free.items()}
        scale = budget / sum(ratios[i] * math.prod(shape) for i, shape in free.items())
        densest = max(ratios, key=ratios.get)
        if scale * ratios[densest] <= 1:
            break
        budget -= math.prod(free.pop(densest))
    return [math.prod(s) * (scale * ratios[i] if i in free else 1) for i, s in enumerate(shapes)]


@pytest.mark.filterwarnings("ignore:The new masks prune every")
@given(
    st.lists(st.lists(st.integers(1, 12), min_size=1, max_size=4), min_size=1, max_size=3),
    st.floats(0, 1),
    st.sampled_from([0, 0.5, 1, 100]),
)
def test_erk_follows_the_formula_and_adds_up(shapes, sparsity, power):
    shapes = shapes + shapes[:1]
    three = masked(holding(*map(torch.randn, shapes)))
    masks = prune.masks(*three, prune.erk(*three, sparsity, power=power))
    assert (~joined(masks)).sum() == round(sparsity * len(joined(masks)))
    kept = [int(mask.sum()) for mask in masks.values()]
    assert kept == pytest.approx(erk_by_capping(shapes, sparsity, power), abs=1.5)


def test_erk_never_falls_and_works_under_vmap():
    three = masked(holding(*map(torch.randn, [(9, 9), (9, 9), (3, 2, 3, 3), (4,)])))
    levels = torch.linspace(0, 1, 221, dtype=torch.float64)
    table = torch.stack(list(vmap(lambda level: prune.erk(*three, level))(levels).values()), 1)
    assert (table.diff(dim=0) >= 0).all()
    assert table[99].tolist() == list(prune.erk(*three, levels[99].item()).values())


def test_polynomial_schedule():
    def at(step, **options):
        return prune.polynomial_schedule(step, 0.9, start=10, end=50, initial=0.1, **options)

    assert [at(step) for step in (0, 9, 10, 50, 99)] == [0, 0, 0.1, 0.9, 0.9]
    assert at(20) == pytest.approx(0.9 - 0.8 * 0.75**3)
    assert at(20, power=1) == pytest.approx(0.3)
    assert [at(step, every=15) for step in (24, 25, 49, 50)] == [0.1, at(25), at(40), 0.9]
    assert vmap(at)(torch.arange(60)).tolist() == pytest.approx([at(step) for step in range(60)])
    assert [prune.polynomial_schedule(step, 0.5, start=3, end=3) for step in (2, 3)] == [0, 0.5]


def test_gradual_pruning_is_exact_at_every_step():
    three = masked(mlp())
    for step in range(12):
        before, level = joined(three[1][1]), prune.polynomial_schedule(step, 0.8, end=10)
        scores = prune.random_scores(*three)
        three[1][1].update(prune.masks(*three, prune.erk(*three, level), scores=scores))
        after = joined(three[1][1])
        assert (~after).sum() == round(144 * level) and not (after & ~before).any()


def test_cosine_schedule():
    found = [prune.cosine_schedule(step, 0.4, end=30) for step in (0, 10, 30, 31)]
    assert found == pytest.approx([0.4, 0.3, 0, 0])


@pytest.mark.parametrize(
    "bad",
    [{"final": 90}, {"step": -1}, {"start": 11}, {"every": 0}, {"power": 0}, {"initial": math.nan}],
    ids=str,
)
def test_bad_schedules(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        prune.polynomial_schedule(**{"step": 1, "final": 0.5, "end": 10} | bad)
