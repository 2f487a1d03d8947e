"""The derived tensors under the module's own names."""

import torch
from torch import Tensor, nn

from .._base.dicts import Originals, Transforms
from .._base.errors import describe, require_generator
from .._weights.derive import Derivation
from .._weights.plan import bind


def derive(
    module: nn.Module,
    originals: Originals,
    transforms: Transforms,
    *,
    training: bool = False,
    generator: torch.Generator | None = None,
) -> dict[str, Tensor]:
    """Return the differentiable derived tensors under the module's own names.

    The result has every parameter and buffer, and one tensor under all names of a tie, so it suits
    a plain `torch.func.functional_call`. Tensors with no transform are the originals themselves.

    Args:
        module: The module.
        originals: The originals.
        transforms: The transforms.
        training: True gives what a call in training mode would use, such as one sample of a
            `Gaussian`. The next state of a link such as `SpectralNorm` is not returned.
        generator: For transforms that draw random numbers.

    Examples:
        >>> layer, transforms = nn.Linear(2, 1), {"weight": fr.Mask()}
        >>> params, buffers = fr.init(layer, transforms)
        >>> buffers["weight_mask"] = torch.tensor([[True, False]])
        >>> fr.derive(layer, (params, buffers), transforms)["weight"] != 0
        tensor([[ True, False]])
    """
    if not isinstance(training, bool):
        raise TypeError(f"training must be True or False, not {describe(training)}.")
    require_generator(generator)
    plan, tensors = bind(module, originals, transforms)
    weights = Derivation(plan, tensors, training, generator).all_weights()
    return {alias: weights[slot.name] for alias, slot in plan.survey.aliases.items()}
