"""The first run of `remat` under `torch.func`, which runs on detached tensors."""

import gc
from itertools import compress
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from .._base import torch_private as private
from .._base.tensors import is_inexact, tensors_in
from .._base.writes import GET_DATA, is_in_place
from ._run import Run
from ._stand_ins.accessors import SET_REQUIRES_GRAD
from ._stand_ins.style import Style

_WITHOUT_GRADIENT = {Tensor.detach, torch.detach, GET_DATA, torch.zeros_like, torch.ones_like}
_WITHOUT_GRADIENT |= {Tensor.new_zeros, Tensor.new_ones, Tensor.new_full, Tensor.new_tensor}
_RECURRENT = {torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu}


class Following(Run):
    """A run on detached tensors, which notes the results that would have needed a gradient.

    Args:
        tensors: The arguments.
        style: What it asks of the stand-ins.
        is_tracked: For each argument, whether it needed a gradient.
        level: The innermost level in which one did.
    """

    follows = True

    def __init__(
        self, tensors: list[Tensor], style: Style, is_tracked: list[bool], level: int
    ) -> None:
        super().__init__(tensors, style, owns_backward=True)
        plain = map(private.unwrapped, compress(tensors, is_tracked))
        self._tracked = WeakValueDictionary({id(tensor): tensor for tensor in plain})
        self._harmless: set[int] = set()  # The memory of what may outlive the run.
        self._level, self._depth = level, len(private.torch_func_stack())

    def hidden_gradient_level(self, tensor: Tensor) -> int | None:
        # A `grad` inside the function gives its own answer.
        is_outside = private.level_of(private.without_batching(tensor)) <= self._depth
        return self._level if is_outside and self._is_tracked(tensor) else None

    def _is_tracked(self, tensor: Tensor) -> bool:
        return id(private.unwrapped(tensor)) in self._tracked

    def after(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> Any:
        if func in _RECURRENT:  # Torch's module keeps a list of its last weights, and renews it.
            lists = [each for each in args if isinstance(each, list)]
            self._harmless.update(map(private.memory_of, tensors_in(lists)))
        if func == SET_REQUIRES_GRAD:
            args[0].requires_grad = False  # T5 sets it for torch's checkpoint.
        elif func not in _WITHOUT_GRADIENT and torch.is_grad_enabled():
            # These take only a dtype or a shape from their other argument.
            is_cast = func in (Tensor.to, Tensor.type_as, Tensor.view_as, Tensor.expand_as)
            if any(map(self._is_tracked, tensors_in(args[:1] if is_cast else (args, kwargs)))):
                self._track(
                    tensors_in(args[:1] if is_in_place(func) else result), is_in_place(func)
                )
        return result

    def _track(self, tensors: Any, with_bases: bool) -> None:
        with private.without_function_modes():
            for tensor in map(private.unwrapped, filter(is_inexact, tensors)):
                self._tracked[id(tensor)] = tensor
                base = private.view_base(tensor) if with_bases else None
                if base is not None:
                    self._tracked[id(base)] = base

    def refuse_kept(self, results: list[Tensor]) -> None:
        """Raise if such a result outlives the run, other than through the arguments or results."""
        if not self._kept_shapes(results):
            return
        gc.collect()  # A cycle is no proof that anyone holds it.
        if shapes := self._kept_shapes(results):
            raise RuntimeError(
                f"The function under fr.func.remat leaves a tensor of shape {tuple(shapes[0])} "
                "behind, as a hook or an attribute does, and no gradient would flow through it. "
                "Return it, or detach it."
            )

    def _kept_shapes(self, results: list[Tensor]) -> list[torch.Size]:
        with private.without_function_modes():
            known = self._harmless.union(map(private.memory_of, self.tensors + results))
            return [t.shape for t in self._tracked.values() if private.memory_of(t) not in known]
