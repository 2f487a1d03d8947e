"""From a weight back to the tensors that derive to it."""

from collections.abc import Container, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._base.autocast import without_autocast
from .._base.errors import describe, require_generator
from .._base.protocol import Context, Tensors
from .._base.tensors import decoded, differs, is_encoded, is_same
from .._base.torch_private import any_in_batch, has_values, versions
from .chain import Chain, Link, to_device_of
from .keys import key_of
from .members import invert_around


def invert(
    chain: Chain,
    weight: Tensor,
    current: Mapping[str, Tensor] | None = None,
    fresh_from: int = 0,
    generator: torch.Generator | None = None,
    pinned: Container[str] = (),
    derived: Tensors | None = None,
) -> tuple[Chain, Tensors, Tensor]:
    """Run a chain's right inverses last to first, then its forwards once.

    Args:
        chain: The chain.
        weight: The weight to reach.
        current: The originals so far, with all that the links before `fresh_from` own.
        fresh_from: The links from this position on start anew, with `Transform.init`.
        generator: For links that draw their first values.
        pinned: The shared keys that others rely on, around whose values the links invert.
        derived: The sources that are derived already, from `current`. It gains those that it lacks.

    Returns:
        The chain as it is now known to be stored, its tensors by key, and what they derive to.
        The tensors may share memory with the arguments.
    """
    require_generator(generator)
    known = {} if derived is None else derived
    with torch.no_grad():
        plain = decoded(weight.detach())
        arguments = chain, plain, current or {}, fresh_from, generator, pinned, known
        found = without_autocast(weight.device.type, lambda: _invert_with_upstream(*arguments))
    if is_encoded(weight) and is_same(found[1].get(chain.name, plain.new_empty(0)), plain):
        found[1][chain.name] = weight.detach()  # A quantized base stays quantized.
    return found


def _invert_with_upstream(
    chain: Chain,
    weight: Tensor,
    current: Mapping[str, Tensor],
    fresh_from: int,
    generator: torch.Generator | None,
    pinned: Container[str],
    derived: Tensors,
) -> tuple[Chain, Tensors, Tensor]:
    """Invert the links, then the chains on what they own, then the links around any projection."""
    upstream, known = chain.upstream, {}
    for key in chain.reads:
        if key in chain.sources and key in upstream:  # Its own chain has been inverted before.
            known[key] = upstream[key].eval_weight(current, derived)
        elif all(each in current for each in (upstream[key].needs() if key in upstream else [key])):
            known[key] = upstream[key].weight(current) if key in upstream else current[key]
    held = {
        key: value
        for key, value in known.items()
        if key not in chain.declared or (key in chain.shared and key in pinned)
    }
    chain, values, result = _invert(chain, weight, known, held, fresh_from, generator)
    stored, nested = dict(values), {}
    for key in [key for key in values if key in upstream]:
        inner, reached = upstream[key], stored.pop(key)
        if key in known and is_same(values[key], known[key]):
            stored |= {name: current[name] for name in inner.fields}
        else:
            start = len(inner.links) if key in known else 0
            inner, found, reached = invert(inner, values[key], current, start, generator, pinned)
            stored |= found
        nested[key] = inner
        if not is_same(reached, values[key]):
            held[key] = reached
    if any(not is_same(held[key], values[key]) for key in held.keys() & nested.keys()):
        held |= {key: values[key] for key in nested if key not in held}
        _, values, result = _invert(
            chain, weight, known | values, held, len(chain.links), generator
        )
        stored |= {key: value for key, value in values.items() if key not in nested}
    chain.connect(upstream | nested)
    return chain, {key: stored[key] for key in chain.fields}, result


def _invert(
    chain: Chain,
    weight: Tensor,
    known: Tensors,
    held: Tensors,
    fresh_from: int,
    generator: torch.Generator | None,
) -> tuple[Chain, Tensors, Tensor]:
    ctx, held = chain.context(generator=generator), dict(held)
    tensors: Tensors = {}
    targets: list[Any] = []
    x: Any = weight
    for position, link in reversed(list(enumerate(chain.links))):
        if link.traits.sources:
            x = chain.input(held)
        else:
            own = None if position >= fresh_from else _owned(link, known)
            x, own = _invert_link(chain, link, x, own, held, ctx)
            if position and (isinstance(x, tuple) or x.shape != weight.shape):
                raise ValueError(chain.only_first(link.transform))
            tensors |= {key_of(chain.name, link.transform, field): own[field] for field in own}
            held |= {key: tensors[key] for key in chain.shared if key in tensors}
        targets.insert(0, x)

    # What a parametrize-style module stores is known only now.
    inputs = chain.inputs
    if not fresh_from and chain.links:
        names = [f"original{index}" for index in range(len(x) if isinstance(x, tuple) else 0)]
        inputs = [key_of(chain.name, chain.links[0].transform, name) for name in names]
    chain = chain.with_links([link.transform for link in chain.links], {*tensors, *inputs})
    tensors = _checked(chain, x, tensors)

    # The forwards get a copy, because `x` may be the module's own weight.
    copies = [part.to(weight.device, copy=True) for part in (x if isinstance(x, tuple) else (x,))]
    x, unwritten = tuple(copies) if isinstance(x, tuple) else copies[0], versions(copies)
    states = [key for key, field in chain.declared.items() if field.role == "state"]
    for link, target in zip(chain.links, targets, strict=True):
        state = [field for field, key in link.keys.items() if key in states]
        if state and link is not chain.links[0] and (not has_values(x) or differs(x, target)):
            # An earlier link projected the weight, so this state was fitted to another input.
            same, fitted = _invert_link(chain, link, x, link.own(tensors), {}, ctx)
            if same is x:  # Otherwise the state belongs to a moved input, and not to `x`.
                tensors |= {link.keys[field]: fitted[field] for field in state}
        x, _ = chain.run(link, x, to_device_of(weight, _owned(link, held | tensors)), ctx)
        if versions(copies) != unwritten:
            raise ValueError(
                f"{chain.title(link.transform)} changes its input in place, which would change the "
                "originals. Use an operation that returns a new tensor."
            )
        chain.require_dtype(link.transform, x, weight.dtype)
        if has_values(x) and any_in_batch(~x.isfinite()) and not any_in_batch(~weight.isfinite()):
            raise ValueError(
                f"{chain.title(link.transform)} gives NaN or infinity for this weight. Start from "
                "a weight inside the transform's domain."
            )
    return chain, tensors, x


def _owned(link: Link, tensors: Tensors) -> Tensors:
    """Return what a link owns, and as much of what it borrows as exists so far."""
    return {field: tensors[key] for field, key in link.keys.items() if key in tensors}


def _invert_link(
    chain: Chain, link: Link, weight: Tensor, own: Tensors | None, held: Tensors, ctx: Context
) -> tuple[Any, Tensors]:
    """Return one link's `(x, own)`, in which the `held` keys have kept their values."""
    fields = link.keys | link.inputs
    kept = {
        field: held[key] for field, key in fields.items() if key in held and key in chain.declared
    }
    x, own = _inverse_of(
        chain, link, weight, own and to_device_of(weight, own), to_device_of(weight, kept), ctx
    )
    if kept.keys() & link.inputs.keys():
        x = tuple(kept.get(field, part) for field, part in zip(link.inputs, x, strict=False))
    dropped = link.inputs.keys() | {f for f, key in link.keys.items() if key not in chain.declared}
    return x, {field: value for field, value in (own | kept).items() if field not in dropped}


def _inverse_of(
    chain: Chain, link: Link, weight: Tensor, own: Tensors | None, held: Tensors, ctx: Context
) -> tuple[Any, Tensors]:
    transform = link.transform
    try:
        result = invert_around(link.runs, weight, own, held, ctx)
    except Exception as error:
        chain.blame(error, transform)
        raise
    inverse = f"The right inverse of {chain.title(transform)}"
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
        raise TypeError(f"{inverse} must return (input, dict of owned tensors).")
    x, own = result
    if isinstance(x, Tensor):
        if x.dtype != weight.dtype:
            raise ValueError(
                f"{inverse} gave dtype {x.dtype}, but a one-to-one inverse must keep the weight's "
                f"dtype {weight.dtype}."
            )
        return x, own
    if not (isinstance(x, Sequence) and x and all(isinstance(part, Tensor) for part in x)):
        raise TypeError(
            f"{inverse} must give a tensor or a sequence of tensors, not {describe(x)}."
        )
    return tuple(x), own


def _checked(chain: Chain, x: Any, owned: Tensors) -> Tensors:
    """Return all of a chain's tensors in the order of its fields, if they are what it declares."""
    inputs = x if isinstance(x, tuple) else (x,)
    if isinstance(x, tuple) != chain.several or len(inputs) != len(chain.inputs):
        gave = f"a sequence of {len(x)}" if isinstance(x, tuple) else "a single tensor"
        takes = f"a sequence of {len(chain.inputs)}" if chain.several else "a single tensor"
        raise ValueError(
            f"The right inverse of {chain.title(chain.links[0].transform)} gave {gave}, but the "
            f"link takes {takes}."
        )
    tensors = owned if chain.sources else dict(zip(chain.inputs, inputs, strict=True)) | owned
    if tensors.keys() != chain.declared.keys():
        raise ValueError(
            f"{chain} on {chain.name!r} declares the keys {list(chain.declared)} in fields(), but "
            f"init or right_inverse gave {list(tensors)}."
        )
    for key, field in chain.declared.items():
        tensor = tensors[key]
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{chain} gave {describe(tensor)} for {key!r}, not a tensor.")
        if field.shape is not None and tensor.shape != tuple(field.shape):
            raise ValueError(
                f"{chain} gave shape {tuple(tensor.shape)} for {key!r}, but declares "
                f"{tuple(field.shape)}."
            )
    return {key: tensors[key] for key in chain.declared}
