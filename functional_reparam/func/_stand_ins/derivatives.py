"""How many derivatives may follow, which decides whether torch's own kernel will do."""

from collections.abc import Iterable

from torch import Tensor

from ..._base import torch_private as private
from .style import current_style, is_transformed


def has_higher_derivatives(tensors: Iterable[Tensor]) -> bool:
    """Return whether a transform may take a second derivative in these tensors.

    Under `vmap` alone, ordinary autograd records torch's kernel, as it does in a loop.
    """
    only_batched = set(private.torch_func_stack()) == {"Vmap"} and not private.in_forward_mode()
    return is_transformed() and not only_batched and private.count_derivatives(tensors) > 1


def has_only_one_gradient(tensors: Iterable[Tensor]) -> bool:
    """Return whether nothing but one reverse derivative follows, without a `vmap` or a repeat."""
    if current_style().is_repeated or private.in_forward_mode():
        return False
    stack = private.torch_func_stack()
    return not stack or (stack == ["Grad"] and private.at_most_first_order(tensors))
