"""The tensors of a module tree: their names, their ties and where they sit."""

import difflib
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.jit import ScriptModule

from ._torch_private import BUFFERS, CHILDREN, PARAMETERS

Patterns: TypeAlias = str | Iterable[str]
ATTRIBUTES = ""

# A module's index in the survey, the dict that holds the tensor there, and its name in that dict.
Site: TypeAlias = tuple[int, str, str]


@dataclass(slots=True)
class Slot:
    """One tensor of a module, with every name that it goes by."""

    name: str
    tensor: Tensor
    kind: str  # PARAMETERS, BUFFERS or ATTRIBUTES
    sites: dict[str, Site]

    @property
    def learns(self) -> bool:
        """Whether the module trains this tensor."""
        return self.tensor.requires_grad and self.kind != BUFFERS


class Survey:
    """One walk over a module tree.

    Attributes:
        modules: Each module once, parents first.
        paths: Each module's first path, ending in a dot unless it is the root.
        slots: The tensors by first name.
        aliases: The same tensors by every name.
    """

    def __init__(self, module: nn.Module) -> None:
        if not isinstance(module, nn.Module):
            raise TypeError(f"module must be an nn.Module, not {describe(module)}.")
        self.modules: list[nn.Module] = []
        self.paths: list[str] = []
        self.slots: dict[str, Slot] = {}
        self.aliases: dict[str, Slot] = {}
        self.index_of: dict[int, int] = {}
        self.has_adopted = False
        self._by_path: dict[str, int] = {}
        self.by_id: dict[int, Slot] = {}
        self._visit(module, "", ())

    def _visit(self, module: nn.Module, path: str, ancestors: tuple[int, ...]) -> None:
        index = self.index_of.setdefault(id(module), len(self.modules))
        if index == len(self.modules):
            self.modules.append(module)
            self.paths.append(path)
        elif index in ancestors:
            return
        if isinstance(module, ScriptModule):
            raise TypeError(
                f"{call_it(path)} is scripted or traced by torch.jit and keeps its weights in C++. "
                "Use the original."
            )
        self._by_path[path] = index
        state = module.__dict__
        for kind in (PARAMETERS, BUFFERS):
            for attribute, tensor in state[kind].items():
                if tensor is not None:
                    self._add(path + attribute, tensor, (index, kind, attribute))
        for attribute, child in state[CHILDREN].items():
            if child is not None:
                self._visit(child, f"{path}{attribute}.", (*ancestors, index))

    def _add(self, name: str, tensor: Tensor, site: Site) -> Slot:
        slot = self.by_id.get(id(tensor))
        if slot is None:
            slot = self.slots[name] = self.by_id[id(tensor)] = Slot(name, tensor, site[1], {})
        slot.sites[name] = site
        self.aliases[name] = slot
        return slot

    def owner(self, name: str) -> tuple[int | None, str]:
        """The index of the module that a dotted name points into, and the name's last part."""
        path, dot, attribute = name.rpartition(".")
        return self._by_path.get(path + dot), attribute

    def adopt(self, name: str, source: str) -> Slot:
        """Like `find`, but a plain tensor attribute becomes one of the module's tensors."""
        if isinstance(name, str) and name not in self.aliases:
            index, attribute = self.owner(name)
            if index is not None:
                tensor = self.modules[index].__dict__.get(attribute)
                if isinstance(tensor, Tensor):
                    self.has_adopted = True
                    return self._add(name, tensor, (index, ATTRIBUTES, attribute))
        return self.find(name, source)

    def find(self, name: str, source: str) -> Slot:
        """The tensor with this name or alias. `source` is the argument to blame in an error."""
        if not isinstance(name, str):
            raise TypeError(f"The keys of {source} are tensor names, not {describe(name)}.")
        if name in self.aliases:
            return self.aliases[name]
        problem = f"{source} names {name!r}, which is not a tensor of {self.title}."
        if any(character in name for character in "*?["):
            raise ValueError(
                f"{problem} Keys are exact names; expand a pattern with "
                f"dict.fromkeys(fr.select(module, {name!r}), ...)."
            )
        if f"{name}." in self._by_path:
            inside = [alias for alias in self.aliases if alias.startswith(f"{name}.")]
            example = f", such as {inside[0]!r}" if inside else ""
            raise ValueError(f"{problem} It is a submodule; name one of its tensors{example}.")
        raise ValueError(problem + suggest(name, self.aliases))

    def require_initialised(self) -> None:
        """Refuse a lazy module that has not yet seen an input."""
        for slot in self.slots.values():
            if isinstance(slot.tensor, (nn.UninitializedParameter, nn.UninitializedBuffer)):
                raise ValueError(
                    f"{slot.name!r} belongs to an uninitialised lazy module and has no shape yet. "
                    "Run the module once on an example input first."
                )

    @property
    def title(self) -> str:
        """What errors call the module."""
        return type(self.modules[0]).__name__


def holder(module: nn.Module, kind: str) -> dict[str, Any]:
    """The dict in which a module keeps its tensors of one kind."""
    return module.__dict__[kind] if kind else module.__dict__


def call_it(path: str) -> str:
    """How a sentence about the module at this path begins."""
    return f"The submodule {path[:-1]!r}" if path else "The module"


def describe(value: object) -> str:
    """Name a wrong argument without printing it."""
    if isinstance(value, type):
        return f"the class {value.__name__}"
    return "None" if value is None else f"an object of type {type(value).__name__}"


def suggest(name: str, candidates: Iterable[str]) -> str:
    """A sentence with the closest spelling, or nothing."""
    close = difflib.get_close_matches(name, list(candidates), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def listing(names: Iterable[str], most: int = 4) -> str:
    """The first few names, quoted."""
    names = list(names)
    shown = ", ".join([repr(name) for name in names[:most]])
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"


def as_patterns(patterns: Patterns, argument: str) -> tuple[str, ...]:
    """One glob or several, as a tuple."""
    several = isinstance(patterns, Iterable) and not isinstance(patterns, str)
    globs = tuple(patterns) if several else (patterns,)
    for glob in globs:
        if not isinstance(glob, str):
            raise TypeError(f"{argument} takes one glob or several, not {describe(glob)}.")
    return globs  # type: ignore[return-value]


def matches(name: str, patterns: Iterable[str]) -> bool:
    """Whether a name equals or fits one of the globs."""
    return any(name == pattern or fnmatchcase(name, pattern) for pattern in patterns)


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
    """A glob may fit other models only, but not stop at a submodule, and a name must exist."""
    for pattern in excluded:
        if any(matches(name, [pattern]) for name in survey.aliases):
            continue
        problem = f"exclude={pattern!r} matches no tensor of {survey.title}."
        if any(matches(name, [f"{pattern}.*"]) for name in survey.aliases):
            raise ValueError(f"{problem} For all that a submodule holds, write '{pattern}.*'.")
        if not any(character in pattern for character in "*?["):
            raise ValueError(problem + suggest(pattern, survey.aliases))


def require_generator(generator: object) -> None:
    """Refuse a `generator=` that is neither a generator nor None."""
    if generator is not None and not isinstance(generator, torch.Generator):
        raise TypeError(
            f"generator must be a torch.Generator or None, not {describe(generator)}. For a seed, "
            "pass torch.Generator().manual_seed(seed)."
        )
