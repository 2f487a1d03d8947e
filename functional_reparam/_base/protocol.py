"""The one protocol that every transform follows."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple, TypeAlias, TypeVar, get_args

import torch
from torch import Tensor

from .layout import ASSUMED, Layout
from .torch_private import constant_while_tracing

Tensors: TypeAlias = dict[str, Tensor]
Role: TypeAlias = Literal["input", "weight", "trainable", "fixed", "state"]
Memo: TypeAlias = dict[Hashable, Any]
_Value = TypeVar("_Value")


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


@dataclass(frozen=True, kw_only=True)
class Traits:
    """What a transform states about itself, as its attribute or property `traits`.

    Every default is safe. A subclass that redefines `forward` or `step` loses the first two.

    Attributes:
        deterministic: `forward` draws no random numbers. Otherwise the library runs it once to
            find out, before it lets `on_input` or `lazy=True` repeat it.
        entrywise: Each entry of the result reads `x` at that place only, so `fr.ravel` can leave
            out what a later mask hides.
        entry_fields: The fields that an entrywise link reads in the same way.
        mask: The field whose zeros are zeros of an entrywise link's result.
        uses_layout: The result depends on which dimension is the layer's output, so `fr.init`
            raises where that is not known.
        whole_stack: It takes a stack of weights, such as experts, as one tensor.
        shared: Fields of which the model has one tensor, under the field's own name.
        sources: The tensors from which a first link starts. `x` is a tuple of their derived
            values, and nothing is stored in the weight's place.
        peers: `ctx.peers()` lists the model's links that state this too.
        borrows: A field, or `"x"` for the stored input, that the link also reads from each equal
            peer, as `own["of <that tensor's name>"]`.
        ties: `on_input` also serves an embedding that is tied to the linear layer, so the weight
            of the pair is not built.
        grid: It rounds with scales for each output.
        unties: As a first link on one name of a tie, it gives that name an original of its own.

    Examples:
        >>> class Halve(fr.Transform):
        ...     traits = fr.Traits(deterministic=True, entrywise=True)
        ...     def forward(self, x, own, ctx):
        ...         return x / 2
    """

    deterministic: bool = False
    entrywise: bool = False
    entry_fields: tuple[str, ...] = ()
    mask: str | None = None
    uses_layout: bool = False
    whole_stack: bool = False
    shared: tuple[str, ...] = ()
    sources: tuple[str, ...] = ()
    peers: bool = False
    borrows: str | None = None
    ties: bool = False
    grid: bool = False
    unties: bool = False


_NO_TRAITS = Traits()


def traits_of(transform: "Transform") -> Traits:
    """Return a link's `traits`, less those that speak of a `forward` which no longer runs."""
    traits = transform.traits
    if not isinstance(traits, Traits):
        raise TypeError(_name_is_taken(transform, "traits"))
    if _states_its_own_traits(type(transform)):
        return traits
    return dataclasses.replace(traits, deterministic=False, entrywise=False)


@constant_while_tracing
def _states_its_own_traits(cls: type) -> bool:
    """Return whether no subclass of the class that states `traits` has another `forward`."""
    nearest = next(c for c in cls.__mro__ if {"traits", "forward", "step"} & vars(c).keys())
    stating = next(c for c in cls.__mro__ if "traits" in vars(c))
    return stating is nearest or stating is Transform


def require_free_names(transform: "Transform") -> None:
    """Refuse a hyperparameter that hides one of the protocol's optional methods."""
    for name in ("forward_many", "has_weight", "on_input", "penalty", "recenter"):
        if name in transform.__dict__:
            raise TypeError(_name_is_taken(transform, name))


def _name_is_taken(transform: "Transform", name: str) -> str:
    return (
        f"{type(transform).__name__} has a hyperparameter called {name!r}, but fr.Transform gives "
        "that name a meaning of its own. Rename it."
    )


def shared_key(transform: "Transform", field: str) -> str | None:
    """Return the key that `share=` or `Traits.shared` gives a field, if any."""
    share = transform.share
    if isinstance(share, str):
        return f"{share}_{field.replace('.', '_')}"
    given = share.get(field) if isinstance(share, Mapping) else None
    if given is None and field in traits_of(transform).shared:
        return field if transform.name is None else f"{transform.name}_{field}"
    return given


def has_step(transform: "Transform") -> bool:
    """Return whether a link may replace its state."""
    return type(transform).step is not Transform.step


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

    def once(self, key: Hashable, make: Callable[[], _Value]) -> _Value:
        """Return what `make()` gave the first link to ask for `key` in this call.

        It lets the owners of a shared tensor use one draw. The value must need no gradient.
        """
        return make()

    def peers(self) -> Sequence["Peer"]:
        """Return the `name`, `shape`, `layout` and `transform` of each link with `Traits.peers`.

        They are in the module's order, and only such a link is told of them.
        """
        return ()


class Peer(NamedTuple):
    """A link that states `Traits.peers`, and its place."""

    name: str
    shape: tuple[int, ...]
    layout: Layout
    transform: "Transform"


@dataclass(slots=True)
class CallContext(Context):
    """A context that knows of the rest of the call and of the model."""

    memo: Memo | None = None
    known_peers: Sequence[Peer] = ()

    def once(self, key: Hashable, make: Callable[[], _Value]) -> _Value:
        if self.memo is None:
            return make()
        if key not in self.memo:
            self.memo[key] = make()
        return self.memo[key]  # type: ignore[no-any-return]

    def peers(self) -> Sequence[Peer]:
        return self.known_peers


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
        share: Stores fields under keys that other links use too, so that all have one tensor:
            `{field: key}`, or one name for all fields, as `<name>_<field>`.
        stackable: A class sets this to promise that `forward` and `step` draw no random numbers,
            ignore `ctx.name`, and accept one extra leading dimension on all tensors. Small weights
            of one shape may then be derived together.
        on_input: A class may define `on_input(self, x, own, ctx, input, bias)`, which returns what
            the layer would return if it held `forward`'s result. Here `x(input, bias)` gives the
            layer's output for the weight so far, and `x.build()` that weight. When such links end
            a chain, the weight is built only for code that reads it.
        forward_many: A class may define `forward_many(self, xs, owns)`, which returns `forward` of
            each pair or None to decline. It serves many small weights of any shapes with this one
            link, in eager autograd, and may depend on nothing in their contexts.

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
    share: str | Mapping[str, str] | None = dataclasses.field(default=None, hash=False)

    stackable: ClassVar[bool] = False
    on_input: ClassVar[Callable[..., Tensor] | None] = None
    forward_many: ClassVar[Callable[..., Sequence[Tensor] | None] | None] = None

    @property
    def traits(self) -> Traits:
        """What the transform states about itself. A subclass may set a plain attribute."""
        return _NO_TRAITS

    def fields(self, ctx: Context) -> dict[str, Field]:
        """Declare the tensors that this link owns. Refuse here a shape that makes no sense."""
        return {}

    def input_shape(self, ctx: Context) -> Sequence[int] | None:
        """Return the shape of a single input, or None for any. Only a first link's may differ."""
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

    def penalty(self, x: Any, own: Tensors, ctx: Context) -> Tensor | None:
        """Return a scalar for `fr.penalties` to report, or None."""
        return None

    def has_weight(self, ctx: Context) -> bool:
        """Return False where `on_input` does what no weight can, as dropout on the input does."""
        return True

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        defined = vars(cls)
        if "forward" in defined or "step" in defined:
            # The parent's fast paths compute the parent's weight.
            cls.stackable = defined.get("stackable", False)
            cls.on_input = defined.get("on_input")
            cls.forward_many = defined.get("forward_many")
        if "__repr__" not in defined:
            # @dataclass leaves a class's own __repr__ alone, but replaces an inherited one.
            cls.__repr__ = cls.__repr__  # type: ignore[method-assign]

    def __repr__(self) -> str:
        shown = [
            f"{field.name}={getattr(self, field.name)!r}"
            for field in sorted(dataclasses.fields(self), key=lambda field: field.kw_only is True)
            if field.repr
            # The compiler cannot compare with MISSING on Python 3.15.
            if field.default is dataclasses.MISSING or getattr(self, field.name) != field.default
        ]
        return f"{type(self).__name__}({', '.join(shown)})"
