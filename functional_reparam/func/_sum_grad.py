"""The sum of the members' gradients, one chunk of members at a time."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._base import torch_private as private
from .._base.errors import describe
from .._base.pytrees import Structure, flatten, spell_path
from .._base.tensors import is_inexact, or_one, widen
from ._entry import outside_the_graph, require_callable, require_chunk_size
from ._mapped_call import MappedCall
from ._members import Members
from ._randomness import Randomness, require_randomness
from ._stand_ins.contract import in_order, order_of

_Tree = TypeVar("_Tree")


def sum_grad(
    f: Callable[..., Tensor],
    in_dims: Any = 0,
    *,
    chunk_size: int | None = None,
    max_norm: float | None = None,
    randomness: Randomness = "error",
) -> Callable[..., tuple[Any, Tensor]]:
    """Return a function from `(params, *batch)` to the summed gradient and each member's value.

    The gradient is that of `f(params, *member)` in `params`, summed over the members of `batch`,
    which run as under `fr.func.vmap`. Only one chunk's graph and gradients are alive at a time.
    Both results have no graph, but a `torch.func` transform around the call differentiates them.
    An empty batch gives zeros and no values.

    Args:
        f: Returns a scalar. It may call `grad`, as a task of MAML does. Keywords are passed on.
        in_dims: For the arguments after `params`, as in `vmap`.
        chunk_size: The most members to run together. None is all of them.
        max_norm: Clip each member's gradient to this norm, taken over all its leaves. If one is
            not finite, nor is the sum.
        randomness: As in `vmap`.

    Examples:
        >>> clipped = fr.func.sum_grad(lambda w, x: w @ x, max_norm=1.0)
        >>> clipped(torch.ones(2), torch.tensor([[3.0, 4.0], [0.0, 0.1]]))
        (tensor([0.6000, 0.9000]), tensor([7.0000, 0.1000]))
    """
    require_callable(f, "sum_grad")
    require_chunk_size(chunk_size)
    is_number = isinstance(max_norm, (int, float)) and not isinstance(max_norm, bool)
    if max_norm is not None and not (is_number and max_norm > 0):
        raise ValueError(f"max_norm must be a positive number or None, not {max_norm!r}.")
    require_randomness(randomness)
    warned: set[str] = set()

    def summed(params: Any, /, *batch: Any, **kwargs: Any) -> tuple[Any, Tensor]:
        leaves, spec = flatten(params)
        members = Members.of(in_dims, batch)
        _check(leaves, spec)
        if not _is_differentiated_again():
            leaves = [leaf.detach() for leaf in leaves]
        if not len(members):
            return spec.unflatten(list(map(torch.zeros_like, leaves))), leaves[0].new_empty(0)

        def value(leaves: Sequence[Tensor], *member: Any) -> Tensor:
            return _scalar(f(spec.unflatten(leaves), *member, **kwargs))

        def with_gradient(leaves: Sequence[Tensor], *member: Any) -> Any:
            gradient, found = gradient_and_value(lambda leaves: value(leaves, *member), leaves)
            return list(gradient), found

        call = MappedCall(value if max_norm is None else with_gradient, {}, members, 0, randomness)
        of_chunk = functools.partial(_gradient, call, leaves, max_norm)
        total: list[Tensor] = []
        values = []
        for gradient, found in map(of_chunk, members.chunks(chunk_size)):
            total = [a + b for a, b in zip(total, gradient, strict=True)] if total else gradient
            values.append(found)
            del gradient
        call.finish("sum_grad", warned)
        # Also in the leaf's order of memory, which a fused optimizer takes for granted.
        total = [
            in_order(each.to(leaf.dtype), order_of(leaf))
            for each, leaf in zip(total, leaves, strict=True)
        ]
        return spec.unflatten(total), torch.cat(values)

    return outside_the_graph(summed, f, "sum_grad")


def _check(leaves: list[Any], spec: Structure) -> None:
    if not leaves:
        raise ValueError("sum_grad differentiates its first argument, but that holds no tensor.")
    for place, leaf in enumerate(leaves):
        if not (isinstance(leaf, Tensor) and is_inexact(leaf)):
            came = leaf.dtype if isinstance(leaf, Tensor) else describe(leaf)
            raise TypeError(
                f"sum_grad needs floating-point tensors in its first argument, but params"
                f"{spell_path(spec.paths()[place])} is {came}. Leave the buffers out of it."
            )


def _is_differentiated_again() -> bool:
    """Return whether a transform around the call may take a derivative of its result."""
    return not {"Grad", "Jvp"}.isdisjoint(private.torch_func_stack())


def _scalar(value: Any) -> Tensor:
    if not isinstance(value, Tensor) or value.ndim or not value.is_floating_point():
        is_tensor = isinstance(value, Tensor)
        came = f"{value.dtype} of shape {tuple(value.shape)}" if is_tensor else describe(value)
        raise ValueError(f"The function under sum_grad must return a real scalar, not {came}.")
    return value


def _gradient(
    call: MappedCall, leaves: list[Tensor], max_norm: float | None, chunk: Members
) -> tuple[list[Tensor], Tensor]:
    """Return a chunk's share of the gradient, in at least single precision, and its members'
    values.
    """
    if max_norm is None:

        def values(leaves: Sequence[Tensor]) -> Tensor:
            return call.results(chunk.after(list(leaves))).output()  # type: ignore[no-any-return]

        gradient, found = gradient_and_value(values, leaves)
        return list(map(widen, gradient)), found
    each, found = call.results(chunk.after(leaves)).output()
    return _clipped_sum(each, max_norm), found


def gradient_and_value(f: Callable[[_Tree], Tensor], leaves: _Tree) -> tuple[_Tree, Tensor]:
    """Return the gradient of the sum of `f`.

    `torch.func.grad` would build a graph of its backward too.
    """
    value, pull = torch.func.vjp(f, leaves)[:2]
    if _is_differentiated_again():
        return pull(torch.ones_like(value))[0], value
    with torch.no_grad():
        return pull(torch.ones_like(value), retain_graph=False)[0], value.detach()


def _clipped_sum(stacks: Sequence[Tensor], max_norm: float) -> list[Tensor]:
    rows = [widen(stack.reshape(len(stack), math.prod(stack.shape[1:]))) for stack in stacks]
    norms = _norms(rows)
    if private.has_values(norms) and private.any_in_batch(norms.isinf()):  # Squares overflow early.
        peaks = [row.abs().amax(1).to(norms.device) for row in rows if row.numel()]
        peak = or_one(torch.stack(peaks).amax(0))
        norms = _norms([row / peak[:, None].to(row.device) for row in rows])
        shares = (max_norm / peak / norms).clamp(max=1)
    else:
        shares = 1 / (norms / max_norm).clamp(min=1)
    pairs = zip(rows, stacks, strict=True)
    return [(shares.to(row) @ row).reshape(stack.shape[1:]) for row, stack in pairs]


def _norms(rows: Sequence[Tensor]) -> Tensor:
    """Return each member's norm over all leaves."""
    each = [torch.linalg.vector_norm(row, dim=1).to(rows[0].device) for row in rows]
    return torch.linalg.vector_norm(torch.stack(each), dim=0)  # type: ignore[no-any-return]
