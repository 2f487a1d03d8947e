"""Ways in from, and out to, torch's own tools and peft."""

from ._compressed.write import to_compressed_tensors
from ._peft.diffusers import to_diffusers
from ._peft.read import from_peft
from ._peft.write import to_peft
from ._torch.live import from_torch
from ._torch.read import from_state_dict
from ._torch.write import to_state_dict

__all__ = [
    "from_peft",
    "from_state_dict",
    "from_torch",
    "to_compressed_tensors",
    "to_diffusers",
    "to_peft",
    "to_state_dict",
]
