"""Deriving many small weights of one shape and one chain as a single stacked operation.

Left to autograd, a stack would tie its members' gradients together: an unused one would get zeros
in place of None, and the backward of one would free the graph of all. So the stack keeps a graph of
its own, behind one node that does neither.
"""

import copy
import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, cast

import torch
from torch import Tensor

from .._base.autocast import without_autocast
from .._base.protocol import Context, Tensors, Transform
from .._base.torch_private import versions
from .chain import Chain

# Beyond these, copying into the stack costs more than the saved operator calls.
_MOST_ENTRIES = 128 * 128
_FEWEST_MEMBERS = 8
_MOST_STACKED = 256 * 1024
_PLAIN = frozenset({Tensor, torch.nn.Parameter})
_TRAITS = attrgetter("dtype", "device", "requires_grad", "layout", "shape", "__class__")


@dataclass
class Stack:
    """Chains that differ only in their names.

    Attributes:
        chain: The first of them, whose keys name the stacked tensors.
        names: The tensors that they derive.
        keys: For each key of `chain`, the matching key of every member.
    """

    chain: Chain
    names: list[str]
    keys: dict[str, list[str]]

    def derive(self, tensors: Tensors, ctx: Context) -> tuple[Tensors, Tensors] | None:
        """Return the weights by name and the next state by key, or None if the originals are
        unlike.
        """
        members = {key: [tensors[each] for each in keys] for key, keys in self.keys.items()}
        if any(len(set(map(_TRAITS, group))) > 1 for group in members.values()):
            return None
        job = _Job(self.chain, ctx, members)
        flat = [tensor for key in job.trained for tensor in members[key]]
        weights = _Stacked.apply(job, *flat) if flat else _apart(job.derive({}))  # type: ignore[no-untyped-call]
        updates = {
            key: value  # Copies, since originals should not share storage.
            for first, values in job.state.items()
            for key, value in zip(self.keys[first], _copies(values), strict=True)
        }
        return dict(zip(self.names, weights, strict=True)), updates


@dataclass
class Group(Stack):
    """Chains of one link with `forward_many`. Their shapes may differ."""

    def derive(self, tensors: Tensors, ctx: Context) -> tuple[Tensors, Tensors] | None:
        link: Any = self.chain.links[0]
        columns = {key: list(map(tensors.__getitem__, keys)) for key, keys in self.keys.items()}
        if not all(_PLAIN.issuperset(map(type, column)) for column in columns.values()):
            return None
        rows = zip(*[columns[key] for key in link.keys.values()], strict=True)
        owns = [dict(zip(link.keys, row, strict=True)) for row in rows] or [{}] * len(self.names)
        xs = columns[self.chain.name]
        weights = without_autocast(xs[0].device.type, lambda: link.transform.forward_many(xs, owns))
        return None if weights is None else (dict(zip(self.names, weights, strict=True)), {})


class _Job:
    """One derivation of a stack, from fixed tensors and those under the keys `trained`."""

    def __init__(self, chain: Chain, ctx: Context, members: dict[str, list[Tensor]]) -> None:
        self.chain, self.ctx, needs = chain, ctx, torch.is_grad_enabled()
        self.trained = [key for key, group in members.items() if needs and group[0].requires_grad]
        self.fixed = {k: torch.stack(v) for k, v in members.items() if k not in self.trained}
        self.state: Tensors = {}

    def stacked(self, flat: Sequence[Tensor]) -> Tensors:
        count = self.chain.result_shape[0]
        return {
            k: torch.stack([*flat[i * count : (i + 1) * count]]) for i, k in enumerate(self.trained)
        }

    def derive(self, trained: Tensors) -> Tensor:
        weights, self.state = self.chain.build(self.fixed | trained, self.ctx)
        return weights


def _copies(stack: Tensor) -> Any:
    return cast(Any, torch.unbind_copy)(stack.detach())


def _apart(weights: Tensor) -> tuple[Tensor, ...]:
    return weights.detach().unbind()


class _Stacked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, job: _Job, *flat: Tensor) -> tuple[Tensor, ...]:
        leaves = {key: stack.requires_grad_() for key, stack in job.stacked(flat).items()}
        with torch.enable_grad():
            weights = job.derive(leaves)
        ctx.job, ctx.leaves, ctx.weights = job, leaves, weights
        ctx.flat, ctx.versions = flat, versions(flat)
        ctx.set_materialize_grads(False)
        return _apart(weights)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        leaves, weights, is_nested = ctx.leaves, ctx.weights, torch.is_grad_enabled()
        if is_nested:  # This backward will itself be differentiated.
            if versions(ctx.flat) != ctx.versions:
                raise RuntimeError(
                    f"The originals of {ctx.job.chain.name!r} and its like are needed for the "
                    "gradient, but have been modified by an inplace operation since the forward."
                )
            leaves = ctx.job.stacked(ctx.flat)
            weights = ctx.job.derive(leaves)
        pull = torch.stack([torch.zeros_like(weights[0]) if g is None else g for g in gradients])
        found = torch.autograd.grad(
            weights, list(leaves.values()), pull, True, is_nested, allow_unused=True
        )
        members = [[None] * len(gradients) if each is None else each.unbind() for each in found]
        pairs = (pair for group in members for pair in zip(gradients, group, strict=True))
        return None, *[None if given is None else gradient for given, gradient in pairs]


def find_stacks(chains: Iterable[Chain]) -> list[Stack]:
    """Group the chains that are worth deriving together."""
    groups: dict[Any, list[Chain]] = {}
    for each in chains:
        links, size = [link.transform for link in each.links], math.prod(each.shape)
        if not links or each.shared or each.upstream or each.sources:
            continue
        if has_forward_many(each) and size <= 4 * _MOST_ENTRIES:
            groups.setdefault((Group, _settings(links[0])), []).append(each)
        elif len(each.shape) == 2 and each.layout.known and size <= _MOST_ENTRIES:
            key = Stack, each.shape, each.layout, *map(_settings, links)
            if all(link.stackable for link in links):
                groups.setdefault(key, []).append(each)
    stacks = []
    for (kind, *_), group in groups.items():
        entries = sum(math.prod(each.shape) for each in group)
        size = max(_MOST_STACKED * len(group) // max(entries, 1), 1)
        parts = (group[start : start + size] for start in range(0, len(group), size))
        stacks += [_stack(kind, part) for part in parts if len(part) >= _FEWEST_MEMBERS]
    return stacks


def has_forward_many(chain: Chain) -> bool:
    """Return whether a chain is one link with that method, and with one input and no state."""
    if len(chain.links) != 1 or chain.several or chain.links[0].is_stateful:
        return False
    return chain.links[0].runs.forward_many is not None


def _settings(transform: Transform) -> Hashable:
    settings = (type(transform), *vars(transform).items())
    try:
        hash(settings)
    except TypeError:
        return id(transform)
    return settings


def _stack(kind: type[Stack], chains: list[Chain]) -> Stack:
    first = copy.copy(chains[0])
    first.result_shape = (len(chains), *first.shape)
    columns = zip(*(chain.fields for chain in chains), strict=True)
    return kind(first, [chain.name for chain in chains], {keys[0]: list(keys) for keys in columns})
