"""`torch.distributions` transforms and constraints, as transforms."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, distributions

from ._protocol import Context, Tensors, Transform


def from_distributions(source: Any) -> Transform:
    """Adapt a transform, or the one that torch registers for a constraint."""
    if isinstance(source, distributions.constraints.Constraint):
        source = distributions.transform_to(source)
    return DistributionTransform(source)


@dataclass(frozen=True)
class DistributionTransform(Transform):
    """A `torch.distributions` transform, with its inverse."""

    transform: distributions.Transform

    def input_shape(self, ctx: Context) -> Sequence[int] | None:
        return tuple(self.transform.inverse_shape(ctx.shape))

    def right_inverse(self, weight: Tensor, own: Tensors, ctx: Context) -> tuple[Any, Tensors]:
        return self.transform.inv(weight), own

    def forward(self, x: Tensor, own: Tensors, ctx: Context) -> Tensor:
        weight: Tensor = self.transform(x)
        return weight
