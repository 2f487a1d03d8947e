"""Running a copy of a model on the example, with a look at each operator."""

import contextlib
from collections.abc import Callable
from typing import Any

import optree
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..._base import torch_private as private
from ..._base.protocol import Tensors
from ..._base.tensors import tensors_in, widen
from ..._calibration.batches import call
from ..._call.writes import find_writes
from ..._modules.survey import Survey
from ..._replica.replica import Replica

# From the operator, its arguments by name, its outputs, and the paths of the running modules.
Look = Callable[[Any, dict[str, Any], list[Tensor], list[str]], None]
_DROPOUTS = ("p", "dropout_p", "dropout")


class Run(private.DispatchMode):  # type: ignore[misc]
    """One call of a replica, in at least single precision and without dropout.

    Under `inference_mode`, composite operators such as `linear` and `lstm` reach a mode whole.

    Attributes:
        tensors: What the replica holds, by first name.
        stack: The paths of the running modules. After an error, those that were running.
    """

    def __init__(self, module: nn.Module, training: bool, look: Look | None = None) -> None:
        super().__init__()
        self.survey, self.training, self.look = Survey(module), training, look
        written = find_writes(self.survey).parameters
        self.tensors: Tensors = {}
        for name, slot in self.survey.slots.items():
            tensor = widen(slot.tensor.detach())
            is_shared = slot.kind == private.PARAMETERS and name not in written
            self.tensors[name] = tensor if is_shared else tensor.clone()
        self.stack: list[str] = []

    def __call__(self, example: Any) -> list[Tensor]:
        twins = Replica(self.survey, self.tensors, self.training).modules
        for path, twin in zip(self.survey.paths, twins, strict=True):
            if isinstance(twin, private.NORM_LAYER):  # It would refuse a batch of one.
                twin.training = False
            twin.register_forward_pre_hook(lambda *_, path=path: self.stack.append(path[:-1]))
            twin.register_forward_hook(self._leave)
        plain: Any = dict(example) if hasattr(example, "keys") else example
        batch = optree.tree_map(_copied, plain)
        with contextlib.ExitStack() as scope:
            scope.enter_context(torch.random.fork_rng(range(torch.cuda.device_count())))
            torch.manual_seed(0)
            for each in (torch.compiler.set_stance("force_eager"), torch.inference_mode()):
                scope.enter_context(each)
            with _NoFastPaths(), self:
                return list(tensors_in(call(twins[0], batch)))

    def _leave(self, *_: object) -> None:
        self.stack.pop()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        arguments = dict(zip(private.argument_names(func), args, strict=False)) | (kwargs or {})
        if "dropout" in func.__name__ or "p" not in arguments:  # A norm has a `p` too.
            quiet = {name: 0.0 for name in _DROPOUTS if name in arguments}
            args = list((arguments | quiet).values())[: len(args)]
        result = func(*args, **(kwargs or {}))
        if self.look is not None:
            self.look(func, arguments, list(tensors_in(result)), self.stack)
        return result


class _NoFastPaths(TorchFunctionMode):
    """Any mode turns off the fused paths of torch's transformer layers."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {}))


def _copied(value: Any) -> Any:
    return widen(value.detach()).clone() if isinstance(value, Tensor) else value
