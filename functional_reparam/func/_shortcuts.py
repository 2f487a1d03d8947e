"""Questions that only choose a short cut, and to which "no" is right for every member."""

import sys
from types import FrameType

from torch import Tensor

from .._base import torch_private as private

# transformers drops a mask that hides nothing, which would part the longest rows from the others.
# It has no public switch for that. If these names change, a padded batch runs as two groups.
_ASKING = {
    ("transformers.masking_utils", "_ignore_causal_mask_sdpa"),
    ("transformers.masking_utils", "_ignore_bidirectional_mask_sdpa"),
    ("transformers.masking_utils", "create_recurrent_attention_mask"),
}


def may_decline(answers: Tensor) -> bool:
    """Return whether the running `if` is such a question, and some member's answer is "no"."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_name == "__torch_function__":
        frame = frame.f_back
    is_asking = frame and (frame.f_globals.get("__name__"), frame.f_code.co_name) in _ASKING
    return bool(is_asking) and private.any_in_batch(~answers.bool())
