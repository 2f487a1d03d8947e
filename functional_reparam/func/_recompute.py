"""Derivatives by running a function again, which `remat` and `eager` share.

A function runs on detached tensors, and one autograd node ties its results to the arguments. Each
derivative of that node is again such a function of tensors, so any nesting of transforms works and
none keeps more than arguments. A `Method` says how a function is run, mapped and differentiated.
"""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, TypeAlias

import torch
from torch import Tensor

from .._base import torch_private as private
from .._base.tensors import is_inexact
from ._digest import digest_of, require_same
from ._replay import closure_error
from ._replayed import Replayed

Flat: TypeAlias = Callable[..., Sequence[Tensor]]
Dims: TypeAlias = Sequence[int | None]


class Method(Protocol):
    """How flat functions of tensors are run, mapped and differentiated."""

    name: str

    def run(self, f: Flat, tensors: Sequence[Tensor]) -> Sequence[Tensor]: ...

    def mapped(
        self, f: Flat, in_dims: Dims, out_dims: Dims, size: int, randomness: str
    ) -> Flat: ...

    # In these two, `f` returns its results and a digest of them, and so does the method. An input
    # that is not used has the gradient None.
    def vjp(self, f: Any, xs: Sequence[Tensor], cotangents: Sequence[Tensor]) -> Any: ...

    def jvp(self, f: Any, xs: Sequence[Tensor], tangents: Sequence[Tensor]) -> Any: ...


@dataclass(frozen=True)
class Job:
    """A flat function that an autograd node can run again.

    Attributes:
        method: How.
        f: The function.
        source: The user's call, of which it is the value or a derivative.
        batched: The names of batched tensors in the closure of the user's function.
    """

    method: Method
    f: Flat
    source: Replayed
    batched: list[str]


def call_recomputed(method: Method, source: Replayed, f: Flat, tensors: list[Tensor]) -> Any:
    """Return the output of the user's function, which `f` runs on `tensors`."""
    return source.output(recomputed(Job(method, f, source, source.batched_in_closure()), tensors))


def recomputed(job: Job, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Run a job, and keep only `tensors` for its derivatives."""
    results = job.method.run(job.f, [tensor.detach() for tensor in tensors])
    if not results:
        return results
    return _Node.apply(job, len(tensors), *tensors, *results)  # type: ignore[no-any-return, no-untyped-call]


class _Node(torch.autograd.Function):
    """Takes the arguments and then the results, which need a gradient only through a closure."""

    @staticmethod
    def forward(job: Job, count: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple([tensor.detach() for tensor in tensors[count:]])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        job, count, *tensors = inputs
        if any(ctx.needs_input_grad[2 + count :]):
            raise closure_error(job.method.name, "being differentiated")
        ctx.job, ctx.count, ctx.level = job, count, len(private.torch_func_stack())
        ctx.inexact = [place for place, tensor in enumerate(output) if is_inexact(tensor)]
        ctx.results = len(output)
        if any(ctx.needs_input_grad) or private.in_forward_mode():
            ctx.digest = digest_of(output)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors[:count])
        ctx.save_for_forward(*tensors[:count])

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        wanted = [i for i in range(ctx.count) if ctx.needs_input_grad[2 + i]]
        given = {i: each for i, each in enumerate(cotangents) if each is not None}
        found = _derivative(ctx, ctx.job.method.vjp, wanted, list(given), list(given.values()))
        by_place = dict(zip(wanted, found, strict=False))
        return None, None, *map(by_place.get, range(ctx.count + ctx.results))

    @staticmethod
    def jvp(ctx: Any, _job: None, _count: None, *tangents: Tensor | None) -> Any:
        if any(tangent is not None for tangent in tangents[ctx.count :]):
            raise closure_error(ctx.job.method.name, "being differentiated")
        given = {i: each for i, each in enumerate(tangents) if each is not None}
        found = _derivative(ctx, ctx.job.method.jvp, list(given), ctx.inexact, [*given.values()])
        return tuple(map(dict(zip(ctx.inexact, found, strict=False)).get, range(ctx.results)))

    @staticmethod
    def vmap(info: Any, dims: Dims, job: Job, count: int, *tensors: Tensor) -> Any:
        # A generated rule would count an unbatched result's gradient once for each member.
        in_dims, out_dims = dims[2 : 2 + count], tuple(dims[2 + count :])
        mapped = job.method.mapped(job.f, in_dims, out_dims, info.batch_size, info.randomness)

        def f(*tensors: Tensor) -> Sequence[Tensor]:
            if job.batched:  # Their vmap has ended by the time that this runs.
                raise closure_error(job.method.name, "batched", repr(job.batched[0]) + ", a tensor")
            return mapped(*tensors)

        return _Node.apply(replace(job, f=f), count, *tensors), out_dims  # type: ignore[no-untyped-call]


def _derivative(
    ctx: Any, rule: Callable[..., Any], inputs: list[int], outputs: list[int], along: list[Tensor]
) -> Sequence[Tensor | None]:
    """Apply a method's `vjp` or `jvp` to some of a node's outputs as functions of some inputs."""
    job, count = ctx.job, ctx.count
    if not (inputs and outputs):
        return ()
    used: set[int] = set()  # By any member.

    def derivative(*tensors: Tensor) -> Any:
        def restricted(*chosen: Tensor) -> tuple[tuple[Tensor, ...], Tensor]:
            changed = dict(zip(inputs, chosen, strict=True))
            results = job.f(*[changed.get(i, tensors[i]) for i in range(count)])
            return tuple([results[i] for i in outputs]), digest_of(results)

        xs = [tensors[i] for i in inputs]
        found, digest = rule(restricted, xs, tensors[count:])
        used.update(place for place, each in enumerate(found) if each is not None)
        return *[torch.zeros_like(xs[i]) if x is None else x for i, x in enumerate(found)], digest

    # A vmap that began after the call, as jacrev's does, must see the draws of that call.
    with private.sharing_draws(ctx.level) if job.source.drew else contextlib.nullcontext():
        *found, digest = recomputed(replace(job, f=derivative), [*ctx.saved_tensors, *along])
    require_same(ctx.digest, digest.detach(), job.method.name)
    return [each if place in used else None for place, each in enumerate(found)]
