"""What a forward stores in plain attributes, which go with its replica.

That loses nothing if the attribute is only a record, or a cache that the next call fills again. It
changes the next call's result if the code reads the attribute before setting it.
"""

import dis
import inspect
import warnings
from operator import is_
from typing import Any

from .._base.code import cached_by_class
from .._base.errors import listing, name_module
from .._base.torch_private import BOOKKEEPING, BUFFERS, NON_PERSISTENT
from .._modules.layers import is_stock
from .._modules.replica.bytecode import methods_named, plain_function, steps_of
from .._modules.survey import Survey

_ONLY_ADDS = ("append", "extend", "update", "clear")
_ABSENT = object()


class Attributes:
    """The attributes of a replica's modules before the call, but for torch's own layers."""

    def __init__(self, survey: Survey, twins: list[Any]) -> None:
        self.survey, self.twins = survey, twins
        self.containers = survey.cached(_containers)
        self.before = {index: vars(twins[index]).copy() for index in self.containers}

    def warn_of_lost(self, method: str | None, rebound: list[str]) -> set[str]:
        """Warn of state that is lost. Return those `rebound` buffers that must go with it."""
        cached: set[str] = set()
        for index, before in self.before.items():
            now, held = vars(self.twins[index]), self.containers[index]
            own = vars(self.survey.modules[index])
            names = [key for key in held if _has_grown(own[key], now.get(key))] if held else []
            if len(now) != len(before) or not all(map(is_, now.values(), before.values())):
                names += [k for k in now if not _is_same(before.get(k, _ABSENT), now[k])]
            if names:
                cached |= self._warn(index, sorted(set(names) - BOOKKEEPING), method, rebound)
        return cached

    def _warn(
        self, index: int, names: list[str], method: str | None, rebound: list[str]
    ) -> set[str]:
        twin, path = self.twins[index], self.survey.paths[index]
        entry = method.rpartition(".")[2] if method and not index else "forward"
        read, updated, stored = _usage(type(twin), entry)
        state = vars(twin)
        # As in dynamic RoPE, a buffer is made anew and an attribute tells the next call so. To keep
        # the one without the other would be wrong. A mere record tells nothing.
        unsaved = (state[NON_PERSISTENT] & state[BUFFERS].keys()) - updated
        steers = any(name in read or name not in stored for name in names)
        buffers = {path + name for name in unsaved if steers}.intersection(rebound)
        if buffers and not any(name in updated or type(state[name]) is bool for name in names):
            return buffers
        if lost := [name for name in names if name in read]:
            warnings.warn(
                f"{name_module(path)}, a {type(twin).__name__}, keeps {listing(lost)} in plain "
                "attributes from one call to the next, but every call of fr.reparametrize starts "
                "from the module as it is. Unless that is only a cache, which each call then "
                "fills again, use fr.as_module or make it a buffer.",
                stacklevel=6,
            )
        return set()


def _containers(survey: Survey) -> dict[int, list[str]]:
    """Return, for each module of a user's class, the names of its lists and dicts."""
    return {
        index: [k for k, v in vars(m).items() if type(v) in (list, dict) and k not in BOOKKEEPING]
        for index, m in enumerate(survey.modules)
        if not is_stock(type(m))
    }


def _is_same(old: Any, new: Any) -> bool:
    return old is new or (type(old) in (int, float, str) and type(old) is type(new) and old == new)


def _has_grown(own: Any, copy: Any) -> bool:
    return type(copy) is type(own) and len(copy) != len(own)


@cached_by_class
def _usage(cls: type, name: str, path: tuple[str, ...] = ()) -> tuple[set[str], set[str], set[str]]:
    """Return the attributes that a method may read before it sets them, those it then sets, and
    all.
    """
    read, updated, stored = set[str](), set[str](), set[str]()
    for function in filter(None, map(plain_function, methods_named(cls, name))):
        steps = steps_of(getattr(inspect.unwrap(function), "__code__", function.__code__))
        jumps: list[int] = []
        set_until: dict[str, float] = {}  # A store counts until the branch that holds it ends.
        used: set[str] = set()
        for position, step in enumerate(steps):
            attribute, later = step.argval, steps[position + 1 : position + 3]
            if step.opcode in dis.hasjrel or step.opcode in dis.hasjabs:
                jumps.append(step.argval)
            elif step.opname == "STORE_ATTR":
                set_until[attribute] = min((j for j in jumps if j > step.offset), default=1e9)
                updated, stored = updated | (used & {attribute}), stored | {attribute}
            elif step.opname.startswith("LOAD_") and isinstance(attribute, str):
                if step.opname not in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_CONST"):
                    continue  # A constant may be the name in a getattr or hasattr.
                found = set() if later and later[0].argval in _ONLY_ADDS else {attribute}
                if attribute not in (*path, name) and len(path) < 4:
                    inner = _usage(cls, attribute, (*path, name))
                    found, updated, stored = found | inner[0], updated | inner[1], stored | inner[2]
                found = {each for each in found if set_until.get(each, -1) <= step.offset}
                read |= found
                if not any(
                    "JUMP" in s.opname or s.opname in ("COMPARE_OP", "IS_OP") for s in later
                ):
                    used |= found
    return read, updated, stored
