"""What peft computes anew when it loads an adapter: a rewritten base, and VeRA's matrices."""

import math

import torch
from torch import Tensor

from ..._base.protocol import Context, Tensors
from ..._base.rows import from_rows, to_rows
from ..._base.tensors import widen
from ...transforms import LoRA


def is_rewritable(name: str, shape: tuple[int, ...]) -> bool:
    """Tell whether PiSSA and OLoRA suit a tensor. peft applies them to its layer's `weight`."""
    return name.endswith(".weight") and len(shape) == 2


def rewritten_base(weight: Tensor, start: str, rank: int, scaling: float, ctx: Context) -> Tensor:
    """Return the base that is left when PiSSA or OLoRA has moved a part of it into the factors."""
    if start != "olora":
        return LoRA(rank, init="pissa").init(weight, ctx)[0]
    rows = widen(to_rows(weight, ctx.layout))
    q, r = torch.linalg.qr(rows)
    rest = rows - scaling * q[:, :rank] @ r[:rank]
    return from_rows(rest, ctx.shape, ctx.layout).to(weight.dtype)


def vera_matrices(seed: int, shapes: dict[str, torch.Size]) -> Tensors:
    """Return the matrices of an adapter that was saved with `save_projection=False`."""
    generator, found = torch.Generator().manual_seed(seed), {}
    for key in ("vera_A", "vera_B"):
        bound = math.sqrt(6 / shapes[key][1])
        found[key] = torch.empty(shapes[key]).uniform_(-bound, bound, generator=generator)
    return found
