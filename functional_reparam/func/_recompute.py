"""Derivatives by running a function again, which `remat` and `eager` share.

A function runs on detached tensors, and one autograd node ties its results to the arguments. Each
derivative of that node is again such a function of tensors, so any nesting of transforms works and
none keeps more than arguments. A `Method` says how a function is run, mapped and differentiated.
"""

import contextlib
import functools
import gc
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, Protocol, TypeAlias
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from .._base import torch_private as private
from .._base.code import global_names
from .._base.draws import Draws
from .._base.errors import describe
from .._base.tensors import is_inexact, tensors_in, widen
from .._base.writes import GET_DATA
from ._observing import Run
from ._trees import Skeleton, take_apart, watch_structure

Flat: TypeAlias = Callable[..., Sequence[Tensor]]
Dims: TypeAlias = Sequence[int | None]
_WITHOUT_GRADIENT = {Tensor.detach, torch.detach, GET_DATA, torch.zeros_like, torch.ones_like}
_WITHOUT_GRADIENT |= {Tensor.new_zeros, Tensor.new_ones, Tensor.new_full, Tensor.new_tensor}


class Method(Protocol):
    """How flat functions of tensors are run, mapped and differentiated."""

    name: str

    def run(self, f: Flat, tensors: Sequence[Tensor]) -> Sequence[Tensor]: ...

    def mapped(
        self, f: Flat, in_dims: Dims, out_dims: Dims, size: int, randomness: str
    ) -> Flat: ...

    # In these two, `f` returns its results and a digest of them, and so does the method.
    def vjp(self, f: Any, xs: Sequence[Tensor], cotangents: Sequence[Tensor]) -> Any: ...

    def jvp(self, f: Any, xs: Sequence[Tensor], tangents: Sequence[Tensor]) -> Any: ...


class _Following(Run):
    """A run on detached tensors, which notes the results that would have needed a gradient."""

    follows = True

    def __init__(self, tensors: list[Tensor], is_tracked: list[bool]) -> None:
        super().__init__(tensors, owns_backward=True)
        plain = map(private.unwrapped, compress(tensors, is_tracked))
        self._tracked = WeakValueDictionary({id(tensor): tensor for tensor in plain})

    def after(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> Any:
        if func == Tensor.requires_grad.__set__:  # type: ignore[attr-defined]
            args[0].requires_grad = False  # T5 sets it for torch's checkpoint.
        elif func not in _WITHOUT_GRADIENT and torch.is_grad_enabled():
            # These take only a dtype or a shape from their other argument.
            is_cast = func in (Tensor.to, Tensor.type_as, Tensor.view_as, Tensor.expand_as)
            given = tensors_in(args[:1] if is_cast else (args, kwargs))
            if any(id(private.unwrapped(tensor)) in self._tracked for tensor in given):
                with private.without_function_modes():
                    made = map(private.unwrapped, filter(is_inexact, tensors_in(result)))
                    self._tracked.update({id(tensor): tensor for tensor in made})
        return result

    def refuse_kept(self, results: list[Tensor]) -> None:
        """Raise if one of those outlives the run, other than through the arguments or results."""
        with private.without_function_modes():
            known = set(map(private.memory_of, self.tensors + results))
            for collect in (int, gc.collect):  # A cycle is no proof that anyone holds it.
                collect()
                kept = [
                    t.shape for t in self._tracked.values() if private.memory_of(t) not in known
                ]
                if not kept:
                    return
        raise RuntimeError(
            f"The function under fr.func.remat leaves a tensor of shape {tuple(kept[0])} behind, "
            "as a hook or an attribute does, and no gradient would flow through it. Return it, or "
            "detach it."
        )


class Replayed:
    """One call of the user's function, as a function of its tensors that can be repeated.

    Attributes:
        tensors: Those in the arguments, until `call` has taken them.
        is_tracked: For each, whether it needs a gradient.
        drew: Whether the function draws from torch's generators.
    """

    def __init__(self, f: Callable[..., Any], arguments: Any, name: str) -> None:
        self.f, self.name, self.drew, self._is_eager = f, name, False, name == "eager"
        self.tensors, self._arguments = take_apart(arguments)
        self.is_tracked = [any(t.requires_grad for t in private.wrappers(t)) for t in self.tensors]
        self._results: Skeleton | None = None
        self._starts: dict[int, Draws] = {}
        self._closure = tensors_in_closure(f)
        self._versions = private.versions(self._closure.values())
        kinds = {"cpu", *(tensor.device.type for tensor in self.tensors)} - {"meta"}
        self._autocast = [
            (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
            for kind in kinds
        ]

    def __call__(self, tensors: Sequence[Tensor], stream: int = 0) -> list[Tensor]:
        """Run the function. Runs with the same `stream` draw the same numbers."""
        args, kwargs = self._arguments.filled(tensors)
        run = Run(list(tensors), owns_backward=True)
        if stream not in self._starts and not self._is_eager:
            run = _Following(list(tensors), self.is_tracked)
        call = functools.partial(run.call, lambda: self.f(*args, **kwargs))
        if stream in self._starts:
            return take_apart(self._again(call, self._starts[stream]))[0]
        has_changed, output = watch_structure((args, kwargs))[1], call()
        if set(run.written()) - (run.aliased if self._is_eager else set()) or has_changed():
            raise RuntimeError(
                f"The function under fr.func.{self.name} changes one of its arguments, and would "
                "do so again when it is recomputed. Work on a copy and return it. For a cache of "
                "transformers, pass use_cache=False."
            )
        self._starts[stream], self.drew = run.draws, self.drew or run.draws.torch_drew()
        results, self._results = take_apart(output)
        # A graph would hold them too, and shows that the closure is at fault.
        is_recorded = any(t.requires_grad for each in results for t in private.wrappers(each))
        if isinstance(run, _Following) and not is_recorded:
            run.refuse_kept(results)
        return results

    def _again(self, call: Callable[[], Any], start: Draws) -> Any:
        now = tensors_in_closure(self.f)
        for (name, tensor), version in zip(self._closure.items(), self._versions, strict=True):
            if now.get(name) is not tensor or private.version(tensor) != version:
                raise RuntimeError(
                    f"fr.func.{self.name} is recomputing a function that reads {name!r} from its "
                    "closure, but that has changed since the call. Pass it as an argument."
                )
        with contextlib.ExitStack() as stack:
            for kind, dtype, enabled in self._autocast:
                if enabled or torch.is_autocast_enabled(kind):
                    stack.enter_context(torch.autocast(kind, dtype, enabled, cache_enabled=False))
            return start.replay(call)

    def call(self, method: Method, f: Flat, *more: Tensor) -> Any:
        """Return the function's output. `f` runs this object on the tensors, followed by `more`."""
        tensors, self.tensors = self.tensors, []
        batched = [name for name, tensor in self._closure.items() if private.batch_levels(tensor)]
        results = recomputed(Job(method, f, self, batched), [*tensors, *more])
        assert self._results is not None
        return self._results.filled(results)


def tensors_in_closure(f: Any) -> dict[str, Tensor]:
    """Return the tensors that a function reads by name from enclosing scopes and globals."""
    if not inspect.isfunction(f):
        return {}
    named = {name: f.__globals__.get(name) for name in global_names(f.__code__)}
    for name, cell in zip(f.__code__.co_freevars, f.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # It is not assigned yet.
            named[name] = cell.cell_contents
    return {name: value for name, value in named.items() if isinstance(value, Tensor)}


def require_callable(f: object, name: str) -> None:
    if not callable(f):
        raise TypeError(f"fr.func.{name} takes a function, not {describe(f)}.")


def closure_error(name: str, kind: str, what: str = "a tensor") -> RuntimeError:
    return RuntimeError(
        f"The function under fr.func.{name} reads {what} that is {kind}, but is none of its "
        "arguments: it comes from a closure, a global or a module. Pass it as an argument, or "
        "detach it."
    )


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
            ctx.digest = _digest(output)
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
) -> Sequence[Tensor]:
    """Apply a method's `vjp` or `jvp` to some of a node's outputs as functions of some inputs."""
    job, count = ctx.job, ctx.count
    if not (inputs and outputs):
        return ()

    def derivative(*tensors: Tensor) -> Any:
        def restricted(*chosen: Tensor) -> tuple[tuple[Tensor, ...], Tensor]:
            changed = dict(zip(inputs, chosen, strict=True))
            results = job.f(*[changed.get(i, tensors[i]) for i in range(count)])
            return tuple([results[i] for i in outputs]), _digest(results)

        found, digest = rule(restricted, [tensors[i] for i in inputs], tensors[count:])
        return *found, digest

    # A vmap that began after the call, as jacrev's does, must see the draws of that call.
    with private.sharing_draws(ctx.level) if job.source.drew else contextlib.nullcontext():
        *found, digest = recomputed(replace(job, f=derivative), [*ctx.saved_tensors, *along])
    _require_same(ctx.digest, digest.detach(), job.method.name)
    return found


def _digest(results: Sequence[Tensor]) -> Tensor:
    """Return a weighted sum of all entries, and how far rounding may move it."""
    parts = []
    with private.without_function_modes():
        for result in results:
            if result.is_floating_point() and result.layout == torch.strided and result.numel():
                x = widen(result.detach())
                signs = torch.arange(x.shape[-1] if x.ndim else 1, device=x.device).cos()
                rounding = max(1e-3, 8 * torch.finfo(result.dtype).eps)
                part = torch.stack([(x * signs).sum(), rounding * torch.linalg.vector_norm(x)])
                parts.append(part.to(results[0].device, torch.float32))
        return torch.stack(parts).sum(0) if parts else torch.zeros(2)


def _require_same(first: Tensor, second: Tensor, name: str) -> None:
    if private.has_values(first) and private.any_in_batch((first[0] - second[0]).abs() > first[1]):
        raise RuntimeError(
            f"The function under fr.func.{name} gave another result when it was recomputed, so its "
            "derivative would be wrong. It may depend only on its arguments and on random "
            "generators: pass what changes as an argument."
        )
