"""Running a layer, to see whether peft's adapter there equals a change of the weight."""

from typing import Any

import torch
from torch import Tensor, nn

from ..._base.draws import undoing_draws
from ..._modules.layers import CONVOLUTIONS
from ..._modules.operations import operation_of
from ..._modules.replica.replica import Replica
from ..._modules.survey import Survey


def own_forward_problem(layer: nn.Module, stock: Any) -> str:
    """Say how a subclass differs from the layer that peft takes it for, if it does."""
    if type(layer) is stock or stock is nn.MultiheadAttention or operation_of(layer) is not None:
        return ""  # Around an attention, peft itself merges the weight.
    survey, generator = Survey(layer), torch.Generator().manual_seed(0)
    tensors = {name: _like(slot.tensor) for name, slot in survey.slots.items()}
    tensors["weight"] = torch.randn(tensors["weight"].shape, generator=generator)
    own, plain = (Replica(survey, tensors, False, "sealed").modules[0] for _ in range(2))
    plain.__class__ = stock
    x = _input_for(plain, generator)
    try:
        with torch.no_grad(), undoing_draws():
            # peft multiplies its update by an embedding's embed_scale, as the layer does.
            expected = stock.forward(plain, x) * getattr(own, "embed_scale", 1)
            found = type(own).forward(own, x)
            is_same = found.shape == expected.shape and _is_close(found, expected)
    except Exception as error:
        return f"its own forward fails on an ordinary input ({error}), so nothing shows they agree."
    if is_same:
        return ""
    return (
        f"its own forward gives other values than {stock.__name__}'s. peft adds to that output, "
        "and we add to the weight. Merge the adapter in the library that trained it."
    )


def _like(tensor: Tensor) -> Tensor:
    dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
    return tensor.detach().to("cpu", dtype, copy=True)


def _input_for(layer: Any, generator: torch.Generator) -> Tensor:
    if isinstance(layer, nn.Embedding):
        return torch.randint(layer.num_embeddings, (2, 5), generator=generator)
    if isinstance(layer, CONVOLUTIONS):
        sizes = zip(layer.kernel_size, layer.dilation, layer.stride, strict=True)
        shape = [layer.in_channels, *(size * gap + 2 * step for size, gap, step in sizes)]
    else:
        shape = [5, layer.weight.shape[1 if isinstance(layer, nn.Linear) else 0]]
    return torch.randn(2, *shape, generator=generator)


def _is_close(found: Tensor, expected: Tensor) -> bool:
    return bool((found - expected).norm() <= 1e-4 * expected.norm())
