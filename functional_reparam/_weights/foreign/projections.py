"""Moving values into the sets that `torch.distributions.constraints` describes."""

from typing import Any

import torch
from torch import Tensor
from torch.distributions import constraints

from ..._base.tensors import or_one, rounding_share
from ..._base.torch_private import any_in_batch, has_values

# How far inside a projection lands, as a share of the values' size. On the boundary itself the
# unconstrained input would be infinite, and close to it there is next to no gradient.
_MARGIN = 0.01
_OPEN_BELOW = (constraints.greater_than,)
_OPEN_ABOVE = (constraints.less_than, constraints.half_open_interval)
_BOUNDED = (*_OPEN_BELOW, *_OPEN_ABOVE, constraints.greater_than_eq, constraints.interval)
_SIMPLEX = type(constraints.simplex)
_CORRELATION = type(constraints.corr_cholesky)
_CHOLESKY = (type(constraints.lower_cholesky), _CORRELATION)
_DEFINITE = (type(constraints.positive_definite), type(constraints.positive_semidefinite))


def like(value: Any, x: Tensor) -> Any:
    """Return a constant that may be a tensor, with the dtype and device of `x`."""
    return value.to(x) if isinstance(value, Tensor) else value


def clamped(constraint: Any, y: Tensor, dtype: torch.dtype) -> Tensor:
    """Keep rounding, to `dtype` too, from reaching an open bound or passing a closed one."""
    lower, upper = _bounds(constraint, y)
    eps, tiny = torch.finfo(dtype).eps, _tiny(dtype)
    if lower is not None:
        is_open = isinstance(constraint, _OPEN_BELOW)
        y = y.clamp(min=lower + abs(lower) * eps + tiny if is_open else lower)
    if upper is not None:
        is_open = isinstance(constraint, _OPEN_ABOVE)
        y = y.clamp(max=upper - abs(upper) * eps - tiny if is_open else upper)
    return y


def projected(constraint: Any, y: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `y` where it is in the set up to rounding, and elsewhere a point just inside."""
    if isinstance(constraint, _BOUNDED):
        return _into_bounds(constraint, y, dtype)
    if isinstance(constraint, _SIMPLEX):
        return _into_simplex(y, dtype)
    if not isinstance(constraint, (*_CHOLESKY, *_DEFINITE)):
        return y
    if y.ndim < 2 or y.shape[-2] != y.shape[-1]:
        raise ValueError(f"{constraint} needs square matrices, not shape {tuple(y.shape)}.")
    if isinstance(constraint, _DEFINITE):
        values, vectors = torch.linalg.eigh((y + y.mT) / 2)
        size = values.abs().amax(-1, keepdim=True)
        outside = values < -size * rounding_share(dtype)
        if constraint is constraints.positive_definite:
            outside |= size == 0
        raised = torch.where(outside, _MARGIN * or_one(size) - values, 0)
        return (y + y.mT) / 2 + (vectors * raised.unsqueeze(-2)) @ vectors.mT  # type: ignore[no-any-return]
    diagonal = y.diagonal(dim1=-2, dim2=-1)
    y = y.tril(-1) + torch.where(diagonal > 0, diagonal, _MARGIN * _size(y)).diag_embed()
    return y / y.norm(dim=-1, keepdim=True) if isinstance(constraint, _CORRELATION) else y


def off_boundary(constraint: Any, y: Tensor, dtype: torch.dtype, size: float = 0) -> Tensor:
    """Move points on the boundary inside, by the rounding of the largest entry plus `size`."""
    eps = min(torch.finfo(dtype).eps, 2**-23)
    tiny = size * eps + min(torch.finfo(dtype).tiny * 2, 2**-125)
    if not y.numel():
        return y
    if isinstance(constraint, _SIMPLEX):
        return torch.where(y <= 0, eps / y.shape[-1], y)
    if isinstance(constraint, _DEFINITE):
        values = torch.linalg.eigvalsh(y)
        gap = values[..., -1] * max(eps, 16 * y.shape[-1] * 2**-52) + tiny
        shift = torch.where(torch.linalg.cholesky_ex(y).info > 0, gap - values[..., 0], 0)
        return y + shift.unsqueeze(-1).expand_as(values).diag_embed()
    lower, upper = _bounds(constraint, y)
    gap = y.abs().amax() * eps + tiny
    if lower is not None:
        y = torch.where(y <= lower, lower + gap, y)
    return y if upper is None else torch.where(y >= upper, upper - gap, y)


def _bounds(constraint: Any, y: Tensor) -> tuple[Any, Any]:
    """Return the lower and the upper bound. Each is a number, a tensor or None."""
    if not isinstance(constraint, _BOUNDED):
        return None, None
    lower = getattr(constraint, "lower_bound", None)
    return like(lower, y), like(getattr(constraint, "upper_bound", None), y)


def _into_bounds(constraint: Any, y: Tensor, dtype: torch.dtype) -> Tensor:
    lower, upper = (b if b is None else b + torch.zeros_like(y) for b in _bounds(constraint, y))
    size, width = _size(y), None
    if lower is not None and upper is not None:
        width = upper - lower
        if has_values(width) and any_in_batch(~((width > 0) & width.isfinite())):
            raise ValueError(
                f"{constraint} needs finite bounds, the lower below the upper. For a single bound "
                "use constraints.greater_than or less_than."
            )
    for bound, inward, open_kinds in ((lower, 1, _OPEN_BELOW), (upper, -1, _OPEN_ABOVE)):
        if bound is not None:
            depth, near = (y - bound) * inward, bound.abs() * torch.finfo(dtype).eps
            outside = depth <= 0 if isinstance(constraint, open_kinds) else depth < -near
            scale = bound.abs().maximum(size)
            margin = _MARGIN * (scale if width is None else scale.minimum(width))
            y = torch.where(outside, bound + inward * margin, y)
    return y


def _into_simplex(y: Tensor, dtype: torch.dtype) -> Tensor:
    # The nearest point lowers all entries by one amount, and cuts them off at zero.
    counts = torch.arange(1, y.shape[-1] + 1, device=y.device)
    amount = ((y.sort(descending=True).values.cumsum(-1) - 1) / counts).amax(-1, keepdim=True)
    inside = (y - amount).clamp(min=0) * (1 - _MARGIN) + _MARGIN / y.shape[-1]
    total = y.sum(-1, keepdim=True)
    is_member = (y >= 0).all(-1, keepdim=True) & ((total - 1).abs() <= rounding_share(dtype))
    return torch.where(is_member, y / total, inside)


def _size(y: Tensor) -> Tensor:
    return or_one(y.abs().mean())


def _tiny(dtype: torch.dtype) -> float:
    """Return the least gap to keep from zero. float16 needs its subnormal numbers."""
    return 2**-24 if dtype == torch.float16 else torch.finfo(dtype).tiny
