"""No function cuts a gradient in silence, or takes one tensor for another."""

import copy

import pytest
import torch
import torchopt
from torch import nn
from torch.func import grad
from torch.testing import assert_close

import functional_reparam as fr

MODEL, MASKED, X = nn.Sequential(nn.Linear(4, 4)), {"0.weight": fr.Mask()}, torch.ones(2, 4)


def half_pruned():
    params, buffers = fr.init(MODEL, MASKED)
    return params, buffers | fr.prune.masks(MODEL, (params, buffers), MASKED, 0.5)


def total(net, x):
    return net(x).sum()


def regrown(originals):
    pruner = fr.prune.Pruner(MODEL, MASKED, 0.5, end=9, every=1, regrow=0.5)
    return pruner.update(originals, 1, grow_scores=lambda _: {"0.weight": torch.rand(4, 4)})


CUTTING = {
    "to": lambda originals: fr.to(originals, torch.float64),
    "apply": lambda originals: fr.apply(torch.clone, originals),
    "stack": lambda originals: fr.stack([originals]),
    "unstack": fr.unstack,
    "regrowth": regrown,
    "taylor": lambda o: fr.prune.taylor_scores(MODEL, o, MASKED, [X], total, progress=False),
    "fisher": lambda o: fr.prune.fisher_scores(MODEL, o, MASKED, [X], total, progress=False),
    "wanda": lambda o: fr.prune.wanda_scores(MODEL, o, MASKED, [X], progress=False),
    "assign": lambda o: fr.assign(MODEL, o, MASKED, {"0.bias": torch.ones(4)}),
    "fold": lambda o: fr.remove_transforms(MODEL, o, MASKED, "0.weight", inplace=False),
}


@pytest.mark.parametrize("name", CUTTING)
def test_a_cut_raises_unless_it_is_meant(name):
    params, buffers = half_pruned()

    def cut(params):
        return CUTTING[name](({key: 0.9 * value for key, value in params.items()}, buffers))

    for run in (cut, grad(cut)):
        with pytest.raises(RuntimeError, match="silently"):
            run(params)
    with torch.no_grad():
        assert cut(params)


def test_copies_work_at_any_time():
    params, buffers = half_pruned()
    fast = {key: 0.9 * value for key, value in params.items()}, buffers
    net = fr.reparametrize(MODEL, fast, MASKED)
    copies = copy.deepcopy(net), fr.materialize(MODEL, fast, MASKED)
    assert_close([each(X) for each in copies], [net(X)] * 2)
    assert_close(fr.clone(fast), fast)
    assert fr.to(fast, torch.float32)[0]["0.bias"] is fast[0]["0.bias"]


def test_magnitudes_are_differentiable():
    params, buffers = half_pruned()

    def size(params):
        moved = {key: 2 * value for key, value in params.items()}
        return fr.prune.magnitude_scores(MODEL, (moved, buffers), MASKED)["0.weight"].sum()

    expected = 2 * params["0.weight"].sign() * buffers["0.weight_mask"]
    assert_close(grad(size)(params)["0.weight"], expected)
    assert_close(torch.autograd.grad(size(params), params["0.weight"])[0], expected)


@pytest.mark.parametrize("requires_grad", [False, True])
def test_rewind_refuses_the_trained_tensors_as_a_snapshot(requires_grad):
    params, buffers = fr.init(MODEL, MASKED, requires_grad=requires_grad)
    for snapshot in (params, {key: value.detach() for key, value in params.items()}):
        with pytest.raises(ValueError, match=r"snapshot.*fr\.clone"):
            fr.prune.rewind(MODEL, (params, buffers), MASKED, (snapshot, buffers))
    rewound = fr.prune.rewind(MODEL, (params, buffers), MASKED, (fr.clone(params), buffers))
    assert_close(rewound[0], params)


def test_reset_state_takes_a_list_only_if_its_order_is_certain():
    params = {"q": torch.ones(2, 2), "k": torch.ones(2, 2), "bias": torch.ones(2)}
    grown, ones = {"q": torch.eye(2).bool()}, list(params.values())
    with pytest.raises(ValueError, match="no order is certain"):
        fr.prune.reset_state(ones, params, grown)
    assert_close(fr.prune.reset_state(ones, params, {"bias": torch.ones(2).bool()})[2], ones[2] * 0)
    ordered = dict(sorted(params.items()))
    assert_close(fr.prune.reset_state(ones[::-1], ordered, grown)[2], 1 - torch.eye(2))
    adam = torchopt.adam()
    state = fr.prune.reset_state(adam.update(params, adam.init(params))[1], params, grown)
    assert [bool(each.all()) for each in state[0].mu] == [True, True, False]


def test_the_callable_points_to_as_module():
    with pytest.raises(AttributeError, match=r"'modules'.*fr\.as_module"):
        torch.optim.swa_utils.update_bn([X], fr.reparametrize(MODEL, half_pruned(), MASKED))
