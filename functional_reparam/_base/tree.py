"""Maps over pytrees of tensors that return leaves and keep ties."""

import typing
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor, nn

from .errors import describe
from .globs import Patterns, as_patterns, matches
from .pytrees import Path, flatten, spell_path
from .tensors import is_inexact, leaf_like, refuse_cut, refuse_differentiated

_Tree = TypeVar("_Tree")
_Function = Callable[[Tensor], Tensor]


def apply(fn: Callable[[Tensor], Tensor], tree: _Tree) -> _Tree:
    """Apply `fn` to every tensor of a pytree, and to its `.grad`, outside autograd.

    Results are leaves that keep `requires_grad`, Parameter-ness and `.grad`. A tensor that occurs
    twice is mapped once and stays one tensor. An in-place `fn` changes the very tensors and bumps
    their versions, so a pending backward that needs them raises.

    Raises:
        RuntimeError: On a tensor that `torch.func` is differentiating, and outside
            `torch.no_grad()` on one that has a graph.

    Examples:
        >>> fr.apply(torch.neg, {"w": torch.ones(2, requires_grad=True), "step": 3})
        {'w': tensor([-1., -1.], requires_grad=True), 'step': 3}
    """
    return _map(lambda tensor, paths: fn, tree, "apply", keep_non_leaves=False)


def clone(tree: _Tree) -> _Tree:
    """Copy a pytree. The copies are independent leaves, even of tensors that are not leaves.

    Examples:
        >>> inner = {"w": 2 * torch.ones(2, requires_grad=True)}
        >>> fr.clone(inner)
        {'w': tensor([2., 2.], requires_grad=True)}
    """
    return _map(lambda tensor, paths: torch.clone, tree, "clone", keep_non_leaves=False)


def to(
    tree: _Tree,
    device: torch.device | torch.dtype | str | int | None = None,
    dtype: torch.dtype | None = None,
    *,
    exclude: Patterns = (),
    non_blocking: bool = False,
) -> _Tree:
    """Move or cast a pytree, as `apply` would. A tensor that needs no change is returned itself.

    Only floating-point and complex tensors are cast. Given a real dtype, a complex tensor stays
    complex: complex128 for float64, otherwise complex64. An optimizer's `"step"` is never cast,
    and in a `state_dict()` it stays on the CPU.

    Args:
        tree: Originals, an optimizer's `state_dict()`, or any other pytree.
        device: Where the tensors go. As in `Tensor.to`, a dtype may stand here.
        dtype: A floating-point or complex dtype.
        exclude: Globs over keys, or over dotted paths, whose tensors are moved but not cast.
        non_blocking: Passed to `Tensor.to`.

    Examples:
        >>> moved = fr.to({"w": torch.ones(2), "w_mask": torch.ones(2).bool()}, dtype=torch.float64)
        >>> moved["w"].dtype, moved["w_mask"].dtype
        (torch.float64, torch.bool)
    """
    if isinstance(device, torch.dtype):
        if dtype is not None:
            raise TypeError(f"to() got two dtypes, {device} and {dtype}.")
        device, dtype = None, device
    if dtype is not None and not (
        isinstance(dtype, torch.dtype) and (dtype.is_floating_point or dtype.is_complex)
    ):
        raise TypeError(f"to() casts to floating-point or complex dtypes only, not to {dtype!r}.")
    target = None if device is None else torch.device(device)
    excluded = as_patterns(exclude, "exclude")

    def mover(tensor: Tensor, paths: list[Path]) -> _Function:
        cast = dtype
        kept = any(_keeps_dtype(tensor, path, excluded) for path in paths)
        if cast is None or kept or not is_inexact(tensor):
            cast = tensor.dtype
        elif tensor.is_complex() and not cast.is_complex:
            cast = torch.promote_types(cast, torch.complex64)
        # An optimizer that is neither fused nor capturable counts on the CPU, and reads the count.
        device = None if tensor.is_cpu and all(_is_step(tensor, p) for p in paths) else target
        return lambda value: value.to(device=device, dtype=cast, non_blocking=non_blocking)

    return _map(mover, tree, "to", keep_non_leaves=True)


def _is_step(tensor: Tensor, path: Path) -> bool:
    return path[-1:] == ("step",) and "state" in path[:-2] and not tensor.requires_grad


def _keeps_dtype(tensor: Tensor, path: Path, excluded: tuple[str, ...]) -> bool:
    if path[-1:] == ("step",) and not tensor.requires_grad:
        return True
    tails = (".".join(map(str, path[start:])) for start in range(len(path)))
    return bool(excluded) and any(matches(tail, excluded) for tail in tails)


def _map(
    choose: Callable[[Tensor, list[Path]], _Function],
    tree: _Tree,
    caller: str,
    keep_non_leaves: bool,
) -> _Tree:
    """Map a tree. `choose` is given a tensor and its paths, and returns the function for it."""
    leaves, structure = flatten(tree)
    found: dict[int, tuple[Tensor, list[Path]]] = {}
    for path, leaf in zip(structure.paths(), leaves, strict=True):
        if isinstance(leaf, Tensor):
            refuse_differentiated(leaf, caller, _where(path))
            found.setdefault(id(leaf), (leaf, []))[1].append(path)
        else:
            refuse_hidden_tensors(leaf, caller, path)

    results: dict[int, Tensor] = {}
    for tensor, paths in found.values():
        function = choose(tensor, paths)
        if caller == "apply":  # Before it runs, since it may work in place.
            refuse_cut(tensor, caller, _where(paths[0]))
        with torch.no_grad():
            result = _map_tensor(function, tensor, paths, results, keep_non_leaves)
        if caller == "to" and result is not tensor:
            refuse_cut(tensor, caller, _where(paths[0]))
    return typing.cast(_Tree, structure.unflatten([results.get(id(leaf), leaf) for leaf in leaves]))


def _map_tensor(
    fn: _Function,
    tensor: Tensor,
    paths: list[Path],
    results: dict[int, Tensor],
    keep_non_leaves: bool,
) -> Tensor:
    if id(tensor) in results:
        return results[id(tensor)]
    value = fn(tensor)
    if not isinstance(value, Tensor):
        raise TypeError(
            f"fn must return a tensor, but for {_where(paths[0])} gave {describe(value)}."
        )
    if value is not tensor or not (tensor.is_leaf or keep_non_leaves):
        value = leaf_like(value, tensor)
    results[id(tensor)] = value
    if tensor.is_leaf and tensor.grad is not None:
        grad = _map_tensor(fn, tensor.grad, paths, results, keep_non_leaves)
        if value is not tensor and is_inexact(value):
            value.grad = grad
    return value


def _where(path: Path) -> str:
    return f"tree{spell_path(path)}"


def refuse_hidden_tensors(leaf: object, caller: str, path: Path) -> None:
    """Raise for an object that holds tensors, but is no container of a pytree."""
    attributes = {} if isinstance(leaf, type) else getattr(leaf, "__dict__", {})
    contents = [dict(attributes), list(leaf) if isinstance(leaf, (list, tuple)) else ()]
    holds_any = any(isinstance(item, Tensor) for item in flatten(contents)[0])
    if holds_any or isinstance(leaf, (nn.Module, torch.optim.Optimizer)):
        raise TypeError(
            f"fr.{caller} cannot reach the tensors in {_where(path)}, {describe(leaf)}. Pass "
            "dicts, lists, tuples and dataclasses, such as the originals or a state_dict()."
        )
