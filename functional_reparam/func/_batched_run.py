"""A run of several members together."""

from typing import Any

import torch
from torch import Tensor

from .._base import torch_private as private
from .._base.draws import CPU, HOSTS, is_same_state, state_of
from ._blame import blame
from ._run import Run, Stop

# These make the tensors that code then fills in.
_BLANKS = {torch.zeros, torch.ones, torch.empty, torch.full}
_BLANKS |= {torch.zeros_like, torch.ones_like, torch.empty_like, torch.full_like}
_BLANKS |= {Tensor.new_zeros, Tensor.new_ones, Tensor.new_empty, Tensor.new_full}


class BatchedRun(Run):
    """Members that run together. Two precautions cost time, and are taken only on a second try.

    Attributes:
        carrier: Any tensor that is batched in the run's level.
        is_different: Whether `randomness` is "different".
        seed: Torch's initial seed. Members that set another must each draw from its start.
        seeded: The state that this seed gives, which shows that they have set it again.
        marks_draws: Python must then not read a random value: to start again only when the members
            disagree on it would make the commoner outcome commoner still. Which values are random
            shows in a level of one member, in which nothing but the draws is batched.
        wants_marks: Whether the run has stopped to take that precaution.
        follows: Batch each result of `torch.zeros` or the like, so that it can take batched values
            in place.
    """

    is_different = marks_draws = wants_marks = False
    seed: int | None = None
    seeded: Tensor | None = None
    carrier: Tensor

    def after(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> Any:
        if not (self.follows and func in _BLANKS) or result.requires_grad:
            return result
        return self.for_each_member(result)

    def for_each_member(self, tensor: Tensor) -> Tensor:
        # An autograd.Function runs its forward below the level.
        is_inside = self.levels[0] in private.vmap_randomness()
        if not is_inside or tensor.layout != torch.strided:
            return tensor
        return tensor + self.carrier.new_zeros((), dtype=tensor.dtype, device=tensor.device)

    def before_draw(self) -> None:
        super().before_draw()
        if self.seed is None:
            return
        if torch.initial_seed() != self.seed or is_same_state(self.seeded, state_of(CPU)):
            self.restart(Stop(blame("draws after it has set a seed")))

    def before_read(self, levels: list[int]) -> None:
        if self.marks_draws and self.levels[1] in levels:
            self.restart(Stop(blame("reads a random value")))
        is_unknown = self.is_different and not self.marks_draws and self.levels[0] in levels
        if is_unknown and any(source not in HOSTS for source in self.generators_used()):
            self.wants_marks = True
            self.restart(Stop(""))
