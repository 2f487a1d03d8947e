"""The wording of errors, and checks on arguments."""

import difflib
import math
from collections.abc import Iterable

import torch


def name_module(path: str) -> str:
    """Return how a sentence about the module at this path begins."""
    return f"The submodule {path[:-1]!r}" if path else "The module"


def describe(value: object) -> str:
    """Name a wrong argument without printing it."""
    if isinstance(value, type):
        return f"the class {value.__name__}"
    return "None" if value is None else f"an object of type {type(value).__name__}"


def suggest(name: str, candidates: Iterable[str]) -> str:
    """Return a sentence with the closest spelling, or nothing."""
    close = difflib.get_close_matches(name, list(candidates), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def listing(names: Iterable[str], most: int = 4) -> str:
    """Return the first few names, quoted."""
    names = list(names)
    shown = ", ".join([repr(name) for name in names[:most]])
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"


def require_generator(generator: object) -> None:
    """Refuse a `generator=` that is neither a generator nor None."""
    if generator is not None and not isinstance(generator, torch.Generator):
        raise TypeError(
            f"generator must be a torch.Generator or None, not {describe(generator)}. For a seed, "
            "pass torch.Generator().manual_seed(seed)."
        )


def require_count(owner: object, option: str, least: int = 1) -> None:
    """Refuse an option that is not a whole number of at least `least`."""
    value = getattr(owner, option)
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise ValueError(
            f"{type(owner).__name__}'s {option} must be a whole number of at least {least}, "
            f"not {value!r}."
        )


def require_choice(owner: object, option: str, choices: tuple[object, ...]) -> None:
    """Refuse an option that is none of `choices`."""
    value = getattr(owner, option)
    if not any(type(value) is type(choice) and value == choice for choice in choices):
        raise ValueError(
            f"{type(owner).__name__}'s {option} must be one of {choices}, not {value!r}."
        )


def require_number(
    owner: object, option: str, *, above: float | None = None, least: float = 0
) -> None:
    """Refuse an option that is not a finite number above `above`, or else from `least` up."""
    value = getattr(owner, option)
    is_number = isinstance(value, (int, float)) and not isinstance(value, bool)
    if not (
        is_number and value < math.inf and (value >= least if above is None else value > above)
    ):
        bound = f"of at least {least}" if above is None else f"greater than {above}"
        raise ValueError(
            f"{type(owner).__name__}'s {option} must be a finite number {bound}, not {value!r}."
        )


def require_flag(value: object, option: str) -> None:
    """Refuse an argument that is not a bool."""
    if not isinstance(value, bool):
        raise TypeError(f"{option} must be True or False, not {describe(value)}.")
