"""Running a layer or a model, to see whether peft's adapter there equals a change of the weight."""

import contextlib
import functools
import inspect
import re
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from ..._base.draws import undoing_draws
from ..._base.errors import listing
from ..._base.protocol import Tensors
from ..._base.tensors import tensors_in
from ..._base.torch_private import BUFFERS
from ..._call.writes import find_writes
from ..._modules.layers import CONVOLUTIONS
from ..._modules.operations import operation_of
from ..._modules.replica.replica import Replica
from ..._modules.survey import Survey
from ..._samples.calibration.batches import call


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


def refuse_direct_reads(
    survey: Survey, layers: dict[str, nn.Module], paths: Collection[str], example: Any
) -> None:
    """Raise if the model uses an adapted weight without calling its layer, where peft adds nothing.

    The source names the suspects, and a run of the model clears those whose read does not happen.
    """
    suspects = [path for path in paths if _may_be_read(layers, path)]
    if not suspects:
        return
    if example is None:
        example = getattr(survey.modules[0], "dummy_inputs", None)
    problem = "Pass example=, a batch for the model, to show that it does not."
    if example is not None:
        try:
            if not _is_read(survey, layers, suspects, example):
                return
            problem = "Leave those layers out, or merge the adapter."
        except Exception as error:
            problem = f"A trial run failed ({error}). {problem}"
    raise ValueError(
        f"The model's code reads the weight of {listing(suspects)} without calling the layer. "
        f"There we apply the adapter, and peft ignores it. {problem}"
    )


def _may_be_read(layers: dict[str, nn.Module], path: str) -> bool:
    parent, _, child = path.rpartition(".")
    return _mentions_weight(type(layers[parent]), child)  # type: ignore[arg-type]


@functools.lru_cache(maxsize=256)
def _mentions_weight(parent: type, child: str) -> bool:
    """Return whether `forward`, or a method that it leads to, may use a child's weight values."""
    use = rf"(?<!isinstance\()self\.{re.escape(child)}\.weight\b(?!\.(dtype|device|shape|size))"
    waiting, seen = ["forward"], {"forward"}
    while waiting:
        source = _source_of(parent, waiting.pop())
        if re.search(use, source):
            return True
        called = set(re.findall(r"(?:self|super\(\))\.(\w+)", source)) - seen
        waiting += called
        seen |= called
    return False


def _source_of(parent: type, name: str) -> str:
    """Return the source of a method or property, as each class in the hierarchy defines it."""
    sources = []
    for cls in parent.__mro__:
        method = vars(cls).get(name)
        method = method.fget if isinstance(method, property) else method
        if inspect.isfunction(method):
            with contextlib.suppress(OSError):
                sources.append(inspect.getsource(method))
    return "\n".join(sources)


def _is_read(survey: Survey, layers: dict[str, nn.Module], paths: list[str], example: Any) -> bool:
    """Run the model with NaN in these weights for everyone but their own layers."""
    written = find_writes(survey, None, {}).parameters
    tensors: Tensors = {
        name: slot.tensor.detach().clone()
        if slot.kind == BUFFERS or name in written
        else slot.tensor.detach()
        for name, slot in survey.slots.items()
    }
    sound, probed = (Replica(survey, tensors, False, "sealed").modules for _ in range(2))
    for path in paths:
        index = survey.index_of[id(layers[path])]
        poison = torch.full_like(sound[index].weight, torch.nan)
        probed[index].weight = nn.Parameter(poison, requires_grad=False)
        probed[index].forward = sound[index].forward
    with torch.no_grad(), undoing_draws():
        output = call(probed[0], example)
    return any(bool(tensor.isnan().any()) for tensor in tensors_in(output))
