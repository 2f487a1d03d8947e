"""The built-in transforms, one family a file. The package's top level exports them."""

from ._definite import PositiveDefinite, PositiveSemidefinite
from ._invertible import DeterminantOne, Invertible
from ._lora import IA3, DoRA, LoRA
from ._low_rank import LowRank
from ._mask import Dropout, Mask
from ._norms import Sphere, WeightNorm
from ._orthogonal import Orthogonal
from ._quantize import Quantize
from ._singular_values import BoundedSingularValues, FixedRank
from ._spectral_norm import SpectralNorm
from ._structure import Skew, Symmetric, Triangular

__all__ = [
    "IA3",
    "BoundedSingularValues",
    "DeterminantOne",
    "DoRA",
    "Dropout",
    "FixedRank",
    "Invertible",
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
    "Triangular",
    "WeightNorm",
]
