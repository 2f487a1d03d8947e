"""Determinants and linear systems whose higher derivatives are right.

Torch's rules treat the saved LU factors as constants. Their derivatives are wrong over a `jvp`, and
NaN under `torch.func` where singular values repeat. These differentiate the factors too.
"""

from typing import Any

import torch
from torch import Tensor

from ..._base import torch_private as private
from ..._base.tensors import tensors_in
from .contract import StandIn
from .derivatives import has_higher_derivatives


def _pivots_and_sign(a: Tensor) -> tuple[Tensor, Tensor]:
    """Return the diagonal of U, and the sign of the permutation."""
    factors, swaps, _ = torch.linalg.lu_factor_ex(a)
    count = (swaps != torch.arange(1, a.shape[-1] + 1, device=a.device)).sum(-1)
    return factors.diagonal(0, -2, -1), 1 - 2 * (count % 2)


def _det(A: Tensor) -> Tensor:
    pivots, sign = _pivots_and_sign(A.detach())
    sizes, eps = pivots.abs(), torch.finfo(pivots.dtype).eps
    is_singular = (sizes <= eps**0.5 * sizes.sum(-1, keepdim=True) / A.shape[-1]).any(-1)
    if not (private.has_values(A) and private.any_in_batch(is_singular)):
        return _pivots_and_sign(A)[0].prod(-1) * sign
    return _det_without_division(A)


def _det_without_division(a: Tensor) -> Tensor:
    """Compute a determinant as a polynomial, which is smooth at singular matrices too.

    Turned by its singular vectors, the matrix is diagonal. Elimination then meets its largest
    values first, and the expansion of what is left needs no inverse.
    """
    u, _, vh = torch.linalg.svd(a.detach())
    block, result = u.mH @ a @ vh.mH, torch.linalg.det(u) * torch.linalg.det(vh)
    while block.shape[-1] > 2:
        pivot = block[..., :1, :1]
        divisor = torch.where(pivot == 0, 1, pivot)
        result = result * pivot[..., 0, 0]
        block = block[..., 1:, 1:] - block[..., 1:, :1] * block[..., :1, 1:] / divisor
    if block.shape[-1] == 1:
        return result * block[..., 0, 0]  # type: ignore[no-any-return]
    return result * (block[..., 0, 0] * block[..., 1, 1] - block[..., 0, 1] * block[..., 1, 0])  # type: ignore[no-any-return]


def _slogdet(A: Tensor) -> tuple[Tensor, Tensor]:
    pivots, sign = _pivots_and_sign(A)
    phases = pivots.sgn() if pivots.is_complex() else pivots.detach().sign()
    return phases.prod(-1) * sign, pivots.abs().log().sum(-1)


def _logdet(input: Tensor) -> Tensor:
    sign, size = _slogdet(input)
    return size + sign.log() if input.is_complex() else torch.where(sign < 0, torch.nan, size)


def _solve_ex(A: Tensor, B: Tensor, *, left: bool = True, check_errors: bool = False) -> Any:
    is_vector = B.ndim == 1 or A.shape[:-1] == B.shape
    factors, swaps, info = torch.linalg.lu_factor_ex(A, check_errors=check_errors)
    solution = torch.linalg.lu_solve(factors, swaps, B[..., None] if is_vector else B, left=left)
    return torch.return_types.linalg_solve_ex((solution[..., 0] if is_vector else solution, info))  # type: ignore[attr-defined]


def _solve(A: Tensor, B: Tensor, *, left: bool = True) -> Tensor:
    return _solve_ex(A, B, left=left, check_errors=True)[0]  # type: ignore[no-any-return]


def _tensorsolve(A: Tensor, B: Tensor, dims: Any = None) -> Tensor:
    if dims:
        A = A.movedim(list(dims), list(range(A.ndim - len(dims), A.ndim)))
    return _solve(A.reshape(B.numel(), -1), B.flatten()).reshape(A.shape[B.ndim :])


def _householder_product(input: Tensor, tau: Tensor) -> Tensor:
    identity = torch.eye(*input.shape[-2:], dtype=input.dtype, device=input.device)
    vectors, result = input.tril(-1) + identity, identity.expand(input.shape)
    for column in reversed(range(tau.shape[-1])):
        vector = vectors[..., column, None]
        result = result - tau[..., column, None, None] * vector * (vector.mH @ result)
    return result


def _is_needed(*args: Any, **kwargs: Any) -> bool:
    tensors = list(tensors_in((args, kwargs)))
    is_empty = not all(tensor.numel() for tensor in tensors)
    return not is_empty and "out" not in kwargs and has_higher_derivatives(tensors)


def _named(kind: Any) -> Any:
    return lambda *args, **kwargs: kind(_slogdet(*args, *kwargs.values()))


_PLAIN: dict[Any, Any] = {
    **dict.fromkeys(
        [torch.linalg.det, torch.det, Tensor.det], lambda *a, **k: _det(*a, *k.values())
    ),
    torch.linalg.slogdet: _named(torch.return_types.linalg_slogdet),  # type: ignore[attr-defined]
    **dict.fromkeys([torch.slogdet, Tensor.slogdet], _named(torch.return_types.slogdet)),
    **dict.fromkeys([torch.logdet, Tensor.logdet], _logdet),
    torch.linalg.solve: _solve,
    torch.linalg.solve_ex: _solve_ex,
    torch.linalg.tensorsolve: _tensorsolve,
    **dict.fromkeys([torch.linalg.householder_product, torch.orgqr], _householder_product),
}
REPLACEMENTS = {func: StandIn(plain, _is_needed) for func, plain in _PLAIN.items()}
