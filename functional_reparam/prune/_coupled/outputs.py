"""Finding the tensors in what a model returns, whatever holds them."""

import gc
import sys
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn


def tensors_reached(output: object, model: list[nn.Module]) -> list[Tensor]:
    """Return each tensor that can be reached from a value, through any container or attribute.

    The model's own modules are left out. So are transformers' caches, which only go back into the
    model, and shrink with its heads.
    """
    cache = getattr(sys.modules.get("transformers.cache_utils"), "Cache", ())
    seen: dict[int, object] = {id(module): module for module in model}
    found, pending = [], [output]
    while pending:
        value = pending.pop()
        if id(value) not in seen and not isinstance(value, (type, ModuleType, cache)):
            seen[id(value)] = value
            found += [value] if isinstance(value, Tensor) else []
            pending += _held_by(value)
    return found


def _held_by(value: Any) -> list[Any]:
    if isinstance(value, Tensor):
        return list(vars(value).values())
    if isinstance(value, FunctionType):  # Not its globals.
        return [value.__closure__, value.__defaults__, value.__kwdefaults__]
    if isinstance(value, np.ndarray):
        return list(value.flat) if value.dtype == object else []
    return gc.get_referents(value)
