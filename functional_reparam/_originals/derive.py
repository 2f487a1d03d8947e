"""The derived tensors under the module's own names."""

from torch import Tensor, nn

from .._base.dicts import Originals, Transforms
from .._weights.derive import derive_all
from .._weights.plan import bind


def derive(module: nn.Module, originals: Originals, transforms: Transforms) -> dict[str, Tensor]:
    """Return the differentiable eval-mode tensors under the module's own names.

    The result has every parameter and buffer, and one tensor under all names of a tie, so it suits
    a plain `torch.func.functional_call`. Tensors with no transform are the originals themselves.

    Examples:
        >>> layer, transforms = nn.Linear(2, 1), {"weight": fr.Mask()}
        >>> params, buffers = fr.init(layer, transforms)
        >>> buffers["weight_mask"] = torch.tensor([[True, False]])
        >>> fr.derive(layer, (params, buffers), transforms)["weight"] != 0
        tensor([[ True, False]])
    """
    plan, tensors = bind(module, originals, transforms)
    weights = derive_all(plan, tensors).weights
    return {alias: weights[slot.name] for alias, slot in plan.survey.aliases.items()}
