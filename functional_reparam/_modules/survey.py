"""The tensors of a module tree: their names, their ties and where they sit."""

from collections.abc import Callable, Container, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.jit import ScriptModule

from .._base.errors import describe, name_module, suggest
from .._base.torch_private import BUFFERS, CHILDREN, PARAMETERS

ATTRIBUTES = ""
_Fact = TypeVar("_Fact")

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


class Memoized:
    """Caches what functions find out about it. `plan_cache` says what that may depend on."""

    facts: dict[Any, Any]

    def cached(self, find: Callable[..., _Fact], *args: Hashable) -> _Fact:
        """Return `find(self, *args)`, which must hold no module, class or tensor."""
        if is_compiling():
            return find(self, *args)
        found: Any = self.facts.get((find, args))
        if found is None:
            found = self.facts.setdefault((find, args), find(self, *args))
        return found  # type: ignore[no-any-return]


class Survey(Memoized):
    """One walk over a module tree.

    Args:
        module: The root.
        apart: Names that count as tensors of their own, even if they are tied.

    Attributes:
        modules: Each module once, parents first.
        paths: Each module's first path, ending in a dot unless it is the root.
        slots: The tensors by first name.
        aliases: The same tensors by every name.
        dotted: The names of those whose own name in their module has a dot.
    """

    def __init__(self, module: nn.Module, apart: Container[str] = ()) -> None:
        if not isinstance(module, nn.Module):
            raise TypeError(f"module must be an nn.Module, not {describe(module)}.")
        self.modules: list[nn.Module] = []
        self.paths: list[str] = []
        self.slots: dict[str, Slot] = {}
        self.aliases: dict[str, Slot] = {}
        self.index_of: dict[int, int] = {}
        self.dotted: list[str] = []
        self.has_adopted, self.facts = False, {}
        self.by_path: dict[str, int] = {}
        self.by_id: dict[int, Slot] = {}
        self.known_tensors: list[Tensor] | None = None
        self._apart = apart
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
                f"{name_module(path)} is scripted or traced by torch.jit and keeps its weights in "
                "C++. Use the original."
            )
        self.by_path[path] = index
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
        if name in self._apart:
            slot = self.slots[name] = Slot(name, tensor, site[1], {})
            self.has_adopted = True
        elif slot is None:
            slot = self.slots[name] = self.by_id[id(tensor)] = Slot(name, tensor, site[1], {})
        slot.sites[name] = site
        if "." in site[2]:
            self.dotted.append(name)
        self.aliases[name] = slot
        return slot

    def tensors(self) -> list[Tensor]:
        """Return the tensor of each slot."""
        return self.known_tensors or [slot.tensor for slot in self.slots.values()]

    def owner(self, name: str) -> tuple[int | None, str]:
        """Return the index of the module that a dotted name points into, and its last part."""
        for dotted in self.dotted:
            index, _, attribute = self.aliases[dotted].sites[dotted]
            if name == dotted or name.startswith(f"{dotted}_"):
                return index, attribute + name[len(dotted) :]
        path, dot, attribute = name.rpartition(".")
        return self.by_path.get(path + dot), attribute

    def has(self, name: str) -> bool:
        """Return whether a name is that of a parameter, a buffer or a plain tensor attribute."""
        if name in self.aliases:
            return True
        index, attribute = self.owner(name)
        return index is not None and isinstance(self.modules[index].__dict__.get(attribute), Tensor)

    def adopt(self, name: str, source: str) -> Slot:
        """Find a tensor, and make a plain tensor attribute one of the module's tensors."""
        if isinstance(name, str) and name not in self.aliases and self.has(name):
            index, attribute = self.owner(name)
            assert index is not None
            self.has_adopted = True
            tensor = self.modules[index].__dict__[attribute]
            return self._add(name, tensor, (index, ATTRIBUTES, attribute))
        return self.find(name, source)

    def find(self, name: str, source: str, others: Sequence[str] = ()) -> Slot:
        """Return the tensor with this name or alias.

        `source` is the argument to blame in an error.
        """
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
        if f"{name}." in self.by_path:
            inside = [alias for alias in self.aliases if alias.startswith(f"{name}.")]
            example = f", such as {inside[0]!r}" if inside else ""
            raise ValueError(f"{problem} It is a submodule; name one of its tensors{example}.")
        raise ValueError(problem + suggest(name, [*self.aliases, *others]))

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


def tensor_dict(module: nn.Module, kind: str) -> dict[str, Any]:
    """Return the dict in which a module keeps its tensors of one kind."""
    return module.__dict__[kind] if kind else module.__dict__
