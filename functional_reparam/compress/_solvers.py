"""The weights nearest to `W` in the layer's outputs: the least `tr((V − W) H (V − W)ᵀ)`.

Each solver takes one matrix with a row for each output.
"""

from collections.abc import Callable

import torch
from torch import Tensor

_DAMPING = 0.1
_ITERATIONS, _GRADUAL = 20, 15
_BLOCK = 128


def conditioned(hessian: Tensor, damping: float = _DAMPING) -> tuple[Tensor, Tensor]:
    """Return the Hessian with a unit diagonal plus damping, and each input's norm that was divided
    out.

    Damping a share of each diagonal entry makes any Hessian definite, also from too few tokens.
    """
    squares = hessian.diagonal()
    norms = squares.clamp(min=1e-12 * float(squares.mean())).sqrt()  # Some inputs are dead.
    unit = hessian / norms / norms[:, None]
    unit.diagonal().fill_(1 + damping)
    return unit, norms


def admm(
    weight: Tensor, hessian: Tensor, choose: Callable[[Tensor, float], Tensor]
) -> tuple[Tensor, Tensor]:
    """Prune by alternating directions, under a mask that shrinks gradually (Boža 2024).

    `choose(scores, progress)` gives the mask. Return the corrected weights and the last mask.
    """
    unit, norms = conditioned(hessian)
    free = weight * norms
    pull, dual = free @ unit, torch.zeros_like(free)
    unit.diagonal().add_(1)
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(unit))
    for iteration in range(1, _ITERATIONS + 1):
        if iteration <= _GRADUAL:
            kept = choose((free + dual).abs(), 1 - (1 - iteration / _GRADUAL) ** 3)
        masked = (free + dual) * kept
        dual += free - masked
        free = (pull + masked - dual) @ inverse
    return (free + dual) * kept / norms, kept


def gptq(weight: Tensor, hessian: Tensor, scale: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Round input after input, and let the others make up for each error (Frantar et al. 2023).

    `scale` and the lowest and highest level are given for each entry. The inputs with the largest
    norms go first, while most others are still free.
    """
    unit, norms = conditioned(hessian)
    order = norms.argsort(descending=True, stable=True)
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(unit[order][:, order]))
    spread = torch.linalg.cholesky(inverse, upper=True) / norms[order]
    spread = spread / spread.diagonal()[:, None]
    rest, scale, low, high = (x.mT[order].contiguous() for x in (weight, scale, low, high))
    for start in range(0, len(rest), _BLOCK):
        end = min(start + _BLOCK, len(rest))
        errors = torch.empty_like(rest[start:end])
        for i in range(start, end):
            rounded = (rest[i] / scale[i]).round().clamp(low[i], high[i]) * scale[i]
            errors[i - start], rest[i] = rest[i] - rounded, rounded
            rest[i + 1 : end].addr_(spread[i, i + 1 : end], errors[i - start], alpha=-1)
        rest[end:].addmm_(spread[start:end, end:].mT, errors, alpha=-1)
    return rest[order.argsort()].mT


def low_rank(weight: Tensor, hessian: Tensor, rank: int) -> Tensor:
    """Project onto the directions in which the layer's outputs vary most."""
    unit, norms = conditioned(hessian, _DAMPING / 10)
    whitened = (weight * norms) @ torch.linalg.cholesky(unit)
    directions = torch.linalg.svd(whitened, full_matrices=False).U[:, :rank]
    return directions @ (directions.mT @ weight)  # type: ignore[no-any-return]
