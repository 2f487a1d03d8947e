"""Having labels follow the tensors through a forward pass."""

import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..._base import torch_private as private
from ..._base.tensors import tensors_in
from .labels import SHARED, reduce
from .rules import labels_of_results, names_of
from .shadow import Shadow
from .step import Step

# These read no entry of their argument, or return its memory without being marked as views.
_NO_EFFECT = ("new_", "_unsafe_view", "unsafe_split", "_local_scalar_dense", "sym_", "resize_")


class Tracer(private.DispatchMode):  # type: ignore[misc]
    """Labels the results of each operator that runs inside it.

    Labels belong to memory, so views share them and a write through a view reaches all others.
    """

    by_token = False
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self._is_paused = False
        self._shadows: weakref.WeakKeyDictionary[Any, Shadow] = weakref.WeakKeyDictionary()

    def read(self, tensor: Tensor) -> Tensor:
        """Return the labels of a tensor that the module holds, also under `torch.func`."""
        with private.without_modes_or_transforms():
            label = self._label(private.values_by_member(tensor))
            members = list(range(label.ndim - tensor.ndim))
            return reduce(label, members).squeeze(members)

    def write(self, tensor: Tensor, label: Tensor, note: Any = None) -> None:
        """Set the labels of such a tensor."""
        with private.without_modes_or_transforms():
            self._set(private.values_by_member(tensor), label, note)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Label nothing meanwhile."""
        before = self._is_paused
        try:
            self._is_paused = True
            yield
        finally:
            self._is_paused = before

    def shadow(self, tensor: Tensor) -> Shadow | None:
        """Return the labels of a tensor's memory, or None if the batch has not reached it."""
        tensor = private.unwrapped(tensor)
        return self._shadows.get(tensor.untyped_storage()) if _is_dense(tensor) else None

    def note(self, step: Step, label: Tensor) -> Any:
        """Return the note for the results of a step."""

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if self._is_paused or not hasattr(func, "overloadpacket"):
            return func(*args, **kwargs)
        is_reached = any(map(self.shadow, tensors_in((args, kwargs))))
        if is_reached and torch.is_inference_mode_enabled():  # It leaves `linear` and others whole.
            with self:
                result = func.decompose(*args, **kwargs)
            if result is not NotImplemented:
                return result
        result = func(*args, **kwargs)
        with private.without_modes_or_transforms():
            if not is_reached and _may_vary(func):
                for tensor in tensors_in(result):
                    if tensor.ndim:
                        self._set(tensor, torch.tensor(SHARED), None)
            elif is_reached and not func.__name__.startswith(_NO_EFFECT):
                given = dict(zip(names_of(func), args, strict=False)) | kwargs
                results = [each for each in tensors_in(result) if _is_dense(each)]
                if results:
                    label = functools.partial(self._label_on, results[0].device)
                    self._follow(Step(func, given, results, label, self.by_token))
        return result

    def _follow(self, step: Step) -> None:
        if any(tensor.is_nested for tensor in step.tensors):
            return
        if step.func.is_view or torch.Tag.inplace_view in step.func.tags:
            self.view(step)
        elif step.results[0].numel():
            labels = labels_of_results(step)
            note = self.note(step, labels[0])
            for result, label in zip(step.results, labels, strict=False):
                if result.numel():  # An operator may leave empty a result that it does not need.
                    self._set(result, label, note)

    def view(self, step: Step) -> None:
        """Take notice of a view, which has its labels already."""

    def _label(self, tensor: Tensor) -> Tensor:
        shadow = self.shadow(tensor)
        if shadow is None:
            return torch.zeros((), dtype=torch.int32, device=tensor.device).expand(tensor.shape)
        return shadow.read(tensor)

    def _label_on(self, device: torch.device, tensor: Tensor) -> Tensor:
        """Return labels where an operator's result is. It may take an index from the CPU."""
        return self._label(tensor).to(device)

    def _set(self, tensor: Tensor, label: Tensor, note: Any) -> None:
        if _is_dense(tensor):
            self._shadows.setdefault(tensor.untyped_storage(), Shadow()).write(tensor, label, note)


def _may_vary(func: Any) -> bool:
    """Return whether an operator gives what Python may have read from data, or random numbers."""
    return (
        func is torch.ops.aten.lift_fresh.default or torch.Tag.nondeterministic_seeded in func.tags
    )


def _is_dense(tensor: Tensor) -> bool:
    is_plain = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    return is_plain and tensor.layout == torch.strided and not tensor.is_nested
