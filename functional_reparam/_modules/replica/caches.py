"""Emptying the caches that the user's module has filled from its own weights.

A module with such a cache empties it in its `train()`, since training would leave it stale.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from ..._base.objects import ATOMS, leaves_of
from ..survey import Survey
from .rebinding import NOT_ATTRIBUTES


def overriding_train(survey: Survey) -> list[int]:
    """Return the modules whose class has a `train` of its own."""
    return [i for i, m in enumerate(survey.modules) if type(m).train is not nn.Module.train]


def emptied_caches(
    survey: Survey, index: int, hollow_copy: Callable[[nn.Module], nn.Module]
) -> dict[str, Any]:
    """Return the attributes of one module from which its `train()` takes all tensors."""
    module = survey.modules[index]
    keys = survey.cached(_attributes, index)
    filled = tuple([key for key in keys if _holds_tensor(vars(module)[key])])
    constant = survey.cached(_not_caches)
    if not filled or (index, filled) in constant:
        return {}
    probe = hollow_copy(module)
    try:
        probe.train(True)
        probe.train(False)
    except Exception:  # It needs values. The module is then taken as it is.
        constant.add((index, filled))
        return {}
    emptied = {
        key: vars(probe).get(key) for key in filled if not _holds_tensor(vars(probe).get(key))
    }
    if not emptied:
        constant.add((index, filled))
    return emptied


def _attributes(survey: Survey, index: int) -> list[str]:
    state = vars(survey.modules[index])
    return [key for key in state if key not in NOT_ATTRIBUTES and type(state[key]) not in ATOMS]


def _not_caches(survey: Survey) -> set[Any]:
    return set()


def _holds_tensor(value: Any) -> bool:
    return any(type(each) is Tensor for each in leaves_of(value))
