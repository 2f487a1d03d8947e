"""Pickles of each release open whole, and new ones name nothing that may move."""

import dataclasses
import functools
import inspect
import pickle
import pickletools
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributions import constraints

import functional_reparam as fr
from functional_reparam import _pickles
from tests.pickles import cases

HERE = Path(__file__).parent
PUBLIC = [fr, fr.compress, fr.func, fr.interop, fr.prune, fr.testing]


@pytest.fixture(params=["0.1.0", "0.2.0", "0.3.0", "0.4.0"])
def release(request):
    return request.param


@pytest.fixture
def stored(release):
    return torch.load(HERE / f"{release}.pt", weights_only=False)


def assert_same_outputs(call, which, release):
    expected = torch.load(HERE / f"{release}.expected.pt")
    torch.testing.assert_close(cases.steps(call, expected["tokens"]), expected[which])


@pytest.mark.parametrize("which", ["callable", "net"])
def test_outputs_are_those_of_the_release(stored, which, release):
    assert_same_outputs(stored[which], which, release)


@pytest.mark.parametrize("which", ["callable", "net"])
def test_what_was_loaded_can_be_pickled_again(stored, which, release):
    assert_same_outputs(pickle.loads(pickle.dumps(stored[which])), which, release)


def test_an_optimizer_still_holds_the_parameters_of_its_net(stored):
    held = stored["optimizer"].param_groups[0]["params"]
    assert list(map(id, held)) == list(map(id, stored["net"].parameters()))


@pytest.mark.filterwarnings("ignore:Attribute 'net'")
def test_a_lightning_checkpoint(release):
    task = cases.Task.load_from_checkpoint(HERE / f"{release}.ckpt", weights_only=False)
    assert task.hparams.transforms["b.weight"] == fr.DoRA(2)
    assert_same_outputs(task.net, "net", release)


def test_old_instances_have_the_fields_that_were_added_since(stored):
    for old, new in zip(stored["built_ins"], cases.built_ins(), strict=True):
        assert (old, repr(old)) == (new, repr(new))
        assert dataclasses.replace(old) == new


def test_a_function_and_a_summary(stored):
    assert stored["function"].func is fr.init
    call = stored["callable"]
    today = fr.summary(call.module, call.originals, call.transforms)
    assert stored["summary"].total.bytes == today.total.bytes
    assert "a.weight" in repr(stored["summary"])


def test_transforms_load_with_weights_only(tmp_path):
    transforms = cases.built_ins()[:21]
    torch.save(transforms, tmp_path / "new.pt")
    with torch.serialization.safe_globals([fr.Layout, *map(type, transforms)]):
        assert torch.load(HERE / "0.1.0.transforms.pt", weights_only=True) == transforms
        assert torch.load(tmp_path / "new.pt", weights_only=True) == transforms


def test_weights_only_still_refuses_what_holds_code():
    with pytest.raises(pickle.UnpicklingError, match="FunctionTransform"):
        torch.load(HERE / "0.1.0.pt", weights_only=True)


def test_every_released_path_leads_to_its_name():
    for path, names in _pickles._RELEASED.items():
        for name in names.split():
            assert callable(pickle.loads(f"cfunctional_reparam.{path}\n{name}\n.".encode()))
    with pytest.raises(AttributeError, match="nothing"):
        pickle.loads(b"cfunctional_reparam._init\nnothing\n.")


def modules_named_by(value):
    opcodes = pickletools.genops(pickle.dumps(value, protocol=2))
    modules = {argument.split()[0] for opcode, argument, _ in opcodes if opcode.name == "GLOBAL"}
    return {module for module in modules if module.startswith("functional_reparam")}


@pytest.mark.parametrize("package", PUBLIC, ids=lambda package: package.__name__)
def test_a_public_name_is_pickled_as_itself(package):
    for name in package.__all__:
        value = getattr(package, name)
        if inspect.isclass(value) or inspect.isfunction(value):
            assert modules_named_by(value) == {package.__name__}, name


def test_new_pickles_name_only_lasting_modules():
    model = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4))
    transforms = {
        "0.weight": (cases.Gain(), fr.LoRA(2)),
        "0.bias": (torch.tanh, fr.as_transform(nn.PReLU())),
        "1.weight": fr.as_transform(constraints.positive),
    }
    originals = fr.init(model, transforms)
    call = fr.reparametrize(model, originals, transforms, training=False)
    call(torch.ones(4))
    held = [
        cases.built_ins(),
        call,
        fr.as_module(model, originals, transforms),
        fr.summary(model, originals, transforms),
        functools.partial(fr.prune.polynomial_schedule, final=0.9, end=10),
    ]
    lasting = {package.__name__ for package in PUBLIC} | {"functional_reparam._pickles"}
    assert {"functional_reparam", "functional_reparam._pickles"} < modules_named_by(held) <= lasting
