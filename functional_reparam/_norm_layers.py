"""The running statistics of BatchNorm and InstanceNorm."""

import functools
from collections import OrderedDict
from typing import Any

from torch import nn

from . import _torch_private as private
from ._names import Survey
from ._torch_private import BUFFERS, NORM_LAYER

_STATISTICS = ("running_mean", "running_var")
_HOOK_ID = -1  # torch counts its hook ids up from zero.


def statistics_of(survey: Survey) -> set[str]:
    """The first names of all running statistics."""
    return {
        name
        for name, slot in survey.slots.items()
        for index, kind, attribute in slot.sites.values()
        if kind == BUFFERS and attribute in _STATISTICS
        if isinstance(survey.modules[index], NORM_LAYER)
    }


def watch(layer: nn.Module, path: str, written: set[str]) -> None:
    """Have a replica's norm layer add to `written` the statistics that it updates."""
    state = layer.__dict__
    hooks = {
        private.FORWARD_PRE_HOOKS: functools.partial(_before, path, written),
        private.FORWARD_PRE_HOOKS_WITH_KWARGS: True,
    }
    for kind, hook in hooks.items():
        if not state[kind]:  # A sealed replica shares its empty hook dicts with the module.
            state[kind] = OrderedDict()
        state[kind][_HOOK_ID] = hook


def _before(path: str, written: set[str], layer: Any, args: Any, kwargs: Any) -> None:
    if not (layer.training and layer.track_running_stats):
        return
    buffers = layer.__dict__[BUFFERS]
    inputs = [*args, *kwargs.values()]
    for name in _STATISTICS:
        if buffers.get(name) is not None and layer.momentum != 0:
            written.add(path + name)
        if buffers.get(name) is not None and private.in_torch_func():
            # A batched input needs batched statistics to write into, and new_zeros is batched too.
            buffers[name] = buffers[name] + inputs[0].new_zeros((), dtype=buffers[name].dtype)
