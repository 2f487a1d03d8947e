"""The user's function and its parameters, as `sum_grad` and `per_sample_grad` take them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._base import torch_private as private
from .._base.errors import describe
from .._base.pytrees import flatten, spell_path
from .._base.tensors import is_inexact
from ._mapped_call import MappedCall
from ._members import Members
from ._randomness import draws_for
from ._stand_ins.style import current_style


class Objective:
    """A function from flat parameters and a member to a scalar, and what else it returns.

    Attributes:
        leaves: The parameters. They are detached, unless a transform differentiates the call.
        structure: The rest of their pytree.
    """

    def __init__(
        self, f: Callable[..., Any], params: Any, kwargs: dict[str, Any], has_aux: bool, name: str
    ) -> None:
        if torch.is_inference_mode_enabled() and private.BEFORE_2_13:
            raise RuntimeError(
                "A gradient in inference mode needs torch 2.13, since torch's own grad gave zeros "
                "there before. Use torch.no_grad() instead."
            )
        self._f, self._kwargs, self._has_aux, self._name = f, kwargs, has_aux, name
        self.leaves, self.structure = flatten(params)
        self._check_leaves()
        if not _is_differentiated_again():
            self.leaves = [leaf.detach() for leaf in self.leaves]

    def _check_leaves(self) -> None:
        if not self.leaves:
            raise ValueError(
                f"{self._name} differentiates its first argument, but that holds no tensor."
            )
        for place, leaf in enumerate(self.leaves):
            if not (isinstance(leaf, Tensor) and is_inexact(leaf)):
                came = leaf.dtype if isinstance(leaf, Tensor) else describe(leaf)
                raise TypeError(
                    f"{self._name} needs floating-point tensors in its first argument, but params"
                    f"{spell_path(self.structure.paths()[place])} is {came}. Leave the buffers out "
                    "of it."
                )

    def members(self, in_dims: Any, batch: tuple[Any, ...]) -> Members:
        """Return the members of the arguments that follow the parameters."""
        if isinstance(in_dims, tuple) and len(in_dims) != len(batch):
            raise ValueError(
                f"in_dims has {len(in_dims)} entries, but {self._name} got {len(batch)} arguments "
                "after params. All members share params, so in_dims has no entry for it."
            )
        return Members.of(in_dims, batch)

    def __call__(self, leaves: Sequence[Tensor], *member: Any) -> tuple[Tensor, Any]:
        output = self._f(self.structure.unflatten(leaves), *member, **self._kwargs)
        if self._has_aux and not (isinstance(output, (tuple, list)) and len(output) == 2):
            raise ValueError(
                f"With has_aux=True, the function under {self._name} must return a pair "
                f"(value, aux), not {describe(output)}."
            )
        value, aux = output if self._has_aux else (output, ())
        if not isinstance(value, Tensor) or value.ndim or not value.is_floating_point():
            is_tensor = isinstance(value, Tensor)
            came = f"{value.dtype} of shape {tuple(value.shape)}" if is_tensor else describe(value)
            advice = " To return more, pass has_aux=True." if isinstance(value, tuple) else ""
            raise ValueError(
                f"The function under {self._name} must return a real scalar, not {came}.{advice}"
            )
        return value, aux

    def with_gradient(self, leaves: list[Tensor], *member: Any) -> tuple[list[Tensor], Any]:
        """Return one member's gradient, and its value and aux."""
        return gradient_and_output(lambda leaves: self(leaves, *member), leaves)

    def of_nobody(self, members: Members) -> tuple[Tensor, Any]:
        """Return the values and aux of an empty batch. Only a run shows the shapes in aux."""
        if not self._has_aux:
            return self.leaves[0].real.new_empty(0), ()
        call = MappedCall(self, {}, members, 0, draws_for("different", 0))
        return call.results(members.after(self.leaves)).output()  # type: ignore[no-any-return]

    def for_user(self, values: Tensor, aux: Any) -> Any:
        return (values, aux) if self._has_aux else values


def _is_differentiated_again() -> bool:
    """Return whether a transform around the call may take a derivative of its result."""
    is_in_transform = not {"Grad", "Jvp"}.isdisjoint(private.torch_func_stack())
    return is_in_transform or current_style().is_differentiated


def gradient_and_output(
    f: Callable[[list[Tensor]], tuple[Tensor, Any]], leaves: list[Tensor]
) -> tuple[list[Tensor], tuple[Tensor, Any]]:
    """Return the gradient of the sum of the first result of `f`, and both results.

    `torch.func.grad` would build a graph of its backward too.
    """
    rest = []

    def flat(leaves: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        value, aux = f(leaves)
        rest.append(flatten(aux))
        return value, [leaf for leaf in rest[0][0] if isinstance(leaf, Tensor)]

    value, pull, tensors = torch.func.vjp(flat, leaves, has_aux=True)  # type: ignore[misc]
    if _is_differentiated_again():
        gradient = pull(torch.ones_like(value))[0]
    else:
        with torch.no_grad():
            gradient = pull(torch.ones_like(value), retain_graph=False)[0]
        value, tensors = value.detach(), [tensor.detach() for tensor in tensors]
    (aux, structure), found = rest.pop(), iter(tensors)
    aux = [next(found) if isinstance(leaf, Tensor) else leaf for leaf in aux]
    return gradient, (value, structure.unflatten(aux))
