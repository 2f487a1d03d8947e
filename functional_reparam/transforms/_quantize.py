"""Fake quantization: weights on a grid, with a straight-through gradient."""

import math
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from .._base.errors import require_choice, require_count
from .._base.protocol import Context, Field, Tensors, Traits, Transform
from .._base.rows import from_rows, rows_shape, to_rows
from .._base.tensors import or_one, widen
from .._base.torch_private import any_in_batch, has_values

_MOST_BITS = 16
# The search for a grid that a weight already lies on takes one pass for each level.
_MOST_BITS_SEARCHED = 8
_PROBE = 8
_SCALE_OF_ZEROS = 2.0**-10


@dataclass(frozen=True)
class Quantize(Transform):
    """`W = s · clamp(round(X / s), low, high)`, differentiated as if `round` were the identity.

    This is fake quantization (Jacob et al. 2018) with the straight-through estimator (Bengio et
    al. 2013): `X` keeps its precision, and `W` has at most `2^bits` values for each scale `s`.
    Zero is always one of them, so `(Mask(), Quantize(4))` keeps its zeros.

    | | `low`, `high` | computed `s` |
    |---|---|---|
    | symmetric | `∓(2^(bits−1) − 1)` | `max(abs(X)) / high` |
    | affine | `−z`, `2^bits − 1 − z` | `(max(X, 0) − min(X, 0)) / (2^bits − 1)` |

    A computed scale, and with it the zero point `z = round(−min(X, 0) / s)`, follows `X` at every
    call and is a constant in derivatives, so the gradient reaches `X` unchanged.

    Attributes:
        bits: From 2 to 16, or from 1 if affine.
        affine: Shift the grid by a whole zero point, to cover a lopsided range.
        per: What shares a scale: the `"tensor"`, each output `"channel"`, or each group of this
            many consecutive inputs of a channel. The last group may be shorter. A vector counts
            as one channel.
        learned: Store the scale as `<tensor>_log_scale`, so that it stays positive, and `z` as
            `<tensor>_zero_point`, both (channels, groups). They are trainable when `X` is, with
            the derivatives of Esser et al. 2020: an entry that is clamped has none in `X`.

    Examples:
        >>> layer, transforms = nn.Linear(4, 1, bias=False), {"weight": fr.Quantize(3)}
        >>> originals = {"weight": torch.tensor([[3.0, -1.2, 0.4, 1.7]])}
        >>> fr.derive(layer, originals, transforms)["weight"]
        tensor([[ 3., -1.,  0.,  2.]])
    """

    bits: int
    affine: bool = field(default=False, kw_only=True)
    per: Literal["tensor", "channel"] | int = field(default="channel", kw_only=True)
    learned: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        require_count(self, "bits")
        require_choice(self, "affine", (False, True))
        require_choice(self, "learned", (False, True))
        if self.bits > _MOST_BITS:
            raise ValueError(f"Quantize's bits must be at most {_MOST_BITS}, not {self.bits}.")
        if self.bits == 1 and not self.affine:
            raise ValueError(
                "A symmetric grid of 1 bit holds nothing but zero. Use 2 bits for the three values "
                "-s, 0 and s, or affine=True."
            )
        if self.per not in ("tensor", "channel") and (type(self.per) is not int or self.per < 1):
            raise ValueError(
                f"Quantize's per must be 'tensor', 'channel' or a group size, not {self.per!r}."
            )

    def fields(self, ctx: Context) -> dict[str, Field]:
        if 0 in ctx.shape:
            raise ValueError(f"Quantize needs entries, but {ctx.name!r} has shape {ctx.shape}.")
        if not self.learned:
            return {}
        scale = Field(self._sizes(ctx)[:2])
        return {"log_scale": scale, "zero_point": scale} if self.affine else {"log_scale": scale}

    def right_inverse(self, weight: Tensor, own: Tensors, ctx: Context) -> tuple[Tensor, Tensors]:
        if not weight.is_floating_point():
            raise ValueError(
                f"Quantize needs a real floating-point weight, but {ctx.name!r} is {weight.dtype}."
            )
        if not self.learned:
            return weight, own
        groups, rounding = self._split(weight, ctx), torch.finfo(weight.dtype).eps
        fitted = self._fit(groups, rounding)
        if own:  # A learned grid stays wherever the weight lies on it.
            stays = _agree(self._on_learned_grid(groups, own), groups, rounding)[..., 0]
            fitted = {k: torch.where(stays, own[k], v.to(own[k].dtype)) for k, v in fitted.items()}
        return weight, fitted

    def forward(self, x: Tensor, own: Tensors, ctx: Context) -> Tensor:
        if self.learned:
            grid = self._on_learned_grid(self._split(x, ctx), own)
            return self._join(grid, ctx).to(x.dtype)
        grid = self._on_computed_grid(self._split(x.detach(), ctx))
        return _straight_through(x, self._join(grid, ctx).to(x.dtype))

    @property
    def traits(self) -> Traits:
        by_output = self.per != "tensor"
        return Traits(deterministic=True, uses_layout=by_output, grid=by_output)

    @property
    def _steps(self) -> int:
        """The steps from zero to the grid's end, or for an affine grid from end to end."""
        return (1 << self.bits) - 1 if self.affine else (1 << (self.bits - 1)) - 1

    def _range(self, groups: Tensor) -> tuple[Tensor, Tensor]:
        """Return the two ends of what `_steps` must cover."""
        low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
        if self.affine:
            return low.clamp(max=0), high.clamp(min=0)
        return torch.zeros_like(low), torch.maximum(high, -low)

    def _on_computed_grid(self, groups: Tensor) -> Tensor:
        levels, scale, _ = self._computed_levels(groups)
        return levels * scale

    def _on_learned_grid(self, groups: Tensor, own: Tensors) -> Tensor:
        levels, scale, _ = self._learned_levels(groups, own)
        return levels * scale

    def _levels(self, x: Tensor, own: Tensors, ctx: Context) -> tuple[Tensor, Tensor, Tensor]:
        """Return, for each group: its entries' levels, its scale, and how many levels lie below
        zero.
        """
        groups = self._split(x, ctx)
        return self._learned_levels(groups, own) if self.learned else self._computed_levels(groups)

    def _computed_levels(self, groups: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        low, high = self._range(groups)
        scale = (high - low) / self._steps
        levels = (groups / or_one(scale)).round()
        if not self.affine:
            return levels, scale, torch.full_like(scale, self._steps)
        # At a tie both ends may round inward, and quantizing again would find a finer grid.
        bottom = (low / or_one(scale)).round()
        top = bottom + self._steps
        return torch.where(groups == high, top, torch.minimum(levels, top)), scale, -bottom

    def _learned_levels(self, groups: Tensor, own: Tensors) -> tuple[Tensor, Tensor, Tensor]:
        scale = widen(own["log_scale"]).exp()[..., None]
        ratio = groups / scale
        levels = _straight_through(ratio, ratio.detach().round())
        if self.affine:
            zero = widen(own["zero_point"])[..., None]
            low = -_straight_through(zero, zero.detach().round().clamp(0, self._steps))
            high = low + self._steps
        else:
            high = torch.full_like(scale, self._steps)
            low = -high
        return torch.where(levels < low, low, torch.where(levels > high, high, levels)), scale, -low

    def _fit(self, groups: Tensor, rounding: float) -> Tensors:
        low, high = self._range(groups)
        scale = self._grid_underneath(groups, high - low, rounding)
        # Zeros fit any scale, but train only under one of the right size.
        largest = scale.amax()
        scale = torch.where(scale > 0, scale, torch.where(largest > 0, largest, _SCALE_OF_ZEROS))
        fitted = {"log_scale": scale.log()[..., 0]}
        if self.affine:
            fitted["zero_point"] = (low / scale).round().abs()[..., 0]
        return fitted

    def _grid_underneath(self, groups: Tensor, span: Tensor, rounding: float) -> Tensor:
        """Return the computed scale, or that of a grid which holds the group without using all
        levels.
        """
        scale = span / self._steps
        if self.bits > _MOST_BITS_SEARCHED or not has_values(groups):
            return scale
        probe = groups.abs().topk(min(_PROBE, groups.shape[-1])).values
        searching = ~_lies_on(groups, scale, rounding)
        for steps in range(self._steps - 1, 0, -1):
            if any_in_batch(searching & _lies_on(probe, span / steps, rounding)):
                found = searching & _lies_on(groups, span / steps, rounding)
                scale, searching = torch.where(found, span / steps, scale), searching & ~found
        return scale

    def _sizes(self, ctx: Context) -> tuple[int, int, int]:
        """Return the number of channels, of groups in each, and of entries in each of those."""
        channels, length = self._matrix_shape(ctx)
        size = length if isinstance(self.per, str) else min(self.per, length)
        return channels, -(-length // size), size

    def _is_one_channel(self, ctx: Context) -> bool:
        return self.per == "tensor" or len(ctx.shape) < 2

    def _matrix_shape(self, ctx: Context) -> tuple[int, int]:
        if self._is_one_channel(ctx):
            return 1, math.prod(ctx.shape)
        return rows_shape(ctx.shape, ctx.layout)

    def _split(self, x: Tensor, ctx: Context) -> Tensor:
        channels, groups, size = self._sizes(ctx)
        whole = self._is_one_channel(ctx)
        rows = widen(x.reshape(1, -1) if whole else to_rows(x, ctx.layout))
        if rows.shape[1] < groups * size:  # Zeros change no range, which always includes them.
            rows = functional.pad(rows, (0, groups * size - rows.shape[1]))
        return rows.reshape(channels, groups, size)

    def _join(self, groups: Tensor, ctx: Context) -> Tensor:
        rows = groups.flatten(1)[:, : self._matrix_shape(ctx)[1]]
        if self._is_one_channel(ctx):
            return rows.reshape(ctx.shape)
        return from_rows(rows, ctx.shape, ctx.layout)


def _straight_through(x: Tensor, value: Tensor) -> Tensor:
    """Return exactly `value`, with the derivatives of `x`.

    torch's fused operator has no forward mode.
    """
    return (x - x.detach()) + value


def _lies_on(groups: Tensor, scale: Tensor, rounding: float) -> Tensor:
    return _agree((groups / or_one(scale)).round() * scale, groups, rounding)


def _agree(grid: Tensor, groups: Tensor, rounding: float) -> Tensor:
    """Return, for each group, whether the two differ only by the weight's and the arithmetic's
    rounding.
    """
    share = max(rounding, 16 * torch.finfo(groups.dtype).eps)
    error = (grid - groups).abs().amax(-1, keepdim=True)
    return error <= share * groups.abs().amax(-1, keepdim=True)
