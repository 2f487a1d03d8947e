"""Giving new links their first values, for `init` and `add_transforms`."""

from collections.abc import Iterable

import torch
from torch import Tensor

from .._base.errors import listing
from .._base.protocol import Tensors
from .._weights.chain import Chain
from .._weights.inverse import invert
from .._weights.plan import Plan


def in_starting_order(plan: Plan) -> list[Chain]:
    """Return the module's chains in its own order, but each after those that make what it starts
    from.
    """
    makers = {
        key: c for c in list(plan.ordered.values())[::-1] for key in c.declared if key != c.name
    }
    done: dict[str, Chain] = {}
    for name in plan.survey.slots:
        if name in plan.chains:
            _visit(plan.chains[name], plan, makers, done, [])
    return list(done.values())


def _visit(
    chain: Chain, plan: Plan, makers: dict[str, Chain], done: dict[str, Chain], path: list[str]
) -> None:
    if chain.name in path:
        raise ValueError(
            f"{listing(path)} each start from a tensor that the next one owns, so none can be "
            "initialised first. Let the transforms of one of them own both."
        )
    if chain.name not in done:
        for key in _sources(chain):
            while key in makers:
                key = makers[key].name
            if key in plan.chains:
                _visit(plan.chains[key], plan, makers, done, [*path, chain.name])
        done[chain.name] = chain


def _sources(chain: Chain) -> list[str]:
    nested = [each for key, each in chain.upstream.items() if key not in chain.sources]
    return [*chain.sources, *(key for each in nested for key in _sources(each))]


def start(
    plan: Plan,
    chain: Chain,
    weight: Tensor,
    tensors: Tensors,
    fresh_from: int,
    generator: torch.Generator | None,
    derived: Tensors | None = None,
) -> tuple[Chain, Tensors]:
    """Invert a chain around the shared tensors that exist already."""
    try:
        chain, stored, _ = invert(
            chain, weight, tensors, fresh_from, generator, plan.holders, derived
        )
    except Exception as error:
        for key in chain.shared:
            if (first := plan.holders[key][0]).name != chain.name:
                error.add_note(
                    f"{chain.name!r} shares {key!r} with {first.name!r}, its first owner."
                )
        raise
    return chain, stored


def refuse_unclaimed_stacks(plan: Plan, chains: Iterable[Chain]) -> None:
    """Raise where a link would treat what looks like a stack of matrices as one matrix."""
    found = []
    for chain in chains:
        layout = chain.layout
        if len(chain.shape) < 3 or chain.shape[0] == 1 or layout.batch_dims:
            continue
        is_unclaimed = not layout.known or min(layout.out_dim, layout.in_dim) > 0
        if is_unclaimed and any(link.traits.uses_layout for link in chain.links):
            found.append(chain)
    if not found:
        return
    count = len(found[0].shape) - 2
    # transformers' fused experts say which way round they are.
    is_transposed = getattr(plan.survey.modules[plan.owners[found[0].name]], "is_transposed", False)
    out_dim, in_dim = (count + 1, count) if is_transposed is True else (count, count + 1)
    raise ValueError(
        f"No layout says what the leading dimension of {listing(c.name for c in found)} is, and "
        f"{found[0]} would treat the shape {found[0].shape} as one weight. For a stack of "
        f"matrices, such as experts, pass layout=fr.Layout({out_dim}, {in_dim}, "
        f"batch_dims={count}). For a kernel, pass layout=fr.Layout(0, 1)."
    )
