"""Shell-style patterns over tensor names."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import TypeAlias

from .errors import describe

Patterns: TypeAlias = str | Iterable[str]


def as_patterns(patterns: Patterns, argument: str) -> tuple[str, ...]:
    """Return one glob or several, as a tuple."""
    several = isinstance(patterns, Iterable) and not isinstance(patterns, str)
    globs = tuple(patterns) if several else (patterns,)
    for glob in globs:
        if not isinstance(glob, str):
            raise TypeError(f"{argument} takes one glob or several, not {describe(glob)}.")
    return globs  # type: ignore[return-value]


def matches(name: str, patterns: Iterable[str]) -> bool:
    """Return whether a name equals or fits one of the globs."""
    return any(name == pattern or fnmatchcase(name, pattern) for pattern in patterns)
