"""Finding a module's tensors among a checkpoint's keys, whatever wraps them."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..._base.errors import listing, suggest
from ..._base.torch_private import CHILDREN, is_compile_wrapper
from ..._modules.survey import Survey

# Stands for the tensor's attribute in a key's form, so that the forms of tied aliases agree.
SELF = "@"
LISTS = "parametrizations"
_WRAPPERS = ("module", "_orig_mod")
_SUFFIX = re.compile(r"_(orig|mask|g|v|u)$")


class Found(NamedTuple):
    """A key of the checkpoint, the tensor name that it helps to store, and how."""

    key: str
    alias: str
    form: str  # Such as "@", "@_v_orig" or "parametrizations.@.original0".


def flat_tensors(checkpoint: Mapping[Any, Any], prefix: str | None) -> dict[str, Any]:
    """Return the tensors by dotted key.

    A trainer's `"state_dict"` stands for all, if it has `prefix`.
    """
    if isinstance(checkpoint.get("state_dict"), Mapping):
        inner = flat_tensors(checkpoint["state_dict"], prefix)
        if not prefix or any(key.startswith(prefix.rstrip(".") + ".") for key in inner):
            return inner
    return _nested(checkpoint, "")


def listed_modules(checkpoint: Mapping[Any, Any]) -> set[str]:
    """Return the paths of the saved modules, which a `state_dict()` keeps beside its tensors."""
    inner = [listed_modules(value) for value in checkpoint.values() if isinstance(value, Mapping)]
    return set(getattr(checkpoint, "_metadata", None) or ()).union(*inner)


def _nested(checkpoint: Mapping[Any, Any], path: str) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in checkpoint.items():
        if not isinstance(key, str):
            continue
        # Extra state is kept, to be refused: dropping it could change what the module computes.
        if isinstance(value, Tensor) or key.rpartition(".")[2] == "_extra_state":
            flat[path + key] = value
        elif isinstance(value, Mapping):
            flat |= _nested(value, f"{path}{key}.")
    return flat


def locate(survey: Survey, key: str, prefix: str = "") -> Found | None:
    """Return what a key stores, if it stores one of the module's tensors."""
    parts = key.removeprefix(prefix).split(".")
    return next(
        (Found(key, *place) for place in _places(survey, survey.modules[0], "", parts)), None
    )


def _places(
    survey: Survey, module: nn.Module, path: str, parts: list[str]
) -> Iterator[tuple[str, str]]:
    first, *rest = parts
    children = vars(module)[CHILDREN]
    if rest and children.get(first) is not None:
        yield from _places(survey, children[first], f"{path}{first}.", rest)
    if not rest or (first == LISTS and len(rest) > 1):
        stored = attribute = rest[0] if rest else first
        while path + attribute not in survey.aliases and _SUFFIX.search(attribute):
            attribute = _SUFFIX.sub("", attribute)
        if path + attribute in survey.aliases:
            form = SELF + stored.removeprefix(attribute)
            yield path + attribute, ".".join([LISTS, form, *rest[1:]]) if rest else form
    if rest and first in _WRAPPERS:
        yield from _places(survey, module, path, rest)
    if is_compile_wrapper(module):
        for name, child in children.items():
            yield from _places(survey, child, f"{path}{name}.", parts)


def find_all(survey: Survey, keys: list[str], needed: list[str], prefix: str | None) -> list[Found]:
    """Locate the module's keys. They must cover `needed`, and leave none under their prefix."""
    if prefix is None:
        prefix = _prefix(survey, keys, needed)
    elif prefix and not prefix.endswith("."):
        prefix += "."
    located = {key: locate(survey, key, prefix) for key in keys if key.startswith(prefix)}
    found = [each for each in located.values() if each is not None]
    covered = {survey.aliases[each.alias].name for each in found}
    missing = [name for name in needed if name not in covered]
    unknown = [key for key, each in located.items() if each is None]
    if unknown:
        hint = suggest(unknown[0].removeprefix(prefix), missing)
        raise ValueError(
            f"state_dict has {listing(unknown)}, which no tensor of {survey.title} accounts for."
            + (hint or " Pass the module that it was made from, or remove those keys.")
        )
    if missing:
        under = f" under the prefix {prefix!r}" if prefix else ""
        raise ValueError(
            f"state_dict has nothing{under} for {listing(missing)} of {survey.title}. Its keys are "
            f"{listing(keys) or 'none'}. To keep the module's own values, add them to it."
        )
    return found


def _prefix(survey: Survey, keys: list[str], needed: list[str]) -> str:
    """Return the start of the keys under which most of the module is found."""
    under: dict[str, list[Found]] = {"": []}
    for key in keys:
        for prefix in ["", *(key[: dot.end()] for dot in re.finditer(r"\.", key))]:
            if LISTS not in prefix.split(".") and (found := locate(survey, key, prefix)):
                under.setdefault(prefix, []).append(found)
    wanted = set(needed)
    cover = {p: len({survey.aliases[f.alias].name for f in under[p]} & wanted) for p in under}
    most = max(cover.values())
    best = sorted((prefix for prefix in under if cover[prefix] == most), key=len)
    # "" and "module." find the same keys. Only the longer leaves out what stands beside them.
    distinct = list({frozenset(f.key for f in under[prefix]): prefix for prefix in best}.values())
    if len(distinct) > 1 and most == len(wanted):
        raise ValueError(
            f"state_dict holds {survey.title} more than once, under {listing(distinct)}. Choose "
            "one with prefix=."
        )
    return distinct[0]
