import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close

import functional_reparam as fr
from tests.transforms.helpers import randn, start


def test_mask_equals_torchs_pruning():
    layer, mask, probe = nn.Linear(4, 3).double(), randn(3, 4) > 0, randn(3, 4, seed=1)
    theirs = prune.custom_from_mask(copy.deepcopy(layer), "weight", mask)
    tensors, derive = start(fr.Mask(), layer)
    ours = derive(tensors | {"weight_mask": mask})
    assert_close(ours, theirs.weight)
    expected = torch.autograd.grad(theirs.weight, theirs.weight_orig, probe)
    assert_close(torch.autograd.grad(ours, tensors["weight"], probe), expected)


def dropped(p, dtype=torch.float32, seed=0, training=True):
    """A weight of ones as one call sees it, and the gradient of its sum."""
    layer, transforms = nn.Linear(200, 200, bias=False), {"weight": fr.Dropout(p)}
    ones = torch.ones(200, 200, dtype=dtype, requires_grad=True)
    options = {"generator": torch.Generator().manual_seed(seed), "training": training}
    net = fr.reparametrize(layer, {"weight": ones}, transforms, **options)
    weight = net(torch.eye(200, dtype=dtype)).T
    return weight.detach(), torch.autograd.grad(weight.sum(), ones)[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("p", [0.002, 0.75])
def test_dropout_drops_its_share_and_scales_as_torch_does(p, dtype):
    weight, gradient = dropped(p, dtype)
    deviation = (p * (1 - p) / weight.numel()) ** 0.5
    assert (weight == 0).double().mean() == pytest.approx(p, abs=4 * deviation)
    assert_close(weight.unique(), nn.functional.dropout(torch.ones_like(weight), p).unique())
    assert_close(gradient, weight)


def test_dropout_at_its_ends_and_in_eval_mode():
    assert (dropped(0)[0] == 1).all()
    assert (dropped(1)[0] == 0).all()
    assert (dropped(0.5, training=False)[0] == 1).all()


def test_dropout_draws_from_the_generator():
    assert torch.equal(dropped(0.5)[0], dropped(0.5)[0])
    assert not torch.equal(dropped(0.5)[0], dropped(0.5, seed=1)[0])
