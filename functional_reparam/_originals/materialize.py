"""New ordinary modules: one with the weights folded in, and one with no weights at all."""

import torch
from torch import Tensor, nn

from .._base.dicts import Originals, Transforms
from .._base.tensors import detached_copy, leaf_like, require_plain
from .._modules.replica.replica import copy_module
from .._modules.survey import Survey
from .._modules.unsupported import refuse_unsupported
from .._weights.derive import derive_all
from .._weights.plan import bind


def materialize(module: nn.Module, originals: Originals, transforms: Transforms) -> nn.Module:
    """Return a new ordinary module that holds the eval-mode weights, with ties kept.

    It shares no tensor with its arguments. Each submodule's mode and each parameter's
    `requires_grad` are those of `module`.

    Examples:
        >>> layer, transforms = nn.Linear(4, 4), {"weight": fr.LowRank(1)}
        >>> plain = fr.materialize(layer, fr.init(layer, transforms), transforms)
        >>> type(plain).__name__, int(torch.linalg.matrix_rank(plain.weight))
        ('Linear', 1)
    """
    plan, tensors = bind(module, originals, transforms)
    require_plain(tensors, "materialize")
    with torch.no_grad():
        weights = derive_all(plan, tensors)
    plain = copy_module(
        plan.survey, lambda name, old: leaf_like(detached_copy(weights.pop(name)), old)
    )
    for layer in plain.modules():
        if isinstance(layer, nn.RNNBase):
            layer.flatten_parameters()  # Only here are the tensors the copy's own to move.
    return plain


def skeleton(module: nn.Module) -> nn.Module:
    """Return a copy whose parameters and buffers are on the meta device, with ties kept.

    A skeleton serves wherever a module does, but `init` makes only meta originals of it.
    Plain tensor attributes are constants of the module, so they keep their values.

    Examples:
        >>> layer = nn.Linear(3, 2)
        >>> originals = fr.init(layer, {})
        >>> layer = fr.skeleton(layer)  # The originals are now the only copy of the weights.
        >>> fr.reparametrize(layer, originals, {})(torch.ones(3)).shape
        torch.Size([2])
    """
    survey = Survey(module)
    refuse_unsupported(survey)

    def hollow(name: str, tensor: Tensor) -> Tensor:
        return leaf_like(torch.empty_like(tensor, device="meta"), tensor)

    return copy_module(survey, hollow)
