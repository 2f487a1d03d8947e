"""Which dimension of a weight is its layer's output, and which its input."""

from dataclasses import KW_ONLY, dataclass, replace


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
        batch_dims: The number of leading dimensions that stack independent weights, as fused
            experts do. Every transform, score and pattern treats each as a weight of its own.
            `out_dim` and `in_dim` still count from the front of the whole tensor.

    Examples:
        >>> mask = fr.Mask(layout=fr.Layout(out_dim=1, in_dim=0))  # for y = x @ weight
        >>> experts = fr.Layout(out_dim=1, in_dim=2, batch_dims=1)  # for (experts, out, in)
    """

    out_dim: int = 0
    in_dim: int = 1
    groups: int = 1
    _: KW_ONLY
    lookup: bool = False
    known: bool = True
    batch_dims: int = 0

    def __post_init__(self) -> None:
        if self.out_dim == self.in_dim or self.groups < 1:
            raise ValueError(f"{self} needs two different dimensions and at least one group.")
        if not isinstance(self.batch_dims, int) or self.batch_dims < 0:
            raise ValueError(f"batch_dims must be a whole number, not {self.batch_dims!r}.")


def member_of(shape: tuple[int, ...], layout: Layout) -> tuple[tuple[int, ...], Layout]:
    """Return the shape and layout of one weight of a stack."""
    count = layout.batch_dims
    if not count:
        return shape, layout
    out_dim, in_dim = layout.out_dim - count, layout.in_dim - count
    return shape[count:], replace(layout, out_dim=out_dim, in_dim=in_dim, batch_dims=0)


OUT_IN = Layout(0, 1)
IN_OUT = Layout(1, 0)
LOOKUP = Layout(1, 0, lookup=True)
ASSUMED = Layout(0, 1, known=False)
