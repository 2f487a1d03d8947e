"""What a function's code names, and caching what is found out about a class."""

import dis
import functools
from collections.abc import Callable
from types import CodeType
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

_Result = TypeVar("_Result")


@functools.lru_cache(maxsize=4096)
def global_names(code: CodeType) -> frozenset[str]:
    """Return the globals that some code reads, in its inner functions too."""
    names = {step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"}
    inner = [global_names(const) for const in code.co_consts if isinstance(const, CodeType)]
    return frozenset(names).union(*inner)


def assigns_globals(code: CodeType) -> bool:
    return any(step.opname == "STORE_GLOBAL" for step in dis.get_instructions(code))


def cached_by_class(function: Callable[..., _Result]) -> Callable[..., _Result]:
    """Cache a function of a class and more, whose results do not hold that class.

    An ordinary cache would keep the class alive, and with it any model that its methods close over.
    """
    results: WeakKeyDictionary[type, dict[Any, _Result]] = WeakKeyDictionary()

    @functools.wraps(function)
    def cached(cls: type, *args: Any) -> _Result:
        known = results.get(cls) or results.setdefault(cls, {})
        if args not in known:
            known[args] = function(cls, *args)
        return known[args]

    return cached
