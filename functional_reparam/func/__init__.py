"""Function transforms with which whatever runs in a Python loop runs under `torch.func`.

They take any function of pytrees, and know nothing of this library's transforms.
"""

from ._eager import eager
from ._per_sample.gradients import Gradients
from ._per_sample_grad import per_sample_grad
from ._remat import remat
from ._sum_grad import sum_grad
from ._vmap import vmap

__all__ = ["Gradients", "eager", "per_sample_grad", "remat", "sum_grad", "vmap"]
