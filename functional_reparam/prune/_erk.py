"""The Erdős–Rényi-kernel distribution of sparsity over tensors."""

import math

import torch
from torch import Tensor, nn

from .._base.dicts import Originals, Transforms
from .._base.globs import Patterns
from ._amounts import Amount, Number, fraction, real
from ._targets import Targets


def erk(
    module: nn.Module,
    originals: Originals,
    transforms: Transforms,
    sparsity: Number,
    *,
    power: float = 1.0,
    only: Patterns | None = None,
) -> dict[str, Number]:
    """Share an overall sparsity among the masked tensors, so that small ones stay denser.

    A tensor's density is proportional to `(sum(shape) / prod(shape)) ** power`, up to 1 (Evci et
    al. 2020). The counts add up exactly, and none falls when `sparsity` rises, so the result can
    follow a schedule.

    Args:
        module: The program.
        originals: Its tensors.
        transforms: Its transforms.
        sparsity: The fraction of all these tensors' entries to prune. A tensor gives tensors.
        power: 0 is uniform.
        only: Names or globs of the tensors to include. None is all that have a `Mask`.

    Returns:
        A sparsity by tensor name, to pass to `masks`.

    Examples:
        >>> model = nn.Sequential(nn.Linear(100, 100), nn.Linear(100, 10))
        >>> transforms = dict.fromkeys(fr.select(model, "*.weight"), fr.Mask())
        >>> fr.prune.erk(model, fr.init(model, transforms), transforms, 0.9)
        {'0.weight': 0.929, '1.weight': 0.61}
    """
    amount = Amount(fraction(sparsity, "sparsity"), "sparsity")
    power = real(power, "power")
    chosen = Targets(module, originals, transforms, only).chosen
    shapes = [target.chain.shape or (1,) for target in chosen]
    total = sum(map(math.prod, shapes))
    sizes = torch.tensor([math.prod(shape) for shape in shapes], dtype=torch.float64, device="cpu")
    ratios = sizes.new_tensor([max(sum(shape), 1) for shape in shapes]) / sizes.clamp(min=1)
    kept = _apportion(total - amount.entries(total, "the tensors"), sizes, power * ratios.log())
    shares = (sizes - kept) / sizes.clamp(min=1)
    values = shares.unbind() if isinstance(sparsity, Tensor) else shares.tolist()
    return {target.name: value for target, value in zip(chosen, values, strict=True)}


def _apportion(total: int | Tensor, sizes: Tensor, densities: Tensor) -> Tensor:
    """Return whole numbers up to `sizes` that add up to `total`, by scaling before rounding.

    Densities and scales are logarithms, so that no power underflows.
    """

    def kept(scale: Tensor) -> Tensor:
        return ((scale + densities).clamp(max=0).exp() * sizes).round()

    low, high = -densities.max() - sizes.max().log1p() - 1, -densities.min()
    for _ in range(80):
        middle = (low + high) / 2
        enough = kept(middle).sum() >= total
        low, high = torch.where(enough, low, middle), torch.where(enough, middle, high)
    # Tensors of one shape step up at the same scale. The first ones take what is left.
    steps = kept(high) - kept(low)
    return kept(low) + steps * (steps.cumsum(0) <= total - kept(low).sum())
