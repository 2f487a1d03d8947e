"""The public names and signatures are a promise. Run this file to record an addition."""

import importlib.metadata
import inspect
import re
from pathlib import Path

import pytest
import torch
from torch import nn

import functional_reparam as fr

PINNED = Path(__file__).with_name("public_api.txt")
HOOKS = [name for name in vars(fr.Transform).get("__annotations__", ()) if name[0] != "_"]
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


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_what_was_released_is_still_accepted(release):
    today = dict(public())
    for line in PINNED.with_stem(f"public_api_{release}").read_text("utf-8").splitlines():
        name, _, arguments = line.partition("(")
        if name in today and arguments:
            now = inspect.signature(today[name]).parameters
            positional, _, keywords = arguments.partition("*, ")
            before = [
                re.findall(r"(?:^|, )(\w+)(?=[=,)])", part) for part in (positional, keywords)
            ]
            assert list(now)[: len(before[0])] == before[0], name
            assert set(before[1]) <= set(now), name
        else:
            assert any(each.partition("(")[0] == name for each in lines())


def test_the_optional_hooks_are_called_as_released():
    class Hooked(fr.Transform):
        def forward(self, x, own, ctx):
            return x

        def linear(self, x, own, ctx, input, bias):
            return input @ x.T + bias + 1

        def recenter(self, x, own, ctx):
            return -x, own

    layer, transforms, x = nn.Linear(2, 2), {"weight": Hooked()}, torch.ones(2)
    originals = fr.init(layer, transforms, requires_grad=False)
    assert torch.allclose(fr.reparametrize(layer, originals, transforms)(x), layer(x) + 1)
    assert torch.equal(fr.recenter(layer, originals, transforms)[0]["weight"], -layer.weight)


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
