"""A run that 0.3.0 stored goes on as it would have in that release. Never write its files again."""

from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import functional_reparam as fr
from tests.pickles import training

HERE = Path(__file__).parent


@pytest.fixture
def states():
    return torch.load(HERE / "0.3.0.states.pt", weights_only=True)


@pytest.fixture
def objects():
    return torch.load(HERE / "0.3.0.objects.pt", weights_only=False)


def test_a_pickled_module_and_its_optimizer(objects, states):
    assert_close(training.step(objects["net"], objects["optimizer"], states["x"]), states["next"])


def test_a_pickled_callable_with_rows(objects, states):
    assert_close(objects["by_row"](states["x"]), states["by_row"])


def test_a_pickled_pruner_and_groups(objects, states):
    model, groups = objects["plain"], objects["groups"]
    masked = dict.fromkeys(["0.weight", "2.weight"], fr.Mask())
    (_, buffers), _ = objects["pruner"].update(fr.init(model, masked), 2)
    assert buffers["2.weight_mask"].sum() == 32

    masked = dict.fromkeys(groups.tensors, fr.Mask())
    params, buffers = fr.init(model, masked)
    buffers |= fr.prune.masks(model, (params, buffers), masked, 0.5, pattern=groups)
    small = fr.prune.shrink(model, (params, buffers), masked, groups)
    assert small[2].weight.shape == (4, 4)
    assert_close(small(states["x"]), fr.materialize(model, (params, buffers), masked)(states["x"]))


def test_state_dicts_and_transforms_as_json(states):
    model = training.model()
    transforms = fr.transforms_from_json(states["transforms"], types=[training.Doubled])
    assert transforms == training.transforms()
    net = fr.as_module(model, fr.init(model, transforms), transforms, frozen_as_parameters=False)
    optimizer = torch.optim.Adam(net.parameters())
    net.load_state_dict(states["net"])
    optimizer.load_state_dict(states["optimizer"])
    assert_close(training.step(net, optimizer, states["x"]), states["next"])


def test_a_file_of_fr_save(states):
    (originals, state), transforms = fr.load(HERE / "0.3.0.safetensors", types=[training.Doubled])
    assert transforms == training.transforms()
    net = fr.as_module(training.model(), originals, transforms)
    optimizer = torch.optim.Adam([each for each in net.parameters() if each.requires_grad])
    optimizer.load_state_dict(state)
    assert_close(training.step(net, optimizer, states["x"]), states["next"])
