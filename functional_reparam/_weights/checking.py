"""Checking originals against the keys and shapes that a plan needs."""

from collections.abc import Mapping
from operator import attrgetter
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from .._base import torch_private as private
from .._base.errors import describe, listing, suggest
from .._base.protocol import Tensors
from .._modules.survey import Survey
from .chain import Chain

Shapes = Mapping[str, tuple[int, ...] | None]

_SHAPE, _IS_META = attrgetter("shape"), attrgetter("is_meta")
_RESIZED: WeakKeyDictionary[nn.Module, set[str]] = WeakKeyDictionary()
_TENSOR_TYPES = frozenset({Tensor, nn.Parameter})


def check_originals(
    survey: Survey, chains: Mapping[str, Chain], shapes: Shapes, tensors: Tensors, strict: bool
) -> Tensors:
    """Raise unless the keys and shapes fit. Return the tensors, completed if not `strict`."""
    if not torch.compiler.is_compiling() and have_exact_shapes(shapes, tensors):
        return tensors
    meta = []
    for key, tensor in tensors.items():
        if key not in shapes:
            raise ValueError(_unknown(survey, chains, key, [k for k in shapes if k not in tensors]))
        if not isinstance(tensor, Tensor):
            raise TypeError(f"originals[{key!r}] must be a tensor, not {describe(tensor)}.")
        shape = shapes[key]
        if (
            shape is not None
            and tensor.shape != shape
            and not _is_sized_by_input(survey, chains, key)
        ):
            raise ValueError(_wrong_shape(key, tuple(shape), tuple(tensor.shape)))
        if tensor.is_meta:
            meta.append(key)
    if meta and len(meta) < len(tensors):
        raise ValueError(
            f"originals has {listing(meta)} on the meta device, with no values, beside real "
            "tensors. Load or initialise what is left over."
        )
    if len(tensors) < len(shapes):
        return tensors | _from_module(survey, [k for k in shapes if k not in tensors], strict)
    return tensors


def note_resized(survey: Survey, key: str) -> None:
    """Accept any shape for a buffer that a call has returned in a new one."""
    _RESIZED.setdefault(survey.modules[0], set()).add(key)


@private.constant_while_tracing
def _was_resized(module: nn.Module, key: str) -> bool:
    return key in _RESIZED.get(module, ())


def _is_sized_by_input(survey: Survey, chains: Mapping[str, Chain], key: str) -> bool:
    slot = survey.slots.get(key)
    if slot is None or slot.kind != private.BUFFERS or key in chains:
        return False
    return not slot.tensor.numel() or _was_resized(survey.modules[0], key)


def have_exact_shapes(shapes: Shapes, tensors: Tensors) -> bool:
    """Return True for the usual originals, complete and real. The loops run in C."""
    values = list(map(tensors.get, shapes))
    if len(tensors) != len(shapes) or not _TENSOR_TYPES.issuperset(map(type, values)):
        return False
    return not any(map(_IS_META, values)) and list(map(_SHAPE, values)) == list(shapes.values())


def _unknown(survey: Survey, chains: Mapping[str, Chain], key: object, missing: list[str]) -> str:
    if not isinstance(key, str):
        return f"The keys of originals are strings, not {describe(key)}."
    slot = survey.aliases.get(key)
    if slot is not None and slot.name != key:
        return (
            f"originals has {key!r}, which is tied to {slot.name!r}. A tied tensor has one "
            f"value, under its first name {slot.name!r}; drop the other, or untie them."
        )
    if key in chains:
        chain = chains[key]
        if chain.sources:
            return f"originals has {key!r}, but it comes from {listing(chain.sources)}. Drop it."
        return (
            f"originals has {key!r}, but {chain} stores {listing(chain.inputs)} in its place. "
            "Set a weight with fr.assign."
        )
    return (
        f"originals has {key!r}, which is neither a tensor of {survey.title} nor owned by one of "
        f"transforms.{suggest(key, missing) or ' Are these the transforms that it was made with?'}"
    )


def _from_module(survey: Survey, missing: list[str], strict: bool) -> Tensors:
    slots = survey.slots
    owned = [key for key in missing if key not in slots]
    if strict or owned:
        other_way = "" if owned else ", or strict=False to read from the module"
        raise ValueError(
            f"originals is missing {listing(missing if strict else owned)}. Pass all that "
            f"fr.init returned, as (params, buffers){other_way}."
        )
    for key in missing:
        if slots[key].tensor.is_meta:
            raise ValueError(
                f"originals is missing {key!r}, and the module's own is on the meta device, "
                "with no values. Add it to the originals."
            )
    return {key: slots[key].tensor.detach() for key in missing}


def _wrong_shape(key: str, expected: tuple[int, ...], found: tuple[int, ...]) -> str:
    stacked = len(found) > len(expected) and found[len(found) - len(expected) :] == expected
    hint = " To run a stack of originals, use torch.func.vmap." if stacked else ""
    return f"originals[{key!r}] has shape {found}, but {expected} is expected.{hint}"
