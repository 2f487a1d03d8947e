"""Watching a module's first call in each mode, for writes that reading its code did not find.

Watching costs too much for every call. What it finds is remembered, and copied from then on.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._base import torch_private as private
from .._base.tensors import tensors_in
from .._base.writes import GET_DATA, written_by
from .._modules.layers import is_stock
from .._modules.survey import Survey
from ..func._stand_ins.mode import in_mode
from .escapes import escape_error, own_tensors
from .state import CallState
from .writes import seen_writes

_QUESTIONS = "__get__", "size", "dim", "numel", "data_ptr", "__hash__", "untyped_storage"


def watch_first_call(
    forward: Callable[[], Any], state: CallState, mode: Any, arguments: object
) -> Any:
    """Run the forward. The first time in this mode, give it a copy of whatever it writes."""
    if torch.compiler.is_compiling():
        return forward()
    passed = state.survey.cached(_passed)
    mode = *mode, *state.weights.plan.chains
    if mode in passed or not _can_watch(state.survey.modules, state.twins):
        passed.add(mode)
        return forward()
    output = in_mode(_CopyOnWrite(state, arguments), forward)
    passed.add(mode)
    return output


def _passed(survey: Survey) -> set[Any]:
    return set()


def _can_watch(modules: list[nn.Module], twins: list[Any]) -> bool:
    """Return False if there is only torch's code, or a mode would make it run other kernels."""
    if any(isinstance(twin, nn.MultiheadAttention) and not twin.training for twin in twins):
        return False
    has_code = (not is_stock(type(m)) or any(private.HOOKS_OF(vars(m))) for m in modules)
    return any(has_code) and not any(map(private.is_compile_wrapper, twins))


class _CopyOnWrite(TorchFunctionMode):
    """Follows the originals through their views, to make each view again from a copy.

    It also refuses the module's own tensors.
    """

    def __init__(self, state: CallState, arguments: object) -> None:
        self.own = own_tensors(state.survey, state.weights.tensors, arguments)
        self.state, self.has_gradients = state, torch.is_grad_enabled()
        self.views: dict[int, tuple[Tensor, str, Callable[[Tensor], Tensor]]] = {
            id(tensor): (tensor, name, lambda copy: copy) for name, tensor in state.originals_held()
        }

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        escaped = [t for t in tensors_in((args, kwargs)) if id(t) in self.own]
        if escaped and (func == GET_DATA or getattr(func, "__name__", "") not in _QUESTIONS):
            raise escape_error(self.own[id(escaped[0])])
        for target in written_by(func, args, kwargs):
            if id(target) in self.views and self.views[id(target)][1] not in self.state.copies:
                with torch.set_grad_enabled(self.has_gradients):
                    self.state.copy_late(name := self.views[id(target)][1])
                self.state.survey.cached(seen_writes).add(name)
        if any(map(self._is_stale, tensors_in((args, kwargs)))):
            args, kwargs = private.pytree.tree_map_only(Tensor, self._current, (args, kwargs))
        result = func(*args, **kwargs)
        if args and id(args[0]) in self.views:
            self._follow(func, args, kwargs, result)
        return result

    def _is_stale(self, tensor: Tensor) -> bool:
        return id(tensor) in self.views and self.views[id(tensor)][1] in self.state.copies

    def _current(self, tensor: Tensor) -> Tensor:
        if not self._is_stale(tensor):
            return tensor
        _, name, view = self.views[id(tensor)]
        return view(self.state.copies[name])

    def _follow(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        source, name, view = self.views[id(args[0])]
        for index, part in enumerate(tensors_in(result)):

            def again(copy: Tensor, index: int = index) -> Tensor:
                return list(tensors_in(func(view(copy), *args[1:], **kwargs)))[index]

            if private.memory_of(part) == private.memory_of(source):
                self.views.setdefault(id(part), (part, name, again))
