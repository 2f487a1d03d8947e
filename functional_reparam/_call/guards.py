"""Checks around a call, for mistakes that would otherwise give a wrong number in silence."""

from collections.abc import Callable, Generator
from types import GeneratorType
from typing import Any

import torch
from torch import nn

from .._base import torch_private as private
from .._base.errors import listing
from .._base.protocol import Tensors
from .._base.tensors import known_to_differ
from .._modules.survey import Survey
from .escapes import class_reference, refuse_escaped, refuse_parameter_hooks
from .valueless import meta_constants, refuse_meta_constants, refuse_meta_weights


class Guard:
    """Made before a call, and asked after it."""

    def __init__(
        self, survey: Survey, tensors: Tensors, arguments: object, method: str | None
    ) -> None:
        refuse_meta_weights(tensors, arguments)
        if torch.compiler.is_dynamo_compiling():
            problem, hollow = _while_tracing(survey.modules[0], method)
        else:
            problem, hollow = survey.cached(_problems_in_code, method)
        if problem:
            raise RuntimeError(problem)
        if hollow:
            refuse_meta_constants(survey, hollow, (tensors, arguments))
        self.survey, self.tensors, self.arguments = survey, tensors, arguments
        self.is_eager = not torch.compiler.is_compiling()
        if self.is_eager and torch.is_grad_enabled():
            private.run_without_function_modes(refuse_parameter_hooks, survey, tensors)
        if self.is_eager:
            self.versions, self.first_node = (
                private.run_without_function_modes(private.versions, tensors.values()),
                private.next_node_number(),
            )

    def check(self, output: Any, twins: list[Any]) -> Any:
        """Return the output, or raise."""
        if not self.is_eager:
            return output
        refuse_written(self.tensors, self.versions)
        if torch.is_grad_enabled():
            refuse_escaped(self.survey, self.tensors, self.arguments, output, self.first_node)
        if isinstance(output, GeneratorType):
            return without_late_state(output, self.survey, twins)
        return output


def _problems_in_code(survey: Survey, method: str | None) -> tuple[str, tuple[str, ...]]:
    return class_reference(survey, method), meta_constants(survey, method)


@private.constant_while_tracing
def _while_tracing(module: nn.Module, method: str | None) -> tuple[str, tuple[str, ...]]:
    survey = Survey(module)
    refuse_parameter_hooks(survey, {})
    return _problems_in_code(survey, method)


def refuse_written(tensors: Tensors, versions: list[int]) -> None:
    """Report originals that the call wrote in a way that `find_writes` did not foresee."""
    now = private.run_without_function_modes(private.versions, tensors.values())
    if now != versions:
        keys = [key for key, old, new in zip(tensors, versions, now, strict=True) if old != new]
        raise RuntimeError(
            f"The call wrote into the originals {listing(keys)} in place, and they have changed. "
            "To have a forward or a transform write a copy, start the tensor's chain with "
            "torch.clone."
        )


def refuse_new_buffers(survey: Survey, twins: list[Any], is_kept: Callable[[str], bool]) -> None:
    """Raise for state that the call created, and that would vanish with the replica."""
    for path, twin in zip(survey.paths, twins, strict=True):
        for attribute, tensor in twin.__dict__[private.BUFFERS].items():
            is_cache = attribute in twin.__dict__[private.NON_PERSISTENT]
            is_new = tensor is not None and path + attribute not in survey.aliases
            if is_new and not is_cache and is_kept(path + attribute):
                way_out = "Run the module once before fr.init, or mark a cache persistent=False."
                raise RuntimeError(
                    cannot_hold_message(path + attribute, "creates the buffer", way_out)
                )


def without_late_state(
    steps: Generator[Any, Any, Any], survey: Survey, twins: list[Any]
) -> Generator[Any, Any, Any]:
    """Run a generator, and raise if it changes a buffer.

    The call has returned its updates by then.
    """

    def buffers() -> Tensors:
        held = (twin.__dict__[private.BUFFERS] for twin in twins)
        return {
            path + attribute: tensor
            for path, own in zip(survey.paths, held, strict=True)
            for attribute, tensor in own.items()
            if path + attribute in survey.aliases
        }

    before = {key: tensor.clone() for key, tensor in buffers().items()}
    try:
        return (yield from steps)
    finally:
        for key, tensor in buffers().items():
            if known_to_differ(before[key], tensor):
                way_out = "Return a list in place of yielding, or call one step at a time."
                raise RuntimeError(cannot_hold_message(key, "is a generator that changes", way_out))


def cannot_hold_message(path: str, deed: str, way_out: str) -> str:
    """Return the error for a change to a buffer that no update can express."""
    return f"The forward {deed} {path!r}, a change that the originals cannot hold. {way_out}"
