"""Links that act on their layer's input, in place of building its weight."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from ..._base.autocast import without_autocast
from ..._base.layout import OUT_IN
from ..._base.product import Product
from ..._base.protocol import Context
from ..._base.torch_private import PARAMETERS
from ..._modules.operations import operation_of
from ..._modules.survey import Slot
from ..chain import Chain, Link


def acting_links(chain: Chain, slot: Slot, modules: Sequence[nn.Module]) -> int:
    """Count the links at the chain's end that each of its layers can run on its input.

    A tied weight acts only if every link has the trait `ties`. Its `x.layer` may then be an
    embedding, under a linear layer's layout.
    """
    sites = list(slot.sites.values())
    ties = all([link.traits.ties for link in chain.links])
    if not ties and sites.count(sites[0]) < len(sites):
        return 0
    return min([_count(chain, modules[site[0]], site[1:], ties) for site in sites])


def _count(chain: Chain, layer: nn.Module, place: tuple[str, str], ties: bool) -> int:
    operation = None if "forward" in layer.__dict__ else operation_of(layer)
    if operation is None or place != (PARAMETERS, "weight"):
        return 0
    is_lookup = operation.layout.lookup
    if operation.layout != chain.layout and not (ties and is_lookup and chain.layout == OUT_IN):
        return 0
    if "bias" not in layer.__dict__[PARAMETERS] and not is_lookup:
        return 0
    return count_on_input(chain)


def count_on_input(chain: Chain) -> int:
    """Count the links at the chain's end that have `on_input` and no state."""
    count = 0
    for link in reversed(chain.links):
        if link.is_stateful or link.transform.on_input is None:
            break
        count += 1
    return count


def as_product(
    chain: Chain, links: Sequence[Link], x: Product, given: Mapping[str, Tensor], ctx: Context
) -> Product:
    """Return the weight that these links make of `x`, as a product."""
    for link in links:
        x = _Acted(chain, link, x, link.own(given), ctx)
    return x


class _Acted(Product):
    def __init__(self, chain: Chain, link: Link, below: Product, own: Any, ctx: Context) -> None:
        self.layer, self.chain, self.link = below.layer, chain, link
        self.below, self.own, self.ctx = below, own, ctx

    def __call__(self, input: Tensor, bias: Tensor | None = None) -> Tensor:
        transform: Any = self.link.transform
        return transform.on_input(self.below, self.own, self.ctx, input, bias)  # type: ignore[no-any-return]

    def build(self) -> Tensor:
        x = self.below.build()
        device = (x[0] if isinstance(x, tuple) else x).device.type
        return without_autocast(device, lambda: self.chain.run(self.link, x, self.own, self.ctx)[0])
