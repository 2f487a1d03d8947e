"""Weights that come from other tensors."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from .._base.errors import describe
from .._base.protocol import Context, Tensors, Traits, Transform


@dataclass(frozen=True)
class From(Transform):
    """`W = fn(*sources)`: a first link that stores nothing.

    The sources are the derived values of this call, so a source's random draw or power iteration
    happens once, and all who read it see the same. With slices as `fn`, one transform on the source
    has several outputs. `fr.assign` cannot set such a weight; assign its source.

    Attributes:
        source: A tensor's name, or a tuple of them. The key of an owned tensor will do too.
        fn: Takes one tensor for each source, and gives one of the weight's shape and dtype. None
            takes the one source as it is.

    Examples:
        >>> model = nn.Sequential(nn.Linear(4, 2), nn.Linear(2, 4))
        >>> params, _ = fr.init(model, {"1.weight": fr.From("0.weight", torch.t)})
        >>> list(params)
        ['0.weight', '0.bias', '1.bias']
    """

    source: str | tuple[str, ...]
    fn: Callable[..., Tensor] | None = None

    def __post_init__(self) -> None:
        if isinstance(self.source, list):
            object.__setattr__(self, "source", tuple(self.source))
        names = self.source if isinstance(self.source, tuple) else (self.source,)
        if not names or not all(isinstance(name, str) for name in names):
            raise TypeError(
                f"From's source must be a tensor's name or a tuple of names, not "
                f"{describe(self.source)}."
            )
        if self.fn is not None and not callable(self.fn):
            raise TypeError(f"From's fn must be a function or None, not {describe(self.fn)}.")
        if hasattr(self.fn, "parameters") and next(self.fn.parameters(), None) is not None:  # type: ignore[union-attr]
            raise TypeError(
                "From's fn is a module with parameters, which would not be among the originals. "
                "Make it the next link of the chain, or a part of the model."
            )
        if self.fn is None and len(names) > 1:
            raise ValueError(f"From has {len(names)} sources, and needs an fn to combine them.")

    @property
    def traits(self) -> Traits:
        sources = self.source if isinstance(self.source, tuple) else (self.source,)
        return Traits(deterministic=self.fn is None, whole_stack=True, sources=sources)

    def forward(self, x: tuple[Tensor, ...], own: Tensors, ctx: Context) -> Tensor:
        return x[0] if self.fn is None else self.fn(*x)

    def __repr__(self) -> str:
        fn = "" if self.fn is None else f", {getattr(self.fn, '__name__', type(self.fn).__name__)}"
        return f"From({self.source!r}{fn})"


@dataclass(frozen=True)
class Untied(Transform):
    """`W = X`: a first link that gives one name of a tied tensor an original of its own.

    It starts as a copy of the tie, and later links on that name act on it alone.

    Examples:
        >>> model = nn.Sequential(nn.Embedding(4, 2), nn.Linear(2, 4, bias=False))
        >>> model[1].weight = model[0].weight
        >>> list(fr.init(model, {"1.weight": fr.Untied()})[0])
        ['0.weight', '1.weight']
    """

    traits = Traits(deterministic=True, entrywise=True, unties=True)

    def forward(self, x: Tensor, own: Tensors, ctx: Context) -> Tensor:
        return x
