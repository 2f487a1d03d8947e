"""Which of its arguments a call of a torch function may write."""

import functools
import re
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .tensors import tensors_in

GET_DATA, SET_DATA = Tensor.data.__get__, Tensor.data.__set__  # type: ignore[attr-defined]
_IN_PLACE = re.compile(r"\w*[^_]_|__(setitem|i(add|sub|mul|\w*div|mod|pow|and|x?or|.shift))__")
# These write their running statistics, at these positions, and bump no version.
_STATISTICS: dict[Any, slice] = {
    **dict.fromkeys([functional.batch_norm, functional.instance_norm], slice(1, 3)),
    **dict.fromkeys([torch.batch_norm, torch.instance_norm], slice(3, 5)),
}


@functools.lru_cache(maxsize=4096)
def is_in_place(func: Any) -> bool:
    """Return whether a function writes its first argument, by torch's rule for naming those."""
    name = getattr(func, "__name__", "")
    return func == SET_DATA or (bool(_IN_PLACE.fullmatch(name)) and name != "requires_grad_")


def may_write(func: Any) -> bool:
    """Return whether a function may write an argument even if it is given no keyword."""
    return is_in_place(func) or func in _STATISTICS


def written_by(func: Any, args: Any, kwargs: dict[str, Any]) -> Iterable[Tensor]:
    """Return the tensors that a call may write, as a `TorchFunctionMode` is told of it."""
    if is_in_place(func) or kwargs.get("inplace"):
        return tensors_in(args[0] if args else kwargs.get("tensor"))  # As `nn.init` passes it.
    if func in _STATISTICS:
        named = kwargs.get("running_mean"), kwargs.get("running_var")
        return tensors_in((args[_STATISTICS[func]], named))
    if kwargs.get("max_norm") is not None:  # An embedding shortens its rows.
        return tensors_in(args[1:2])
    return tensors_in(kwargs["out"]) if "out" in kwargs else ()
