"""The running statistics of BatchNorm and InstanceNorm."""

import functools
from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, nn

from .._base import torch_private as private
from .._base.torch_private import BUFFERS
from .._modules.layers import STATISTICS

_HOOK_ID = -1  # torch counts its hook ids up from zero.


def watch(layer: nn.Module, path: str, written: set[str]) -> None:
    """Have a replica's norm layer add to `written` the statistics that it updates."""
    state = layer.__dict__
    is_cumulative = isinstance(layer, private.BATCH_NORM) and layer.momentum is None
    hooks = {
        private.FORWARD_PRE_HOOKS: functools.partial(_before, path, written, is_cumulative),
        private.FORWARD_PRE_HOOKS_WITH_KWARGS: True,
    }
    for kind, hook in hooks.items():
        if not state[kind]:  # A sealed replica shares its empty hook dicts with the module.
            state[kind] = OrderedDict()
        state[kind][_HOOK_ID] = hook


def _before(
    path: str, written: set[str], is_cumulative: bool, layer: Any, args: Any, kwargs: Any
) -> None:
    if not (layer.training and layer.track_running_stats):
        return
    buffers = layer.__dict__[BUFFERS]
    inputs = [*args, *kwargs.values()]
    if is_cumulative and not torch.compiler.is_compiling() and private.in_torch_func():
        layer.momentum = _next_share(path, buffers["num_batches_tracked"])
    for name in STATISTICS:
        if buffers.get(name) is not None and layer.momentum != 0:
            written.add(path + name)
        if buffers.get(name) is not None and private.in_torch_func():
            # A batched input needs batched statistics to write into, and new_zeros is batched too.
            buffers[name] = buffers[name] + inputs[0].new_zeros((), dtype=buffers[name].dtype)


def _next_share(path: str, batches: Tensor) -> float:
    """What `momentum=None` comes to. torch would read the count, which `vmap` does not allow."""
    agreed = private.same_in_batch(batches.reshape(1))
    if agreed is None:
        raise RuntimeError(
            f"With momentum=None, all members of a vmap need the same {path}num_batches_tracked. "
            "Give the layer a momentum."
        )
    return 1 / (agreed[0] + 1)
