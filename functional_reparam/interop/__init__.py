"""Ways in from, and out to, torch's own tools and peft."""

from ._peft_export import to_peft
from ._peft_import import from_peft
from ._torch_export import to_state_dict
from ._torch_import import from_state_dict
from ._torch_live import from_torch

__all__ = ["from_peft", "from_state_dict", "from_torch", "to_peft", "to_state_dict"]
