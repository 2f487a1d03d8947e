"""Links that act on their layer's input, in place of building its weight."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from .._base.autocast import without_autocast
from .._base.product import Operation, Product
from .._base.protocol import Context
from .._base.torch_private import PARAMETERS
from .._modules.operations import operation_of
from .._modules.survey import Slot
from .chain import Chain, Link


def acting_links(chain: Chain, slot: Slot, layer: nn.Module) -> tuple[int, Operation | None]:
    """How many links at the chain's end the layer can run, and what it does with a weight."""
    if not chain.links or not _acts(chain, chain.links[-1], True):
        return 0, None
    sites = list(slot.sites.values())
    if sites[0][1:] != (PARAMETERS, "weight") or sites.count(sites[0]) < len(sites):
        return 0, None
    operation = None if "forward" in layer.__dict__ else operation_of(layer)
    if operation is None or operation.layout != chain.layout:
        return 0, None
    if "bias" not in layer.__dict__[PARAMETERS] and not chain.layout.lookup:
        return 0, None
    count = 0
    for link in reversed(chain.links):
        if not _acts(chain, link, type(operation) is Operation):
            break
        count += 1
        if link.transform.on_input is None:  # `linear` takes a built input.
            break
    return count, operation


def _acts(chain: Chain, link: Link, is_linear: bool) -> bool:
    transform = link.transform
    if transform.on_input is None and not (is_linear and transform.linear is not None):
        return False
    roles = [chain.declared[key].role for key in link.keys.values() if key in chain.declared]
    return not (transform._has_step and "state" in roles)


def run_layer(
    weight: Any, operation: Any, bias: Tensor | None, input: Tensor, size: list[int] | None = None
) -> Tensor:
    """Do what the layer's own `forward(input)` would, with a built or an unbuilt weight."""
    if size is not None:
        operation = operation.sized(input, size)
    if isinstance(weight, Tensor):
        return operation.finish(operation(input, weight, bias), input)  # type: ignore[no-any-return]
    return weight.run(operation, input, bias)  # type: ignore[no-any-return]


def composed(
    chain: Chain, links: Sequence[Link], x: Product, given: Mapping[str, Tensor], ctx: Context
) -> Product:
    """The weight that these links make of `x`, as a product."""
    for link in links:
        x = _Acted(chain, link, x, link.own(given), ctx)
    return x


class _Acted(Product):
    def __init__(self, chain: Chain, link: Link, below: Product, own: Any, ctx: Context) -> None:
        self.layer, self.chain, self.link = below.layer, chain, link
        self.below, self.own, self.ctx = below, own, ctx

    def __call__(self, input: Tensor, bias: Tensor | None = None) -> Tensor:
        transform: Any = self.link.transform
        if transform.on_input is None:
            return transform.linear(self.below.build(), self.own, self.ctx, input, bias)  # type: ignore[no-any-return]
        return transform.on_input(self.below, self.own, self.ctx, input, bias)  # type: ignore[no-any-return]

    def build(self) -> Tensor:
        x = self.below.build()
        device = (x[0] if isinstance(x, tuple) else x).device.type
        return without_autocast(device, lambda: self.chain.run(self.link, x, self.own, self.ctx)[0])
