"""The constants of the file format, and checks on what a file declares."""

import json
from typing import Any, TypeVar

import torch

_Value = TypeVar("_Value")

VERSION = 1
MAX_HEADER_BYTES = 100_000_000  # The most that the safetensors library reads.
# Lists and objects. An empty one takes 3 bytes in a file and 64 in memory, so the size is no bound.
MAX_CONTAINERS = 8_000_000
MAX_DEPTH = 64
MAX_DIMENSIONS = 64

# The safetensors dtypes that a file uses. All of them are known to safetensors 0.5.
CODES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint64: "U64",
    torch.uint32: "U32",
    torch.uint16: "U16",
    torch.uint8: "U8",
}


class Refusal(ValueError):
    """What is wrong with a file or a text, worded to follow its name."""


def dtype_name(dtype: torch.dtype) -> str:
    """Return a dtype's name in the `torch` namespace."""
    return str(dtype).removeprefix("torch.")


_DTYPES = {dtype_name(v): v for v in vars(torch).values() if isinstance(v, torch.dtype)}


def dtype_named(name: object) -> torch.dtype:
    """Undo `dtype_name`."""
    if name not in _DTYPES:
        raise Refusal(f"holds the dtype {brief(name)}, which torch {torch.__version__} lacks.")
    return _DTYPES[str(name)]


def brief(value: object) -> str:
    """Quote something from a file, which may be of any size."""
    text = repr(value) if isinstance(value, (str, int, float)) else f"a {type(value).__name__}"
    return text if len(text) <= 120 else f"{text[:120]}..."


def expect(value: object, kind: type[_Value], what: str) -> _Value:
    """Return `value` if it has exactly this JSON type."""
    if type(value) is not kind:
        raise Refusal(f"is damaged: {what} is {brief(value)}, not of type {kind.__name__}.")
    return value


def sizes(value: object, what: str) -> tuple[int, ...]:
    """Return a declared shape, stride or pair of offsets."""
    numbers = expect(value, list, what)
    if len(numbers) > MAX_DIMENSIONS:
        raise Refusal(f"is damaged: {what} has more than {MAX_DIMENSIONS} dimensions.")
    if not all(type(number) is int and 0 <= number < 2**63 for number in numbers):
        raise Refusal(f"is damaged: {what} is not a list of sizes.")
    return tuple(numbers)


def dump(value: object) -> str:
    """Return compact JSON in ASCII, with none of Python's extensions."""
    return json.dumps(value, separators=(",", ":"), allow_nan=False)


def parse(text: str | bytes, problem: str) -> dict[str, Any]:
    """Read a JSON object, or refuse with `problem`."""
    try:
        value = json.loads(text)
    except RecursionError:
        raise too_deep() from None
    except ValueError as error:
        raise Refusal(f"{problem} ({error}).") from None
    if not isinstance(value, dict):
        raise Refusal(f"{problem} (it is not an object).")
    return value


def too_deep() -> Refusal:
    """Return the error for nesting beyond the limit."""
    return Refusal(f"is nested more than {MAX_DEPTH} levels deep, which is the limit.")


def require_version(document: dict[str, Any]) -> None:
    """Refuse a document that this release cannot read."""
    version = document.get("version")
    if type(version) is not int or version < 1:
        raise Refusal("has no format version, so functional_reparam did not write it.")
    if version > VERSION:
        raise Refusal(
            f"has format version {brief(version)}, but this release reads up to version "
            f"{VERSION}. Upgrade functional_reparam."
        )
