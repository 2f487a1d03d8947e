"""The built-in transforms, one family a file. The package's top level exports them."""

from ._definite import PositiveDefinite, PositiveSemidefinite
from ._from import From, Untied
from ._gaussian import Gaussian
from ._ia3 import IA3
from ._invertible import DeterminantOne, Invertible
from ._lora import DoRA, LoRA
from ._low_rank import LowRank
from ._mask import Dropout, Mask
from ._norms import Sphere, WeightNorm
from ._orthogonal import Orthogonal
from ._patches import Shift, TrainableTokens
from ._quantize import Quantize
from ._singular_values import BoundedSingularValues, FixedRank
from ._spectral_norm import SpectralNorm
from ._structure import Skew, Symmetric, Triangular
from ._vera import VeRA

__all__ = [
    "IA3",
    "BoundedSingularValues",
    "DeterminantOne",
    "DoRA",
    "Dropout",
    "FixedRank",
    "From",
    "Gaussian",
    "Invertible",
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
    "Triangular",
    "Untied",
    "VeRA",
    "WeightNorm",
]
