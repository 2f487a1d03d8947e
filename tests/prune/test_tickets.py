import optree
import pytest
import torch
from torch import nn
from torch.func import grad, vmap

import functional_reparam as fr
from functional_reparam import prune
from tests.prune.helpers import assert_same, joined, masked, mlp


def test_reports_weigh_by_size():
    first = {"a": torch.arange(10) < 4, "b": torch.zeros(2, 3).bool()}
    second = {"b": first["b"], "a": (torch.arange(10) - 4).abs() < 3}
    assert prune.sparsity(first) == 0.75
    assert prune.sparsity(first, over="tensor") == {"a": 0.6, "b": 1}
    assert prune.overlap(first, second) == 2 / 7
    assert prune.overlap(first, second, over="tensor") == {"a": 2 / 7, "b": 1}
    with pytest.raises(ValueError, match="only first has 'b'"):
        prune.overlap(first, {"a": first["a"]})
    with pytest.raises(ValueError, match=r"shape \(2, 3\) in first, but \(3,\)"):
        prune.overlap(first, first | {"b": first["b"][0]})


@pytest.mark.parametrize("function", [prune.sparsity, prune.shuffle])
def test_other_buffers_are_not_taken_for_masks(function):
    with pytest.raises(TypeError, match=r"'running_mean'.*current_masks"):
        function(masked(nn.BatchNorm1d(3))[1][1])


def test_shuffle_is_uniform_and_keeps_counts():
    masks = {"a": torch.arange(8) < 2, "b": torch.ones(4).bool()}

    def draws(**options):
        shuffled = vmap(lambda _: joined(prune.shuffle(masks, **options)), randomness="different")
        return shuffled(torch.empty(2000)).float()

    apart, together = draws(), draws(over="global")
    assert (apart[:, :8].sum(1) == 2).all() and apart[:, 8:].all() and (together.sum(1) == 6).all()
    assert (apart[:, :8].mean(0) - 0.25).abs().max() < 0.05
    assert (together.mean(0) - 0.5).abs().max() < 0.05
    seeded = [draws(generator=torch.Generator().manual_seed(1)) for _ in range(2)]
    assert torch.equal(*seeded)


def test_rewind_restores_all_but_the_masks():
    model, originals, transforms = masked(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))
    snapshot = fr.clone(originals)
    originals = fr.apply(lambda x: x if x.dtype == torch.bool else x + 1, originals)
    masks = prune.masks(model, originals, transforms, 0.5)
    originals[1].update(masks)
    params, buffers = prune.rewind(model, originals, transforms, snapshot)
    assert_same(params, snapshot[0])
    assert_same(buffers, snapshot[1] | masks)
    assert_same(prune.current_masks(model, (params, buffers), transforms), masks)
    for key, param in params.items():
        assert param.is_leaf and param.requires_grad
        assert param.data_ptr() != snapshot[0][key].data_ptr()
    with pytest.raises(ValueError, match="only originals has"):
        prune.rewind(model, originals, transforms, snapshot[0])
    with pytest.raises(ValueError, match="no masks to carry over"):
        prune.rewind(model, originals[0], transforms, snapshot[0])


@pytest.mark.filterwarnings("error")
def test_a_lottery_ticket_search_under_vmap_equals_a_loop():
    model, _, transforms = masked(mlp())
    x, seeds = torch.randn(16, 8), [masked(mlp().double())[1] for _ in range(3)]
    seeds = optree.tree_map(torch.detach, seeds)

    def loss(params, buffers):
        return fr.reparametrize(model, (params, buffers), transforms)(x.double()).square().mean()

    def search(snapshot):
        params, buffers = snapshot
        for level in (0.2, 0.36, 0.488):
            params = optree.tree_map(torch.sub, params, grad(loss)(params, buffers))
            masks = prune.masks(model, (params, buffers), transforms, level, over="global")
            params, buffers = prune.rewind(model, (params, masks), transforms, snapshot)
        return buffers, prune.sparsity(prune.shuffle(buffers), over="tensor")

    stack = optree.tree_map(lambda *xs: torch.stack(xs), *seeds)
    found = vmap(search, randomness="different")(stack)
    for index, seed in enumerate(seeds):
        masks, levels = optree.tree_map(lambda x, index=index: x[index], found)
        assert_same(masks, search(seed)[0])
        assert levels == prune.sparsity(masks, over="tensor")
    assert_same(prune.rewind(model, (fr.clone(stack[0]), found[0]), transforms, stack)[1], found[0])
