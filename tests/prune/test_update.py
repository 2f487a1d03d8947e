"""`Pruner.update` against a loop of plain tensors, against `Pruner.step`, and under `vmap`."""

import math
import pickle

import optree
import pytest
import torch
import torchopt
from optree import tree_map
from torch import nn
from torch.func import grad, vmap
from torch.testing import assert_close

import functional_reparam as fr
from functional_reparam import prune
from tests.prune.helpers import masked
from tests.prune.pairings import PAIRINGS, Pairing

BATCHES = torch.randn(7, 4, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(1))
EXACT = {"atol": 0, "rtol": 0}
either = pytest.mark.parametrize("share", [0.0, 0.6], ids=["gradual", "rigl"])


def loss(net, x):
    return (net(x) - x.roll(1, -1)).square().mean()


def square():
    """All sizes coincide, and the keys are not in sorted order."""
    model = nn.Sequential()
    model.z, model.tanh, model.a = nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)
    return model.double()


def fitted(pruner, model, originals, transforms, optimizer):
    """Train functionally. As in `Pruner.step`, growth follows the gradient from before the step."""
    originals = optree.tree_map(torch.detach, originals)
    originals, state = pruner.update(originals, 0, optimizer.init(originals[0]))
    for done, x in enumerate(BATCHES, 1):
        params, buffers = before = originals

        def objective(params, buffers=buffers, x=x):
            return loss(fr.reparametrize(model, (params, buffers), transforms), x)

        def scores(_, before=before, x=x):
            return prune.gradient_scores(model, before, transforms, [x], loss, progress=False)

        steps, state = optimizer.update(grad(objective)(params), state, inplace=False)
        params = torchopt.apply_updates(params, steps, inplace=False)
        originals, state = pruner.update((params, buffers), done, state, grow_scores=scores)
    return originals


def test_rigl_equals_a_loop_of_plain_tensors():
    layer, transforms = nn.Linear(4, 4, bias=False).double(), {"weight": fr.Mask()}
    weight, momentum = layer.weight.detach().flatten().clone(), torch.zeros(16).double()
    kept = first = set(weight.abs().argsort()[8:].tolist())
    for done, x in enumerate(BATCHES, 1):
        mask = torch.tensor([index in kept for index in range(16)])
        dense = grad(lambda w, x=x: loss(lambda x: x @ w.view(4, 4).T, x))(weight * mask)
        momentum = 0.9 * momentum + dense * mask
        weight = weight - 0.1 * momentum
        if done in (2, 4):
            count = round(8 * 0.6 * (1 + math.cos(math.pi * done / 6)) / 2)
            stay = set(sorted(kept, key=lambda i: abs(weight[i]))[count:])
            come = set(sorted(set(range(16)) - stay, key=lambda i: -abs(dense[i]))[:count])
            weight[list(come - kept)] = momentum[list(come - kept)] = 0
            kept = stay | come
    pruner = prune.Pruner(layer, transforms, 0.5, end=6, every=2, regrow=0.6)
    originals = fr.init(layer, transforms, requires_grad=False)
    params, buffers = fitted(pruner, layer, originals, transforms, torchopt.sgd(0.1, 0.9))
    assert set(buffers["weight_mask"].flatten().nonzero()[:, 0].tolist()) == kept != first
    assert_close(params["weight"].flatten(), weight)


@either
@pytest.mark.parametrize("name", PAIRINGS)
def test_update_equals_step(name, share):
    case = Pairing(name)
    three = model, originals, transforms = case.dense()
    amounts = dict.fromkeys(case.pruned, 0.5)
    pruner = prune.Pruner(model, transforms, amounts, end=6, every=2, regrow=share)
    net = fr.as_module(model, fr.clone(originals), transforms)
    optimizer = torch.optim.SGD(net.parameters(), 0.1, 0.9)
    for step, x in enumerate(BATCHES):
        with pruner.step(net, optimizer, step):
            optimizer.zero_grad()
            loss(net, x).backward()
            optimizer.step()
    params, buffers = fitted(pruner, *three, torchopt.sgd(0.1, 0.9))
    assert_close(params | buffers, dict(net.state_dict()))
    assert prune.sparsity(prune.current_masks(model, (params, buffers), transforms)) > 0.2


@either
@pytest.mark.filterwarnings("error::UserWarning", "ignore:.*addcmul_")  # That is in torchopt.
@pytest.mark.parametrize(
    "choice",
    [{}, {"over": "global"}, {"pattern": prune.NofM(2, 4)}, {"pattern": prune.Block((2, 1))}],
    ids=str,
)
def test_each_member_of_a_vmap_gets_what_it_would_alone(share, choice):
    model, _, transforms = masked(square())
    members = [fr.init(square(), transforms, requires_grad=False) for _ in range(4)]
    # This one is ahead of the schedule, which must not hold up the others.
    members[1][1].update(prune.masks(model, members[1], transforms, 0.75, pattern=prune.Channel(1)))
    pruner = prune.Pruner(model, transforms, 0.5, end=6, every=2, regrow=share, **choice)

    def fit(originals):
        return fitted(pruner, model, originals, transforms, torchopt.adam(0.05))

    def stacked(trees):
        return tree_map(lambda *leaves: torch.stack(leaves), *trees)

    found = vmap(fit)(stacked(members))
    assert_close(found, stacked(map(fit, members)))
    assert vmap(prune.sparsity)(found[1]).tolist() == [0.5, 0.75, 0.5, 0.5]


def test_a_tensor_that_is_ahead_of_the_schedule_holds_up_no_other():
    model, (params, buffers), transforms = masked(square())
    buffers["z.weight_mask"] = torch.eye(4).bool()
    (_, after), _ = prune.Pruner(model, transforms, 0.5, end=6).update((params, buffers), 6)
    assert prune.sparsity(after, over="tensor") == {"z.weight_mask": 0.75, "a.weight_mask": 0.5}


def started():
    model, originals, transforms = masked(square())
    pruner = prune.Pruner(model, transforms, 0.5, end=6, every=2, regrow=1.0)
    originals, _ = pruner.update(originals, 0)
    scores = {name: (~originals[1][f"{name}_mask"]).double() for name in transforms}
    return pruner, originals, {"momentum": fr.apply(torch.ones_like, originals[0])}, scores


def test_it_changes_no_argument_and_scores_only_when_it_regrows():
    pruner, originals, state, scores = started()
    pruner, before, calls = pickle.loads(pickle.dumps(pruner)), fr.clone((originals, state)), []
    for step in range(9):
        after, _ = pruner.update(
            originals, step, state, grow_scores=lambda o, n=step: calls.append((n, o)) or scores
        )
        assert after[1] is not originals[1]
        assert all(param.is_leaf and param.requires_grad for param in after[0].values())
    assert [(step, given is originals) for step, given in calls] == [(2, True), (4, True)]
    assert_close((originals, state), before, **EXACT)


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_scores_that_overflowed_move_nothing_of_their_member(value):
    pruner, originals, state, good = started()
    bad = good | {"a.weight": good["a.weight"].index_fill(0, torch.tensor(0), value)}

    def update(scores):
        return pruner.update(originals, 2, state, grow_scores=lambda _: scores)

    assert_close(update(bad), (originals, state), **EXACT)
    assert not update(good)[1]["momentum"]["z.weight"].all()
    expected = tree_map(lambda *leaves: torch.stack(leaves), update(good), update(bad))
    assert_close(vmap(update)(tree_map(lambda *xs: torch.stack(xs), good, bad)), expected, **EXACT)


def test_a_frozen_weight_has_no_state():
    pruner, (params, buffers), _, scores = started()
    buffers["z.weight"] = params.pop("z.weight")
    state = [torch.ones_like(params[key]) for key in sorted(params)]
    (_, after), state = pruner.update((params, buffers), 2, state, grow_scores=lambda _: scores)
    assert torch.equal(state[1] == 0, after["a.weight_mask"] & ~buffers["a.weight_mask"])


def test_refusals():
    pruner, originals, state, scores = started()
    options = {"grow_scores": lambda _: scores}
    for step in (-1, 2.0, True, torch.tensor(2)):
        with pytest.raises(ValueError, match="step must be a Python integer"):
            pruner.update(originals, step)
    with pytest.raises(ValueError, match=r"Step 2 regrows.*gradient_scores"):
        pruner.update(originals, 2)
    with pytest.raises(TypeError, match="lambda originals: scores"):
        pruner.update(originals, 1, grow_scores=scores)
    with pytest.raises(ValueError, match=r"is missing 'a\.weight'"):
        pruner.update(originals, 2, grow_scores=lambda _: {"z.weight": scores["z.weight"]})
    with pytest.raises(ValueError, match="must also see step 0"):
        pruner.update(masked(square())[1], 2, **options)
    with pytest.raises(ValueError, match="first dict"):
        pruner.update(originals[::-1], 2, state, **options)
    with pytest.raises(ValueError, match="reset_optimizer"):
        pruner.update(originals, 2, torch.optim.SGD(originals[0].values()), **options)
    hidden = nn.Linear(1, 1)
    for closed in (hidden, {"a.weight": hidden}):
        with pytest.raises(TypeError, match=r"cannot reach the tensors.*Linear"):
            pruner.update(originals, 2, closed, **options)
    with pytest.raises(ValueError, match="over must be"):
        prune.Pruner(square(), {}, 0.5, end=1, over="all")
