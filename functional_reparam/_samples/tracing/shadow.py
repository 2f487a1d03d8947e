"""Keeping the labels of one block of memory."""

from typing import Any

import torch
from torch import Tensor

from .labels import compact


class Shadow:
    """The labels of a tensor's memory, and so of all its views.

    Attributes:
        labels: Those of the contiguous tensor that filled the memory, without repeats. After a
            write to a part of it, one for each entry.
        note: What a subclass of the tracer knows of the memory.
    """

    labels: Tensor
    note: Any = None
    _shape: tuple[int, ...] | None = None  # What `labels` broadcasts to.
    _width = 0  # The bytes of an entry.

    def read(self, tensor: Tensor) -> Tensor:
        """Return the labels of a tensor in this memory."""
        if tensor.shape == self._shape and _fills(tensor):
            return self.labels.expand(tensor.shape)
        return _view(*self._flat(tensor), tensor)[..., 0]

    def write(self, tensor: Tensor, label: Tensor, note: Any) -> None:
        """Set the labels of a tensor in this memory."""
        label = compact(label.to(tensor.device, torch.int32).expand(tensor.shape))
        if _fills(tensor):
            self.labels, self.note = label.clone(), note
            self._shape, self._width = tensor.shape, tensor.element_size()
            return
        flat, self._width = self._flat(tensor)
        self.labels, self._shape, self.note = flat.clone(), flat.shape, note or self.note
        once = tuple(slice(None if stride else 1) for stride in tensor.stride())
        _view(self.labels, self._width, tensor)[once] = label[once][..., None]

    def _flat(self, tensor: Tensor) -> tuple[Tensor, int]:
        """Return a label for each entry, and its width, which is at most that of this tensor's."""
        width = min(self._width or tensor.element_size(), tensor.element_size())
        size = tensor.untyped_storage().nbytes() // width
        if self._shape is None:
            return torch.zeros(size, dtype=torch.int32, device=tensor.device), width
        flat = self.labels[..., None].expand(*self._shape, self._width // width).flatten()
        flat = flat if len(flat) == size else torch.nn.functional.pad(flat, (0, size - len(flat)))
        return flat.contiguous(), width


def _fills(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()


def _view(flat: Tensor, width: int, tensor: Tensor) -> Tensor:
    """Return a tensor's labels, with a last dimension for the parts of each entry."""
    parts = tensor.element_size() // width
    strides = [stride * parts for stride in tensor.stride()]
    offset = int(tensor.storage_offset()) * parts
    return flat.as_strided((*tensor.shape, parts), (*strides, 1), offset)
