"""Python values as JSON. Scalars and lists stand for themselves; all else has a "type"."""

import dataclasses
import enum
import inspect
import math
import pathlib
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from .._base.errors import describe
from ._format import MAX_DEPTH, Refusal, brief, dtype_name, dtype_named, expect, too_deep
from ._types import builtins, is_ours

Path: TypeAlias = tuple[Any, ...]

_SEQUENCES: dict[str, Any] = {c.__name__: c for c in (tuple, set, frozenset, deque, torch.Size)}
_MAPPINGS: dict[str, Any] = {c.__name__: c for c in (dict, OrderedDict, defaultdict, Counter)}
_FACTORIES: dict[str, Any] = {c.__name__: c for c in (dict, list, set, int, float)}
_PATHS = {c.__name__: c for c in (pathlib.Path, pathlib.PurePosixPath, pathlib.PureWindowsPath)}
_NUMPY = {name: np.dtype(name).type for name in (np.dtype(code).name for code in "?bhiqBHIQefdFD")}
# A state_dict carries its modules' versions in this attribute, and load_state_dict reads them.
_VERSIONS = "_metadata"


class Encoder:
    """Describes values. A subclass says what becomes of tensors.

    Attributes:
        custom: The user's classes and functions that were met, by name.
    """

    root = "originals"

    def __init__(self, custom: dict[str, Any]) -> None:
        self.custom = custom
        self.builtins = builtins()

    def encode(self, value: Any, path: Path = ()) -> Any:
        if len(path) > MAX_DEPTH:
            raise ValueError(
                f"{self.where(path[:4])} is nested more than {MAX_DEPTH} levels deep, which is the "
                "limit, or contains itself."
            )
        cls = type(value)
        if value is None or cls in (bool, int, str) or (cls is float and math.isfinite(value)):
            return value
        if isinstance(value, Tensor):
            return self.tensor(value, path)
        if cls is list:
            return self.items(value, path)
        if cls in _SEQUENCES.values():
            limit = {"maxlen": value.maxlen} if cls is deque else {}
            return {"type": cls.__name__, "items": self.items(value, path), **limit}
        if cls in _MAPPINGS.values():
            return self._mapping(value, path)
        return self._scalar(value, path) or self.instance(value, path)

    def items(self, values: Iterable[Any], path: Path) -> list[Any]:
        return [self.encode(item, (*path, index)) for index, item in enumerate(values)]

    def named(self, values: Mapping[str, Any], path: Path) -> dict[str, Any]:
        return {name: self.encode(item, (*path, name)) for name, item in values.items()}

    def _mapping(self, value: Any, path: Path) -> dict[str, Any]:
        pairs = [
            [self.encode(key, (*path, "<key>")), self.encode(item, (*path, key))]
            for key, item in value.items()
        ]
        node = {"type": type(value).__name__, "items": pairs}
        factory = getattr(value, "default_factory", None)
        if factory is not None:
            if factory not in _FACTORIES.values():
                raise self.refusal(path, "a defaultdict with its own factory", "Pass dict(...).")
            node["factory"] = factory.__name__
        if hasattr(value, _VERSIONS):
            node["metadata"] = self.encode(getattr(value, _VERSIONS), (*path, _VERSIONS))
        return node

    def _scalar(self, value: Any, path: Path) -> dict[str, Any] | None:
        cls = type(value)
        if cls in (float, torch.device):
            return {"type": cls.__name__, "value": str(value)}
        if cls is complex:
            return {"type": "complex", "value": self.items((value.real, value.imag), path)}
        if cls is bytes:
            return {"type": "bytes", "value": value.hex()}
        if isinstance(value, pathlib.PurePath):
            kind = "Path" if isinstance(value, pathlib.Path) else cls.__name__
            return {"type": "path", "kind": kind, "value": str(value)} if kind in _PATHS else None
        if cls is torch.dtype:
            return {"type": "dtype", "value": dtype_name(value)}
        if isinstance(value, np.generic) and value.dtype.name in _NUMPY:
            number = self.encode(value.item(), path)
            return {"type": "numpy", "dtype": value.dtype.name, "value": number}
        if isinstance(value, enum.Enum):
            member = self.encode(value.value, (*path, "value"))
            return {"type": "enum", "name": self.register(cls, path), "value": member}
        return None

    def instance(self, value: Any, path: Path) -> dict[str, Any]:
        """Describe an instance of a class that the format has no type for."""
        cls, fields = type(value), constructor_fields(value)
        if fields is None:
            return self.other(value, path)
        if self.builtins.get(cls.__name__) is cls:
            return {"type": "builtin", "name": cls.__name__, "fields": self.named(fields, path)}
        name = self.register(cls, path)
        return {"type": "custom", "name": name, "fields": self.named(fields, path)}

    def tensor(self, value: Tensor, path: Path) -> dict[str, Any]:
        raise NotImplementedError

    def other(self, value: Any, path: Path) -> dict[str, Any]:
        if isinstance(value, np.ndarray):
            way_out = "Pass a tensor, or its tolist()."
        elif isinstance(value, torch.Generator):
            way_out = "Pass its get_state()."
        elif isinstance(value, nn.Module) or hasattr(value, "state_dict"):
            way_out = "Pass its state_dict()."
        else:
            way_out = "Use tensors, numbers and strings, in plain dicts, lists and tuples."
        raise self.refusal(path, describe(value), way_out)

    def register(self, custom: Any, path: Path) -> str:
        """Note a class or function that `types=` will have to supply, and return its name."""
        name: str = custom.__name__
        if self.custom.setdefault(name, custom) is not custom:
            what = f"the second class or function named {name!r}"
            raise self.refusal(path, what, "types= tells them apart by name, so rename one.")
        return name

    def where(self, path: Path) -> str:
        keys = (repr(key) if isinstance(key, (str, int)) else "..." for key in path)
        return self.root + "".join(f"[{key}]" for key in keys)

    def refusal(self, path: Path, what: str, way_out: str) -> TypeError:
        return TypeError(f"{self.where(path)} is {what}, which cannot be saved. {way_out}")


def constructor_fields(value: Any) -> dict[str, Any] | None:
    """Return the fields of a named tuple or dataclass, if they are all it holds and takes."""
    cls = type(value)
    defaults = {}
    if isinstance(value, tuple) and hasattr(cls, "_fields"):
        names = list(cls._fields)
    elif dataclasses.is_dataclass(cls) and not isinstance(value, nn.Module):
        defaults = {field.name: field.default for field in dataclasses.fields(cls)}
        names = list(defaults)
    else:
        return None
    taken, held = set(inspect.signature(cls).parameters), set(getattr(value, "__dict__", {}))
    if not (taken <= {*names, *_other_spellings(cls)} and held <= set(names)):
        return None
    # A subclass's constructor need not take a field that it leaves at its default.
    for name in set(names) - taken:
        now, default = getattr(value, name), defaults.get(name, dataclasses.MISSING)
        if type(now) is not type(default) or now != default:
            return None
    return {name: getattr(value, name) for name in names if name in taken}


def _other_spellings(cls: type) -> set[str]:
    """Return what our constructors take.

    An argument that is no field, such as LoRA's `init`, sets one.
    """
    ours = [base for base in cls.__mro__ if is_ours(base)]
    return {name for base in ours for name in inspect.signature(base).parameters}


class Decoder:
    """Undoes `Encoder`. It builds only the format's own types and those in `custom`."""

    def __init__(self, custom: Mapping[str, Any]) -> None:
        self.custom = custom
        self.builtins = builtins()

    def decode(self, node: Any, depth: int = 0) -> Any:
        if depth > MAX_DEPTH:
            raise too_deep()
        if isinstance(node, list):
            return self.items(node, depth)
        if not isinstance(node, dict):
            return node
        kind = expect(node["type"], str, "a type")
        if kind in _SEQUENCES:
            limit = [node["maxlen"]] if kind == "deque" else []
            return _SEQUENCES[kind](self.items(node["items"], depth), *limit)
        if kind in _MAPPINGS:
            return self._mapping(node, depth)
        if kind in ("builtin", "custom"):
            return self._instance(node, depth)
        return self.other(kind, node, depth)

    def items(self, nodes: Any, depth: int) -> list[Any]:
        return [self.decode(node, depth + 1) for node in expect(nodes, list, "a sequence")]

    def named(self, nodes: Any, depth: int) -> dict[str, Any]:
        return {k: self.decode(v, depth + 1) for k, v in expect(nodes, dict, "a record").items()}

    def _mapping(self, node: dict[str, Any], depth: int) -> Any:
        mapping = _MAPPINGS[node["type"]]()
        for pair in expect(node["items"], list, "a mapping"):
            key, mapping[key] = self.items(pair, depth)
        if "factory" in node:
            mapping.default_factory = _FACTORIES[node["factory"]]
        if "metadata" in node:
            setattr(mapping, _VERSIONS, self.decode(node["metadata"], depth + 1))
        return mapping

    def _instance(self, node: dict[str, Any], depth: int) -> Any:
        name, fields = node["name"], self.named(node["fields"], depth)
        is_builtin = node["type"] == "builtin"
        way_out = (
            "Upgrade functional_reparam." if is_builtin else "Pass the class it was made with."
        )
        if is_builtin and name not in self.builtins:
            raise Refusal(f"holds the built-in {brief(name)}, which this release lacks. {way_out}")
        try:
            value = (self.builtins if is_builtin else self.custom)[name](**fields)
        except (TypeError, ValueError) as error:
            raise Refusal(
                f"holds a {brief(name)} that cannot be built: {error} {way_out}"
            ) from error
        if not is_builtin and dataclasses.is_dataclass(value):
            # The stored fields have been through __post_init__ once already.
            for field in dataclasses.fields(value):
                if field.name in fields:
                    object.__setattr__(value, field.name, fields[field.name])
        return value

    def other(self, kind: str, node: dict[str, Any], depth: int) -> Any:
        match kind:
            case "float":
                return float(node["value"])
            case "complex":
                return complex(*self.items(node["value"], depth))
            case "bytes":
                return bytes.fromhex(node["value"])
            case "path":
                return _PATHS[node["kind"]](expect(node["value"], str, "a path"))
            case "dtype":
                return dtype_named(node["value"])
            case "device":
                return torch.device(expect(node["value"], str, "a device"))
            case "numpy":
                return _NUMPY[node["dtype"]](self.decode(node["value"], depth))
            case "enum":
                return self.custom[node["name"]](self.decode(node["value"], depth + 1))
        raise Refusal(f"is damaged: it holds a value of the unknown type {brief(kind)}.")
