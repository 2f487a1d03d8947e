"""A weight that its layer does without, and that is built only for code that reads it."""

import warnings
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from .._base import torch_private as private
from .._base.product import Operation, Product
from .._base.protocol import Context
from .acting import composed
from .chain import Chain
from .lean import in_plain_region, leanly
from .random import Replay
from .rows import Rows


class Unbuilt:
    """A weight whose links from `start` on have not run.

    Each reader gets a weight of its own: one built under `no_grad` would have no gradient for the
    next, and a recomputed checkpoint must repeat the operations of its first run. Only a weight
    that its reader still holds is used again, by the layer too, since that reader may ask for its
    gradient, as an adjoint solver does.

    Args:
        chain: The chain.
        given: What its links are given.
        ctx: Its context.
        start: The position of the first link that acts on the layer's input.
        x: That link's input, or None to derive it whenever it is needed.

    Attributes:
        rows: Set when each row of the batch has adapters of its own.
    """

    rows: Rows | None = None
    _replay: Replay | None = None
    _held: Callable[[], Tensor | None] | None = None
    _written: tuple[Tensor, int] | None = None
    _may_hold, _has_acted = True, False

    def __init__(
        self, chain: Chain, given: Mapping[str, Tensor], ctx: Context, start: int, x: Any = None
    ) -> None:
        self.chain, self.given, self.ctx, self.start, self.x = chain, given, ctx, start, x

    def run(self, operation: Operation, input: Tensor, bias: Tensor | None) -> Tensor:
        """Return the layer's output."""
        if not torch.compiler.is_compiling():
            self._may_hold = False
            if self._held is not None and (held := self._reuse()) is not None:
                return operation.finish(operation(input, held, bias), input)
            self.refuse_written()
            self._has_acted = True
            if self.ctx.generator is not None:
                self._replay = self._replay or Replay(self.ctx.generator, repr(self.chain.name))
                with self._replay.around(private.in_backward()):
                    return self._act(operation, input, bias)
        return self._act(operation, input, bias)

    def _act(self, operation: Operation, input: Tensor, bias: Tensor | None) -> Tensor:
        x = Product(operation, self._lazily(self.start) if self.x is None else self.x)
        links = self.chain.links[self.start :]
        if self.rows is None:
            output = composed(self.chain, links, x, self.given, self.ctx)(input, bias)
        else:
            output = self.rows.run(self.chain, links, x, self.given, self.ctx, input, bias)
        return operation.finish(output, input)

    def _lazily(self, stop: int | None) -> Tensor:
        chain, given, ctx = self.chain, self.given, self.ctx
        return leanly(lambda: chain.build(given, ctx, stop)[0], {k: given[k] for k in chain.reads})

    def build(self) -> Tensor:
        """Return the weight, or raise if there is none."""
        if self.rows is not None:
            raise RuntimeError(self.rows.no_weight(self.chain))
        if self.x is None:
            return self._lazily(None)
        x = Product(Operation(self.chain.layout), self.x)
        return composed(self.chain, self.chain.links[self.start :], x, self.given, self.ctx).build()

    def __call__(self) -> Any:
        """Return the weight for a reader."""
        for link in self.chain.links[self.start :]:
            if not link.transform.has_weight(self.ctx):
                return Absent(self, self.chain.no_weight(link.transform))
        if self.rows is not None:
            return Absent(self, self.rows.no_weight(self.chain))
        if torch.compiler.is_compiling():
            return self.build()
        if self._held is not None and (held := self._reuse()) is not None:
            return held
        self.refuse_written()
        weight = self.build()
        self._written = private.version_watch(weight), private.version(weight)
        if private.in_torch_func() or not in_plain_region():
            self._may_hold = self._may_hold and not weight.requires_grad
        elif weight.requires_grad and self._may_hold:
            self._held = weakref.ref(weight)
        elif weight.requires_grad and self._has_acted:
            weight = weight.as_subclass(_ReadLate)
            weight.title = repr(self.chain.name)
        return weight

    def _reuse(self) -> Tensor | None:
        """The weight that a reader holds. It is then kept, so that every later use agrees."""
        held = None if self._held is None else self._held()
        self._held = None if held is None else lambda: held
        return held

    def refuse_written(self) -> None:
        """Raise if code wrote into a weight that was built for it alone."""
        written, self._written = self._written, None
        if written is not None and self._held is None and private.version(written[0]) != written[1]:
            raise RuntimeError(
                f"The forward wrote into {self.chain.name!r} in place, but that weight is built "
                "anew for each reader, so the write would be lost. End its chain with torch.clone, "
                "and leave out lazy=True."
            )


class Absent:
    """Stands for a weight that does not exist. Models often ask a weight only for its dtype."""

    def __init__(self, weight: Unbuilt, reason: str) -> None:
        chain, given = weight.chain, weight.given
        like = next((given[key] for key in chain.reads if given[key].is_floating_point()), None)
        like = weight.x if isinstance(weight.x, Tensor) else like
        self.reason, self.shape, self.ndim = reason, torch.Size(chain.shape), len(chain.shape)
        self.dtype = torch.get_default_dtype() if like is None else like.dtype
        self.device = given[chain.inputs[0]].device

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


class _ReadLate(Tensor):
    """A weight that was built after its layer ran without it."""

    title: str

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.autograd.grad:
            for weight in args[1]:
                if isinstance(weight, cls):
                    warnings.warn(
                        f"The forward asks for the gradient of {weight.title}, but read it only "
                        "after its layer had run without it, so that layer adds nothing. Read the "
                        "parameters before the layer runs, or end the chain with torch.clone.",
                        stacklevel=4,
                    )
        with private.plain_tensors():
            return func(*args, **(kwargs or {}))
