"""Weights as functions of other tensors, for PyTorch, without mutating the module."""

from . import interop, prune, testing
from ._adapters import as_transform
from ._assign import assign
from ._derive import derive
from ._edit import add_transforms, remove_transforms
from ._init import init
from ._layout import Layout
from ._materialize import materialize, skeleton
from ._names import select
from ._protocol import Context, Field, Transform
from ._recenter import recenter
from ._reparametrize import reparametrize
from ._summary import summary
from ._tree import apply, clone, to
from .checkpoint import load, save, transforms_from_json, transforms_to_json
from .stateful import as_module
from .transforms import (
    IA3,
    BoundedSingularValues,
    DeterminantOne,
    DoRA,
    Dropout,
    FixedRank,
    Invertible,
    LoRA,
    LowRank,
    Mask,
    Orthogonal,
    PositiveDefinite,
    PositiveSemidefinite,
    Quantize,
    Skew,
    SpectralNorm,
    Sphere,
    Symmetric,
    Triangular,
    WeightNorm,
)

__all__ = [
    "IA3",
    "BoundedSingularValues",
    "Context",
    "DeterminantOne",
    "DoRA",
    "Dropout",
    "Field",
    "FixedRank",
    "Invertible",
    "Layout",
    "LoRA",
    "LowRank",
    "Mask",
    "Orthogonal",
    "PositiveDefinite",
    "PositiveSemidefinite",
    "Quantize",
    "Skew",
    "SpectralNorm",
    "Sphere",
    "Symmetric",
    "Transform",
    "Triangular",
    "WeightNorm",
    "add_transforms",
    "apply",
    "as_module",
    "as_transform",
    "assign",
    "clone",
    "derive",
    "init",
    "interop",
    "load",
    "materialize",
    "prune",
    "recenter",
    "remove_transforms",
    "reparametrize",
    "save",
    "select",
    "skeleton",
    "summary",
    "testing",
    "to",
    "transforms_from_json",
    "transforms_to_json",
]
