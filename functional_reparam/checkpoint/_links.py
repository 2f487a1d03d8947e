"""Whatever can be a link of a chain, as JSON: functions, modules and other objects."""

import dataclasses
import functools
import inspect
import math
import sys
from collections.abc import Mapping
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, distributions, nn

from .._base.errors import describe
from .._base.protocol import Transform
from .._base.torch_private import BOOKKEEPING, BUFFERS, CHILDREN, NON_PERSISTENT, PARAMETERS
from .._weights.foreign.adapt import FunctionTransform, ModuleTransform, as_transform
from .._weights.foreign.distributions import DistributionTransform
from ._entries import raw_bytes
from ._format import Refusal, brief, dtype_name, dtype_named, expect, sizes
from ._types import CONSTANT_CONSTRAINTS, DISTRIBUTION_ARGUMENTS, DISTRIBUTIONS, LAYERS
from ._values import Decoder, Encoder, Path

MAX_CONSTANT = 65_536  # Elements of a tensor that is a hyperparameter, such as a bound.

_WAY_OUT = (
    "Write it as a top-level function or an fr.Transform dataclass, and pass that to load as "
    "types=[...]; or save with {} as transforms and keep them in your code."
)
_DESCRIBED = frozenset({"training", PARAMETERS, BUFFERS, CHILDREN, NON_PERSISTENT})
_ADAPTED = (DistributionTransform, FunctionTransform, ModuleTransform)
_INVERSE = type(distributions.ExpTransform().inv)


class LinkEncoder(Encoder):
    """Describes transforms."""

    root = "transforms"

    def __init__(self, custom: dict[str, Any]) -> None:
        super().__init__(custom)
        self._held: dict[int, list[tuple[nn.Module, dict[str, Any]]]] = {}

    def _parameter(self, module: nn.Module, tensor: Tensor | None) -> dict[str, Any] | None:
        """Return a placeholder. Those of a Parameter that several modules hold get one number."""
        form = _placeholder(tensor)
        if form is not None:
            uses = self._held.setdefault(id(tensor), [])
            uses.append((module, form))
            if any(other is not module for other, _ in uses):
                for _, each in uses:
                    each["tie"] = list(self._held).index(id(tensor))
        return form

    def instance(self, value: Any, path: Path) -> dict[str, Any]:
        if isinstance(value, _ADAPTED):
            source = next(field.name for field in dataclasses.fields(value) if not field.kw_only)
            options = [f.name for f in dataclasses.fields(Transform)]
            fields = {"source": getattr(value, source)} | {k: getattr(value, k) for k in options}
            return {"type": "adapted", "fields": self.named(fields, path)}
        return super().instance(value, path)

    def tensor(self, value: Tensor, path: Path) -> dict[str, Any]:
        plain = type(value) is Tensor and value.layout == torch.strided and not value.is_meta
        if not plain or value.requires_grad or value.is_quantized or value.numel() > MAX_CONSTANT:
            raise self.refusal(
                path,
                f"a tensor other than a dense constant of at most {MAX_CONSTANT:,} elements",
                "Declare it as an fr.Field, or register it on its module, so that it is among the "
                "originals.",
            )
        data = raw_bytes(torch.empty(value.shape, dtype=value.dtype, device="cpu").copy_(value))
        return {"type": "constant", **_form(value), "value": data.tobytes().hex()}

    def other(self, value: Any, path: Path) -> dict[str, Any]:
        cls = type(value)
        if isinstance(value, nn.Module):
            return self._module(value, path)
        if cls is functools.partial:
            fields = {"func": value.func, "args": value.args, "keywords": value.keywords}
            return {"type": "partial", "fields": self.named(fields, path)}
        if inspect.isroutine(value) or isinstance(value, type):
            return self._function(value, path)
        if cls is _INVERSE:
            return {"type": "inverse", "value": self.encode(value.inv, (*path, "inv"))}
        for name, known in DISTRIBUTIONS.items():
            if value is known or cls is known:
                arguments = [getattr(value, key) for key in DISTRIBUTION_ARGUMENTS.get(name, ())]
                return {"type": "distributions", "name": name, "items": self.items(arguments, path)}
        state = value.__getstate__() if _is_plain_class(cls) else False
        if state is not None and not isinstance(state, dict):
            raise self.refusal(path, describe(value), _WAY_OUT)
        attributes = self.named(state or {}, path)
        return {"type": "object", "name": self.register(cls, path), "attributes": attributes}

    def _function(self, value: Any, path: Path) -> dict[str, Any]:
        """Describe a function by its name, or refuse one whose name may stand for several."""
        if value.__name__ == "<lambda>":
            raise self.refusal(path, "a lambda", _WAY_OUT)
        if not isinstance(getattr(value, "__self__", None), (ModuleType, type(None))):
            raise self.refusal(path, f"the bound method {value.__name__!r}", _WAY_OUT)
        inner = isinstance(value, FunctionType) and not _is_top_level(value)
        if inner and (value.__closure__ or value.__defaults__ or value.__kwdefaults__):
            what = f"the inner function {value.__name__!r}, with values of its own"
            raise self.refusal(path, what, f"functools.partial can be saved. {_WAY_OUT}")
        return {"type": "function", "name": self.register(value, path)}

    def _module(self, module: nn.Module, path: Path) -> dict[str, Any]:
        """Return all but the values of its tensors, which are among the originals."""
        cls, state = type(module), vars(module)
        if any(state.get(key) for key in BOOKKEEPING - _DESCRIBED):
            raise self.refusal(path, f"a {cls.__name__} with hooks", "Remove the hooks.")
        tensors: list[tuple[str, Tensor]] = [*module.named_parameters(remove_duplicate=False)]
        tensors += module.named_buffers(remove_duplicate=False)
        if len({id(tensor) for _, tensor in tensors}) < len(tensors):
            raise self.refusal(path, f"a {cls.__name__} with tied tensors", _WAY_OUT)
        if "parametrizations" in state[CHILDREN] or _has_slots(cls):
            raise self.refusal(path, f"a {cls.__name__} with hidden state", _WAY_OUT)
        stock = LAYERS.get(cls.__name__) is cls
        attributes = {key: value for key, value in state.items() if key not in BOOKKEEPING}
        return {
            "type": "layer" if stock else "module",
            "name": cls.__name__ if stock else self.register(cls, path),
            "attributes": self.named(attributes, path),
            "parameters": [[k, self._parameter(module, t)] for k, t in state[PARAMETERS].items()],
            "buffers": [[key, _placeholder(each)] for key, each in state[BUFFERS].items()],
            "children": [[k, self.encode(v, (*path, k))] for k, v in state[CHILDREN].items()],
        }


def _form(tensor: Tensor) -> dict[str, Any]:
    return {"dtype": dtype_name(tensor.dtype), "shape": tuple(tensor.shape)}


def _placeholder(tensor: Tensor | None) -> dict[str, Any] | None:
    return None if tensor is None else {**_form(tensor), "requires_grad": tensor.requires_grad}


def _is_top_level(function: FunctionType) -> bool:
    return getattr(sys.modules.get(function.__module__), function.__name__, None) is function


def _has_slots(cls: type) -> bool:
    return any(vars(base).get("__slots__") for base in cls.__mro__)


def _is_plain_class(cls: Any) -> bool:
    """Return whether an instance is no more than its attributes."""
    if not isinstance(cls, type) or cls is object or _has_slots(cls):
        return False
    return not any({"__new__", "__setstate__"} & vars(base).keys() for base in cls.__mro__[:-1])


class LinkDecoder(Decoder):
    """Undoes `LinkEncoder`."""

    def __init__(self, custom: Mapping[str, Any]) -> None:
        super().__init__(custom)
        self._tied: dict[Any, nn.Parameter] = {}

    def other(self, kind: str, node: dict[str, Any], depth: int) -> Any:
        match kind:
            case "adapted":
                return as_transform(**self.named(node["fields"], depth))
            case "function":
                return self.custom[node["name"]]
            case "partial":
                fields = self.named(node["fields"], depth)
                return functools.partial(fields["func"], *fields["args"], **fields["keywords"])
            case "inverse":
                return self.decode(node["value"], depth + 1).inv
            case "distributions":
                known, arguments = DISTRIBUTIONS[node["name"]], self.items(node["items"], depth)
                return known if node["name"] in CONSTANT_CONSTRAINTS else known(*arguments)
            case "constant":
                return _constant(node)
            case "object":
                return self._object(self.custom[node["name"]], node, depth)
            case "layer":
                return self._module(LAYERS[node["name"]], node, depth)
            case "module":
                return self._module(self.custom[node["name"]], node, depth)
        return super().other(kind, node, depth)

    def _object(self, cls: Any, node: dict[str, Any], depth: int) -> Any:
        if not _is_plain_class(cls):
            raise Refusal(f"needs a plain class for {brief(node['name'])}, not {describe(cls)}.")
        value = object.__new__(cls)
        vars(value).update(self.named(node["attributes"], depth))
        return value

    def _module(self, cls: Any, node: dict[str, Any], depth: int) -> nn.Module:
        if not (isinstance(cls, type) and issubclass(cls, nn.Module)):
            raise Refusal(f"needs a module class for {brief(node['name'])}, not {describe(cls)}.")
        module = object.__new__(cls)
        nn.Module.__init__(module)
        state = vars(module)
        state.update(self.named(node["attributes"], depth) | state)
        for key, form in node["parameters"]:
            made = form and nn.Parameter(_hollow(form), form["requires_grad"])
            is_tied = form and "tie" in form
            state[PARAMETERS][key] = self._tied.setdefault(form["tie"], made) if is_tied else made
        for key, form in node["buffers"]:
            state[BUFFERS][key] = form and _hollow(form)
        for key, child in node["children"]:
            state[CHILDREN][key] = self.decode(child, depth + 1)
        return module


def _hollow(form: dict[str, Any]) -> Tensor:
    shape = sizes(form["shape"], "the shape of a module's tensor")
    return torch.empty(shape, dtype=dtype_named(form["dtype"]), device="meta")


def _constant(node: dict[str, Any]) -> Tensor:
    dtype, shape = dtype_named(node["dtype"]), sizes(node["shape"], "the shape of a constant")
    data = bytes.fromhex(expect(node["value"], str, "a constant"))
    if len(data) != math.prod(shape) * dtype.itemsize:
        raise Refusal("is damaged: the data of a constant disagrees with its shape and dtype.")
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    raw_bytes(tensor)[:] = memoryview(data)
    return tensor
