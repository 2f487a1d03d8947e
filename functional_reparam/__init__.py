"""Weights as functions of other tensors, for PyTorch, without mutating the module."""

from . import _pickles, compress, func, interop, prune, testing
from ._base.layout import Layout
from ._base.protocol import Context, Field, Traits, Transform
from ._base.stacks import stack, unstack
from ._base.tree import apply, clone, to
from ._modules.select import select
from ._originals.assign import assign
from ._originals.derive import derive
from ._originals.edit import add_transforms, remove_transforms
from ._originals.init import init
from ._originals.materialize import materialize, skeleton
from ._originals.penalties import penalties
from ._originals.ravel import ravel
from ._originals.recenter import recenter
from ._originals.summary import summary
from ._reparametrize import reparametrize
from ._weights.foreign.adapt import as_transform
from .checkpoint import load, save, transforms_from_json, transforms_to_json
from .stateful import as_module
from .transforms import (
    IA3,
    BoundedSingularValues,
    DeterminantOne,
    DoRA,
    Dropout,
    FixedRank,
    From,
    Gaussian,
    Invertible,
    LoRA,
    LowRank,
    Mask,
    Orthogonal,
    PositiveDefinite,
    PositiveSemidefinite,
    Quantize,
    Shift,
    Skew,
    SpectralNorm,
    Sphere,
    Symmetric,
    TrainableTokens,
    Triangular,
    Untied,
    VeRA,
    WeightNorm,
)

__version__ = "0.4.0"

__all__ = [
    "IA3",
    "BoundedSingularValues",
    "Context",
    "DeterminantOne",
    "DoRA",
    "Dropout",
    "Field",
    "FixedRank",
    "From",
    "Gaussian",
    "Invertible",
    "Layout",
    "LoRA",
    "LowRank",
    "Mask",
    "Orthogonal",
    "PositiveDefinite",
    "PositiveSemidefinite",
    "Quantize",
    "Shift",
    "Skew",
    "SpectralNorm",
    "Sphere",
    "Symmetric",
    "TrainableTokens",
    "Traits",
    "Transform",
    "Triangular",
    "Untied",
    "VeRA",
    "WeightNorm",
    "add_transforms",
    "apply",
    "as_module",
    "as_transform",
    "assign",
    "clone",
    "compress",
    "derive",
    "func",
    "init",
    "interop",
    "load",
    "materialize",
    "penalties",
    "prune",
    "ravel",
    "recenter",
    "remove_transforms",
    "reparametrize",
    "save",
    "select",
    "skeleton",
    "stack",
    "summary",
    "testing",
    "to",
    "transforms_from_json",
    "transforms_to_json",
    "unstack",
]

_pickles.install()
