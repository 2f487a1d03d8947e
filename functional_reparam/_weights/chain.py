"""One tensor's chain of transforms: its keys, and the way from them to the weight."""

import dataclasses
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._base.autocast import without_autocast
from .._base.errors import describe
from .._base.layout import Layout
from .._base.protocol import (
    CallContext,
    Context,
    Field,
    Memo,
    Peer,
    Tensors,
    Traits,
    Transform,
    has_step,
    require_free_names,
    shared_key,
    traits_of,
)
from .._base.tensors import decoded
from .foreign.adapt import ModuleTransform
from .keys import check_share, key_of, two_owners
from .members import PerMember


@dataclass(slots=True, eq=False)
class Link:
    """A transform in its place.

    Attributes:
        transform: What the user gave.
        runs: The same, or its version for a stack of weights.
        keys: The keys of what it owns or borrows, by field.
        inputs: The keys of its `"input"` fields.
        traits: What it states about itself.
        is_stateful: Whether it has state, and a `step` that may replace it.
        home: The key whose device it works on, if some of its tensors may be on another.
    """

    transform: Transform
    runs: Transform
    keys: dict[str, str]
    inputs: dict[str, str]
    traits: Traits
    is_stateful: bool
    home: str | None = None

    def own(self, tensors: Mapping[str, Tensor]) -> Tensors:
        own = {field: tensors[key] for field, key in self.keys.items()}
        return to_device_of(tensors[self.home], own) if self.home and self.home in tensors else own


def to_device_of(tensor: Tensor, others: Tensors) -> Tensors:
    """Bring tensors to the device of one, as when layers on two devices share them."""
    device = tensor.device
    return {key: x if x.device == device else x.to(device) for key, x in others.items()}


class Chain:
    """The links of one tensor. It needs no module, so that any part of a model can be derived.

    Args:
        name: The tensor's first name.
        shape: Its shape.
        layout: Its layout, unless a link states one.
        transforms: The links, left to right.
        stored: The keys that exist, which tell what a parametrize-style module stores.
        sources: The first names of the tensors that a first link `From` reads.
        peers: The links of the model that need to know of each other.

    Attributes:
        inputs: The keys of the first link's input.
        several: Whether that input is a tuple.
        result_shape: What each link must give: the shape, or that of a stack of weights.
        declared: Every key that the links own, inputs first.
        shared: Those of them that `share=` names.
        reads: All that the links are given, which is also what other tensors own.
        upstream: For each of those that is itself derived, its chain.
        fields: What is stored for the chain: `declared`, or in its place what derives to it.
    """

    def __init__(
        self,
        name: str,
        shape: tuple[int, ...],
        layout: Layout,
        transforms: Sequence[Transform],
        stored: Container[str] = (),
        sources: Sequence[str] = (),
        peers: Sequence[Peer] = (),
    ) -> None:
        self.name, self.shape, self.result_shape = name, shape, shape
        self.layout = stated_layout(name, shape, transforms) or layout
        self.sources, self.peers = list(sources), peers
        self.links: list[Link] = []
        self.inputs, self.several = list(sources or [name]), False
        self.declared = {} if sources else {name: Field(shape, "input")}
        self.shared: list[str] = []
        for transform in transforms:
            try:
                if isinstance(transform, ModuleTransform):
                    transform = transform.as_stored(name, stored, not self.links)
                self._append(transform)
            except Exception as error:
                self.blame(error, transform)
                raise
        owned = [key for link in self.links for key in link.keys.values()]
        self.reads = list(dict.fromkeys([*self.inputs, *owned]))
        self.upstream: dict[str, Chain] = {}
        self.fields = self.declared
        self._find_home()

    def _find_home(self) -> None:
        """Choose the key that gives the device, since other layers' tensors may be elsewhere."""
        own = [key for key in self.declared if key not in self.shared and key not in self.upstream]
        self._home = own[0] if 0 < len(own) < len(self.reads) else None
        for link in self.links:
            link.home = self._home

    def _append(self, transform: Transform) -> None:
        require_free_names(transform)
        ctx, traits = self.context(), traits_of(transform)
        is_whole = traits.whole_stack or traits.borrows is not None
        runs = transform if is_whole or not self.layout.batch_dims else PerMember(transform)
        fields = runs.fields(ctx)
        if transform.share is not None:
            check_share(transform, fields, self.title(transform))
        keys = {field: key_of(self.name, transform, field) for field in fields}
        inputs = {field: keys[field] for field in fields if fields[field].role == "input"}
        if self.links and (inputs or traits.sources):
            raise ValueError(self.only_first(transform))
        if inputs:
            self.inputs, self.several, self.declared = list(inputs.values()), True, {}
        elif traits.sources:
            self.several = True
        elif not self.links:
            self.declared[self.name] = Field(runs.input_shape(ctx), "input")
        for field, key in keys.items():
            is_shared = shared_key(transform, field) is not None
            if key in self.declared and not (is_shared and key in self.shared):
                raise ValueError(two_owners(key, f"two links of {self.name!r}"))
            self.declared[key] = fields[field]
            if is_shared:
                self.shared.append(key)
        owned = {field: key for field, key in keys.items() if field not in inputs}
        owned |= self._borrowed(transform, traits.borrows)
        is_stateful = has_step(transform) and "state" in [field.role for field in fields.values()]
        self.links.append(Link(transform, runs, owned, inputs, traits, is_stateful))

    def _borrowed(self, transform: Transform, field: str | None) -> dict[str, str]:
        """Return the keys that a link reads from its equals, by their names in `own`."""
        if field == "x" and self.links:
            raise ValueError(
                f"{self.title(transform)} reads stored weights, and must be a first link."
            )
        names = [peer.name for peer in self.peers if field and peer.transform == transform]
        keys = {n: n if field == "x" else key_of(n, transform, field or "") for n in names}
        return {f"of {name}": key for name, key in keys.items() if name != self.name}

    def connect(self, chains: Mapping[str, "Chain"]) -> None:
        """Find which of `chains`, all connected already, derive what the links are given."""
        read = [key for key in self.reads if key != self.name and key in chains]
        self.upstream = {key: chains[key] for key in read if chains[key].links}
        self._find_home()
        self.fields = {}
        for key, field in self.declared.items():
            inner = self.upstream[key].fields if key in self.upstream else {key: field}
            for name, each in inner.items():
                follows = each.role in ("input", "weight") and each is not field
                self.fields[name] = Field(each.shape, field.role) if follows else each

    def with_links(self, transforms: Sequence[Transform], stored: Container[str] = ()) -> "Chain":
        """Return a chain of these links in the same place."""
        sources = self.sources if transforms and traits_of(transforms[0]).sources else ()
        chain = Chain(self.name, self.shape, self.layout, transforms, stored, sources, self.peers)
        chain.connect(self.upstream)
        return chain

    def context(
        self,
        training: bool = False,
        generator: torch.Generator | None = None,
        memo: Memo | None = None,
    ) -> Context:
        place = self.name, self.shape, self.layout
        return CallContext(*place, training, generator, memo, self.peers)

    def trained_keys(self, learns: bool) -> set[str]:
        """Return the keys that train by default, given whether the module trains the weight."""
        roles = ("trainable", "input", "weight") if learns else ("trainable",)
        return {key for key, field in self.fields.items() if field.role in roles}

    def needs(self) -> list[str]:
        """Return every stored key that the weight depends on."""
        found: dict[str, None] = {}
        pending, seen = [(self, key) for key in self.reads[::-1]], set()
        while pending:
            chain, key = pending.pop()
            if key not in chain.upstream:
                found[key] = None
            elif key not in seen:
                seen.add(key)
                pending += [(chain.upstream[key], each) for each in chain.upstream[key].reads[::-1]]
        return list(found)

    def given(
        self, tensors: Mapping[str, Tensor], derived: Tensors | None = None
    ) -> Mapping[str, Tensor]:
        """Return what the links are given in eval mode.

        `derived` keeps each source that it takes.
        """
        if not self.upstream:
            return tensors
        derived = {} if derived is None else derived
        sources = {key: chain.eval_weight(tensors, derived) for key, chain in self.upstream.items()}
        return {key: (sources if key in sources else tensors)[key] for key in self.reads}

    def eval_weight(self, tensors: Mapping[str, Tensor], derived: Tensors) -> Tensor:
        """Return the eval-mode weight, and keep it in `derived`."""
        if self.name not in derived:
            derived[self.name] = self.build(self.given(tensors, derived), self.context())[0]
        return derived[self.name]

    def weight(self, tensors: Mapping[str, Tensor], stop: int | None = None) -> Tensor:
        """Return the eval-mode result of the links before `stop`, from the originals."""
        return self.build(self.given(tensors), self.context(), stop)[0]

    def build(
        self, given: Mapping[str, Tensor], ctx: Context, stop: int | None = None
    ) -> tuple[Tensor, Tensors]:
        """Run `derive` with autocast off, so that the weight has its own dtype."""
        device = given[self.inputs[0]].device.type
        return without_autocast(device, lambda: self.derive(given, ctx, stop))

    def position(self, link: Link) -> int:
        return [each is link for each in self.links].index(True)

    def input(self, given: Mapping[str, Tensor]) -> Any:
        """Return what the first link is given."""
        if not self.several:
            return given[self.name]
        if self._home and self._home in given:
            given = to_device_of(given[self._home], {key: given[key] for key in self.inputs})
        return tuple([given[key] for key in self.inputs])

    def derive(
        self, given: Mapping[str, Tensor], ctx: Context, stop: int | None = None
    ) -> tuple[Tensor, Tensors]:
        """Run the links before `stop`. Return the result, and the state they replace by key."""
        x = self.input(given)
        updates = {}
        for link in self.links[:stop]:
            x, state = self.run(link, x, link.own(given), ctx)
            for field, value in state.items():
                updates[link.keys[field]] = value
        return x, updates

    def run(self, link: Link, x: Any, own: Tensors, ctx: Context) -> tuple[Tensor, Tensors]:
        """Run one link and check its result."""
        if not link.transform.has_weight(ctx):
            raise RuntimeError(self.no_weight(link.transform))
        x = decoded(x)
        try:
            result, state = link.runs.step(x, own, ctx)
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
            if field not in link.keys or self.declared[link.keys[field]].role != "state":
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
        """Return what errors call a link."""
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

    def no_weight(self, transform: Transform) -> str:
        return (
            f"In training mode {self.title(transform)} acts on the layer's input, and no weight "
            "does the same. But a weight is needed: a later link or the module's code reads it, "
            "it is tied, or its layer has a forward of its own. Set this link's dropout to 0."
        )

    def __repr__(self) -> str:
        return " -> ".join([repr(link.transform) for link in self.links])


def stated_layout(
    name: str, shape: tuple[int, ...], transforms: Sequence[Transform]
) -> Layout | None:
    """Return the layout that the links state, with its dimensions counted from the front."""
    stated = [transform.layout for transform in transforms if transform.layout is not None]
    if not stated:
        return None
    layout, ndim = stated[0], len(shape)
    if any(other != layout for other in stated):
        raise ValueError(f"The links of {name!r} state different layouts: {stated}.")
    if not isinstance(layout, Layout):
        raise TypeError(f"layout= of {name!r} must be an fr.Layout, not {describe(layout)}.")
    dims, first = (layout.out_dim, layout.in_dim), layout.batch_dims
    if not all(-ndim <= dim < ndim and dim % ndim >= first for dim in dims):
        hint = " Count out_dim and in_dim in the whole tensor, after batch_dims." if first else ""
        raise ValueError(f"{layout} does not fit {name!r}, of shape {shape}.{hint}")
    if shape[first] % layout.groups:
        raise ValueError(f"{layout} does not fit {name!r}, of shape {shape}.")
    return dataclasses.replace(layout, out_dim=dims[0] % ndim, in_dim=dims[1] % ndim)
