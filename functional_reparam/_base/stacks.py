"""Joining the pytrees of several members into one, and parting it again."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy
import torch
from torch import Tensor

from .errors import describe, listing
from .pytrees import Path, container_of, flatten, spell_path
from .tensors import differs, leaf_like, refuse_cut
from .tree import refuse_hidden_tensors

_Tree = TypeVar("_Tree")
# One of torch's optimizers keeps each of these as one number, whatever its parameter's shape.
_OPTIMIZER_SCALARS = "step", "mu_product", "eta", "mu"


def stack(trees: Iterable[_Tree]) -> _Tree:
    """Stack the tensors of several pytrees along a new first dimension, for `vmap`.

    The results are leaves that keep `requires_grad` and ties. Dicts are matched by key, and all
    that is no tensor must be equal. In the `state_dict()` of one of torch's optimizers, the step
    counts and settings must be equal too and stay as they are, so that an optimizer over the
    stacked parameters loads it.

    Raises:
        ValueError: When the trees differ. It names the path.
        RuntimeError: When a tensor has a graph, outside `torch.no_grad()`.

    Examples:
        >>> members = [fr.init(nn.Linear(3, 2), {}) for _ in range(4)]
        >>> params, buffers = fr.stack(members)
        >>> params["weight"].shape, params["weight"].requires_grad
        (torch.Size([4, 2, 3]), True)
    """
    if isinstance(trees, (Tensor, Mapping, str)) or not isinstance(trees, Iterable):
        raise TypeError(f"fr.stack takes a list of pytrees, not {describe(trees)}.")
    members = list(trees)
    if not members:
        raise ValueError("fr.stack needs at least one pytree.")
    return _stacked(members, (), {})  # type: ignore[no-any-return]


def _stacked(values: list[Any], path: Path, done: dict[tuple[int, ...], Tensor]) -> Any:
    first, containers = values[0], list(map(container_of, values))
    for number, (value, container) in enumerate(zip(values, containers, strict=True)):
        are_tensors = isinstance(first, Tensor) and isinstance(value, Tensor)
        is_alike = type(value) is type(first) and (container is None) == (containers[0] is None)
        if not (are_tensors or is_alike):
            raise _difference(path, number, describe(first), describe(value))
    if containers[0] is None:
        return _stacked_leaves(values, path, done)
    keys, parts = (
        containers[0].keys,
        [dict(zip(c.keys, c.values, strict=True)) for c in containers if c],
    )
    for number, part in enumerate(parts):
        if odd := part.keys() ^ parts[0].keys():
            having = 0 if odd & parts[0].keys() else number
            names = [f"tree{spell_path((*path, key))}" for key in odd & parts[having].keys()]
            raise ValueError(
                f"The trees differ: of trees 0 and {number}, only {having} has {listing(names)}."
            )
    return containers[0].rebuild(
        [_stacked([p[key] for p in parts], (*path, key), done) for key in keys]
    )


def _stacked_leaves(values: list[Any], path: Path, done: dict[tuple[int, ...], Tensor]) -> Any:
    first = values[0]
    if not isinstance(first, Tensor):
        refuse_hidden_tensors(first, "stack", path)
        for number, value in enumerate(values):
            if not _are_equal(first, value):
                way_out = " To give each member its own value, make it a tensor."
                raise _difference(path, number, repr(first), repr(value), way_out)
        return first
    for number, value in enumerate(values):
        refuse_cut(value, "stack", f"trees[{number}]{spell_path(path)}")
        if _form(value) != _form(first):
            raise _difference(path, number, _form(first), _form(value))
        if _is_for_all(first, path) and differs(first, value):
            way_out = " One optimizer keeps one such number for the whole stack."
            raise _difference(path, number, str(first.item()), str(value.item()), way_out)
    ids = tuple(map(id, values))
    if ids not in done:
        with torch.no_grad():
            stacked = first.clone() if _is_for_all(first, path) else torch.stack(values)
        done[ids] = leaf_like(stacked, first)
    return done[ids]


def _is_for_all(tensor: Tensor, path: Path) -> bool:
    """Return whether this is a count or a setting in the state dict of an optimizer of torch's."""
    is_count = (
        path[-3:-2] == ("state",) and isinstance(path[-2], int) and path[-1] in _OPTIMIZER_SCALARS
    )
    return not tensor.ndim and (
        is_count or any(key == "param_groups" for key in path if isinstance(key, str))
    )


def _form(tensor: Tensor) -> str:
    learns = ", with requires_grad" if tensor.requires_grad else ""
    return f"{tensor.dtype} of shape {tuple(tensor.shape)} on {tensor.device}{learns}"


def _are_equal(one: Any, other: Any) -> bool:
    if isinstance(one, numpy.ndarray):
        return numpy.array_equal(one, other)
    return one is other or bool(one == other) or (one != one and other != other)


def _difference(path: Path, number: int, first: str, other: str, way_out: str = "") -> ValueError:
    return ValueError(
        f"The trees differ: tree{spell_path(path)} is {first} in tree 0, but {other} in tree "
        f"{number}.{way_out}"
    )


def unstack(tree: _Tree) -> list[_Tree]:
    """Part a pytree along the first dimension of its tensors, into one for each member.

    The results are independent leaves that keep `requires_grad` and ties. Each member gets a copy
    of a tensor that has no dimension, such as an optimizer's step count.

    Raises:
        ValueError: When the first dimensions differ. It names the paths.
        RuntimeError: When a tensor has a graph, outside `torch.no_grad()`.

    Examples:
        >>> fr.unstack({"w": torch.arange(4).view(2, 2), "step": 7})
        [{'w': tensor([0, 1]), 'step': 7}, {'w': tensor([2, 3]), 'step': 7}]
    """
    leaves, structure = flatten(tree)
    sizes: dict[int, Path] = {}
    for leaf, path in zip(leaves, structure.paths(), strict=True):
        if not isinstance(leaf, Tensor):
            refuse_hidden_tensors(leaf, "unstack", path)
            continue
        refuse_cut(leaf, "unstack", f"tree{spell_path(path)}")
        if leaf.ndim:
            sizes.setdefault(len(leaf), path)
    if len(sizes) != 1:
        found = [f"tree{spell_path(path)} has {size}" for size, path in sizes.items()]
        raise ValueError(
            "fr.unstack needs tensors with one number of members along their first dimension, but "
            f"{' and '.join(found[:2]) or 'the tree has none'}."
        )
    return [structure.unflatten(_member(leaves, number)) for number in range(next(iter(sizes)))]


def _member(leaves: Sequence[Any], number: int) -> list[Any]:
    tensors = {id(leaf): leaf for leaf in leaves if isinstance(leaf, Tensor)}
    with torch.no_grad():
        own = {key: (x[number] if x.ndim else x).clone() for key, x in tensors.items()}
    own = {key: leaf_like(own[key], tensors[key]) for key in own}
    return [own.get(id(leaf), leaf) for leaf in leaves]
