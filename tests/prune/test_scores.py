import pytest
import torch
from torch import nn
from torch.func import vmap
from torch.testing import assert_close

import functional_reparam as fr
from functional_reparam import prune
from tests.prune.helpers import assert_same, joined, masked, mlp


def loss(net, batch):
    return (net(batch) - 1).square().mean()


@pytest.mark.parametrize("training", [True, False])
def test_gradient_scores_are_those_of_a_plain_pruned_module(training):
    model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 2))
    three, batches = masked(model), list(torch.randn(2, 5, 4))
    three[1][1].update(prune.masks(*three, 0.5))
    before = fr.clone(three[1][1])
    plain = fr.materialize(*three).train(training)
    sum(loss(plain, batch) for batch in batches).backward()
    weights = {name: plain.get_parameter(name) for name in three[2]}
    with torch.no_grad():
        dense = prune.gradient_scores(*three, batches, loss, training=training, progress=False)
    taylor = prune.taylor_scores(*three, batches, loss, training=training, progress=False)
    assert_close(dense, {name: w.grad.abs() for name, w in weights.items()})
    assert_close(taylor, {name: (w * w.grad).abs() for name, w in weights.items()})
    assert dense["3.weight"][weights["3.weight"] == 0].any() and not dense["3.weight"].requires_grad
    assert_same(three[1][1], before)
    assert all(param.grad is None for param in three[1][0].values())


def test_snip_is_the_gradient_in_the_mask_also_under_vmap():
    model, (params, buffers), transforms = masked(mlp(), fr.Mask(real=True))
    xs = torch.randn(2, 5, 8)

    def of_masks(masks, x):
        return loss(fr.reparametrize(model, (params, masks), transforms), x)

    def snip(x):
        return prune.taylor_scores(model, (params, buffers), transforms, [x], loss, progress=False)

    assert_close(
        joined(vmap(snip)(xs)),
        joined(vmap(torch.func.grad(of_masks), (None, 0))(buffers, xs)).abs(),
    )


def test_bad_losses_and_unused_weights():
    layer, batches = nn.Linear(4, 4), [torch.randn(2, 4)]
    layer.spare = nn.Linear(4, 4)
    three = masked(layer)
    with pytest.warns(UserWarning, match="does not depend on 'spare.weight'"):
        assert not prune.gradient_scores(*three, batches, loss)["spare.weight"].any()
    with pytest.raises(TypeError, match=r"scalar tensor, but gave shape \(2, 4\)"):
        prune.taylor_scores(*three, batches, lambda net, x: net(x))
    with pytest.raises(ValueError, match="calling net, not the module"):
        prune.taylor_scores(*three, batches, lambda net, x: loss(layer, x))


def test_random_scores_follow_the_generator_alone():
    three, state = masked(mlp().bfloat16()), torch.get_rng_state()
    one, same, other = (
        joined(prune.random_scores(*three, generator=torch.Generator().manual_seed(seed)))
        for seed in (1, 1, 2)
    )
    assert torch.equal(one, same) and not torch.equal(one, other)
    assert len(one.unique()) == len(one) and torch.equal(state, torch.get_rng_state())
    with pytest.raises(TypeError, match="manual_seed"):
        prune.random_scores(*three, generator=0)


@pytest.mark.parametrize(
    "chain", [(fr.Mask(), fr.Quantize(2)), (fr.Quantize(2), fr.Mask())], ids=str
)
def test_scores_are_of_the_weight_before_rounding(chain):
    layer, batches = nn.Linear(8, 8), [torch.randn(5, 8)]

    def found(links):
        three = layer, fr.init(layer, {"weight": links}), {"weight": links}
        taylor = prune.taylor_scores(*three, batches, lambda net, x: net(x).sum())
        return prune.masks(*three, 0.5), prune.wanda_scores(*three, batches), taylor

    torch.testing.assert_close(found(chain), found(fr.Mask()))
