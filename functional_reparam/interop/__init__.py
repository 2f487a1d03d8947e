"""Ways in from, and out to, torch's own tools and peft."""

from ._peft_export import to_peft
from ._peft_import import from_peft

__all__ = ["from_peft", "to_peft"]
