"""The public names and signatures. To record a change, run `python -m tests.test_public_api`."""

import importlib.metadata
import inspect
import re
from pathlib import Path

import pytest
import torch
from torch import nn

import functional_reparam as fr
from tests.pickles.training import Doubled

PINNED = Path(__file__).with_name("public_api.txt")
HOOKS = [name for name in inspect.get_annotations(fr.Transform) if name[0] != "_"]
HOOKS += ["traits"]
MANUAL = "\n".join(
    page.read_text("utf-8") for page in (Path(__file__).parent.parent / "docs").glob("*.md")
)


def public(module=fr, prefix=""):
    for name in module.__all__:
        value = getattr(module, name)
        yield from (
            public(value, f"{name}.") if inspect.ismodule(value) else [(prefix + name, value)]
        )


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    bare = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
    return re.sub(r" at 0x\w+", "", str(bare))


def lines():
    for name, value in public():
        yield name + signature(value) if callable(value) else name
        if value in (fr.Transform, fr.Context):
            for method, function in inspect.getmembers(value, inspect.isfunction):
                if not method.startswith("_"):
                    yield f"{name}.{method}{signature(function)}"
    yield from (f"Transform.{hook}" for hook in HOOKS)
    layer = nn.Identity()
    net = fr.as_module(layer, {}, {})
    for method in set(dir(net)) - set(dir(layer)):
        if not method.startswith("_"):
            yield f"as_module().{method}{signature(getattr(net, method))}"


def test_names_and_signatures_are_as_pinned():
    assert sorted(lines()) == PINNED.read_text("utf-8").splitlines()


def test_a_method_called_linear_is_left_alone():
    layer, transforms, x = nn.Linear(2, 2), {"weight": Doubled()}, torch.ones(2)
    output = fr.reparametrize(layer, fr.init(layer, transforms), transforms)(x)
    assert torch.allclose(output, 2 * layer.weight @ x + layer.bias)


def test_the_version_is_that_of_the_package():
    assert fr.__version__ == importlib.metadata.version("functional-reparam")


@pytest.mark.parametrize(
    ("name", "value"), list(public()), ids=lambda v: v if type(v) is str else ""
)
def test_each_name_is_documented(name, value):
    assert re.search(rf"(`|`prune\.|\bfr\.(\w+\.)?){name.rpartition('.')[2]}\b(?! )", MANUAL)
    if callable(value):
        assert not value.__doc__.startswith(f"{value.__name__}(")  # What @dataclass makes up.


if __name__ == "__main__":
    PINNED.write_text("\n".join(sorted(lines())) + "\n", "utf-8")
