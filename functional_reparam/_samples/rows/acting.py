"""Adapters that act on their layer's input, with another member for each row."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._base import torch_private as private
from ..._base.product import Product
from ..._base.protocol import Tensors
from ..._weights.deferred.acting import as_product
from ..._weights.deferred.readers import Absent
from ..._weights.deferred.weight import Deferred
from ...func._stand_ins.mode import with_stand_ins
from .by_member import by_row, cut_gradient
from .locators import Locator
from .members import Choice, member_keys, no_weight
from .places import Place


class ByRow(Deferred):
    """A weight whose adapters differ from row to row, so that it can only act.

    Args:
        weight: The weight as it was derived.
        choice: The member of each row.
        locator: Says where the layer gets the rows.
        unstacked: The keys of which `weight` was given one member in place of the stack.
    """

    def __init__(
        self, weight: Deferred, choice: Choice, locator: Locator, unstacked: list[str]
    ) -> None:
        super().__init__(weight.chain, weight.given, weight.ctx, weight.start, weight.x)
        self.choice, self.locator, self.unstacked = choice, locator, unstacked

    def with_inputs(self, given: Tensors, x: Any) -> Deferred:
        return ByRow(super().with_inputs(given, x), self.choice, self.locator, self.unstacked)

    def build(self) -> Tensor:
        raise RuntimeError(no_weight(self.chain))

    def read(self) -> Absent:
        return self.absent(no_weight(self.chain))

    def product(self, x: Product) -> Callable[[Tensor, Tensor | None], Tensor]:
        return functools.partial(self._run_layer, x)

    def _run_layer(self, x: Product, input: Tensor, bias: Tensor | None) -> Tensor:
        features = 0 if self.chain.layout.lookup else len(self.chain.shape) - 1
        run = functools.partial(self._run_in_place, x, input, bias)
        return self.locator.layer(self.chain.name, input, input.ndim - features, run)

    def _run_in_place(self, x: Product, input: Tensor, bias: Tensor | None, place: Place) -> Tensor:
        """Run the base on the whole batch, and the adapters row by row under `vmap`."""
        chain, given, ctx, choice = self.chain, self.given, self.ctx, self.choice
        links = chain.links[self.start :]
        first = next(i for i, link in enumerate(links) if member_keys(chain, link))
        base, adapters = as_product(chain, links[:first], x, given, ctx), links[first:]
        keys = [key for link in adapters for key in member_keys(chain, link)]
        others = {key: given[key] for link in adapters for key in link.keys.values()}
        stacks = {key: (choice.stacks if key in self.unstacked else given)[key] for key in keys}

        def one_row(members: Tensors, input: Tensor, plain: Tensor) -> Tensor:
            known = _Known(base, input, bias, plain)
            return as_product(chain, adapters, known, others | members, ctx)(input, bias)

        inputs = place.split(input, choice.count)
        plain = place.split(base(input, bias), choice.count)
        index = choice.index.to(plain.device)
        if not choice.has_base:
            members = {key: stack.index_select(0, index) for key, stack in stacks.items()}
            return place.join(_each_row(one_row, members, inputs, plain))
        # A row without adapters runs a member that is in use, and no gradient leaves it.
        is_adapted = index >= 0
        used = torch.where(is_adapted, index, index.max()).clamp(min=0)
        members = {key: cut_gradient(stack[used], is_adapted) for key, stack in stacks.items()}
        members = {key: value.where(is_adapted.any(), 1) for key, value in members.items()}
        adapted = _each_row(
            one_row, members, cut_gradient(inputs, is_adapted), cut_gradient(plain, is_adapted)
        )
        return place.join(torch.where(by_row(is_adapted, plain), adapted, plain))


def _each_row(
    one_row: Callable[..., Tensor], members: Tensors, inputs: Tensor, plain: Tensor
) -> Tensor:
    mapped = torch.func.vmap(one_row, randomness="different")
    if not private.is_any_autocast_on() or torch.compiler.is_compiling():
        return mapped(members, inputs, plain).to(plain.dtype)
    return with_stand_ins(lambda: mapped(members, inputs, plain))  # vmap alone misleads autocast.


class _Known(Product):
    """The base, whose output for one input has been computed already."""

    def __init__(self, base: Product, input: Tensor, bias: Tensor | None, output: Tensor) -> None:
        self.layer, self.base = base.layer, base
        self.input, self.bias, self.output = input, bias, output

    def __call__(self, input: Tensor, bias: Tensor | None = None) -> Tensor:
        return self.output if input is self.input and bias is self.bias else self.base(input, bias)

    def build(self) -> Tensor:
        return self.base.build()
