"""What is known of layer classes."""

from torch import nn

from .._base.layout import ASSUMED, IN_OUT, LOOKUP, OUT_IN, Layout
from .._base.torch_private import BUFFERS, NORM_LAYER
from .survey import Survey

CONVOLUTIONS = (
    nn.Conv1d,
    nn.Conv2d,
    nn.Conv3d,
    nn.ConvTranspose1d,
    nn.ConvTranspose2d,
    nn.ConvTranspose3d,
)
_PROJECTIONS = ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight")


def is_conv1d(cls: type) -> bool:
    """Return whether this is transformers' Conv1D, a linear layer stored as (in, out)."""
    return cls.__name__ == "Conv1D" and cls.__module__.startswith("transformers.")


def layout_of(owner: nn.Module, attribute: str, ndim: int) -> Layout:
    """Read a tensor's layout from the module that holds it."""
    if ndim < 2:
        return ASSUMED
    if attribute == "weight":
        if isinstance(owner, (nn.Linear, nn.Bilinear)):
            return OUT_IN
        if isinstance(owner, CONVOLUTIONS):
            return Layout(1, 0, owner.groups) if owner.transposed else Layout(0, 1, owner.groups)
        if isinstance(owner, (nn.Embedding, nn.EmbeddingBag)):
            return LOOKUP
        if any(is_conv1d(cls) for cls in type(owner).__mro__):
            return IN_OUT
    if isinstance(owner, (nn.RNNBase, nn.RNNCellBase)) and attribute.startswith("weight_"):
        return OUT_IN
    if isinstance(owner, nn.MultiheadAttention) and attribute in _PROJECTIONS:
        return OUT_IN
    return ASSUMED


def is_stock(cls: type) -> bool:
    """Return whether a class is one of torch's own layers, whose forward is known to behave."""
    return cls.__module__.startswith("torch.nn.modules.")


STATISTICS = ("running_mean", "running_var")


def statistics_of(survey: Survey) -> set[str]:
    """Return the first names of all running statistics."""
    return {
        name
        for name, slot in survey.slots.items()
        for index, kind, attribute in slot.sites.values()
        if kind == BUFFERS and attribute in STATISTICS
        if isinstance(survey.modules[index], NORM_LAYER)
    }
