"""From and to torch's own prune, weight_norm, spectral_norm, orthogonal and parametrize."""

from ._torch_export import to_state_dict
from ._torch_import import from_state_dict
from ._torch_live import from_torch

__all__ = ["from_state_dict", "from_torch", "to_state_dict"]
