"""What a deferred weight knows of `rows=`. The work is done in `_batch/`."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..chain import Chain, Link


def member_keys(chain: Chain, link: Link) -> list[str]:
    """Return the trainable keys of a link that can act on its layer's input."""
    acts = link.transform.on_input is not None or link.transform.linear is not None
    return trainable_keys(chain, link) if acts else []


def trainable_keys(chain: Chain, link: Link) -> list[str]:
    """Return the keys of a link that train over a frozen weight."""
    owned = [key for key in link.keys.values() if key in chain.declared]
    return [key for key in owned if chain.declared[key].role == "trainable"]


class Rows:
    """Marks the weights that differ from row to row.

    Attributes:
        run: Gives a layer's output, from the chain, its acting links, their input, their tensors,
            the context, and the layer's input and bias. The call sets it.
    """

    run: Callable[..., Tensor]

    def require_adapters_last(self, chain: Chain, start: int) -> None:
        """Refuse a chain in which a link that cannot act follows an adapter that does."""
        adapts = [bool(member_keys(chain, link)) for link in chain.links]
        if True in adapts[start:] and False in adapts[adapts.index(True) :]:
            raise ValueError(self.no_weight(chain))

    def attach(self, chain: Chain, value: Any) -> None:
        """Have a deferred weight with adapters follow these rows."""
        if not isinstance(value, Tensor) and any([member_keys(chain, k) for k in chain.links]):  # noqa: C419
            value.rows = self

    @staticmethod
    def no_weight(chain: Chain) -> str:
        return (
            f"With rows, {chain.name!r} has no single weight. But one is needed: a link follows "
            "the adapters, code outside its layer or a From reads it, or it is tied. Leave it "
            "without an adapter, or map a call for one row over the members with fr.func.vmap."
        )
