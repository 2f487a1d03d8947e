"""One tensor's chain of transforms: its keys, and the way from them to the weight."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._base.errors import describe
from .._base.layout import Layout
from .._base.protocol import Context, Field, Tensors, Transform
from .foreign.adapt import ModuleTransform


def key_of(name: str, transform: Transform, field: str) -> str:
    """The key under which a transform of the tensor `name` stores a field."""
    suffix = field if transform.name is None else f"{transform.name}_{field}"
    return f"{name}_{suffix.replace('.', '_')}"


@dataclass(slots=True)
class Link:
    """A transform, and the keys of what it owns by field."""

    transform: Transform
    keys: dict[str, str]

    def own(self, tensors: Mapping[str, Tensor]) -> Tensors:
        return {field: tensors[key] for field, key in self.keys.items()}


class Chain:
    """The links of one tensor. It needs no module, so that any part of a model can be derived.

    Args:
        name: The tensor's first name.
        shape: Its shape.
        layout: Its layout, unless a link states one.
        transforms: The links, left to right.
        stored: The keys that exist, which tell what a parametrize-style module stores.

    Attributes:
        inputs: The keys of the first link's input.
        several: Whether that input is a tuple.
        result_shape: What each link must give: the shape, or that of a stack of weights.
        fields: Every key of the chain, inputs first.
    """

    def __init__(
        self,
        name: str,
        shape: tuple[int, ...],
        layout: Layout,
        transforms: Sequence[Transform],
        stored: Container[str] = (),
    ) -> None:
        self.name, self.shape, self.result_shape = name, shape, shape
        self.layout = _stated_layout(name, shape, transforms) or layout
        self.links: list[Link] = []
        self.inputs = [name]
        self.several = False
        self.fields = {name: Field(shape, "input")}
        for transform in transforms:
            if isinstance(transform, ModuleTransform):
                transform = self._resolved(transform, stored)
            try:
                self._append(transform)
            except Exception as error:
                self.blame(error, transform)
                raise

    def _resolved(self, link: ModuleTransform, stored: Container[str]) -> Transform:
        return link.storing(lambda field: key_of(self.name, link, field) in stored, not self.links)

    def _append(self, transform: Transform) -> None:
        ctx = self.context()
        fields = transform.fields(ctx)
        keys = {field: key_of(self.name, transform, field) for field in fields}
        inputs = [keys[field] for field in fields if fields[field].role == "input"]
        if inputs:
            if self.links:
                raise ValueError(self.only_first(transform))
            self.inputs, self.several, self.fields = inputs, True, {}
        elif not self.links:
            self.fields[self.name] = Field(transform.input_shape(ctx), "input")
        for field, key in keys.items():
            if key in self.fields:
                raise ValueError(two_owners(key, f"two links of {self.name!r}"))
            self.fields[key] = fields[field]
        self.links.append(Link(transform, {f: k for f, k in keys.items() if k not in inputs}))

    def context(self, training: bool = False, generator: torch.Generator | None = None) -> Context:
        return Context(self.name, self.shape, self.layout, training, generator)

    def trained_keys(self, learns: bool) -> set[str]:
        """The keys that train by default, given whether the module trains the weight."""
        roles = ("trainable", "input", "weight") if learns else ("trainable",)
        return {key for key, field in self.fields.items() if field.role in roles}

    def input(self, tensors: Mapping[str, Tensor]) -> Any:
        """What the first link is given."""
        return tuple([tensors[key] for key in self.inputs]) if self.several else tensors[self.name]

    def derive(
        self, tensors: Mapping[str, Tensor], ctx: Context, stop: int | None = None
    ) -> tuple[Tensor, Tensors]:
        """Run the links before `stop`. Return the result, and the state they replace by key."""
        x = self.input(tensors)
        updates = {}
        for link in self.links[:stop]:
            x, state = self.run(link, x, link.own(tensors), ctx)
            for field, value in state.items():
                updates[link.keys[field]] = value
        return x, updates

    def run(self, link: Link, x: Any, own: Tensors, ctx: Context) -> tuple[Tensor, Tensors]:
        """Run one link and check its result."""
        try:
            result, state = link.transform.step(x, own, ctx)
        except Exception as error:
            self.blame(error, link.transform)
            raise
        if not isinstance(result, Tensor):
            raise TypeError(f"{self.title(link.transform)} gave {describe(result)}, not a tensor.")
        if result.shape != self.result_shape:
            raise ValueError(
                f"{self.title(link.transform)} gave shape {tuple(result.shape)}, but every link "
                f"must keep the weight's shape {self.result_shape}."
            )
        if isinstance(x, Tensor):
            self.require_dtype(link.transform, result, x.dtype)
        for field in state:
            if field not in link.keys or self.fields[link.keys[field]].role != "state":
                raise ValueError(
                    f"{self.title(link.transform)} updates {field!r}, which it does not declare "
                    "as a Field with the role 'state'."
                )
        return result, state

    def require_dtype(self, transform: Transform, result: Tensor, dtype: torch.dtype) -> None:
        if result.dtype != dtype:
            raise ValueError(
                f"{self.title(transform)} gave dtype {result.dtype}, but every link must keep the "
                f"weight's dtype {dtype}."
            )

    def title(self, transform: Transform) -> str:
        """What errors call a link."""
        return f"{transform!r} on {self.name!r}"

    def blame(self, error: Exception, transform: Transform) -> None:
        """Name the tensor on an error from inside a transform, keeping its type and traceback."""
        if self.name not in str(error):
            error.add_note(f"Raised by {self.title(transform)}, of shape {self.shape}.")

    def only_first(self, transform: Transform) -> str:
        return (
            f"{self.title(transform)} takes several inputs or another shape in place of the "
            "weight, which only the first link of a chain may do. Move it to the front."
        )

    def __repr__(self) -> str:
        return " -> ".join([repr(link.transform) for link in self.links])


def two_owners(key: str, owners: str) -> str:
    """The error for a key that is claimed twice."""
    return (
        f"The key {key!r} is claimed by {owners}. Give a transform a name= to set its keys apart."
    )


def _stated_layout(
    name: str, shape: tuple[int, ...], transforms: Sequence[Transform]
) -> Layout | None:
    stated = [transform.layout for transform in transforms if transform.layout is not None]
    if not stated:
        return None
    layout, ndim = stated[0], len(shape)
    if any(other != layout for other in stated):
        raise ValueError(f"The links of {name!r} state different layouts: {stated}.")
    if not isinstance(layout, Layout):
        raise TypeError(f"layout= of {name!r} must be an fr.Layout, not {describe(layout)}.")
    dims = (layout.out_dim, layout.in_dim)
    if not all(-ndim <= dim < ndim for dim in dims) or shape[0] % layout.groups:
        raise ValueError(f"{layout} does not fit {name!r}, of shape {shape}.")
    out_dim, in_dim = layout.out_dim % ndim, layout.in_dim % ndim
    return Layout(out_dim, in_dim, layout.groups, lookup=layout.lookup, known=layout.known)
