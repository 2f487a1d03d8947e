"""Running a copy of a model on the example, with a look at each operator."""

import contextlib
import inspect
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import optree
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ..._base import torch_private as private
from ..._base.draws import undoing_draws
from ..._base.protocol import Tensors
from ..._base.tensors import tensors_in, widen
from ..._call.writes import find_writes
from ..._modules.replica.replica import Replica
from ..._modules.survey import Survey
from ..._samples.calibration.batches import call
from .outputs import tensors_reached

# From the operator, its arguments by name, its outputs, and the paths of the running modules.
Look = Callable[[Any, dict[str, Any], list[Tensor], list[str]], None]
_DROPOUTS = ("p", "dropout_p", "dropout")
# These hand a tensor's values to other code, with no operator that a dispatch mode would see.
_EXITS = (Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__)


class Run(private.DispatchMode):  # type: ignore[misc]
    """One call of a replica, in at least single precision and without dropout.

    Under `inference_mode`, composite operators such as `linear` and `lstm` reach a mode whole.

    Attributes:
        tensors: What the replica holds, by first name.
        stack: The paths of the running modules. After an error, those that were running.
        recent: The outputs of the operators under the running torch function.
        is_hidden: Whether they belong to a function that is shown as one operator.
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
        self.recent: list[Tensor] = []
        self.is_hidden = False

    def __call__(self, example: Any) -> list[Tensor]:
        twins = Replica(self.survey, self.tensors, self.training).modules
        for path, twin in zip(self.survey.paths, twins, strict=True):
            if isinstance(twin, private.NORM_LAYER):  # It would refuse a batch of one.
                twin.training = False
            twin.register_forward_pre_hook(lambda *_, path=path: self.stack.append(path[:-1]))
            twin.register_forward_hook(self._leave)
        plain: Any = dict(example) if hasattr(example, "keys") else example
        batch = optree.tree_map(_copied, plain)
        eagerly = torch.compiler.set_stance("force_eager")
        with eagerly, _seeded(), torch.inference_mode(), _Functions(self), self:
            output = call(twins[0], batch)
        return tensors_reached(output, twins)

    def show(self, func: Any, arguments: dict[str, Any], result: Any) -> None:
        """Pass one operator to `look`."""
        outputs = list(tensors_in(result))
        self.recent += outputs
        if self.look is not None and not self.is_hidden:
            self.look(func, arguments, outputs, self.stack)

    def _leave(self, *_: object) -> None:
        self.stack.pop()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        arguments = dict(zip(private.argument_names(func), args, strict=False)) | (kwargs or {})
        if "dropout" in func.__name__ or "p" not in arguments:  # A norm has a `p` too.
            quiet = {name: 0.0 for name in _DROPOUTS if name in arguments}
            args = list((arguments | quiet).values())[: len(args)]
        result = func(*args, **(kwargs or {}))
        self.show(func, arguments, result)
        return result


class _Functions(TorchFunctionMode):
    """Shows what operators do not. Any mode also turns off the fused paths of torch's layers."""

    def __init__(self, run: Run) -> None:
        super().__init__()
        self.run = run

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        run, is_attention = self.run, func is functional.multi_head_attention_forward
        run.recent, run.is_hidden = [], is_attention
        result = func(*args, **(kwargs or {}))
        run.is_hidden = False
        if is_attention:
            run.show(func, inspect.signature(func).bind(*args, **(kwargs or {})).arguments, result)
        elif func in _EXITS:
            run.show(func, {"self": args[0]}, None)
        else:
            # A subclass wraps each result in a new object.
            for output in [x for x in tensors_in(result) if type(x) is not Tensor]:
                for source in [x for x in run.recent if x is not output and _are_one(x, output)]:
                    run.show(torch.ops.aten.alias.default, {"self": source}, output)
        return result


def _are_one(one: Tensor, other: Tensor) -> bool:
    with private.without_dispatch_modes(), private.plain_tensors():
        return one.is_set_to(other)


@contextlib.contextmanager
def _seeded() -> Iterator[None]:
    """Make torch, numpy and `random` draw the same in each call, and leave them as they were."""
    with undoing_draws():
        torch.manual_seed(0)
        np.random.seed(0)
        random.seed(0)
        yield


def _copied(value: Any) -> Any:
    return widen(value.detach()).clone() if isinstance(value, Tensor) else value
