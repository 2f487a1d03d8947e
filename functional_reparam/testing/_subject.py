"""A transform on a layer, and the points at which the checks look at it."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .._base.protocol import Tensors
from .._base.tensors import is_inexact
from .._originals.derive import derive
from .._originals.init import init
from .._weights.chain import Chain
from .._weights.plan import bind

# The error, as a share of the largest entry, that counts as rounding.
_TOLERANCE = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}


@dataclass(frozen=True)
class Subject:
    """What `check_transform` was given."""

    transform: Any
    layer: nn.Module
    name: str
    constraint: Callable[[Tensor, float], Any] | None
    members: Sequence[Tensor]
    definition: Callable[[Tensors, Tensors], Tensor] | None
    overrides: Mapping[str, Tensor]
    dtypes: Sequence[torch.dtype]
    backend: str

    @property
    def weight(self) -> Tensor:
        path, _, attribute = self.name.rpartition(".")
        weight: Tensor = getattr(self.layer.get_submodule(path), attribute)
        return weight.detach()

    @property
    def precise_dtypes(self) -> list[torch.dtype]:
        """Double precision, for each kind of number among `dtypes`."""
        return list(dict.fromkeys(precise(dtype) for dtype in self.dtypes))

    def weight_as(self, dtype: torch.dtype) -> Tensor:
        """Return the layer's weight. A real one that becomes complex gets an imaginary part."""
        weight = self.weight
        if dtype.is_complex and not weight.is_complex():
            weight = weight + 1j * weight.roll(1).double()
        return (weight if dtype.is_complex else weight.real).to(dtype)

    def start(self, dtype: torch.dtype, weight: Tensor | None = None) -> "Start":
        """Run `init` on a copy of the layer that holds `weight`, by default its own."""
        weight = self.weight_as(dtype) if weight is None else weight
        layer = copy.deepcopy(self.layer)
        path, _, attribute = self.name.rpartition(".")
        setattr(layer.get_submodule(path), attribute, nn.Parameter(weight.to(dtype, copy=True)))
        transforms = {self.name: self.transform}
        params, buffers = init(layer, transforms, requires_grad=False)
        plan, tensors = bind(layer, (params, buffers), transforms)
        chain = plan.chains[self.name]
        own = {key: tensors.pop(key) for key in chain.fields}
        return Start(self, layer, chain, own, tensors, dtype)


@dataclass(frozen=True)
class Start:
    """The result of one `init`: the chain's `tensors`, and the layer's `others`."""

    subject: Subject
    layer: nn.Module
    chain: Chain
    tensors: Tensors
    others: Tensors
    dtype: torch.dtype

    def derive(self, tensors: Tensors) -> Tensor:
        """Return the weight in eval mode."""
        name = self.subject.name
        return derive(self.layer, self.others | tensors, {name: self.subject.transform})[name]

    def train(self, tensors: Tensors) -> tuple[Tensor, Tensors]:
        """Return the weight in training mode, and the updates."""
        ctx = self.chain.context(training=True)
        if not all(link.transform.has_weight(ctx) for link in self.chain.links):
            ctx = self.chain.context()
        return self.chain.derive(tensors, ctx)

    def keys(self, *excluded: str) -> list[str]:
        """Return the keys that can have a gradient, but for those with an excluded role."""
        return [
            key
            for key, field in self.chain.fields.items()
            if field.role not in ("state", *excluded) and is_inexact(self.tensors[key])
        ]

    def overridden(self) -> Tensors:
        """Return the first tensors, with the caller's in place."""
        tensors = dict(self.tensors)
        for key, value in self.subject.overrides.items():
            tensors[key] = value.to(tensors[key]) if is_inexact(tensors[key]) else value
        return tensors

    def moved(self, tensors: Tensors | None = None) -> Tensors:
        """Return a nearby point with no trainable zero left, since zeros hide most mistakes."""
        tensors = self.overridden() if tensors is None else dict(tensors)
        for key in self.keys("fixed"):
            tensors[key] = _nudged(tensors[key])
        return tensors

    def variants(self, count: int) -> list[Tensors]:
        """Return points from different weights, so that state and fixed tensors differ among them
        too.
        """
        weight = self.subject.weight_as(self.dtype)
        points = [self.subject.start(self.dtype, _nudged(weight)).moved() for _ in range(count)]
        for shift, point in enumerate(points):
            point |= {k: v.roll(shift) for k, v in point.items() if v.dtype == torch.bool}
        return points

    def has_running_state(self) -> bool:
        return bool(self.train(self.tensors)[1])


def _nudged(tensor: Tensor) -> Tensor:
    """Change each entry by less than a third, so that it keeps its sign. Zeros change too."""
    noise = torch.randn_like(tensor)
    return tensor + 0.3 * noise / (1 + noise.abs()) * torch.where(tensor == 0, 1, tensor)


def precise(dtype: torch.dtype) -> torch.dtype:
    return torch.complex128 if dtype.is_complex else torch.float64


def in_double(tensor: Tensor) -> Tensor:
    return tensor.to(precise(tensor.dtype)) if is_inexact(tensor) else tensor


def tolerance(dtype: torch.dtype) -> float:
    return _TOLERANCE[dtype.to_real()]


def require(condition: Any, message: str) -> None:
    """Fail a check. `assert` would vanish under `python -O`."""
    if not condition:
        raise AssertionError(message)


def require_close(found: Tensor, expected: Tensor, what: str, share: float | None = None) -> None:
    """Fail unless the error is at most a share of the largest entry, by default rounding."""
    shapes = f"shape {tuple(found.shape)} where {tuple(expected.shape)} is expected"
    require(found.shape == expected.shape, f"{what}: {shapes}")
    if not is_inexact(found) or not found.numel():
        require(torch.equal(found, expected), f"{what}: the entries differ")
        return
    error = (in_double(found) - in_double(expected)).abs().max().item()
    share = tolerance(found.dtype) if share is None else share
    allowed = share * expected.abs().max().item() + 1e-14
    require(error <= allowed, f"{what}: off by {error:.3g}, and {allowed:.3g} is allowed")


def require_all_close(found: Tensors, expected: Tensors, what: str) -> None:
    require(found.keys() == expected.keys(), f"{what}: {list(found)} against {list(expected)}")
    for key in expected:
        require_close(found[key], expected[key], f"{what}, {key}")
