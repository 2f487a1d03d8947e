"""Maps over pytrees of tensors that return leaves and keep ties."""

import typing
import warnings
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import optree
import torch
from torch import Tensor, nn

from .errors import describe
from .globs import Patterns, as_patterns, matches
from .tensors import is_inexact, leaf_like, refuse_differentiated

_Tree = TypeVar("_Tree")
_Path = tuple[Any, ...]
_Function = Callable[[Tensor], Tensor]

# optree sorts dict keys, which fails on the tensors that key an optimizer's state. The switch is
# not thread-safe, so it is turned once, for a namespace of our own.
_NAMESPACE = "functional_reparam"
_UNSORTED = optree.dict_insertion_ordered(True, namespace=_NAMESPACE)
_UNSORTED.__enter__()


def apply(fn: Callable[[Tensor], Tensor], tree: _Tree) -> _Tree:
    """Apply `fn` to every tensor of a pytree, and to its `.grad`, outside autograd.

    Results are leaves that keep `requires_grad`, Parameter-ness and `.grad`. A tensor that occurs
    twice is mapped once and stays one tensor. An in-place `fn` changes the very tensors and bumps
    their versions, so a pending backward that needs them raises.

    Raises:
        RuntimeError: On a tensor that `torch.func` is differentiating.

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

    def mover(tensor: Tensor, paths: list[_Path]) -> _Function:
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


def _is_step(tensor: Tensor, path: _Path) -> bool:
    return path[-1:] == ("step",) and "state" in path[:-2] and not tensor.requires_grad


def _keeps_dtype(tensor: Tensor, path: _Path, excluded: tuple[str, ...]) -> bool:
    if path[-1:] == ("step",) and not tensor.requires_grad:
        return True
    tails = (".".join(map(str, path[start:])) for start in range(len(path)))
    return bool(excluded) and any(matches(tail, excluded) for tail in tails)


def _map(
    choose: Callable[[Tensor, list[_Path]], _Function],
    tree: _Tree,
    caller: str,
    keep_non_leaves: bool,
) -> _Tree:
    """Map a tree. `choose` is given a tensor and its paths, and returns the function for it."""
    paths, leaves, structure = optree.tree_flatten_with_path(
        typing.cast(Any, tree), namespace=_NAMESPACE
    )
    found: dict[int, tuple[Tensor, list[_Path]]] = {}
    for path, leaf in zip(paths, leaves, strict=True):
        if isinstance(leaf, Tensor):
            refuse_differentiated(leaf, caller, _where(path))
            found.setdefault(id(leaf), (leaf, []))[1].append(path)
        elif _hides_tensors(leaf):
            raise TypeError(
                f"fr.{caller} cannot reach the tensors in {_where(path)}, {describe(leaf)}. Pass "
                "plain dicts, lists and tuples, such as the originals or a state_dict()."
            )

    results: dict[int, Tensor] = {}
    with torch.no_grad():
        for tensor, tensor_paths in found.values():
            _map_tensor(
                choose(tensor, tensor_paths), tensor, tensor_paths, results, keep_non_leaves
            )
    cut = [p[0] for t, p in found.values() if t.grad_fn is not None and results[id(t)] is not t]
    if cut and caller != "clone" and torch.is_grad_enabled():
        warnings.warn(
            f"fr.{caller} returns leaves, so no gradient will reach what {_where(cut[0])} was "
            "computed from. For a differentiable map use optree.tree_map. If the cut is meant, "
            f"call fr.{caller} under torch.no_grad().",
            stacklevel=3,
        )
    return typing.cast(_Tree, structure.unflatten([results.get(id(leaf), leaf) for leaf in leaves]))


def _map_tensor(
    fn: _Function,
    tensor: Tensor,
    paths: list[_Path],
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


def _where(path: _Path) -> str:
    keys = "".join("[<tensor>]" if isinstance(key, Tensor) else f"[{key!r}]" for key in path)
    return f"tree{keys}"


def _hides_tensors(leaf: object) -> bool:
    """Return whether this is a container of tensors that optree does not open."""
    if isinstance(leaf, (nn.Module, torch.optim.Optimizer)):
        return True
    if isinstance(leaf, Mapping):
        contents: Any = list(leaf.values())
    elif isinstance(leaf, (list, tuple)):
        contents = list(leaf)
    else:
        contents = [] if isinstance(leaf, type) else list(getattr(leaf, "__dict__", {}).values())
    return any(
        isinstance(item, Tensor) for item in optree.tree_leaves(contents, namespace=_NAMESPACE)
    )
