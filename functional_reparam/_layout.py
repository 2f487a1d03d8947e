"""Which dimension of a weight is its layer's output, and which its input."""

from dataclasses import KW_ONLY, dataclass

from torch import nn


@dataclass(frozen=True)
class Layout:
    """The meaning of a weight's dimensions.

    Layouts are read from the module that owns the weight. For a layer of your own, state one
    with any transform's `layout=`.

    Attributes:
        out_dim: The dimension that indexes the layer's outputs.
        in_dim: The dimension that indexes its inputs.
        groups: The groups of a convolution. They divide dimension 0, and dimension 1 holds one
            group's share.
        lookup: Whether the layer's input is an index, as an embedding's is.
        known: False when the layer is not recognised and (out, in, ...) is only assumed.

    Examples:
        >>> mask = fr.Mask(layout=fr.Layout(out_dim=1, in_dim=0))  # for y = x @ weight
    """

    out_dim: int = 0
    in_dim: int = 1
    groups: int = 1
    _: KW_ONLY
    lookup: bool = False
    known: bool = True

    def __post_init__(self) -> None:
        if self.out_dim == self.in_dim or self.groups < 1:
            raise ValueError(f"{self} needs two different dimensions and at least one group.")


OUT_IN = Layout(0, 1)
IN_OUT = Layout(1, 0)
LOOKUP = Layout(1, 0, lookup=True)
ASSUMED = Layout(0, 1, known=False)

_CONVOLUTIONS = (
    nn.Conv1d,
    nn.Conv2d,
    nn.Conv3d,
    nn.ConvTranspose1d,
    nn.ConvTranspose2d,
    nn.ConvTranspose3d,
)
_PROJECTIONS = ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight")


def is_conv1d(cls: type) -> bool:
    """Whether this is transformers' Conv1D, a linear layer stored as (in, out)."""
    return cls.__name__ == "Conv1D" and cls.__module__.startswith("transformers.")


def layout_of(owner: nn.Module, attribute: str, ndim: int) -> Layout:
    """Read a tensor's layout from the module that holds it."""
    if ndim < 2:
        return ASSUMED
    if attribute == "weight":
        if isinstance(owner, (nn.Linear, nn.Bilinear)):
            return OUT_IN
        if isinstance(owner, _CONVOLUTIONS):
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
