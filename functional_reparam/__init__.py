"""Weights as functions of other tensors, for PyTorch, without mutating the module."""

# ruff: noqa: F401, F403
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
from .checkpoint import *
from .stateful import *
from .transforms import *
from .transforms._lora import *
from .transforms._quantize import *
