"""What counts as a pytree, and taking one apart.

A container is a dict, a list, a tuple or another class that torch or optree knows. So is any other
mapping, a set, a dataclass or a `TensorDict`, if there is a tensor in it. All else is a leaf.
"""

import copy
import dataclasses
import sys
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Mapping, MutableMapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import optree
from torch import Tensor, nn

from .torch_private import registered_container

Path: TypeAlias = tuple[Any, ...]
_LEAVES = frozenset({Tensor, nn.Parameter, type(None), bool, int, float, str})


class Container(NamedTuple):
    """One level of a pytree.

    Attributes:
        keys: The keys, field names or positions of its values.
        values: What it holds.
        rebuild: Makes such a container of other values.
        has_names: Whether the keys are names, and not positions.
    """

    keys: Sequence[Hashable]
    values: Sequence[Any]
    rebuild: Callable[[list[Any]], Any]
    has_names: bool


def container_of(value: Any, needs_tensor: bool = True) -> Container | None:
    """Open one level of a pytree, or return None for a leaf.

    Args:
        value: The pytree.
        needs_tensor: Whether a dataclass or an unknown mapping is a leaf if it holds no tensor.
    """
    cls = type(value)
    if cls in _LEAVES or isinstance(value, (Tensor, nn.Module, type)):
        return None
    if cls is tuple or cls is list:
        return Container(range(len(value)), value, cls, False)
    if cls is dict:
        keys = list(value)
        return Container(keys, list(value.values()), partial(_as_dict, keys), True)
    if cls is OrderedDict:  # A state dict has an attribute too.
        return _other_container(value)
    if is_tensordict(value):
        return _tensordict(value)
    if (registered := registered_container(value)) is not None:
        values, rebuild = registered
        if isinstance(value, Mapping) and len(value) == len(values):
            return Container(list(value), values, rebuild, True)
        return Container(range(len(values)), values, rebuild, False)
    if optree.register_pytree_node.get(cls) is not None:
        values, metadata, entries, unflatten = optree.tree_flatten_one_level(value)
        return Container(entries, values, partial(unflatten, metadata), False)
    found = _other_container(value)
    if found is None or (needs_tensor and not _holds_tensor(found.values, {id(value)})):
        return None
    return found


def is_optional_container(value: Any) -> bool:
    """Return whether this is of a kind that is opened only for the tensors in it."""
    return registered_container(value) is None or is_tensordict(value)


def _as_dict(keys: Sequence[Hashable], values: list[Any]) -> dict[Any, Any]:
    return dict(zip(keys, values, strict=True))


def _other_container(value: Any) -> Container | None:
    if isinstance(value, Mapping):
        keys = list(value)
        return Container(keys, [value[key] for key in keys], partial(_mapping, value, keys), True)
    if type(value) in (set, frozenset):
        return Container(range(len(value)), list(value), type(value), False)
    if dataclasses.is_dataclass(value) and not isinstance(value, (type, nn.Module)):
        names = [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
        values = [getattr(value, name) for name in names]
        return Container(names, values, partial(_dataclass, value, names), True)
    return None


def _holds_tensor(values: Sequence[Any], seen: set[int]) -> bool:
    for value in values:
        if isinstance(value, Tensor):
            return True
        if id(value) not in seen and (inner := container_of(value, needs_tensor=False)):
            seen.add(id(value))
            if _holds_tensor(inner.values, seen):
                return True
    return False


def _mapping(like: Mapping[Any, Any], keys: list[Any], values: list[Any]) -> Any:
    # A plain copy of a class that wraps a dict would share that dict.
    if not (isinstance(like, dict) or (isinstance(like, MutableMapping) and hasattr(like, "copy"))):
        return type(like)(_as_dict(keys, values))  # type: ignore[call-arg]
    mapping: Any = copy.copy(like) if isinstance(like, dict) else like.copy()
    for key, value in zip(keys, values, strict=True):
        mapping[key] = value
    return mapping


def _dataclass(like: Any, names: list[str], values: list[Any]) -> Any:
    """Return a copy with other fields. `__post_init__` has run on the first ones already."""
    instance = copy.copy(like)
    for name, value in zip(names, values, strict=True):
        object.__setattr__(instance, name, value)
    return instance


def is_tensordict(value: Any) -> bool:
    """Return whether this is a `TensorDict` or a tensorclass, without importing their package."""
    package = sys.modules.get("tensordict")
    return package is not None and bool(package.is_tensor_collection(value))


def _tensordict(like: Any) -> Container:
    """Open a `TensorDict`, whose batch size follows the leading dimensions of its tensors."""
    package, keys = sys.modules["tensordict"], list(like.keys())
    values = [like.get(key) for key in keys]
    cls = type(like) if package.is_tensorclass(like) else package.TensorDict
    size = like.batch_size
    trailing = values[0].ndim - len(size) if values else 0

    def rebuild(values: list[Any]) -> Any:
        shape = values[0].shape[: values[0].ndim - trailing] if values else size
        if cls is package.TensorDict:
            return cls(_as_dict(keys, values), batch_size=shape)
        return cls(**_as_dict(keys, values), batch_size=shape)

    return Container(keys, values, rebuild, True)


@dataclasses.dataclass(frozen=True, slots=True)
class Structure:
    """A pytree without its leaves. Two are equal if their classes and keys are.

    Attributes:
        kind: The class of the outermost container, or None for a leaf.
    """

    kind: type | None = None
    keys: Sequence[Hashable] = ()
    children: Sequence["Structure"] = ()
    rebuild: Callable[[list[Any]], Any] = dataclasses.field(default=list, compare=False)

    def unflatten(self, leaves: Sequence[Any]) -> Any:
        """Return the pytree with these leaves."""
        return self._fill(iter(leaves))

    def _fill(self, leaves: Iterator[Any]) -> Any:
        if self.kind is None:
            return next(leaves)
        return self.rebuild([child._fill(leaves) for child in self.children])

    def paths(self) -> list[Path]:
        """Return the keys that lead to each leaf."""
        if self.kind is None:
            return [()]
        pairs = zip(self.keys, self.children, strict=True)
        return [(key, *path) for key, child in pairs for path in child.paths()]

    def __repr__(self) -> str:
        if self.kind is None:
            return "*"
        pairs = zip(self.keys, self.children, strict=True)
        return f"{self.kind.__name__}({', '.join(f'{key!r}: {child}' for key, child in pairs)})"


LEAF = Structure()


def flatten(tree: Any) -> tuple[list[Any], Structure]:
    """Return the leaves of a pytree, and the rest of it."""
    leaves: list[Any] = []
    return leaves, _flatten(tree, leaves)


def _flatten(tree: Any, leaves: list[Any]) -> Structure:
    container = container_of(tree)
    if container is None:
        leaves.append(tree)
        return LEAF
    children = [_flatten(value, leaves) for value in container.values]
    return Structure(type(tree), container.keys, children, container.rebuild)


def spell_path(path: Path) -> str:
    """Return keys as Python would index with them, as in `['loss'][0]`."""
    return "".join("[<tensor>]" if isinstance(key, Tensor) else f"[{key!r}]" for key in path)
