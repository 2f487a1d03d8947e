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


def _conv1d():
    from transformers.pytorch_utils import Conv1D

    return Conv1D(6, 8)


# Each layer has 6 outputs, and 8 inputs a group. With it: an input, and its dimension of features.
LAYERS = {
    "Linear": (lambda: nn.Linear(8, 6), (2, 5, 8), -1),
    "Conv1d": (lambda: nn.Conv1d(8, 6, 3, padding=1, padding_mode="reflect"), (2, 8, 5), 1),
    "Conv2d": (lambda: nn.Conv2d(8, 6, (3, 2), stride=2, padding=1), (2, 8, 5, 4), 1),
    "grouped": (lambda: nn.Conv2d(16, 6, 2, groups=2, dilation=2), (2, 16, 4, 4), 1),
    "transposed": (lambda: nn.ConvTranspose2d(8, 6, 2, stride=2, padding=1), (2, 8, 3, 3), 1),
    "grouped transposed": (lambda: nn.ConvTranspose1d(16, 6, 3, groups=2), (2, 16, 4), 1),
    "Embedding": (lambda: nn.Embedding(8, 6), None, -1),
    "Conv1D": (_conv1d, (2, 5, 8), -1),
}


def layer_and_input(kind):
    make, shape, _ = LAYERS[kind]
    return make(), torch.arange(20).reshape(2, 10) % 8 if shape is None else torch.randn(shape)


def jacobian(layer, x):
    """The output's derivative in the weight, which shows the layout with no knowledge of it."""
    return torch.autograd.functional.jacobian(
        lambda weight: torch.func.functional_call(layer, {"weight": weight}, x),
        layer.weight.detach(),
        vectorize=True,
    )
