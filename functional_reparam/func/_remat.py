"""Activation checkpointing that works under `torch.func`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._base import torch_private as private
from ._observing import Run
from ._recompute import Dims, Flat, Replayed, require_callable


def remat(f: Callable[..., Any]) -> Callable[..., Any]:
    """Return `f`, keeping only its arguments for backward and running it again there.

    It works under any nesting of `grad`, `vmap`, `jvp` and `backward()`, and `f` may itself call
    `grad`, as an inner step of MAML does. Random draws and autocast are replayed.

    Args:
        f: A function of pytrees that changes none of its arguments. Every tensor that is
            differentiated or batched must be among them.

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

    @functools.wraps(f, updated=())
    def recomputing(*args: Any, **kwargs: Any) -> Any:
        # A dual level of forward_ad does not nest, so the tangents must come from this very run.
        is_dual = private.in_forward_mode() and "Jvp" not in private.torch_func_stack()
        if is_dual or not torch.is_grad_enabled():
            return Run([]).call(lambda: f(*args, **kwargs))
        replayed = Replayed(f, (args, kwargs), "remat")
        return replayed.call(_WithTorchFunc(), lambda *tensors: replayed(tensors))

    return private.never_traced(recomputing)


class _WithTorchFunc:
    """Runs a function inside the transforms that are running, and differentiates it with more."""

    name = "remat"

    def run(self, f: Flat, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        return f(*tensors)

    def mapped(self, f: Flat, in_dims: Dims, out_dims: Dims, size: int, randomness: str) -> Flat:
        def member(_: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
            return tuple(f(*tensors))

        # It is batched even if only its draws are. They were allowed in the first run.
        randomness = "different" if randomness == "different" else "same"
        each = torch.func.vmap(member, (0, *in_dims), tuple(out_dims), randomness)  # type: ignore[arg-type]
        return functools.partial(each, torch.empty(size))

    def vjp(self, f: Any, xs: Sequence[Tensor], cotangents: Sequence[Tensor]) -> Any:
        _, pull, digest = torch.func.vjp(f, *xs, has_aux=True)  # type: ignore[misc]
        return pull(tuple(cotangents), retain_graph=False), digest

    def jvp(self, f: Any, xs: Sequence[Tensor], tangents: Sequence[Tensor]) -> Any:
        # A dual tensor may not overlap itself, as an expanded one does.
        primals = tuple([x.contiguous() for x in xs])
        return torch.func.jvp(f, primals, tuple(tangents), has_aux=True)[1:]
