"""The sum of the members' gradients, one chunk of members at a time."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._base import torch_private as private
from .._base.pytrees import flatten
from .._base.tensors import widen
from ._entry import outside_the_graph, require_callable, require_chunk_size
from ._mapped_call import MappedCall
from ._members import Members, Results, joined
from ._objective import Objective, gradient_and_output
from ._per_sample.call import Experience, PerSampleCall
from ._per_sample.gradients import clipped_sum
from ._randomness import Randomness, draws_for, require_randomness
from ._stand_ins.contract import in_order, order_of


def sum_grad(
    f: Callable[..., Any],
    in_dims: Any = 0,
    *,
    chunk_size: int | None = None,
    max_norm: float | None = None,
    randomness: Randomness = "error",
    has_aux: bool = False,
) -> Callable[..., tuple[Any, Any]]:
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
            not finite, nor is the sum. The sum is then in at least single precision, since
            rounding it to half precision could move it by more than this norm.
        randomness: As in `vmap`.
        has_aux: `f` returns `(value, aux)`, and the second result is `(values, aux)`, stacked.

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
    experience = Experience()
    warned: set[str] = set()

    def summed(params: Any, /, *batch: Any, **kwargs: Any) -> tuple[Any, Any]:
        objective = Objective(f, params, kwargs, has_aux, "sum_grad")
        members, leaves = objective.members(in_dims, batch), objective.leaves
        draws = draws_for(randomness, len(members))
        call: MappedCall | PerSampleCall
        if max_norm is None:
            call = MappedCall(objective, {}, members, 0, draws)
            of_chunk = functools.partial(_plain_sum, call, objective)
        else:
            call = PerSampleCall(objective, members, draws, experience)
            of_chunk = functools.partial(_clipped_sum, call, max_norm)
        total: list[Tensor] = []
        outputs: list[Results] = []
        firsts: list[int] = []
        for chunk in members.chunks(chunk_size):
            gradient, output = of_chunk(chunk)
            # A clipped sum is ours alone, and may be added to in place.
            add = Tensor.add if max_norm is None or private.in_torch_func() else Tensor.add_
            total = list(map(add, total, gradient)) if total else gradient
            del gradient
            outputs.append(Results.of(output, 0))
            firsts += chunk.numbers[:1]
        call.finish("sum_grad", warned)
        if max_norm is None:
            total = [each.to(leaf.dtype) for each, leaf in zip(total, leaves, strict=True)]
        # In the leaf's order of memory, which a fused optimizer takes for granted.
        total = [in_order(each, order_of(leaf)) for each, leaf in zip(total, leaves, strict=True)]
        output = joined(outputs, firsts).output()
        return objective.structure.unflatten(total), objective.for_user(*output)

    return outside_the_graph(summed, f, "sum_grad")


def _plain_sum(call: MappedCall, objective: Objective, chunk: Members) -> tuple[list[Tensor], Any]:
    """Return a chunk's gradient in at least single precision, and its members' outputs."""
    if not len(chunk):
        return list(map(torch.zeros_like, objective.leaves)), objective.of_nobody(chunk)
    gradient, output = gradient_and_output(
        lambda leaves: call.results(chunk.after(leaves)).output(), objective.leaves
    )
    return list(map(widen, gradient)), output


def _clipped_sum(call: PerSampleCall, max_norm: float, chunk: Members) -> tuple[list[Tensor], Any]:
    gradients, output = call.gradients(chunk)
    return flatten(clipped_sum(gradients, max_norm))[0], output
