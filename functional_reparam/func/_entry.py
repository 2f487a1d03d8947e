"""What the public transforms share: checks of their arguments, and leaving a compiled graph."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from .._base import torch_private as private
from .._base.errors import describe


def require_callable(f: object, name: str) -> None:
    if not callable(f):
        raise TypeError(f"fr.func.{name} takes a function, not {describe(f)}.")


def require_chunk_size(chunk_size: object) -> None:
    if chunk_size is not None and (type(chunk_size) is not int or chunk_size < 1):
        raise ValueError(f"chunk_size must be a positive whole number or None, not {chunk_size!r}.")


def outside_the_graph(transformed: Callable[..., Any], f: Any, name: str) -> Callable[..., Any]:
    """Return `transformed` under the name of `f`, for a compiler to leave out of its graph."""
    untraced = private.never_traced(transformed)
    reason = (
        f"fr.func.{name} runs outside the compiled graph, so fullgraph=True cannot take it. Leave "
        "out fullgraph=True, or compile only what comes before and after it."
    )

    @functools.wraps(f, updated=())
    def entry(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            private.break_graph(reason)
        return untraced(*args, **kwargs)

    return entry
