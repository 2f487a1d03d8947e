"""Normalisation from plain operators, with the signatures of torch's fused kernels.

The fused kernels are right to first order. Their second derivatives are wrong in forward mode and
when a backward pass runs under `vmap`, because they treat the saved mean and deviation as
constants.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..._base import torch_private as private
from ..._base.tensors import squared, tensors_in, widen
from .contract import StandIn
from .derivatives import has_higher_derivatives
from .style import current_style, is_transformed


def _normalised(
    x: Tensor, dims: list[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    # Written so that signs and divisions, and their derivatives, act on the small tensors.
    wide, count = widen(x), math.prod([x.shape[dim] for dim in dims])
    centred = wide + wide.sum(dims, keepdim=True) / -count
    scale = ((centred * centred).sum(dims, keepdim=True) / count + eps).rsqrt()
    if weight is not None and dims[0] >= 0:  # One number a channel, so it costs no pass.
        scale, weight = scale * weight, None
    output = centred * scale if weight is None else centred * scale * weight
    return output if bias is None else output + bias


def _layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor:
    # On no rows, for torch's checks and for the dtype that autocast gives.
    like = torch.layer_norm(input.detach()[None][:0], normalized_shape, None, None, eps)
    dims = list(range(-len(normalized_shape), 0))
    return _normalised(input, dims, weight, bias, eps).to(like.dtype)


def _by_channel(
    fused: Callable[..., Tensor], over_batch: bool, *args: Any, **kwargs: Any
) -> Tensor:
    """Run batch or instance norm, in the spelling of `torch` or of `torch.nn.functional`."""
    names = ["input", "weight", "bias", "running_mean", "running_var"]
    if fused in (functional.batch_norm, functional.instance_norm):
        names = ["input", "running_mean", "running_var", "weight", "bias"]
    flag = "training" if over_batch else "use_input_stats"
    given = (
        dict(zip([*names, flag, "momentum", "eps", "cudnn_enabled"], args, strict=False)) | kwargs
    )
    x = given["input"]
    if not given.get(flag, not over_batch):
        return fused(*args, **kwargs)
    dims = [0, *range(2, x.ndim)] if over_batch else list(range(2, x.ndim))
    if given.get("running_mean") is not None or all([x.shape[dim] == 1 for dim in dims]):
        # torch updates the statistics, or refuses a single value.
        fused(**given | {"input": x.detach(), "weight": None, "bias": None})
    weight, bias = (given.get(name) for name in ("weight", "bias"))
    weight, bias = (t if t is None else t.reshape(-1, *[1] * (x.ndim - 2)) for t in (weight, bias))
    return _normalised(x, dims, weight, bias, given.get("eps", 1e-5)).to(x.dtype)


def _weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    others = [each for each in range(v.ndim) if dim == -1 or each != dim % v.ndim]
    total = squared(v).sum(others, keepdim=True) if others else squared(v)
    return v * (g * total.rsqrt())


def _with_ordered_gradient(output: Tensor, fused: Callable[..., Tensor]) -> Tensor:
    """Avoid a fault of batch norm on a CPU, which misreads the permuted gradient of one image.

    Instance norm runs that kernel for any number of images. The way back through a flat view puts
    the gradient in order.
    """
    is_one_image = len(output) == 1 or fused in (functional.instance_norm, torch.instance_norm)
    return output.reshape(-1).view_as(output) if is_one_image and output.is_cpu else output


def _needs_plain(tensors: list[Tensor]) -> bool:
    dtypes = {tensor.dtype for tensor in tensors if tensor.is_floating_point()}
    # Under vmap the backward fails on mixed dtypes. In half precision the two ways round apart.
    is_half = not dtypes.isdisjoint([torch.float16, torch.bfloat16])
    return (
        len(dtypes) > 1
        or (is_half and current_style().is_repeated)
        or has_higher_derivatives(tensors)
    )


def _stand_in(fused: Callable[..., Tensor], plain: Callable[..., Tensor]) -> StandIn:
    checked = StandIn(plain, casts=False)

    def chosen(*args: Any, **kwargs: Any) -> Tensor:
        if _needs_plain(list(tensors_in((args, kwargs)))) and is_transformed():
            output = checked.run(fused, args, kwargs)
        else:
            output = fused(*args, **kwargs)
        return output if plain is _layer_norm else _with_ordered_gradient(output, fused)

    return StandIn(chosen, is_checked=False)


def _with_statistics(native: Callable[..., Any], plain: Callable[..., Tensor]) -> StandIn:
    """Stand in for the spelling that returns the mean and the inverse deviation too."""

    def all_three(*args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        copies = private.pytree.tree_map_only(Tensor, lambda x: x.detach().clone(), (args, kwargs))
        statistics = native(*copies[0], **copies[1])[1:]
        return plain(*args, **kwargs), *statistics

    def is_needed(*args: Any, **kwargs: Any) -> bool:
        return has_higher_derivatives(list(tensors_in((args, kwargs))))

    return StandIn(all_three, is_needed, is_checked=False)


def _batch_norm(*args: Any, **kwargs: Any) -> Tensor:
    return _by_channel(torch.batch_norm, True, *args, **kwargs, cudnn_enabled=False)


PLAIN: dict[Any, Callable[..., Tensor]] = {
    functional.layer_norm: _layer_norm,
    torch.layer_norm: _layer_norm,
    **{
        f: functools.partial(_by_channel, f, True)
        for f in (functional.batch_norm, torch.batch_norm)
    },
    **{
        f: functools.partial(_by_channel, f, False)
        for f in (functional.instance_norm, torch.instance_norm)
    },
}
REPLACEMENTS = {fused: _stand_in(fused, plain) for fused, plain in PLAIN.items()}
REPLACEMENTS[torch.native_layer_norm] = _with_statistics(torch.native_layer_norm, _layer_norm)
REPLACEMENTS[torch.native_batch_norm] = _with_statistics(torch.native_batch_norm, _batch_norm)
REPLACEMENTS[private.TORCH_WEIGHT_NORM] = StandIn(_weight_norm, casts=False)
