"""Choosing a module's parameters by name and by layer class."""

from torch import nn

from .._base.errors import listing, suggest
from .._base.globs import Patterns, as_patterns, matches
from .._base.torch_private import PARAMETERS
from .survey import Survey


def select(
    module: nn.Module,
    patterns: Patterns = "*",
    *,
    types: type | tuple[type, ...] = nn.Module,
    exclude: Patterns = (),
) -> list[str]:
    """Return the names of the parameters that match, in the module's order.

    A tied parameter appears once, under its first name that matches, and not at all if any of its
    names is excluded.

    Args:
        module: The module to search.
        patterns: One glob or several. `*` also matches dots.
        types: Keep only parameters held directly by a module of one of these classes.
        exclude: Globs to leave out.

    Raises:
        ValueError: When one of the patterns matches nothing, or `exclude` has a name without
            wildcards that is not a tensor's.

    Examples:
        >>> model = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 2))
        >>> fr.select(model, "*.weight", types=nn.Linear)
        ['0.weight', '2.weight']
    """
    survey = Survey(module)
    wanted, unwanted = as_patterns(patterns, "patterns"), as_patterns(exclude, "exclude")
    classes = tuple(types) if isinstance(types, list) else types
    candidates = [
        [
            name
            for name, (index, kind, _) in slot.sites.items()
            if kind == PARAMETERS and isinstance(survey.modules[index], classes)
        ]
        for slot in survey.slots.values()
    ]
    names = [name for group in candidates for name in group]
    for pattern in wanted:
        if not any(matches(name, [pattern]) for name in names):
            among = "" if types is nn.Module else f" in a module of types={types}"
            known = f" It has {listing(names)}." if names else ""
            raise ValueError(
                f"{pattern!r} matches no parameter of {survey.title}{among}."
                + (suggest(pattern, names) or known)
            )
    _refuse_misspelt(survey, unwanted)
    selected = []
    for slot, group in zip(survey.slots.values(), candidates, strict=True):
        if not any(matches(name, unwanted) for name in slot.sites):
            selected += [name for name in group if matches(name, wanted)][:1]
    if not selected:
        raise ValueError(f"patterns={wanted} with exclude={unwanted} matches no parameter.")
    return selected


def _refuse_misspelt(survey: Survey, excluded: tuple[str, ...]) -> None:
    """Refuse a name that does not exist, and a glob that stops at a submodule."""
    for pattern in excluded:
        if any(matches(name, [pattern]) for name in survey.aliases):
            continue
        problem = f"exclude={pattern!r} matches no tensor of {survey.title}."
        if any(matches(name, [f"{pattern}.*"]) for name in survey.aliases):
            raise ValueError(f"{problem} For all that a submodule holds, write '{pattern}.*'.")
        if not any(character in pattern for character in "*?["):
            raise ValueError(problem + suggest(pattern, survey.aliases))
