"""The only classes and functions that a file can name: ours, some of torch's, and `types=`."""

import dataclasses
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

from torch import distributions, nn
from torch.distributions import constraints

from .._base.errors import describe, listing
from .._base.protocol import Context, Field
from .._modules.layers import is_stock
from ._format import Refusal, expect

Types: TypeAlias = Iterable[Callable[..., Any]] | Mapping[str, Callable[..., Any]]

PACKAGE = __name__.partition(".")[0]

# torch.distributions by public name, with the attributes that hold each constructor's arguments.
CONSTANT_CONSTRAINTS = (
    "real",
    "real_vector",
    "positive",
    "nonnegative",
    "unit_interval",
    "simplex",
    "lower_triangular",
    "lower_cholesky",
    "corr_cholesky",
    "square",
    "symmetric",
    "positive_definite",
    "positive_semidefinite",
)
DISTRIBUTION_ARGUMENTS = {
    "greater_than": ("lower_bound",),
    "greater_than_eq": ("lower_bound",),
    "less_than": ("upper_bound",),
    "interval": ("lower_bound", "upper_bound"),
    "half_open_interval": ("lower_bound", "upper_bound"),
    "independent": ("base_constraint", "reinterpreted_batch_ndims"),
    "cat": ("cseq", "dim", "lengths"),
    "stack": ("cseq", "dim"),
    "AbsTransform": (),
    "AffineTransform": ("loc", "scale", "event_dim"),
    "CatTransform": ("transforms", "dim", "lengths"),
    "ComposeTransform": ("parts",),
    "CorrCholeskyTransform": (),
    "ExpTransform": (),
    "IndependentTransform": ("base_transform", "reinterpreted_batch_ndims"),
    "LowerCholeskyTransform": (),
    "PositiveDefiniteTransform": (),
    "PowerTransform": ("exponent",),
    "ReshapeTransform": ("in_shape", "out_shape"),
    "SigmoidTransform": (),
    "SoftmaxTransform": (),
    "SoftplusTransform": (),
    "StackTransform": ("transforms", "dim"),
    "StickBreakingTransform": (),
    "TanhTransform": (),
}
DISTRIBUTIONS: dict[str, Any] = {
    name: getattr(constraints if name.islower() else distributions, name)
    for name in (*CONSTANT_CONSTRAINTS, *DISTRIBUTION_ARGUMENTS)
}
LAYERS = {name: cls for name, cls in vars(nn).items() if isinstance(cls, type) and is_stock(cls)}


def builtins() -> dict[str, type]:
    """Return the public dataclasses of this package: its transforms, and what their fields hold."""
    package = sys.modules[PACKAGE]
    return {
        name: cls
        for namespace in (package, package.prune, package.compress)
        for name, cls in vars(namespace).items()
        if isinstance(cls, type) and dataclasses.is_dataclass(cls) and cls not in (Context, Field)
        if name == cls.__name__ and not name.startswith("_") and is_ours(cls)
    }


def is_ours(cls: type) -> bool:
    """Return whether this package defines a class."""
    return cls.__module__.partition(".")[0] == PACKAGE


def by_name(types: Types) -> dict[str, Any]:
    """Check the argument `types=`."""
    if isinstance(types, Mapping):
        pairs = list(types.items())
    else:
        several = isinstance(types, Iterable) and not isinstance(types, (type, str))
        pairs = [(getattr(each, "__name__", ""), each) for each in (types if several else [types])]
    found: dict[str, Any] = {}
    for name, each in pairs:
        if not name or not callable(each):
            raise TypeError(f"types= takes classes and functions, not {describe(each)}.")
        if found.setdefault(name, each) is not each:
            raise ValueError(f"types= has two classes or functions named {name!r}. Keep one.")
    return found


def require_types(document: dict[str, Any], given: Mapping[str, Any]) -> None:
    """Name at once all that `types=` lacks."""
    needed = [expect(name, str, "a name") for name in expect(document["types"], list, "types")]
    missing = [name[:80] for name in needed if name not in given]
    if missing:
        raise Refusal(
            f"needs {listing(missing, 20)} from your own code, and nothing is imported by name. "
            "Pass the classes or functions as types=[...]."
        )
