"""Trees of torch's own layers, in which no code of the user's can run.

Nothing in such a tree refers back to it, writes to its modules or skips a layer, so its replica can
be thinner and its weights can be stacked.
"""

import functools
from itertools import chain
from operator import itemgetter

from .._base.torch_private import (
    BACKWARD_HOOKS,
    COMPILED_CALL,
    FORWARD_HOOKS,
    FORWARD_PRE_HOOKS,
    has_global_hooks,
)
from .._modules.layers import is_stock
from .._modules.survey import Survey

_HOOKS = itemgetter(FORWARD_HOOKS, FORWARD_PRE_HOOKS, *BACKWARD_HOOKS)
# These keep lists of weights, or call functions that they were given.
_OPEN = ("rnn", "transformer", "adaptive", "loss")
_TENSORS = ("weight", "bias", "running_mean", "running_var")


@functools.lru_cache(maxsize=1024)
def _is_closed(cls: type) -> bool:
    return is_stock(cls) and cls.__module__.rpartition(".")[2] not in _OPEN


def is_sealed(survey: Survey) -> bool:
    """Whether these are stock layers with no hooks, replaced methods or unregistered weights."""
    modules = survey.modules
    classes = set(map(type, modules))
    if not all(map(_is_closed, classes)) or has_global_hooks() or survey.has_adopted:
        return False
    states = list(map(vars, modules))
    if any(chain.from_iterable(map(_HOOKS, states))):
        return False
    attributes = frozenset().union(*states)
    return not any(_shadows(cls, attributes) for cls in classes)


@functools.lru_cache(maxsize=1024)
def _shadows(cls: type, attributes: frozenset[str]) -> bool:
    """Whether one of these plain attributes would stand in for a method or a tensor."""
    return COMPILED_CALL in attributes or any(
        name.endswith(_TENSORS) or callable(getattr(cls, name, None)) for name in attributes
    )
