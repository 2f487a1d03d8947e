"""Orthogonal and unitary weights."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .._base.errors import require_choice
from .._base.protocol import Context, Field, Tensors
from ._matrix import MatrixTransform, identity
from ._stiefel import MAPS, Map, nearest_orthonormal, orthonormal


@dataclass(frozen=True)
class Orthogonal(MatrixTransform):
    """`W = B · map(X)`, with orthonormal columns, or rows if it is wide. Unitary if complex.

    `X` keeps the tensor's name and starts at zero, where the weight is the base `<tensor>_base`.
    So weight decay pulls towards the base, and `fr.recenter` moves the base to the present weight
    (Lezcano-Casado 2019). Both have the weight's shape, and no map builds anything much larger. Any
    other weight is projected to the nearest orthogonal one. With `A = tril(X) − tril(X)ᴴ`:

    | map | for a square weight |
    |---|---|
    | `"matrix_exp"` | `exp(A)` |
    | `"cayley"` | `(I − A/2)⁻¹ (I + A/2)` |
    | `"householder"` | minus the product of the reflections in the columns of `I + tril(X, −1)` |

    Attributes:
        map: By default `"matrix_exp"` for a square weight and `"householder"` for any other.
        batched: Whether the last two of three or more dimensions are the matrices. By default they
            are, except that a convolution is one matrix with a row for each output channel.

    Examples:
        >>> layer, transforms = nn.Linear(2, 5), {"weight": fr.Orthogonal(map="cayley")}
        >>> weight = fr.derive(layer, fr.init(layer, transforms), transforms)["weight"]
        >>> torch.allclose(weight.T @ weight, torch.eye(2), atol=1e-6)
        True
    """

    map: Map | None = None

    stackable = True

    def __post_init__(self) -> None:
        require_choice(self, "map", (*MAPS, None))

    def fields(self, ctx: Context) -> dict[str, Field]:
        self.shape(ctx)
        return {"base": Field(ctx.shape, "state")}

    def right_inverse(self, weight: Tensor, own: Tensors, ctx: Context) -> tuple[Tensor, Tensors]:
        matrix = self.precise(weight, ctx)
        tall = matrix if matrix.shape[-2] >= matrix.shape[-1] else matrix.mT
        error = (tall.mH @ tall - identity(tall.shape[-1], tall)).abs().amax((-2, -1), keepdim=True)
        # A weight that is orthogonal up to the rounding of some map is kept bit for bit.
        eps = torch.finfo(weight.dtype).eps
        allowed = eps if eps > 1e-4 else 32 * eps * tall.shape[-1] ** 0.5
        base = torch.where(error <= allowed, matrix, nearest_orthonormal(matrix))
        return torch.zeros_like(weight), {"base": self.weight(base, ctx).to(weight)}

    def forward(self, x: Tensor, own: Tensors, ctx: Context) -> Tensor:
        matrix = orthonormal(self.matrices(x, ctx), self.matrices(own["base"], ctx), self.map)
        return self.weight(matrix, ctx).to(x.dtype)

    def recenter(self, x: Tensor, own: Tensors, ctx: Context) -> tuple[Tensor, Tensors]:
        """Return the same weight with `x` at zero. Projecting keeps rounding from adding up."""
        base = nearest_orthonormal(self.precise(self.forward(x, own, ctx), ctx))
        return torch.zeros_like(x), {"base": self.weight(base, ctx).to(x)}
