"""The one protocol that every transform follows."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, TypeAlias, get_args

import torch
from torch import Tensor

from .layout import ASSUMED, Layout

Tensors: TypeAlias = dict[str, Tensor]
Role: TypeAlias = Literal["input", "weight", "trainable", "fixed", "state"]


@dataclass(frozen=True)
class Field:
    """One tensor that a transform owns, stored under the key `<tensor>_<field>`.

    | role | meaning |
    |---|---|
    | `"weight"` | trainable when the weight is |
    | `"trainable"` | trainable even over a frozen weight, as an adapter's factors are |
    | `"fixed"` | in `buffers`, unless `init(trainable=...)` names it |
    | `"state"` | in `buffers` and never trained; `Transform.step` may replace it |
    | `"input"` | one of several tensors that are stored in place of the weight |

    Attributes:
        shape: The shape that every call checks, or None for any shape.
        role: See the table.
    """

    shape: Sequence[int] | None
    role: Role = "weight"

    def __post_init__(self) -> None:
        if self.role not in _ROLES:
            raise ValueError(f"A Field's role is one of {_ROLES}, not {self.role!r}.")


_ROLES = get_args(Role)


@dataclass(slots=True)
class Context:
    """What a transform is told about the tensor it derives. Read it; do not change it.

    Attributes:
        name: The tensor's name in the module.
        shape: The weight's shape.
        layout: Which of its dimensions are the layer's output and input.
        training: The mode of the module that owns it.
        generator: The source of randomness, or None for torch's global generator.
    """

    name: str
    shape: tuple[int, ...]
    # A factory, because torch 2.11's compiler cannot read an object as a default.
    layout: Layout = dataclasses.field(default_factory=lambda: ASSUMED)
    training: bool = False
    generator: torch.Generator | None = None

    def rand(self, shape: Sequence[int], like: Tensor) -> Tensor:
        """Draw uniform numbers from `generator`, with the dtype and device of `like`."""
        return self._draw(torch.rand, shape, like)

    def randn(self, shape: Sequence[int], like: Tensor) -> Tensor:
        """Draw normal numbers from `generator`, with the dtype and device of `like`."""
        return self._draw(torch.randn, shape, like)

    def _draw(self, sample: Callable[..., Tensor], shape: Sequence[int], like: Tensor) -> Tensor:
        if self.generator is None:
            return sample(tuple(shape), dtype=like.dtype, device=like.device)
        device = self.generator.device
        drawn = sample(tuple(shape), dtype=like.dtype, device=device, generator=self.generator)
        return drawn.to(like.device)


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Transform:
    """A pure function from stored tensors to a weight. It holds hyperparameters only.

    Only `forward` is required. In every method `x` is the link's input, `own` maps field names to
    the tensors that the link owns, and no argument may be changed in place. A transform with
    `"input"` fields takes a tuple of them as `x`, and must come first in its chain.

    Attributes:
        name: Goes into the keys, as `<tensor>_<name>_<field>`, so that two links of one kind can
            share a chain.
        layout: States the layout for the whole chain, in place of reading it from the module.
        stackable: A class sets this to promise that `forward` and `step` draw no random numbers,
            ignore `ctx.name`, and accept one extra leading dimension on all tensors. Small weights
            of one shape may then be derived together.
        linear: A class may define `linear(self, x, own, ctx, input, bias)`, which returns what a
            linear layer holding `forward(x, own, ctx)` would return. When the link ends a chain
            on a linear layer, the weight is then built only for code that reads it.

    A transform that derives its weight around a base may also define `recenter(self, x, own, ctx)`,
    which `fr.recenter` calls for an `(x, own)` with the base moved to the present weight.

    Examples:
        >>> class Gain(fr.Transform):
        ...     def fields(self, ctx):
        ...         return {"gain": fr.Field(())}
        ...     def init(self, weight, ctx):
        ...         return weight, {"gain": weight.new_ones(())}
        ...     def forward(self, x, own, ctx):
        ...         return x * own["gain"]
        >>> params, buffers = fr.init(nn.Linear(3, 2), {"weight": Gain()})
        >>> list(params)
        ['weight', 'weight_gain', 'bias']
    """

    name: str | None = None
    layout: Layout | None = None

    stackable: ClassVar[bool] = False
    linear: ClassVar[Callable[..., Tensor] | None] = None

    def fields(self, ctx: Context) -> dict[str, Field]:
        """Declare the tensors that this link owns. Refuse here a shape that makes no sense."""
        return {}

    def input_shape(self, ctx: Context) -> Sequence[int] | None:
        """The shape of a single input, or None for any. Only a first link's may differ."""
        return ctx.shape

    def init(self, weight: Tensor, ctx: Context) -> tuple[Any, Tensors]:
        """Return the first `(x, own)`. The default is `right_inverse` with nothing owned yet."""
        return self.right_inverse(weight, {}, ctx)

    def right_inverse(self, weight: Tensor, own: Tensors, ctx: Context) -> tuple[Any, Tensors]:
        """Return an `(x, own)` that derives to `weight`, or to its projection.

        The default takes the weight as the input and keeps what is owned.
        """
        return weight, own

    def forward(self, x: Any, own: Tensors, ctx: Context) -> Tensor:
        """Return a tensor with the weight's shape and dtype."""
        raise NotImplementedError(f"{type(self).__name__} must define forward(self, x, own, ctx).")

    def step(self, x: Any, own: Tensors, ctx: Context) -> tuple[Tensor, Tensors]:
        """Return the weight and the `"state"` fields that this call replaces."""
        return self.forward(x, own, ctx), {}

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        defined = vars(cls)
        if "forward" in defined or "step" in defined:
            # The parent's fast paths compute the parent's weight.
            cls.stackable = defined.get("stackable", False)
            cls.linear = defined.get("linear")
        if "__repr__" not in defined:
            # @dataclass leaves a class's own __repr__ alone, but replaces an inherited one.
            cls.__repr__ = cls.__repr__  # type: ignore[method-assign]

    def __repr__(self) -> str:
        shown = [
            f"{field.name}={getattr(self, field.name)!r}"
            for field in sorted(dataclasses.fields(self), key=lambda field: field.kw_only is True)
            if field.repr and getattr(self, field.name) != field.default
        ]
        return f"{type(self).__name__}({', '.join(shown)})"
