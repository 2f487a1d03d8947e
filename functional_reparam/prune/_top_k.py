"""A mask that is chosen anew on every call, and learned through a straight-through gradient."""

from dataclasses import KW_ONLY, dataclass
from typing import Literal

import torch
from torch import Tensor

from .._base.errors import require_count
from .._base.protocol import Context, Field, Tensors, Traits, Transform
from .._base.rows import from_runs, known_layout, require_runs, rows_shape, to_runs
from .._base.tensors import widen
from ._amounts import fraction
from ._select import prune_entries


@dataclass(frozen=True)
class TopK(Transform):
    """`W = X ⊙ M`, where `M` keeps the highest of the trainable scores `<tensor>_scores`.

    The backward pass treats the selection as the identity, so a score's gradient is `X ⊙ ∂L/∂W`,
    and pruned entries can come back. Over trained weights this is movement pruning (Sanh et al.
    2020), and over frozen ones edge-popup (Ramanujan et al. 2020). The scores start as `|X|`.
    Counts and ties are as in `fr.prune.masks`, and NaN ranks as infinity.

    Attributes:
        sparsity: The fraction of entries that is pruned.
        over: Where entries compete: in the whole `"tensor"`, within each `"output"`, or, for a
            number m, within each run of m inputs. `TopK(0.5, over=4)` is 2:4. With `"global"`,
            all tensors of the module whose `TopK` is equal to this one compete.
        learned: False stores no scores and ranks by `|X|`. The whole gradient of `W` then passes
            to `X`, pruned entries included.

    Examples:
        >>> layer, transforms = nn.Linear(4, 2), {"weight": fr.prune.TopK(0.75)}
        >>> params, buffers = fr.init(layer, transforms)
        >>> list(params)
        ['weight', 'weight_scores', 'bias']
        >>> fr.derive(layer, params, transforms)["weight"].count_nonzero()
        tensor(2)
    """

    sparsity: float
    _: KW_ONLY
    over: Literal["tensor", "output", "global"] | int = "tensor"
    learned: bool = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "sparsity", float(fraction(self.sparsity, "TopK's sparsity")))
        if not isinstance(self.learned, bool):
            raise ValueError(f"TopK's learned must be True or False, not {self.learned!r}.")
        if not isinstance(self.over, str):
            require_count(self, "over")
        elif self.over not in ("tensor", "output", "global"):
            raise ValueError(
                f"TopK's over must be 'tensor', 'output', 'global' or a number of inputs, not "
                f"{self.over!r}."
            )

    def fields(self, ctx: Context) -> dict[str, Field]:
        if self.over == "output":
            known_layout(ctx.name, ctx.shape, ctx.layout, "TopK(over='output')")
        elif isinstance(self.over, int):
            require_runs(ctx.name, ctx.shape, ctx.layout, self.over, f"TopK(over={self.over})")
        elif self.over == "global" and (
            self.share is not None or ctx.name not in self._rivals(ctx)
        ):
            raise ValueError(
                f"TopK(over='global') ranks the module's own tensors, each by scores of its own, "
                f"so it cannot be shared or stand on the owned tensor {ctx.name!r}."
            )
        return {"scores": Field(ctx.shape, "trainable")} if self.learned else {}

    def right_inverse(self, weight: Tensor, own: Tensors, ctx: Context) -> tuple[Tensor, Tensors]:
        if not self.learned:
            return weight, {}
        if "scores" not in own:
            return weight, {"scores": weight.abs()}
        # Learned scores stay, unless they would hide a part of the weight.
        hides = ((weight != 0) & ~self._kept(own["scores"], own, ctx)).any()
        scores = own["scores"]
        return weight, {"scores": torch.where(hides, weight.abs().to(scores.dtype), scores)}

    def forward(self, x: Tensor, own: Tensors, ctx: Context) -> Tensor:
        if not self.learned:
            return x - x.detach() * ~self._kept(x.abs(), own, ctx)
        scores = own["scores"]
        return x * (scores - scores.detach() + self._kept(scores, own, ctx)).to(x.dtype)

    def _now_kept(self, x: Tensor, own: Tensors, ctx: Context) -> Tensor:
        """Return the entries that are kept now."""
        return self._kept(own["scores"] if self.learned else x.abs(), own, ctx)

    @property
    def traits(self) -> Traits:
        if self.over != "global":
            return Traits(deterministic=True)
        return Traits(deterministic=True, peers=True, borrows="scores" if self.learned else "x")

    def _rivals(self, ctx: Context) -> list[str]:
        return [peer.name for peer in ctx.peers() if peer.transform == self]

    def _kept_globally(self, scores: Tensor, own: Tensors, ctx: Context) -> Tensor:
        # While the originals are being made, the later tensors have no scores yet.
        names = [name for name in self._rivals(ctx) if f"of {name}" in own or name == ctx.name]

        def choose() -> Tensors:
            pool = [scores if name == ctx.name else own[f"of {name}"].detach() for name in names]
            flat = [
                widen(x if self.learned else x.abs()).reshape(-1).to(scores.device) for x in pool
            ]
            sizes = [len(part) for part in flat]
            kept = prune_entries(torch.cat(flat), None, round(self.sparsity * sum(sizes)))
            return dict(zip(names, kept.split(sizes), strict=True))

        return (
            ctx.once(("TopK", self.name, self.sparsity, *names), choose)[ctx.name]
            .reshape(ctx.shape)
            .to(scores.device)
        )

    def _kept(self, scores: Tensor, own: Tensors, ctx: Context) -> Tensor:
        scores = widen(scores.detach())
        if self.over == "global":
            return self._kept_globally(scores, own, ctx)
        if self.over == "tensor":
            count = round(self.sparsity * scores.numel())
            return prune_entries(scores.reshape(-1), None, count).reshape(ctx.shape)
        inputs = rows_shape(ctx.shape, ctx.layout)[1]
        rows = to_runs(scores, ctx.layout, inputs if self.over == "output" else self.over)
        kept = prune_entries(rows, None, round(self.sparsity * rows.shape[-1]))
        return from_runs(kept, ctx.shape, ctx.layout)
