"""Copies of a model in which some classes of labels are zeroed, or cut out."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from ..._base.tensors import leaf_like, widen
from ..._base.torch_private import NORM_LAYER, PARAMETERS
from ..._modules.layers import CONVOLUTIONS, is_conv1d
from ..._modules.replica.replica import copy_module
from ..._modules.survey import Survey
from .analysis import Analysis
from .labels import Array, along


def zeroed(module: nn.Module, analysis: Analysis, removed: Array) -> nn.Module:
    """Return the model under masks. It shares the tensors that do not change."""
    survey = Survey(module)

    def convert(name: str, old: Tensor) -> Tensor:
        tensor = old.detach()
        for dim, classes in analysis.stored[name].items():
            if removed[classes].any() and survey.slots[name].kind == PARAMETERS:
                gone = torch.tensor(along(removed[classes], dim, old.ndim), device=old.device)
                tensor = tensor.masked_fill(gone, 0)
        return leaf_like(tensor, old)

    return copy_module(survey, convert)


def cut(module: nn.Module, analysis: Analysis, removed: Array) -> nn.Module:
    """Return the smaller model, whose own classes' attributes are yet to be fitted.

    Rescaled norms have at least single precision, so that their rounding does not fail the check.
    """

    def convert(name: str, old: Tensor) -> Tensor:
        tensor = old.detach()
        for dim, classes in analysis.stored[name].items():
            if removed[classes].any():
                kept = torch.tensor((~removed[classes]).nonzero()[0], device=old.device)
                tensor = tensor.index_select(dim, kept)
        return leaf_like(tensor, old)

    survey = Survey(module)
    small = copy_module(survey, convert)
    for old, new in zip(survey.modules, Survey(small).modules, strict=True):
        _resize_layer(old, new)
    for path, classes in analysis.scaled.items():
        if removed[classes].any():
            _rescale(small.get_submodule(path), len(classes) / (~removed[classes]).sum())
    return small


def _resize_layer(old: Any, new: Any) -> None:
    """Set the sizes that torch's own layers keep."""
    weight = vars(new)[PARAMETERS].get("weight")
    if isinstance(old, nn.RNNBase):
        new.input_size, gates = (
            new.weight_ih_l0.shape[1],
            len(old.all_weights[0][0]) // old.hidden_size,
        )
        new.hidden_size = len(new.weight_ih_l0) // gates
        new.proj_size = new.proj_size and len(new.weight_hr_l0)
    elif isinstance(new, nn.RNNCellBase):
        new.input_size, new.hidden_size = new.weight_ih.shape[1], new.weight_hh.shape[1]
    elif isinstance(old, NORM_LAYER) and (new.affine or new.running_mean is not None):
        new.num_features = len(new.weight if new.affine else new.running_mean)
    elif isinstance(new, nn.MultiheadAttention):
        new.embed_dim = new.out_proj.weight.shape[1]
        new.num_heads = new.embed_dim // old.head_dim
        own = new.k_proj_weight, new.v_proj_weight
        new.kdim, new.vdim = (new.embed_dim if x is None else x.shape[1] for x in own)
    elif isinstance(new, nn.TransformerEncoder) and new.use_nested_tensor:
        first: Any = new.layers[0]  # Nested tensors need an even number of heads.
        new.use_nested_tensor = len(first.linear2.weight) // first.self_attn.head_dim % 2 == 0
    elif weight is None:
        return
    elif isinstance(new, nn.Linear):
        new.out_features, new.in_features = weight.shape
    elif is_conv1d(type(new)):
        new.nx, new.nf = weight.shape
    elif isinstance(new, CONVOLUTIONS):
        new.groups = max(old.groups * len(weight) // len(old.weight), 1)
        sizes = len(weight), weight.shape[1] * new.groups
        new.in_channels, new.out_channels = sizes if new.transposed else sizes[::-1]
    elif isinstance(new, (nn.Embedding, nn.EmbeddingBag)):
        new.embedding_dim = weight.shape[1]
    elif isinstance(new, nn.GroupNorm):
        new.num_groups, new.num_channels = (
            old.num_groups * len(weight) // len(old.weight),
            len(weight),
        )
    elif isinstance(new, (nn.LayerNorm, nn.RMSNorm)):
        new.normalized_shape = tuple(weight.shape)
    elif isinstance(new, nn.PReLU):
        new.num_parameters = len(weight)


def _rescale(norm: Any, ratio: float) -> None:
    """Rescale a norm: the mean square of k of n channels is n / k times that over all."""
    parameters = vars(norm)[PARAMETERS]
    for name, old in parameters.items():
        if old is not None and old.ndim == 1 and name != "bias":
            parameters[name] = leaf_like(widen(old.detach()) * math.sqrt(ratio), old)
    for name, value in vars(norm).items():
        if "eps" in name and type(value) is float:
            vars(norm)[name] = value * float(ratio)
    if isinstance(norm, nn.RMSNorm) and norm.eps is None and norm.weight is not None:
        dtype = torch.promote_types(norm.weight.dtype, torch.float32)
        norm.eps = torch.finfo(dtype).eps * float(ratio)
