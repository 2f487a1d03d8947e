"""The running statistics of BatchNorm and InstanceNorm."""

import functools
from collections.abc import Container
from typing import Any

import torch
from torch import Tensor, nn

from .._base import torch_private as private
from .._base.torch_private import BUFFERS
from .._modules.layers import STATISTICS, is_stock

_HOOK_ID = -1  # torch counts its hook ids up from zero.


_BUFFERS = (*STATISTICS, "num_batches_tracked")


def is_statistic(layer: nn.Module, attribute: str) -> bool:
    """Return whether a buffer is one that torch's own forward writes, and only in training mode."""
    is_norm = isinstance(layer, private.NORM_LAYER) and is_stock(type(layer))
    return is_norm and attribute in _BUFFERS and "forward" not in layer.__dict__


def watch(layer: nn.Module, path: str, written: set[str], shared: Container[str]) -> None:
    """Have a replica's norm layer add to `written` the statistics that it updates.

    It first copies those that are `shared` with the originals.
    """
    state = layer.__dict__
    is_cumulative = isinstance(layer, private.BATCH_NORM) and layer.momentum is None
    hook = functools.partial(_before, path, written, shared, is_cumulative)
    state[private.FORWARD_PRE_HOOKS][_HOOK_ID] = hook
    state[private.FORWARD_PRE_HOOKS_WITH_KWARGS][_HOOK_ID] = True


def _before(
    path: str,
    written: set[str],
    shared: Container[str],
    is_cumulative: bool,
    layer: Any,
    args: Any,
    kwargs: Any,
) -> None:
    # InstanceNorm also writes statistics that it does not track, if it has any.
    is_batch_norm = isinstance(layer, private.BATCH_NORM)
    if not (layer.training and layer.track_running_stats) and (
        is_batch_norm or layer.track_running_stats
    ):
        return
    buffers = layer.__dict__[BUFFERS]
    is_transformed = private.in_torch_func()
    if is_cumulative and is_transformed and not torch.compiler.is_compiling():
        layer.momentum = _next_share(path, buffers["num_batches_tracked"])
    for name in _BUFFERS if is_batch_norm else STATISTICS:
        old = buffers.get(name)
        if old is None:
            continue
        if name not in STATISTICS or (layer.momentum != 0 and (is_batch_norm or layer.momentum)):
            written.add(path + name)
        if is_transformed and name in STATISTICS:
            # A batched input needs batched statistics to write into, and new_zeros is batched too.
            buffers[name] = old + [*args, *kwargs.values()][0].new_zeros((), dtype=old.dtype)
        elif path + name in shared:
            buffers[name] = old.clone()


def _next_share(path: str, batches: Tensor) -> float:
    """Return what `momentum=None` comes to.

    torch would read the count, which `vmap` does not allow.
    """
    agreed = private.same_in_batch(batches.reshape(1))
    if agreed is None:
        raise RuntimeError(
            f"With momentum=None, all members of a vmap need the same {path}num_batches_tracked. "
            "Give the layer a momentum."
        )
    return 1 / (agreed[0] + 1)
