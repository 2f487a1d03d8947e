"""Channels pass through scatters, and through norms without weights."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import functional_reparam as fr


class Messages(nn.Module):
    def __init__(self, gather):
        super().__init__()
        self.one, self.two, self.gather = nn.Linear(4, 8), nn.Linear(8, 2), gather

    def forward(self, x):
        h = self.one(x)
        index = torch.arange(len(x)).remainder(3).view(-1, 1).expand_as(h)
        return self.two(self.gather(h.new_zeros(3, h.shape[1]), index, h))


def halved(model, x):
    groups = fr.prune.groups(model, x)
    transforms = dict.fromkeys(groups.tensors, fr.Mask())
    params, buffers = fr.init(model, transforms)
    buffers |= fr.prune.masks(model, (params, buffers), transforms, 0.5, pattern=groups)
    small = fr.prune.shrink(model, (params, buffers), transforms, groups)
    assert_close(small(x), fr.reparametrize(model, (params, buffers), transforms)(x))
    return small


@pytest.mark.parametrize("edges", [5, 8])
@pytest.mark.parametrize(
    "gather",
    [
        lambda out, index, h: out.scatter_add_(0, index, h),
        lambda out, index, h: out.scatter_reduce(0, index, h, "amax", include_self=False),
    ],
)
def test_messages_along_the_nodes(gather, edges):
    assert halved(Messages(gather), torch.randn(edges, 4)).one.out_features == 4


def test_a_scatter_along_the_channels_keeps_them():
    model = Messages(lambda out, index, h: torch.zeros_like(h).scatter_add(1, index, h))
    assert not len(fr.prune.groups(model, torch.randn(5, 4)))


@pytest.mark.filterwarnings("error")
def test_a_norm_without_weights_gets_its_new_size():
    model = nn.Sequential(nn.Conv1d(2, 8, 1), nn.InstanceNorm1d(8), nn.Conv1d(8, 2, 1))
    assert halved(model, torch.randn(3, 2, 8))[1].num_features == 4
