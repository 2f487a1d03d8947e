"""Ordinary modules with the weights written in by hand, to compare against."""

import collections
import copy
import logging
import types

import numpy as np
import torch
from torch import nn
from torch.testing import assert_close

import functional_reparam as fr


def mlp():
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3))


def outputs(value):
    """The floating-point tensors of any output, in order."""
    if isinstance(value, torch.Tensor):
        return [value] if value.is_floating_point() or value.is_complex() else []
    if isinstance(value, dict):
        value = list(value.values())
    return [t for item in value for t in outputs(item)] if isinstance(value, (list, tuple)) else []


def score(value):
    return sum(tensor.sin().abs().square().sum() for tensor in outputs(value))


def snapshot(module):
    """All that a call could change in a module: attributes at any depth, values and gradients."""
    seen = set(map(id, module.modules()))

    def freeze(value):
        if isinstance(value, torch.Tensor):
            data = None if value.is_meta else value.detach().to_dense().cpu().contiguous().clone()
            digest = (
                None if data is None else hash(data.flatten().view(torch.uint8).numpy().tobytes())
            )
            return (
                id(value),
                value._version,
                value.requires_grad,
                value.is_leaf and value.grad is None,
                digest,
            )
        if isinstance(value, np.ndarray):
            return id(value), value.tobytes()
        if value is None or isinstance(value, (int, float, str)):
            return repr(value)
        if id(value) in seen or isinstance(value, (type, types.ModuleType, logging.Logger)):
            return id(value)
        if type(value).__module__.startswith("torch._dynamo"):  # What `torch.compile` keeps.
            return id(value)
        seen.add(id(value))
        items = [*dict.keys(value), *dict.values(value)] if isinstance(value, dict) else []
        if isinstance(value, (list, tuple, set, collections.deque)):
            items = list(iter(value))
        attributes = getattr(value, "__dict__", {})
        return id(value), list(map(freeze, [*items, *attributes, *attributes.values()]))

    return [
        (type(child), {key: freeze(value) for key, value in vars(child).items()})
        for child in module.modules()
    ]


class Pruned:
    """A module with random masks and originals far from its own weights, and a plain twin.

    `build` is called twice, so that the twin's closures and partials refer to the twin.
    """

    def __init__(self, build, names=None):
        torch.manual_seed(1)
        self.module = build()
        torch.manual_seed(1)
        self.plain = build()
        matrices = [name for name, value in self.module.named_parameters() if value.ndim > 1]
        self.transforms = dict.fromkeys(matrices if names is None else names, fr.Mask())
        params, self.buffers = fr.init(self.module, self.transforms)
        self.params = fr.apply(lambda t: t + 0.2 * torch.randn_like(t), params)
        for key in self.buffers:
            if key.removesuffix("_mask") in self.transforms:
                self.buffers[key] = torch.rand_like(self.buffers[key], dtype=torch.float) < 0.7
        with torch.no_grad():
            for name, value in self.plain.named_parameters():
                if name in self.params:
                    value.copy_(self.params[name] * self.mask(name))

    def mask(self, name):
        return self.buffers[f"{name}_mask"] if name in self.transforms else 1

    def net(self, params=None, buffers=None, **options):
        originals = (params or self.params, buffers or self.buffers)
        return fr.reparametrize(self.module, originals, self.transforms, **options)

    def plain_gradients(self, loss):
        """The gradients that the originals must get, from a loss of the twin."""
        named = {k: v for k, v in self.plain.named_parameters() if k in self.params}
        found = torch.autograd.grad(loss, list(named.values()), materialize_grads=True)
        return {name: grad * self.mask(name) for name, grad in zip(named, found, strict=True)}

    def check(self, *args, net=None, tolerance=None, **kwargs):
        """Outputs and gradients equal the twin's, and the module is untouched."""
        close = {"atol": tolerance, "rtol": tolerance}
        before = snapshot(self.module)
        self.plain.zero_grad()
        for value in self.params.values():
            value.grad = None
        torch.manual_seed(2)
        expected = self.plain(*copy.deepcopy(args), **copy.deepcopy(kwargs))
        score(expected).backward()
        torch.manual_seed(2)
        found = (net or self.net())(*copy.deepcopy(args), **copy.deepcopy(kwargs))
        score(found).backward()
        assert outputs(found)
        assert_close(outputs(found), outputs(expected), **close)
        for name, value in self.plain.named_parameters():
            if name in self.params:
                grad = None if value.grad is None else value.grad * self.mask(name)
                assert_close({name: self.params[name].grad}, {name: grad}, **close)
        assert snapshot(self.module) == before
