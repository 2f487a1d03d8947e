"""A checksum of a function's results, which shows if a recomputation has gone another way."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._base import torch_private as private
from .._base.tensors import widen

# Larger entries count as this. A masked logit would otherwise excuse any change in the others.
_LARGEST = 100.0


def digest_of(results: Sequence[Tensor]) -> Tensor:
    """Return a row for each result: a weighted sum of it, and how far rounding may move that."""
    rows = []
    with private.without_function_modes():
        for result in results:
            if result.is_floating_point() and result.layout == torch.strided and result.numel():
                x = widen(result.detach()).nan_to_num().clamp(-_LARGEST, _LARGEST)
                signs = torch.arange(x.shape[-1] if x.ndim else 1, device=x.device).cos()
                rounding = max(1e-3, 8 * torch.finfo(result.dtype).eps)
                row = torch.stack([(x * signs).sum(), rounding * torch.linalg.vector_norm(x)])
                rows.append(row.to(results[0].device, torch.float32))
        return torch.stack(rows) if rows else torch.zeros(0, 2)


def require_same(first: Tensor, second: Tensor, name: str) -> None:
    """Raise unless two digests agree."""
    if not private.has_values(first):
        return
    # A result that is all rounding, such as a gradient that should be zero, may move freely.
    allowed = first[:, 1] + 1e-3 * first[:, 1].sum()
    if first.shape != second.shape or private.any_in_batch((first - second)[:, 0].abs() > allowed):
        raise RuntimeError(
            f"The function under fr.func.{name} gave another result when it was recomputed, so its "
            "derivative would be wrong. It may depend only on its arguments and on random "
            "generators: pass what changes as an argument."
        )
