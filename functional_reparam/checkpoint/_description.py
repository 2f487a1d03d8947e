"""Transforms as JSON text, and back."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from .._base.dicts import Transforms
from .._base.errors import describe
from .._weights.plan import links_of
from ._format import VERSION, Refusal, dump, expect, parse, require_version
from ._links import LinkDecoder, LinkEncoder
from ._types import Types, by_name, require_types

# What Python and torch raise when they are handed a document of the wrong form.
_MALFORMED = (
    LookupError,
    TypeError,
    ValueError,
    AttributeError,
    ArithmeticError,
    AssertionError,
    RuntimeError,
)


def transforms_to_json(transforms: Transforms) -> str:
    """Describe transforms as JSON text, to keep beside `torch.save` or a distributed checkpoint.

    Built-in transforms and those of `torch.distributions` are described in full. Your own
    classes and functions are described by name, and `transforms_from_json` needs them as `types=`.

    Raises:
        TypeError: For a transform that a name and plain values cannot describe, such as a lambda.

    Examples:
        >>> text = fr.transforms_to_json({"weight": (fr.Mask(), fr.WeightNorm(dim=1))})
        >>> fr.transforms_from_json(text)
        {'weight': (Mask(), WeightNorm(dim=1))}
    """
    custom: dict[str, Any] = {}
    described = encode_transforms(transforms, custom)
    return dump({"version": VERSION, "types": list(custom), "transforms": described})


def transforms_from_json(text: str | bytes, *, types: Types = ()) -> dict[str, Any]:
    """Rebuild the transforms that `transforms_to_json` described. Nothing is imported.

    Args:
        text: The JSON text.
        types: Your own classes and functions, as in `load`.

    Raises:
        ValueError: When the text is damaged, is of a newer version, or needs more `types`.

    Examples:
        >>> text = fr.transforms_to_json({"bias": torch.tanh})
        >>> fr.transforms_from_json(text, types=[torch.tanh])["bias"] is torch.tanh
        True
    """
    if not isinstance(text, (str, bytes)):
        raise TypeError(f"text must be what transforms_to_json returned, not {describe(text)}.")
    custom = by_name(types)
    with reading("The description of the transforms"):
        unmarked = text.removeprefix("\ufeff") if isinstance(text, str) else text
        return decode_transforms(parse(unmarked, "is not valid JSON"), custom)


def encode_transforms(transforms: Transforms, custom: dict[str, Any]) -> Any:
    """Check and describe transforms. What they need as `types=` is added to `custom`."""
    if not isinstance(transforms, Mapping):
        raise TypeError(
            f"transforms must be a dict from tensor name to transform, not {describe(transforms)}."
        )
    _check(transforms)
    return LinkEncoder(custom).encode(dict(transforms))


def decode_transforms(document: dict[str, Any], custom: dict[str, Any]) -> dict[str, Any]:
    """Check a document's version and needs, and build its transforms."""
    require_version(document)
    require_types(document, custom)
    transforms = expect(LinkDecoder(custom).decode(document["transforms"]), dict, "transforms")
    _check(transforms)
    return transforms


def _check(transforms: Transforms) -> None:
    for name, links in transforms.items():
        if not isinstance(name, str):
            raise TypeError(f"The keys of transforms are tensor names, not {describe(name)}.")
        links_of(name, links)


@contextlib.contextmanager
def reading(subject: str) -> Iterator[None]:
    """Turn whatever a bad document causes into a ValueError that names it."""
    try:
        yield
    except Refusal as refusal:
        raise ValueError(f"{subject} {refusal}") from refusal.__cause__
    except _MALFORMED as error:
        if isinstance(error, torch.OutOfMemoryError) or "allocate memory" in str(error):
            error.add_note(f"{subject} was being read.")  # The machine is at fault.
            raise
        cause = f"{type(error).__name__}: {str(error)[:300]}"
        raise ValueError(
            f"{subject} is damaged: it does not follow the format ({cause})."
        ) from error
