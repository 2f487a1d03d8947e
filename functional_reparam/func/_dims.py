"""Matching `in_dims` and `out_dims` to the leaves of a pytree."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from .._base.errors import describe, listing
from .._base.pytrees import (
    LEAF,
    Container,
    Path,
    Structure,
    container_of,
    is_optional_container,
    is_tensordict,
    spell_path,
)

_SETTINGS = (bool, int, float, str)


class Matched:
    """A flat pytree, with a dimension or None for each leaf.

    Args:
        tree: The arguments or the output.
        dims: A dimension or None for the whole tree, or a pytree of those for its parts.
        is_output: Whether the dimension is yet to be added.
    """

    def __init__(self, tree: Any, dims: Any, is_output: bool) -> None:
        self.leaves: list[Any] = []
        self.dims: list[int | None] = []
        self._is_output = is_output
        self.structure = self._add(tree, dims, ())

    def _add(self, value: Any, dim: Any, path: Path) -> Structure:
        is_one = dim is None or isinstance(dim, int)
        container = container_of(value)
        if container is None or (dim is None and is_optional_container(value)):
            if not is_one:
                raise self._mismatch(path, f"has {describe(dim)}", describe(value))
            self.leaves.append(value)
            self.dims.append(dim)
            return LEAF
        dims = self._spread(value, container, dim) if is_one else self._match(container, dim, path)
        parts = zip(container.values, dims, container.keys, strict=True)
        children = [self._add(part, each, (*path, key)) for part, each, key in parts]
        return Structure(type(value), container.keys, children, container.rebuild)

    def _spread(self, value: Any, container: Container, dim: int | None) -> list[int | None]:
        """Give one dimension to all parts, but for the plain settings in a dataclass."""
        if dim is not None and dim < 0 and is_tensordict(value):  # It counts batch dimensions.
            dim += value.ndim + (1 if self._is_output else 0)
        if not dataclasses.is_dataclass(value):
            return [dim] * len(container.values)
        return [None if v is None or isinstance(v, _SETTINGS) else dim for v in container.values]

    def _match(self, container: Container, dims: Any, path: Path) -> list[Any]:
        """Match a container of dimensions by key, or by position where there are no names."""
        given = container_of(dims, needs_tensor=False)
        there = f"the keys {listing(map(str, container.keys))}"
        if given is None or (container.has_names and not given.has_names):
            raise self._mismatch(path, f"has {describe(dims)}", there)
        if len(given.keys) != len(container.keys):
            raise self._mismatch(path, f"has {len(given.keys)} entries", there)
        if not (container.has_names or isinstance(dims, Mapping)):
            return list(given.values)
        by_key = dict(zip(given.keys, given.values, strict=True))
        if by_key.keys() != set(container.keys):
            raise self._mismatch(path, f"has the keys {listing(map(str, by_key))}", there)
        return [by_key[key] for key in container.keys]

    def _mismatch(self, path: Path, given: str, there: str) -> ValueError:
        option, tree = ("out_dims", "the output") if self._is_output else ("in_dims", "args")
        where = spell_path(path)
        return ValueError(
            f"{option} is not compatible with the structure of {tree}: {option}{where} {given}, "
            f"where {tree}{where} has {there}."
        )
