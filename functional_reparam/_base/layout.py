"""Which dimension of a weight is its layer's output, and which its input."""

from dataclasses import KW_ONLY, dataclass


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
