"""Functions and parametrize-style modules, as transforms."""

import dataclasses
import inspect
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, distributions, nn

from ..._base.errors import describe
from ..._base.layout import Layout
from ..._base.protocol import Context, Field, Role, Tensors, Transform
from ..._base.tensors import is_same
from ..._base.torch_private import (
    BEFORE_2_13,
    BUFFERS,
    PARAMETERS,
    break_graph,
    constant_while_tracing,
)
from ..._modules.replica.replica import Replica
from ..._modules.survey import Survey
from ..keys import key_of
from .distributions import DistributionTransform


def as_transform(
    source: Any,
    *,
    name: str | None = None,
    layout: Layout | None = None,
    share: str | Mapping[str, str] | None = None,
) -> Transform:
    """Adapt anything that `transforms` accepts. Needed only to give it one of the options.

    Args:
        source: A transform, a function from tensor to tensor, a module with `forward` and an
            optional `right_inverse`, or a `torch.distributions` transform or constraint.
        name: See `Transform`.
        layout: See `Transform`.
        share: See `Transform`. With one name, all tensors that use a module share its parameters.

    Examples:
        >>> chain = (fr.as_transform(nn.PReLU(), name="a"), fr.as_transform(nn.PReLU(), name="b"))
        >>> list(fr.init(nn.Linear(2, 2), {"bias": chain})[0])
        ['weight', 'bias', 'bias_a_weight', 'bias_b_weight']
    """
    transform = adapt(source, "as_transform was given")
    options: dict[str, Any] = {"name": name, "layout": layout, "share": share}
    given = {option: value for option, value in options.items() if value is not None}
    return dataclasses.replace(transform, **given) if given else transform


def adapt(source: Any, blame: str) -> Transform:
    """Return the transform for one link. `blame` starts the sentence of an error."""
    if isinstance(source, Transform):
        return source
    if isinstance(source, type):
        raise TypeError(
            f"{blame} the class {source.__name__}, not an instance. Write {source.__name__}(...)."
        )
    if isinstance(source, nn.Module):
        return ModuleTransform(source)
    if isinstance(source, (distributions.Transform, distributions.constraints.Constraint)):
        return DistributionTransform(source)
    if callable(source):
        return FunctionTransform(source)
    raise TypeError(
        f"{blame} {describe(source)}, which is not a transform. Expected an fr.Transform, a "
        "function, a parametrize-style module, or a torch.distributions transform or constraint."
    )


@dataclass(frozen=True)
class FunctionTransform(Transform):
    """A function from tensor to tensor, with no inverse."""

    function: Callable[[Tensor], Tensor]

    def forward(self, x: Tensor, own: Tensors, ctx: Context) -> Tensor:
        return self.function(x)

    def __repr__(self) -> str:
        return getattr(self.function, "__name__", None) or type(self.function).__name__


@dataclass(frozen=True)
class ModuleTransform(Transform):
    """A module in the style of `torch.nn.utils.parametrize`, run on a replica.

    What it stores is known only once its `right_inverse` has run, and afterwards from the keys.

    Attributes:
        inputs: The length of the sequence that it takes, or None for a single tensor.
        filled: Its buffers that start as None and that `right_inverse` sets.
    """

    module: nn.Module
    inputs: int | None = None
    filled: tuple[str, ...] = ()

    def as_stored(self, tensor: str, stored: Container[str], is_first: bool) -> Transform:
        """Return this link of a tensor, told which of its keys exist."""
        count = 0
        if hasattr(self.module, "right_inverse"):
            while is_first and key_of(tensor, self, f"original{count}") in stored:
                count += 1
            required = _required_arguments(self.module)
            count = max(count, required) if count or required > 1 else 0
        filled = tuple([n for n in self._empty_buffers() if key_of(tensor, self, n) in stored])
        return ModuleTransform(
            self.module, count or None, filled, name=self.name, layout=self.layout, share=self.share
        )

    def _empty_buffers(self) -> list[str]:
        survey = Survey(self.module)
        return [
            path + name
            for path, module in zip(survey.paths, survey.modules, strict=True)
            for name, tensor in module.__dict__[BUFFERS].items()
            if tensor is None
        ]

    def fields(self, ctx: Context) -> dict[str, Field]:
        fields = {f"original{index}": Field(None, "input") for index in range(self.inputs or 0)}
        for name, slot in Survey(self.module).slots.items():
            role: Role = "trainable" if slot.tensor.requires_grad else "fixed"
            fields[name] = Field(slot.tensor.shape, role if slot.kind == PARAMETERS else "state")
        for name in self.filled:
            fields[name] = Field(None, "state")
        return fields

    def input_shape(self, ctx: Context) -> Sequence[int] | None:
        return None if hasattr(self.module, "right_inverse") else ctx.shape

    def init(self, weight: Tensor, ctx: Context) -> tuple[Any, Tensors]:
        survey = Survey(self.module)
        survey.require_initialised()
        if not weight.is_meta and any(slot.tensor.is_meta for slot in survey.slots.values()):
            raise ValueError(
                f"{self!r} on {ctx.name!r} is on the meta device, as it is after fr.load, and has "
                "no values to start from. Build that module anew."
            )
        own = {name: slot.tensor.detach().to(weight.device) for name, slot in survey.slots.items()}
        return self.right_inverse(weight, own, ctx)

    def right_inverse(self, weight: Tensor, own: Tensors, ctx: Context) -> tuple[Any, Tensors]:
        if not hasattr(self.module, "right_inverse"):
            return weight, own
        twin = self._replica({name: tensor.clone() for name, tensor in own.items()}, ctx)
        try:
            x = twin.right_inverse(weight.clone())
        except NotImplementedError:  # How a parametrization says that it has no inverse.
            return weight, own
        return x, {name: slot.tensor.detach() for name, slot in Survey(twin).slots.items()}

    def forward(self, x: Any, own: Tensors, ctx: Context) -> Tensor:
        return self.step(x, own, ctx)[0]

    def step(self, x: Any, own: Tensors, ctx: Context) -> tuple[Tensor, Tensors]:
        """Return the weight and the buffers that changed, or all where values cannot be read."""
        if BEFORE_2_13 and torch.compiler.is_dynamo_compiling():
            break_graph("Compiling a transform that is a module needs torch 2.13 or later.")
        slots = Survey(self.module).slots
        buffers = [name for name in own if name not in slots or slots[name].kind == BUFFERS]
        twin = self._replica(own | {name: own[name].clone() for name in buffers}, ctx)
        weight = twin(*x) if isinstance(x, tuple) else twin(x)
        state = {name: _buffers(twin, name)[name.rpartition(".")[2]] for name in buffers}
        return weight, {name: new for name, new in state.items() if not is_same(own[name], new)}

    def _replica(self, own: Tensors, ctx: Context) -> Any:
        twin = Replica(Survey(self.module), own, ctx.training).modules[0]
        for name in self.filled:
            _buffers(twin, name)[name.rpartition(".")[2]] = own[name]
        return twin

    def __repr__(self) -> str:
        return f"{type(self.module).__name__}()"


def _buffers(module: Any, name: str) -> Any:
    for part in name.split(".")[:-1]:
        module = getattr(module, part)
    return module.__dict__[BUFFERS]


@constant_while_tracing
def _required_arguments(module: nn.Module) -> int:
    return sum(
        argument.default is argument.empty and argument.kind <= argument.POSITIONAL_OR_KEYWORD
        for argument in inspect.signature(module.forward).parameters.values()
    )
