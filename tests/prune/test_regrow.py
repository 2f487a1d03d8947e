import optree
import pytest
import torch
from torch import nn
from torch.func import vmap

import functional_reparam as fr
from functional_reparam import prune
from tests.prune.helpers import assert_same, holding, joined, masked, mlp


def sparse(model, sparsity=0.75):
    three = masked(model)
    three[1][1].update(prune.masks(*three, sparsity, scores=prune.random_scores(*three)))
    return three


@pytest.mark.parametrize("value", [True, 0.5])
def test_one_step_by_hand(value):
    model, (params, buffers), transforms = masked(holding(torch.arange(1.0, 9)))
    buffers["0.weight_mask"] = (torch.arange(8) < 4) * value
    scores = {"0.weight": torch.tensor([0, 8, 9, 9, 1, 2, 7, 3])}
    new, grown = prune.regrow(model, (params, buffers), transforms, 0.5, grow_scores=scores)
    # Entries 0 and 1 are dropped. Entry 1 wins its place back, and entry 6 is new.
    assert_same(grown, {"0.weight": torch.arange(8) == 6})
    assert new[1]["0.weight_mask"].tolist() == [0, value, value, value, 0, 0, 1, 0]
    assert new[1]["0.weight_mask"].dtype == buffers["0.weight_mask"].dtype
    assert new[0]["0.weight"].tolist() == [1, 2, 3, 4, 5, 6, 0, 8]
    assert new[0]["0.weight"].is_leaf and new[0]["0.weight"].requires_grad
    assert params["0.weight"][6] == 7 and not buffers["0.weight_mask"][6]


@pytest.mark.parametrize("over", ["tensor", "global"])
@pytest.mark.parametrize("sparsity", [0, 0.1, 0.9])
def test_sparsity_is_constant_even_with_ties(sparsity, over):
    model, originals, transforms = sparse(holding(torch.ones(150, 120), torch.ones(10)), sparsity)
    start = originals[1]
    for fraction in (0.3, 0, 1):
        originals, _ = prune.regrow(model, originals, transforms, fraction, over=over)
        assert prune.sparsity(originals[1], over=over) == prune.sparsity(start, over=over)
    assert (prune.overlap(originals[1], start) < 1) == (sparsity > 0)


def test_nothing_grows_behind_another_mask():
    model, originals, transforms = masked(holding(torch.ones(20)), (fr.Mask(name="a"), fr.Mask()))
    index = torch.arange(20)
    originals[1].update({"0.weight_a_mask": index < 10, "0.weight_mask": index < 5})
    new, _ = prune.regrow(model, originals, transforms, 1, grow_scores={"0.weight": index})
    assert torch.equal(new[1]["0.weight_mask"], (index >= 5) & (index < 10))


@pytest.mark.filterwarnings("error")
def test_under_vmap():
    model, originals, transforms = sparse(mlp())
    scores, fractions = prune.random_scores(model, originals, transforms), torch.tensor([0.2, 0.5])

    def step(fraction):
        return prune.regrow(model, originals, transforms, fraction, grow_scores=scores)

    expected = optree.tree_map(lambda *xs: torch.stack(xs), *map(step, fractions.tolist()))
    torch.testing.assert_close(vmap(step)(fractions), expected, rtol=0, atol=0)


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.RMSprop, torch.optim.Rprop])
def test_reset_optimizer(kind):
    model, (params, buffers), transforms = sparse(mlp())
    optimizer = kind(params.values(), lr=0.25)
    for param in params.values():
        param.grad = torch.ones_like(param)
    optimizer.step()
    optimizer.step()
    before = fr.clone(optimizer.state[params["0.weight"]])
    (expected, _), grown = prune.regrow(model, (params, buffers), transforms, 0.5)
    with pytest.raises(ValueError, match=r"does not hold '0\.weight'"):
        prune.reset_optimizer(optimizer, expected, grown)
    prune.reset_optimizer(optimizer, params, grown)
    assert_same(params, expected)
    new = grown["0.weight"]
    assert new.any()
    for field, value in optimizer.state[params["0.weight"]].items():
        first = 0.25 if field == "step_size" else 0
        assert torch.equal(
            value, before[field] if field == "step" else before[field].where(~new, first)
        )


def test_reset_state_of_torchopt_and_of_dicts():
    torchopt = pytest.importorskip("torchopt")
    params = {"b": torch.ones(3), "a": torch.ones(3), "c": torch.ones(2)}
    grown, adam = {"b": torch.tensor([True, False, False])}, torchopt.adam(1.0)
    _, state = adam.update(fr.clone(params), adam.init(params), inplace=False)
    zeros = optree.tree_map(torch.zeros_like, params)
    steps, _ = adam.update(zeros, prune.reset_state(state, params, grown), inplace=False)
    assert (steps["b"] == 0).tolist() == [True, False, False] and steps["a"].all()
    assert state[0].mu[1].all()
    by_key = prune.reset_state({key: (value, 3) for key, value in params.items()}, params, grown)
    assert by_key["b"][0].tolist() == [0, 1, 1] and by_key["a"][0].all() and by_key["b"][1] == 3
    with pytest.raises(ValueError, match=r"cannot tell.*reset_optimizer"):
        prune.reset_state({"state": {0: {"exp_avg": torch.ones(3)}}}, params, grown)


def test_rigl_finds_the_support_of_a_sparse_teacher():
    x, teacher = torch.randn(200, 20), (torch.arange(20) >= 17).float()[None]
    model, (params, buffers), transforms = masked(nn.Linear(20, 1, bias=False))
    buffers["weight_mask"] = torch.arange(20)[None] < 4
    three, optimizer = (model, (params, buffers), transforms), torch.optim.SGD(params.values(), 0.3)

    def loss(net, x):
        return (net(x) - x @ teacher.T).square().mean()

    for step in range(1, 40):
        optimizer.zero_grad()
        loss(fr.reparametrize(*three), x).backward()
        optimizer.step()
        if step % 5 == 0:
            scores = prune.gradient_scores(*three, [x], loss, progress=False)
            (_, rewired), grown = prune.regrow(*three, 0.25, grow_scores=scores)
            buffers |= rewired
            prune.reset_optimizer(optimizer, params, grown)
    assert joined(buffers).sum() == 4 and loss(fr.reparametrize(*three), x) < 1e-4


def test_refusals():
    with pytest.raises(ValueError, match="Put Mask first"):
        prune.regrow(*masked(mlp(), (fr.LoRA(2), fr.Mask())), 0.3)
    three = sparse(nn.Linear(4, 4))
    with pytest.raises(ValueError, match="fraction must be"):
        prune.regrow(*three, 30)
    with pytest.raises(ValueError, match=r"grow_scores\['weight'\] holds NaN"):
        prune.regrow(*three, 0.3, grow_scores={"weight": torch.zeros(4, 4) / 0})
    with pytest.raises(ValueError, match="not in params"):
        prune.reset_state({}, three[1][0], three[1][1])


@pytest.mark.parametrize(
    "pattern", [prune.NofM(2, 4), prune.Block((2, 4)), prune.Channel()], ids=str
)
def test_a_pattern_is_kept(pattern):
    layer, transforms = nn.Linear(16, 16), {"weight": fr.Mask()}
    params, buffers = fr.init(layer, transforms)
    buffers |= prune.masks(layer, (params, buffers), transforms, 0.5, pattern=pattern)
    (_, after), grown = prune.regrow(layer, (params, buffers), transforms, 0.5, pattern=pattern)
    scores = {"weight": after["weight_mask"].float()}
    fitted = prune.masks(
        layer, fr.init(layer, transforms), transforms, 0.5, pattern=pattern, scores=scores
    )
    assert torch.equal(after["weight_mask"], fitted["weight_mask"])
    assert grown["weight"].any()


def test_groups_that_are_pruned_in_part_are_refused():
    with pytest.raises(ValueError, match="'weight' has groups that are pruned in part"):
        prune.regrow(*sparse(nn.Linear(4, 4)), 0.3, pattern=prune.Block((2, 2)))


def test_breaking_two_of_four_draws_a_warning():
    layer, transforms = nn.Linear(16, 16), {"weight": fr.Mask()}
    params, buffers = fr.init(layer, transforms)
    buffers |= prune.masks(layer, (params, buffers), transforms, pattern=prune.NofM(2, 4))
    with pytest.warns(UserWarning, match=r"pattern=fr.prune.NofM\(2, 4\)"):
        prune.regrow(layer, (params, buffers), transforms, 0.5)
