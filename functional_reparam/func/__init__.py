"""Function transforms with which whatever runs in a Python loop runs under `torch.func`.

They take any function of pytrees, and know nothing of this library's transforms.
"""

from ._eager import eager
from ._remat import remat
from ._sum_grad import sum_grad
from ._vmap import vmap

__all__ = ["eager", "remat", "sum_grad", "vmap"]
