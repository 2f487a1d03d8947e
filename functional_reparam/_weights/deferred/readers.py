"""What code gets when it reads a deferred weight, and noticing a write that would be lost."""

from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ..._base import torch_private as private
from ..._base.protocol import Tensors
from ..._base.tensors import differs
from ..chain import Chain

_DTYPES: WeakKeyDictionary[Chain, dict[Any, torch.dtype | None]] = WeakKeyDictionary()


class Temporary(Tensor):
    """A weight that is built for one reader. A write through its `.data` counts as any other."""

    __torch_function__ = private.NO_TORCH_FUNCTION

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
        torch.autograd.graph.increment_version(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Any:
        return self.as_subclass(Tensor).__deepcopy__(memo)


class WriteCheck:
    """Tells whether code has written into a derived weight that does not last.

    Args:
        name: The weight's name.
        weight: A `Temporary`, or any tensor if `by_value`.
        by_value: Keep a copy to compare with. Otherwise no memory of the weight is kept.
    """

    def __init__(self, name: str, weight: Tensor, by_value: bool = False) -> None:
        self.name = name
        with private.without_dispatch_modes():
            self._watch = weight.detach() if by_value else private.version_watch(weight)
            self._copy = weight.detach().clone() if by_value else None
        self._version = private.version(self._watch)

    def has_changed(self) -> bool:
        if self._copy is not None:
            return differs(self._copy, self._watch)
        return private.version(self._watch) != self._version


def as_temporary(weight: Tensor) -> Tensor:
    """Return the weight as a `Temporary`, unless it has a subclass of its own."""
    is_plain = type(weight) in (Tensor, torch.nn.Parameter) and weight.layout == torch.strided
    return weight.as_subclass(Temporary) if is_plain and not private.is_jit_tracing() else weight


def dtype_of(chain: Chain, given: Tensors) -> torch.dtype | None:
    """Return the dtype that the first link gives on the meta device, or None if it cannot run."""
    known, key = _DTYPES.setdefault(chain, {}), tuple([t.dtype for t in given.values()])
    if key not in known:
        known[key] = None
        with (
            suppress(Exception),
            private.without_modes_or_transforms(),
        ):  # Building it raises what is real.
            hollow = {name: torch.empty_like(t, device="meta") for name, t in given.items()}
            known[key] = chain.build(hollow, chain.context(), 1)[0].dtype
    return known[key]


class Absent:
    """Stands for a weight that does not exist. Models often ask a weight only for its dtype."""

    def __init__(self, shape: tuple[int, ...], like: Tensor, reason: str) -> None:
        self.reason, self.shape, self.ndim = reason, torch.Size(shape), len(shape)
        self.dtype = like.dtype if like.is_floating_point() else torch.get_default_dtype()
        self.device = like.device

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def refuse(self, *args: Any) -> Any:
        raise RuntimeError(self.reason)

    __getitem__ = __add__ = __sub__ = __mul__ = __rmul__ = __truediv__ = __matmul__ = refuse

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        self.refuse()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        lists = [arg if isinstance(arg, (list, tuple)) else [arg] for arg in args]
        found = [item for items in (*lists, (kwargs or {}).values()) for item in items]
        next(item for item in found if isinstance(item, cls)).refuse()


class ReadLate(Temporary):
    """A weight that was built after its layer ran without it."""

    title: str

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.autograd.grad:
            for weight in args[1]:
                if isinstance(weight, cls):
                    raise RuntimeError(
                        f"The forward asks for the gradient of {weight.title}, but read it only "
                        "after its layer had run without it, so that layer would add nothing. Read "
                        "the "
                        "parameters before the layer runs, or end the chain with torch.clone."
                    )
        with private.plain_tensors():
            return func(*args, **(kwargs or {}))
