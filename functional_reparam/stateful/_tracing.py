"""A derived weight under `torch.fx`, whose tracer would take any tensor for a constant."""

from typing import Any

from torch import Tensor, nn

from .._weights.deferred.weight import Deferred
from ._sites import Site


def traced_weight(tracer: Any, site: Site, reader: nn.Module, attribute: str) -> Any:
    """Return a node that derives the weight whenever the graph runs."""
    if site.must_derive_once(reader):
        raise RuntimeError(
            f"torch.fx cannot trace a read of {site.weight.chain.name!r}, which is random, "
            "stateful or written. Make its layer a leaf, or trace the plain module and pass the "
            "result to fr.as_module."
        )
    if reader is not tracer.root:  # The graph then holds the layer itself.
        return tracer.create_proxy("call_function", getattr, (reader, attribute), {})
    context = site.weight.chain.context(site.training(reader))

    def derive(given: dict[str, Tensor]) -> Tensor:
        value = site.derive(given, context)[0]
        return value.build() if isinstance(value, Deferred) else value

    return tracer.create_proxy("call_function", derive, (site.given(reader),), {})
