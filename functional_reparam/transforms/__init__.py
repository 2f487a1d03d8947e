"""The built-in transforms, one family a file. The package's top level exports them."""

from ._low_rank import LowRank
from ._mask import Dropout, Mask
from ._norms import SpectralNorm, WeightNorm
from ._orthogonal import Orthogonal

__all__ = ["Dropout", "LowRank", "Mask", "Orthogonal", "SpectralNorm", "WeightNorm"]
