import torch
from torch import nn

import functional_reparam as fr


def masked(model, links=None):
    """The three values, with a mask on every weight."""
    transforms = dict.fromkeys(fr.select(model, "*weight"), links or fr.Mask())
    return model, fr.init(model, transforms), transforms


def holding(*weights):
    """Modules of no known kind, whose weights are these tensors."""
    model = nn.Sequential(*[nn.Module() for _ in weights])
    for layer, weight in zip(model, weights, strict=True):
        layer.weight = nn.Parameter(weight)
    return model


def mlp():
    return nn.Sequential(nn.Linear(8, 12), nn.Tanh(), nn.Linear(12, 4))


def joined(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors.values()])


def assert_same(one, other):
    assert list(one) == list(other)
    for key in one:
        assert one[key].dtype == other[key].dtype and torch.equal(one[key], other[key]), key
