"""Running a link on each member of a stack of independent weights, such as fused experts."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._base.layout import member_of
from .._base.protocol import (
    CallContext,
    Context,
    Field,
    Memo,
    Tensors,
    Transform,
    shared_key,
    traits_of,
)


def invert_around(
    transform: Transform, weight: Tensor, own: Tensors | None, held: Tensors, ctx: Context
) -> Any:
    """Invert a link around the `held` fields, which the caller keeps. `own=None` starts anew."""
    if isinstance(transform, PerMember):
        return transform.around(weight, own, held, ctx)
    if own is None:
        result = transform.init(weight, ctx)
        if not held:
            return result
        own = result[1]
        for field in held.keys() & own.keys():
            if held[field].dtype != own[field].dtype:
                raise ValueError(
                    f"{ctx.name!r} needs {shared_key(transform, field) or field!r} as "
                    f"{own[field].dtype}, but its first owner made it {held[field].dtype}. Cast "
                    "the two weights alike, or give them different keys."
                )
    return transform.right_inverse(weight, own | held, ctx)


def on_members(
    runs: Transform, method: Callable[..., Any], x: Any, own: Tensors, ctx: Context
) -> Any:
    """Call a method of a link, on each member if the link `runs` on a stack."""
    return runs.mapped(method, x, own, ctx) if isinstance(runs, PerMember) else method(x, own, ctx)


def stacked_results(
    link: Transform, method: Callable[..., Any], x: Tensor, own: Tensors, ctx: Context
) -> Any:
    """Return the `(x, own)` of `link` that `method(x, own, ctx)` gives for each member."""
    return (
        PerMember(link).looped(method, x, own, ctx)
        if ctx.layout.batch_dims
        else method(x, own, ctx)
    )


@dataclasses.dataclass(frozen=True)
class PerMember(Transform):
    """`inner`, with the leading `batch_dims` on all its tensors but the shared ones."""

    inner: Transform

    def fields(self, ctx: Context) -> dict[str, Field]:
        return {
            name: field
            if field.shape is None or shared_key(self.inner, name)
            else Field((*_stack_shape(ctx), *field.shape), field.role)
            for name, field in self.inner.fields(_member(ctx)).items()
        }

    def input_shape(self, ctx: Context) -> Sequence[int] | None:
        shape = self.inner.input_shape(_member(ctx))
        return None if shape is None else (*_stack_shape(ctx), *shape)

    def step(self, x: Any, own: Tensors, ctx: Context) -> tuple[Tensor, Tensors]:
        if self.inner.stackable and ctx.layout.batch_dims == 1 and self.inner.share is None:
            return self.inner.step(x, own, _member(ctx))
        if self.inner.share is not None and not traits_of(self.inner).deterministic:
            # What `ctx.once` gives all owners of a shared tensor could not leave a vmap.
            member = _member(ctx, ctx.once("members", dict))
            return self._joined(
                [self.inner.step(*m, member) for m in self._members(x, own, ctx)], ctx
            )
        return self.mapped(self.inner.step, x, own, ctx)  # type: ignore[no-any-return]

    def penalty(self, x: Any, own: Tensors, ctx: Context) -> Tensor | None:
        def found(*arguments: Any) -> list[Tensor]:
            value = self.inner.penalty(*arguments)
            return [] if value is None else [value]

        values = self.mapped(found, x, own, ctx)
        return values[0].sum() if values else None

    def mapped(self, method: Callable[..., Any], x: Any, own: Tensors, ctx: Context) -> Any:
        member = _member(ctx)

        def each(x: Any, own: Tensors) -> Any:
            return method(x, own, member)

        dims = self._split(x, own, ctx, lambda tensor: 0, lambda tensor: None)
        for _ in range(ctx.layout.batch_dims):
            each = torch.func.vmap(each, dims, randomness="different")
        return each(x, own)

    def _split(self, x: Any, own: Tensors, ctx: Context, stacked: Any, shared: Any) -> Any:
        """Return `(x, own)` with one function applied to stacked tensors and one to shared ones."""

        def converted(name: str, tensor: Tensor) -> Any:
            return (shared if shared_key(self.inner, name) else stacked)(tensor)

        if isinstance(x, tuple):
            x = tuple([converted(*pair) for pair in zip(self._inputs(ctx), x, strict=True)])
        else:
            x = stacked(x)
        return x, {name: converted(name, tensor) for name, tensor in own.items()}

    def _inputs(self, ctx: Context) -> list[str]:
        return [name for name, field in self.fields(ctx).items() if field.role == "input"]

    def _members(self, x: Any, own: Tensors, ctx: Context) -> list[tuple[Any, Tensors]]:
        last = ctx.layout.batch_dims - 1
        return [
            self._split(x, own, ctx, lambda t, i=index: t.flatten(0, last)[i], lambda t: t)
            for index in range(math.prod(_stack_shape(ctx)))
        ]

    def _joined(self, results: list[Any], ctx: Context) -> tuple[Any, Tensors]:
        def joined(name: str, parts: Sequence[Tensor]) -> Tensor:
            if name and shared_key(self.inner, name):
                return parts[0]
            return torch.unflatten(torch.stack(list(parts)), 0, _stack_shape(ctx))

        xs, owns = zip(*results, strict=True)
        own = {name: joined(name, [each[name] for each in owns]) for name in owns[0]}
        if isinstance(xs[0], Tensor):
            return joined("", xs), own
        names = self._inputs(ctx) or [""] * len(xs[0])
        return tuple(map(joined, names, zip(*xs, strict=True))), own

    def around(self, weight: Tensor, own: Tensors | None, held: Tensors, ctx: Context) -> Any:
        """Invert member after member. The first gives the others what they share."""
        results: list[Any] = []
        shared: Tensors = {}
        members = self._members(weight, own or {}, ctx), self._members(weight, held, ctx)
        for (part, owned), (_, kept) in zip(*members, strict=True):
            owned = None if own is None else owned  # type: ignore[assignment]
            x, found = invert_around(self.inner, part, owned, shared | kept, _member(ctx))
            results.append((x, found))
            inputs = dict(zip(self._inputs(ctx), x, strict=False)) if isinstance(x, tuple) else {}
            shared = {
                k: v for k, v in (inputs | found).items() if shared_key(self.inner, k)
            } | shared
        return self._joined(results, ctx)

    def recenter(self, x: Any, own: Tensors, ctx: Context) -> tuple[Any, Tensors]:
        return self.looped(self.inner.recenter, x, own, ctx)  # type: ignore[attr-defined]

    def looped(
        self, method: Callable[..., Any], x: Any, own: Tensors, ctx: Context
    ) -> tuple[Any, Tensors]:
        return self._joined([method(*m, _member(ctx)) for m in self._members(x, own, ctx)], ctx)


def _stack_shape(ctx: Context) -> tuple[int, ...]:
    return ctx.shape[: ctx.layout.batch_dims]


def _member(ctx: Context, memo: Memo | None = None) -> Context:
    place = ctx.name, *member_of(ctx.shape, ctx.layout)
    return CallContext(*place, ctx.training, ctx.generator, memo, ctx.peers())
