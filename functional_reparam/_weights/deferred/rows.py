"""Other adapters for each row of a batch."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._base.errors import describe
from ..._base.product import Product
from ..._base.protocol import Context, Tensors
from ..._base.tensors import tensors_in
from ..._base.torch_private import any_in_batch, has_values
from ..chain import Chain, Link
from ..plan import Plan
from .acting import composed


def member_keys(chain: Chain, link: Link) -> list[str]:
    """The keys that gain a leading dimension: the trainable ones of an adapter."""
    if link.transform.on_input is None and link.transform.linear is None:
        return []
    owned = [key for key in link.keys.values() if key in chain.declared]
    return [key for key in owned if chain.declared[key].role == "trainable"]


def check_members(plan: Plan, tensors: Tensors, strict: bool, rows: object) -> Tensors:
    """`Plan.check` for originals whose adapters are stacks."""
    if not isinstance(rows, Tensor) or rows.dtype not in (torch.int32, torch.int64):
        came = rows.dtype if isinstance(rows, Tensor) else describe(rows)
        raise TypeError(f"rows must be a tensor of integers, not {came}.")
    if rows.ndim != 1 or not len(rows):
        raise ValueError(f"rows needs one entry for each row, but has shape {tuple(rows.shape)}.")
    keys = [key for c in plan.chains.values() for link in c.links for key in member_keys(c, link)]
    if not keys:
        raise ValueError("rows chooses among adapters, but transforms has none, such as fr.LoRA.")
    stacks = {key: tensors[key] for key in keys if isinstance(tensors.get(key), Tensor)}
    for key in keys:
        if key in plan.nested:
            raise ValueError(f"rows cannot choose a member of {key!r}, which has a chain.")
        if key in stacks and (
            stacks[key].shape[1:] != plan.shapes[key] or len(stacks[key]) != len(stacks[keys[0]])
        ):
            raise ValueError(
                f"With rows, originals[{key!r}] must be a stack of members of shape "
                f"{plan.shapes[key]}, as many as in {keys[0]!r}, but it has shape "
                f"{tuple(stacks[key].shape)}. Build it with torch.stack."
            )
    checked = plan.check(tensors | {key: t.detach()[0] for key, t in stacks.items()}, strict)
    count = len(stacks[keys[0]])
    if has_values(rows) and any_in_batch((rows < -1) | (rows >= count)):
        raise ValueError(f"rows must lie from -1 to {count - 1}, since there are {count} members.")
    return checked | stacks


class Rows:
    """The member that each row of the batch uses.

    Args:
        index: One member for each row, or -1 for none.
        arguments: Those of `forward`, or None for another method, which may reshape the batch.
    """

    def __init__(self, index: Tensor, arguments: object) -> None:
        self.count, self.member, self.is_adapted = len(index), index.clamp(min=0), index >= 0
        self.shapes = [tuple(tensor.shape) for tensor in tensors_in(arguments) if tensor.ndim]

    def run(
        self,
        chain: Chain,
        links: Sequence[Link],
        x: Product,
        given: Mapping[str, Tensor],
        ctx: Context,
        input: Tensor,
        bias: Tensor | None,
    ) -> Tensor:
        """Run the base on the whole batch, and the adapters row by row under `vmap`."""
        self._require_batch_first(chain, input)
        first = next(i for i, link in enumerate(links) if member_keys(chain, link))
        base, adapters = composed(chain, links[:first], x, given, ctx), links[first:]
        keys = [key for link in adapters for key in member_keys(chain, link)]
        others = {key: given[key] for link in adapters for key in link.keys.values()}

        def one_row(members: Tensors, input: Tensor, plain: Tensor) -> Tensor:
            known = _Known(base, input, bias, plain)
            return composed(chain, adapters, known, others | members, ctx)(input, bias)

        plain = base(input, bias).unflatten(0, (self.count, -1))
        index = self.member.to(plain.device)
        members = {key: given[key].index_select(0, index) for key in keys}
        mapped = torch.func.vmap(one_row, randomness="different")
        adapted = mapped(members, input.unflatten(0, (self.count, -1)), plain)
        is_adapted = self.is_adapted.to(plain.device).reshape(-1, *[1] * (plain.ndim - 1))
        return torch.where(is_adapted, adapted, plain).flatten(0, 1)

    def _require_batch_first(self, chain: Chain, input: Tensor) -> None:
        shape, count = tuple(input.shape), self.count
        features = 0 if chain.layout.lookup else len(chain.shape) - 1
        leading = shape[: len(shape) - features]
        fits = bool(leading) and leading[0] % count == 0
        if fits and leading[0] != count and self.shapes:
            # Repeated rows come from flattening an argument's leading dimensions.
            batched = [each for each in self.shapes if each[0] % count == 0]
            sizes = [math.prod(each[:end]) for each in batched for end in range(1, len(each) + 1)]
            fits = leading[0] in sizes and leading[1:2] != (count,)
        if not fits:
            raise RuntimeError(
                f"rows has {count} entries, but the layer of {chain.name!r} gets an input of shape "
                f"{shape}, whose first dimension is not the batch. Sequence-first layers and "
                "routed experts cannot follow rows: leave them without an adapter."
            )

    def require_adapters_last(self, plan: Plan, chain: Chain, start: int) -> None:
        """Refuse a chain whose adapters are not all among the links that act from `start` on."""
        adapts = [bool(member_keys(chain, link)) for link in chain.links]
        if True in adapts:
            if adapts.index(True) < start or False in adapts[adapts.index(True) :]:
                raise ValueError(self.no_weight(chain))
            require_batch_first(plan, chain.name)

    def attach(self, chain: Chain, value: Any) -> None:
        """Have a deferred weight with adapters follow these rows."""
        if any([member_keys(chain, link) for link in chain.links]):  # noqa: C419
            if isinstance(value, Tensor):
                raise ValueError(self.no_weight(chain))
            value.rows = self

    def no_weight(self, chain: Chain) -> str:
        return (
            f"With rows, {chain.name!r} has no single weight. But one is needed: a link follows "
            "the adapters, the module's code reads it, it is tied, or its layer has a forward of "
            "its own. Leave it without an adapter, or make one call for each member."
        )


def require_batch_first(plan: Plan, name: str) -> None:
    """Refuse a layer that is known not to see the batch in order."""
    parts = plan.given[name].split(".")
    for end in range(len(parts)):
        index, _ = plan.survey.owner(".".join([*parts[:end], "weight"]))
        around: Any = plan.survey.modules[index or 0]
        # torch's transformer layers keep the flag in their attention.
        flagged = (around, getattr(around, "self_attn", None))
        is_routed = end and parts[end - 1] == "experts"
        if is_routed or False in [getattr(module, "batch_first", True) for module in flagged]:
            kind = "a routed expert" if is_routed else "a module with batch_first=False"
            raise ValueError(
                f"rows needs the batch as each layer's first dimension, but {name!r} belongs to "
                f"{kind}. Leave it without an adapter."
            )


class _Known(Product):
    """The base, whose output for one input has been computed already."""

    def __init__(self, base: Product, input: Tensor, bias: Tensor | None, output: Tensor) -> None:
        self.layer, self.base = base.layer, base
        self.input, self.bias, self.output = input, bias, output

    def __call__(self, input: Tensor, bias: Tensor | None = None) -> Tensor:
        return self.output if input is self.input and bias is self.bias else self.base(input, bias)

    def build(self) -> Tensor:
        return self.base.build()
