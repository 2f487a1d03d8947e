"""Every example in a docstring runs, with `torch`, `nn` and `fr` imported."""

import doctest
import importlib
import pkgutil

import pytest
import torch
from torch import nn

import functional_reparam as fr

MODULES = [module.name for module in pkgutil.walk_packages(fr.__path__, f"{fr.__name__}.")]
EXAMPLES = [
    test
    for name in MODULES
    for test in doctest.DocTestFinder().find(importlib.import_module(name))
    if test.examples
]


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda test: test.name)
def test_docstring_example(example, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example.globs = {"torch": torch, "nn": nn, "fr": fr}
    assert doctest.DocTestRunner().run(example).failed == 0
