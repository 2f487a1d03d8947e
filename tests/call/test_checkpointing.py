"""Activation checkpointing, which runs the forward again after the call has ended."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import functional_reparam as fr
from tests.oracle import Pruned, mlp, score

BOTH_FORMS = pytest.mark.parametrize("reentrant", [False, True])


class Checkpointed(nn.Module):
    def __init__(self, reentrant, *more):
        super().__init__()
        self.first, self.block, self.reentrant = (
            nn.Linear(4, 4),
            nn.Sequential(*more, mlp()),
            reentrant,
        )

    def forward(self, x):
        return checkpoint(self.block, self.first(x), use_reentrant=self.reentrant)


@BOTH_FORMS
def test_inside_the_module(reentrant):
    Pruned(lambda: Checkpointed(reentrant, nn.Dropout(0.3))).check(torch.randn(5, 4))


@BOTH_FORMS
def test_around_the_call(reentrant):
    case = Pruned(mlp)
    net = case.net()
    x = torch.randn(5, 4, requires_grad=True)
    case.check(x, net=lambda x: checkpoint(net, x, use_reentrant=reentrant))


@BOTH_FORMS
def test_two_forwards_before_one_backward(reentrant):
    case, x = Pruned(lambda: Checkpointed(reentrant)), torch.randn(5, 4)
    other = fr.apply(torch.randn_like, case.params)
    (score(case.net()(x)) + score(case.net(other)(x))).backward()
    score(case.plain(x)).backward()
    for name, value in case.plain.named_parameters():
        assert_close(case.params[name].grad, value.grad * case.mask(name))
        assert other[name].grad is not None


@BOTH_FORMS
def test_recomputation_touches_neither_originals_nor_updates(reentrant):
    case, x = Pruned(lambda: Checkpointed(reentrant, nn.BatchNorm1d(4))), torch.randn(5, 4)
    output, updates = case.net(return_updates=True)(x)
    before = fr.clone((case.buffers, updates))
    score(output).backward()
    assert_close((case.buffers, updates), before, atol=0, rtol=0)
    assert updates["block.0.num_batches_tracked"] == 1


def dropped_gradient(model, generator, wrap):
    name = fr.select(model, "*.weight")[-1]
    transforms = {name: fr.Dropout(0.5)}
    params, _ = fr.init(model, transforms)
    torch.manual_seed(5)
    net = fr.reparametrize(model, params, transforms, generator=generator)
    score(wrap(net)(torch.ones(2, 4, requires_grad=True))).backward()
    return params[name].grad


@BOTH_FORMS
def test_weight_dropout_is_replayed_or_refused(reentrant):
    def around(net):
        return lambda x: checkpoint(net, x, use_reentrant=reentrant)

    model = mlp()
    assert_close(
        dropped_gradient(model, None, around), dropped_gradient(model, None, lambda net: net)
    )
    with pytest.raises(RuntimeError, match="does not rewind an explicit generator"):
        dropped_gradient(model, torch.Generator(), around)
    inside = Checkpointed(reentrant)
    found = dropped_gradient(inside, torch.Generator().manual_seed(1), lambda net: net)
    plain = nn.Sequential(inside.first, inside.block)
    assert_close(found, dropped_gradient(plain, torch.Generator().manual_seed(1), lambda net: net))


def test_state_merged_before_a_recomputation_is_refused():
    model, transforms = mlp(), {"0.weight": fr.SpectralNorm()}
    params, buffers = fr.init(model, transforms)
    net = fr.reparametrize(model, (params, buffers), transforms, return_updates=True)
    output, updates = checkpoint(net, torch.ones(4), use_reentrant=False)
    buffers |= updates
    with pytest.raises(RuntimeError, match=r"after backward\(\)"):
        score(output).backward()
