"""Maps from free matrices to those with orthonormal columns, around a base of the same shape.

A tall `X` splits into `BᴴX`, which turns the columns of the base `B` among themselves, and the
part `G` outside their span. No map needs more than that, so an n by k weight never costs an n by n
matrix. A square `X` is the turn itself.

`torch.linalg.solve` and `householder_product` would be the obvious tools, but the derivative of
their forward-mode derivative is wrong.
"""

from collections.abc import Callable
from typing import Literal, TypeAlias

import torch
from torch import Tensor

from .._base.tensors import widen
from ._matrix import diagonal, identity
from ._shared import off_mps

Map: TypeAlias = Literal["matrix_exp", "cayley", "householder"]


def orthonormal(x: Tensor, base: Tensor, map: Map | None) -> Tensor:
    """Return the matrix at `x`, in at least single precision. It is `base` at zero."""
    x = widen(x)
    base = base.to(x.dtype)
    rows, columns = x.shape[-2:]
    if rows == columns:
        return MAPS[map or "matrix_exp"](base, x, None)
    if rows < columns:
        return orthonormal(x.mT, base.mT, map).mT
    turn = base.mH @ x
    return MAPS[map or "householder"](base, turn, x - base @ turn)


def nearest_orthonormal(matrix: Tensor) -> Tensor:
    """Return the polar factor."""
    u, _, vh = torch.linalg.svd(matrix, full_matrices=False)
    nearest: Tensor = u @ vh
    return nearest


def _exponential(base: Tensor, turn: Tensor, outside: Tensor | None) -> Tensor:
    lower = turn.tril()
    skew = lower - lower.mH
    if outside is None:
        return base @ off_mps(torch.matrix_exp, skew)
    # The generator sends B to B·skew + G and G to −B·GᴴG. Any scale of G gives the same result,
    # and one near its norm keeps the two blocks alike, which saves precision.
    size, gram = turn.shape[-1], outside.mH @ outside
    scale = diagonal(gram.detach()).real.amax(-1).clamp(min=1).sqrt()[..., None, None]
    top = torch.cat([skew, -gram / scale], -1)
    bottom = torch.cat([scale * identity(size, gram), torch.zeros_like(gram)], -1)
    mixture = off_mps(torch.matrix_exp, torch.cat([top, bottom], -2))[..., :size]
    return base @ mixture[..., :size, :] + outside @ (mixture[..., size:, :] / scale)


def _cayley(base: Tensor, turn: Tensor, outside: Tensor | None) -> Tensor:
    # (I − A/2)⁻¹(I + A/2) = (I/2 − A/4)⁻¹ − I, and that system is never singular.
    lower = turn.tril()
    system = torch.add(identity(turn.shape[-1], turn) / 2, lower.mH - lower, alpha=0.25)
    span = base
    if outside is not None:
        system, span = system + outside.mH @ outside / 8, base + outside / 2
    inverse: Tensor = torch.linalg.inv_ex(system)[0]
    return span @ inverse - base


def _householder(base: Tensor, turn: Tensor, outside: Tensor | None) -> Tensor:
    # The product of the reflections in the columns of V is I − V·T⁻¹·Vᴴ, where T is the upper
    # triangle of VᴴV with half its diagonal (Joffrain et al. 2006).
    eye = identity(turn.shape[-1], turn)
    inside = turn.tril(-1) + eye
    vectors, gram = base @ inside, inside.mH @ inside
    if outside is not None:
        vectors, gram = vectors + outside, gram + outside.mH @ outside
    triangle = gram.triu() * (1 - eye / 2)
    result: Tensor = vectors @ torch.linalg.solve_triangular(triangle, inside.mH, upper=True) - base
    if turn.is_complex():  # Reflections alone cannot turn a column's phase.
        return result * (1j * diagonal(turn).imag).exp().unsqueeze(-2)
    return result


MAPS: dict[str, Callable[[Tensor, Tensor, Tensor | None], Tensor]] = {
    "matrix_exp": _exponential,
    "cayley": _cayley,
    "householder": _householder,
}
