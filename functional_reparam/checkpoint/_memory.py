"""Which tensors share memory, so that it is stored once and shared again after loading."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ._entries import is_dense
from ._format import Refusal, brief, dtype_name, dtype_named, expect, sizes


@dataclass
class Block:
    """A piece of memory that is stored once.

    Attributes:
        base: A tensor that covers it.
        members: The tensors that lie in it.
    """

    base: Tensor
    members: list[Tensor]

    def is_whole(self, tensor: Tensor) -> bool:
        """Return whether a member reads the memory just as the base does."""
        return len(self.members) == 1 or _geometry(tensor) == _geometry(self.base)


def _geometry(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()


def _length(shape: tuple[int, ...], stride: tuple[int, ...]) -> int:
    return 1 + sum((size - 1) * step for size, step in zip(shape, stride, strict=True))


def _span(tensor: Tensor) -> tuple[int, int]:
    """Return the first byte that a tensor uses in its storage, and the one after its last."""
    start = int(tensor.storage_offset()) * tensor.element_size()
    return start, start + _length(tensor.shape, tensor.stride()) * tensor.element_size()


def blocks_of(tensors: list[Tensor]) -> list[Block]:
    """Group distinct tensors whose memory overlaps. A slice does not bring its whole storage."""
    storages: dict[object, list[Tensor]] = {}
    for tensor in tensors:
        alone = not tensor.numel() or tensor.is_conj() or tensor.is_neg()
        key = id(tensor) if alone else (tensor.device, tensor.untyped_storage().data_ptr())
        storages.setdefault(key, []).append(tensor)
    groups: list[list[Tensor]] = []
    for sharing in storages.values():
        end = None
        for tensor in sorted(sharing, key=_span):
            start, stop = _span(tensor)
            if end is None or start >= end:
                groups.append([])
            groups[-1].append(tensor)
            end = max(stop, end or 0)
    order = {id(tensor): index for index, tensor in enumerate(tensors)}
    groups = [sorted(group, key=lambda tensor: order[id(tensor)]) for group in groups]
    groups.sort(key=lambda group: order[id(group[0])])
    return [Block(_base(group).detach(), group) for group in groups]


def _base(members: list[Tensor]) -> Tensor:
    if len({_geometry(member) for member in members}) == 1:
        return members[0]
    starts, stops = zip(*map(_span, members), strict=True)
    start, stop = min(starts), max(stops)
    start -= start % max(member.element_size() for member in members)
    # A bool base would be stored as bits, which would lose what the other dtypes see.
    mixed = len({member.dtype for member in members}) > 1
    for member in members:
        covers = _span(member) == (start, stop) and is_dense(member.shape, member.stride())
        if covers and not (mixed and member.dtype == torch.bool):
            return member
    dtype = torch.uint8 if mixed else members[0].dtype
    flat = torch.empty(0, dtype=dtype, device=members[0].device)
    shape = ((stop - start) // dtype.itemsize,)
    return flat.set_(members[0].untyped_storage(), start // dtype.itemsize, shape, (1,))


def tensor_record(tensor: Tensor, block: Block, name: str) -> dict[str, Any]:
    """Describe a member of the block that is stored under `name`."""
    record: dict[str, Any] = {"entry": name}
    if tensor.requires_grad:
        record["requires_grad"] = True
    if isinstance(tensor, nn.Parameter):
        record["parameter"] = True
    if not block.is_whole(tensor):
        record["view"] = {
            "dtype": dtype_name(tensor.dtype),
            "shape": tuple(tensor.shape),
            "stride": tensor.stride(),
            "offset": _span(tensor)[0] - _span(block.base)[0],
        }
    return record


def tensor_from(record: dict[str, Any], bases: dict[str, Tensor]) -> Tensor:
    """Undo `tensor_record`. The result is a new leaf over the memory of its base."""
    tensor = bases[record["entry"]]
    if "view" in record:
        view, what = record["view"], f"a view of {brief(record['entry'])}"
        dtype, start = dtype_named(view["dtype"]), expect(view["offset"], int, what)
        shape, stride = sizes(view["shape"], what), sizes(view["stride"], what)
        stop = start + _length(shape, stride) * dtype.itemsize
        if not 0 <= start < stop <= tensor.nbytes:
            raise Refusal(f"is damaged: {what} reaches outside its data.")
        memory = tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
        tensor = memory[start:stop].view(dtype).as_strided(shape, stride)
    requires_grad = expect(record.get("requires_grad", False), bool, "requires_grad")
    if expect(record.get("parameter", False), bool, "parameter"):
        return nn.Parameter(tensor.detach(), requires_grad)
    return tensor.detach().requires_grad_(requires_grad)
