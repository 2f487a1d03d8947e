"""Activation checkpointing that works under `torch.func`."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._base import torch_private as private
from ._checkpointed import NeedsTorchFunc, checkpointed
from ._entry import outside_the_graph, require_callable
from ._recompute import Dims, Flat, call_recomputed
from ._replayed import Replayed
from ._stand_ins.mode import with_stand_ins
from ._stand_ins.style import current_style, in_style


def remat(f: Callable[..., Any]) -> Callable[..., Any]:
    """Return `f`, keeping only its arguments for backward and running it again there.

    It works under any nesting of `grad`, `vmap`, `jvp` and `backward()`, and `f` may itself call
    `grad`, as an inner step of MAML does. Random draws and autocast are replayed. Outside
    `torch.func` it takes whatever `torch.utils.checkpoint` takes.

    Args:
        f: A function of pytrees that writes none of its tensors. Under `torch.func` it may change
            no other argument either, and every differentiated or batched tensor must be one.

    Raises:
        RuntimeError: When `f` reads a differentiated tensor from its closure, writes into an
            argument, or gives another result the second time.

    Examples:
        >>> block = fr.func.remat(lambda w, x: (x @ w).sin())
        >>> torch.func.grad(lambda w: block(w, torch.ones(2)).sum())(torch.zeros(2, 1))
        tensor([[1.],
                [1.]])
    """
    require_callable(f, "remat")

    needs_torch_func = False

    def recomputing(*args: Any, **kwargs: Any) -> Any:
        nonlocal needs_torch_func
        if not torch.is_grad_enabled() or _is_dual():  # Nothing is kept for a backward.
            call = functools.partial(f, *args, **kwargs)
            return with_stand_ins(call) if private.in_forward_mode() else call()
        if not (private.in_torch_func() or needs_torch_func):
            with contextlib.suppress(NeedsTorchFunc):
                return checkpointed(f, args, kwargs)
            needs_torch_func = True
        replayed = Replayed(f, (args, kwargs), is_eager=False)
        tensors = replayed.take_tensors()
        return call_recomputed(_WithTorchFunc(), replayed, lambda *xs: replayed(xs), tensors)

    return outside_the_graph(recomputing, f, "remat")


def _is_dual() -> bool:
    """Return whether `forward_ad` is running, whose tangents must come from the first run."""
    return private.in_forward_mode() and "Jvp" not in private.torch_func_stack()


class _WithTorchFunc:
    """Runs a function inside the transforms that are running, and differentiates it with more."""

    name = "remat"

    def run(self, f: Flat, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        return f(*tensors)

    def mapped(self, f: Flat, in_dims: Dims, out_dims: Dims, size: int, randomness: str) -> Flat:
        generators = current_style().generators
        if generators is not None and generators.level != len(private.torch_func_stack()) + 1:
            generators = None  # They belong to another vmap than the one that has just been left.

        def member(_: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
            if generators is None:
                return tuple(f(*tensors))
            style = current_style()._replace(generators=generators)
            call = functools.partial(in_style, style, lambda: tuple(f(*tensors)))
            return generators.run(call, (), private.current_level())

        # It is batched even if only its draws are. They were allowed in the first run.
        randomness = "different" if randomness == "different" else "same"
        each = torch.func.vmap(member, (0, *in_dims), tuple(out_dims), randomness)  # type: ignore[arg-type]
        return functools.partial(each, torch.empty(size))

    def vjp(self, f: Any, xs: Sequence[Tensor], cotangents: Sequence[Tensor]) -> Any:
        is_used = [False] * len(xs)

        def note_use(place: int, gradient: Tensor | None) -> None:
            is_used[place] = gradient is not None

        def watched(*xs: Tensor) -> Any:
            with private.without_function_modes():
                for place, x in enumerate(xs):
                    x.register_hook(functools.partial(note_use, place))
            return f(*xs)

        _, pull, digest = torch.func.vjp(watched, *xs, has_aux=True)  # type: ignore[misc]
        found = pull(tuple(cotangents), retain_graph=False)  # It has zeros for what is unused.
        return [each if used else None for each, used in zip(found, is_used, strict=True)], digest

    def jvp(self, f: Any, xs: Sequence[Tensor], tangents: Sequence[Tensor]) -> Any:
        # A dual tensor may not overlap itself, as an expanded one does.
        primals = tuple([x.contiguous() for x in xs])
        return torch.func.jvp(f, primals, tuple(tangents), has_aux=True)[1:]
