"""A `vmap` whose result is that of a Python loop, and that batches all it can."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from .._base import torch_private as private
from ._mapped_call import MappedCall
from ._members import Members
from ._randomness import Randomness, draws_for, require_randomness


def vmap(
    func: Callable[..., Any],
    in_dims: Any = 0,
    out_dims: Any = 0,
    randomness: Randomness = "error",
    *,
    chunk_size: int | None = None,
) -> Callable[..., Any]:
    """Map `func` over a dimension as `torch.func.vmap` does, and give a Python loop's result.

    When Python reads a batched value, as `if`, `.item()` and a boolean index do, the run goes on
    if all members agree on it. If they do not, it starts again for each group that agrees. When an
    operator cannot be batched, the members run in a loop. A call that costs as much as a loop
    warns, and names the line. So `func` may be called more than once, and should have no side
    effects. Under `torch.compile` this is torch's `vmap`.

    Args:
        func: A function of pytrees that returns a pytree of tensors. Any mapping, dataclass or
            `TensorDict` counts as one. Keywords are not mapped.
        in_dims: For each argument, or each of its parts, the dimension to map over or None. A
            dict is matched by key.
        out_dims: Where that dimension goes in each output.
        randomness: `"error"` forbids torch's random numbers. With `"same"` all members get one
            draw, and with `"different"` each its own. With a list of generators, each member
            draws from its own generator, whatever the other members and `chunk_size` are.
        chunk_size: The most members to run together.

    Raises:
        ValueError: When the members' outputs differ in shape.
        RuntimeError: When a run must start again after `func` has written into an argument.

    Examples:
        >>> def mean_of_positive(x):
        ...     return x[x > 0].mean() if x.max() > 0 else x.new_zeros(())
        >>> fr.func.vmap(mean_of_positive)(torch.tensor([[1.0, 3.0], [-1.0, 4.0], [-1.0, -2.0]]))
        tensor([2., 4., 0.])
    """
    word = randomness if isinstance(randomness, str) else "error"
    torchs = torch.func.vmap(func, in_dims, out_dims, word, chunk_size=chunk_size)
    if torch.compiler.is_compiling() and isinstance(randomness, str):
        return torchs
    require_randomness(randomness)
    warned: set[str] = set()

    @functools.wraps(torchs)
    def mapped(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() and isinstance(randomness, str):
            return torchs(*args, **kwargs)
        return run(*args, **kwargs)

    @private.never_traced
    def run(*args: Any, **kwargs: Any) -> Any:
        members = Members.of(in_dims, args)
        call = MappedCall(func, kwargs, members, out_dims, draws_for(randomness, len(members)))
        output = call.in_chunks(members, chunk_size).output()
        call.finish("vmap", warned)
        return output

    return mapped
