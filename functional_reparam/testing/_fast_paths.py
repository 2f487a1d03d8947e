"""Checks of what a link promises, and of its fast paths, against the plain `forward`."""

import dataclasses
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn

from .._base.draws import Draws
from .._base.layout import OUT_IN
from .._base.product import Operation, Product
from .._base.protocol import Context, Tensors
from .._base.tensors import tensors_in
from .._modules.operations import operation_of
from .._weights.chain import Link
from .._weights.deferred.acting import as_product
from .._weights.stacking import has_forward_many
from ._calculus import Function, Plane, require_vmap_is_loop, stack, with_gradients
from ._subject import Start, Subject, require, require_all_close, require_close

_INPUT, _BIAS = "the layer's input", "the layer's bias"


def check_stackable(subject: Subject) -> None:
    for dtype in subject.precise_dtypes:
        start = subject.start(dtype)
        for position, link in enumerate(start.chain.links):
            if link.transform.stackable and not start.chain.layout.batch_dims:
                _require_stacks(start, position, link, training=False)
                _require_stacks(start, position, link, training=True)
            if has_forward_many(start.chain):
                _require_many(start, link)


def _require_many(start: Start, link: Link) -> None:
    chain, what = start.chain, f"forward_many of {link.transform!r}"
    keys = start.keys()
    members = [
        {key: t.detach().requires_grad_(key in keys) for key, t in member.items()}
        for member in start.variants(3)
    ]
    many = cast(Any, link.transform).forward_many
    found = many([member[chain.name] for member in members], list(map(link.own, members)))

    def with_derivatives(weight: Tensor, member: Tensors) -> Tensors:
        leaves = {key: member[key] for key in keys}
        results, loss = {"the result": weight}, weight.abs().sin().sum()
        for order in ("first", "second") if weight.requires_grad else ():
            slopes = torch.autograd.grad(
                loss, [*leaves.values()], None, True, True, materialize_grads=True
            )
            results |= {
                f"the {order} derivative in {k}": g for k, g in zip(leaves, slopes, strict=True)
            }
            loss = sum((g.abs().sin().sum() for g in slopes), loss)
        return results

    for weight, member in zip(found or (), members, strict=False):
        for training in (False, True):
            plain = chain.derive(member, chain.context(training), 1)[0]
            require_all_close(
                with_derivatives(weight, member), with_derivatives(plain, member), what
            )


def check_traits(subject: Subject) -> None:
    start = subject.start(subject.dtypes[0])
    chain, tensors = start.chain, start.moved()
    for position, link in enumerate(chain.links):
        given, traits, title = chain.given(tensors), link.traits, repr(link.transform)
        x, own = chain.derive(given, chain.context(), position)[0], link.own(given)
        for field in {*traits.entry_fields, *traits.shared, traits.mask} - {None}:
            require(field in link.keys | link.inputs, f"{title} has no field {field!r} for traits")
        for ctx in [chain.context(training) for training in (False, True)]:
            if link.transform.has_weight(ctx):
                _require_traits(link, x, own, ctx, title)
    is_matrix = chain.layout == OUT_IN and len(chain.shape) == 2
    if is_matrix and chain.links and chain.links[-1].traits.ties:
        x, ctx = chain.derive(tensors, chain.context(), -1)[0], chain.context()
        embedding = operation_of(nn.Embedding(chain.shape[0], chain.shape[1], device="meta"))
        assert embedding is not None
        tokens = torch.arange(chain.shape[0], device=subject.weight.device).flip(0)
        found = as_product(chain, chain.links[-1:], Product(embedding, x), tensors, ctx)(tokens)
        require_close(found, chain.weight(tensors)[tokens], "the lookup of a link that states ties")


def _require_traits(link: Link, x: Any, own: Tensors, ctx: Context, title: str) -> None:
    traits, before = link.traits, Draws([t.device for t in tensors_in(x)])
    result = link.runs.step(x, own, ctx)[0]
    require(not (traits.deterministic and before.torch_drew()), f"{title} is not deterministic")
    if not traits.entrywise:
        return
    is_hit = torch.arange(x.numel(), device=x.device).reshape(x.shape) % 3 == 0
    others = own | {field: own[field] + is_hit for field in traits.entry_fields}
    if traits.mask is not None:
        others[traits.mask] = own[traits.mask] * ~is_hit
    before.rewind()
    changed = link.runs.step(x + is_hit, others, ctx)[0]
    require_close(changed[~is_hit], result[~is_hit], f"the other entries of the entrywise {title}")
    require(traits.mask is None or not changed[is_hit].any(), f"the mask of {title} gives no zeros")


def _require_stacks(start: Start, position: int, link: Link, training: bool) -> None:
    chain, count = start.chain, 3
    ctx = chain.context(training)
    what = f"a stack through {link.transform!r} with training={training}"

    def members(tensors: Tensors) -> list[Tensors]:
        return [{key: value[index] for key, value in tensors.items()} for index in range(count)]

    def step(x: object, tensors: Tensors, ctx: Context) -> Tensors:
        weight, state = link.transform.step(x, link.own(tensors), ctx)
        return {"the result": weight} | state

    def input_of(tensors: Tensors) -> Tensor:
        return chain.derive(tensors, chain.context(), position)[0]

    def looped(tensors: Tensors) -> Tensors:
        return stack([step(input_of(member), member, ctx) for member in members(tensors)])

    def stacked(tensors: Tensors) -> Tensors:
        x = torch.stack(list(map(input_of, members(tensors)))) if position else chain.input(tensors)
        return step(x, tensors, dataclasses.replace(ctx, name=f"not {ctx.name}"))

    variants = start.variants(count)
    points = [stack(variants), stack(variants[::-1])]
    expected = looped(points[0])
    require_all_close(stacked(points[0]), expected, what)
    if not training or len(expected) > 1:
        result = "the result"
        _require_same(
            lambda t: stacked(t)[result], lambda t: looped(t)[result], points, start, what
        )


@dataclass(frozen=True)
class LinearPaths:
    """A linear layer's output by both ways, from the chain's tensors and `arguments`."""

    fast: Function
    plain: Function
    arguments: Tensors


def linear_paths(
    start: Start, batch: tuple[int, ...] = (2, 3), bias: bool = True
) -> LinearPaths | None:
    """Return None unless the chain ends in a link that acts, on a matrix that is no embedding."""
    chain = start.chain
    if not chain.links or len(chain.shape) != 2 or chain.layout.lookup:
        return None
    link, ctx = chain.links[-1], chain.context()
    if chain.layout.batch_dims or link.transform.on_input is None:
        return None

    def fast(tensors: Tensors) -> Tensor:
        x, _ = chain.derive(tensors, ctx, -1)
        product = as_product(chain, [link], Product(Operation(chain.layout), x), tensors, ctx)
        return product(tensors[_INPUT], tensors.get(_BIAS))

    def plain(tensors: Tensors) -> Tensor:
        weight, _ = chain.derive(tensors, ctx)
        matrix = weight.mT if chain.layout.out_dim else weight
        return torch.nn.functional.linear(tensors[_INPUT], matrix, tensors.get(_BIAS))

    shapes = {_INPUT: (*batch, chain.shape[chain.layout.in_dim])}
    if bias:
        shapes[_BIAS] = (chain.shape[chain.layout.out_dim],)
    device = start.subject.weight.device
    arguments = {k: torch.randn(v, dtype=start.dtype, device=device) for k, v in shapes.items()}
    return LinearPaths(fast, plain, arguments)


def check_linear(subject: Subject) -> None:
    what = "on_input() against forward()"
    for dtype in subject.dtypes:
        start = subject.start(dtype)
        for batch, bias in (((), True), ((4,), False), ((2, 3), True)):
            if paths := linear_paths(start, batch, bias):
                point = start.moved() | paths.arguments
                found = paths.fast(point)
                require(found.dtype == dtype, f"on_input() gives {found.dtype} for {dtype}")
                require_close(found, paths.plain(point), f"{what} in {dtype}")
    for dtype in subject.precise_dtypes:
        start = subject.start(dtype)
        if paths := linear_paths(start):
            arguments = paths.arguments
            points = [start.moved() | {k: v * n for k, v in arguments.items()} for n in (1, 2)]
            _require_same(paths.fast, paths.plain, points, start, what)


def _require_same(
    fast: Function, plain: Function, points: list[Tensors], start: Start, what: str
) -> None:
    """Fail unless the fast way has the plain one's derivatives, and batches."""
    arguments = [key for key in points[0] if key not in start.tensors]
    plane = Plane(points[0], start.keys() + arguments, plain(points[0]))
    plane.require_derivatives(fast, plane.by_autograd(plain), f"the plain path ({what})", 1e-8)
    both = with_gradients(fast, plane)
    require_vmap_is_loop(both, points, list(points[0]), f"vmap of {what}")
    if arguments:
        require_vmap_is_loop(both, points, [_INPUT], f"per-sample gradients of {what}")
