"""One stored tensor: its encoding, and streaming it to and from a file in small pieces."""

import math
import threading
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor

from .._base.tensors import pieces
from ._container import Array, hex_crc
from ._format import CODES, Refusal, brief, dtype_name, dtype_named, expect, sizes

# Elements at a time. A piece stays in the cache between its copy, its checksum and its write.
PIECE = 1 << 18


@dataclass
class Entry:
    """How to make a tensor with memory of its own from one array of the file.

    Attributes:
        encoding: "plain", "bits" for zeros and ones, or "kept" for the values under a mask.
        stride: The order in memory, if not row-major. The file is always row-major.
        mask: For "kept", the name of the bool entry that says where the values go.
        count: For "kept", how many there are.
    """

    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...] | None = None
    encoding: str = "plain"
    mask: str = ""
    count: int = 0
    crc32: str = hex_crc(0)

    @classmethod
    def of(cls, tensor: Tensor) -> "Entry":
        """Return the plain entry for a tensor.

        Strides choose kernels, so they matter to the last bit.
        """
        shape = tuple(tensor.shape)
        stride = tensor.stride()
        if not is_dense(shape, stride):
            stride = torch.empty_like(tensor, device="meta").stride()
        usual = not tensor.numel() or stride == torch.empty(shape, device="meta").stride()
        return cls(tensor.dtype, shape, None if usual else stride)

    @property
    def array(self) -> Array:
        if self.encoding == "bits":
            return Array("U8", (-(-math.prod(self.shape) // 8),))
        shape = (self.count,) if self.encoding == "kept" else self.shape
        if self.dtype in CODES:
            return Array(CODES[self.dtype], shape)
        if self.dtype.is_complex and self.dtype.to_real() in CODES:
            return Array(CODES[self.dtype.to_real()], (*shape, 2))
        return Array("U8", (*shape, self.dtype.itemsize))

    def to_json(self) -> dict[str, Any]:
        record = {"dtype": dtype_name(self.dtype), "shape": self.shape, "encoding": self.encoding}
        stride = {} if self.stride is None else {"stride": self.stride}
        kept = {"mask": self.mask, "count": self.count} if self.encoding == "kept" else {}
        return {**record, **stride, **kept, "crc32": self.crc32}

    @classmethod
    def from_json(cls, name: str, record: Any) -> "Entry":
        what = f"the entry {brief(name)}"
        entry = cls(dtype_named(record["dtype"]), sizes(record["shape"], f"the shape of {what}"))
        entry.encoding, entry.crc32 = record["encoding"], record["crc32"]
        if entry.encoding == "kept":
            entry.mask = expect(record["mask"], str, f"the mask of {what}")
            entry.count = expect(record["count"], int, f"the count of {what}")
        elif entry.encoding != "bits" and (entry.encoding != "plain" or entry.dtype == torch.bool):
            raise Refusal(f"is damaged: {what} cannot have the encoding {brief(entry.encoding)}.")
        if "stride" in record:
            entry.stride = sizes(record["stride"], f"the stride of {what}")
            if len(entry.stride) != len(entry.shape) or not is_dense(entry.shape, entry.stride):
                raise Refusal(f"is damaged: the stride of {what} disagrees with its shape.")
        return entry


def is_dense(shape: tuple[int, ...], stride: tuple[int, ...]) -> bool:
    """Return whether the elements fill their memory, with no gap and no overlap."""
    step = 1
    for distance, size in sorted(zip(stride, shape, strict=True)):
        if size != 1 and distance != step:
            return False
        step *= size
    return True


def raw_bytes(tensor: Tensor) -> Any:
    """Return the memory of a contiguous CPU tensor, as a numpy array of bytes."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy()


def is_binary(tensor: Tensor) -> bool:
    """Return whether bits restore this tensor exactly. They would not restore a negative zero."""
    return tensor.dtype in CODES and all(
        np.array_equal(raw_bytes(piece), raw_bytes(piece.bool().to(piece.dtype)))
        for piece in map(_on_cpu, pieces(tensor, PIECE))
    )


def _on_cpu(piece: Tensor) -> Tensor:
    # Always a copy, so that the checksum and the file agree even if another thread writes.
    return torch.empty(piece.shape, dtype=piece.dtype, device="cpu").copy_(piece)


def write_entry(file: BinaryIO, entry: Entry, tensor: Tensor, mask: Tensor | None) -> None:
    """Append a tensor's data to the file, and note the checksum in its entry."""
    checksum = written = 0
    for chunk in _encoded(entry, tensor, mask):
        checksum = zlib.crc32(chunk, checksum)
        written += file.write(chunk)
    if written != entry.array.nbytes:
        raise RuntimeError("A mask changed while it was being saved. Save a copy from fr.clone.")
    entry.crc32 = hex_crc(checksum)


def _encoded(entry: Entry, tensor: Tensor, mask: Tensor | None) -> Iterator[Any]:
    parts = map(_on_cpu, pieces(tensor, PIECE))
    if mask is not None:
        for part, kept in zip(parts, pieces(mask, PIECE), strict=True):
            yield raw_bytes(part.masked_select(kept.cpu()))
    elif entry.encoding == "bits":
        rest = np.empty(0, np.uint8)
        for part in parts:
            flags = np.concatenate([rest, raw_bytes(part.bool())])
            whole, rest = np.split(flags, [len(flags) // 8 * 8])
            yield np.packbits(whole, bitorder="little")
        yield np.packbits(rest, bitorder="little")
    else:
        yield from map(raw_bytes, parts)


class _Source:
    """Reads an entry's bytes into tensors, and keeps their checksum."""

    def __init__(self, file: BinaryIO) -> None:
        self.file, self.checksum = file, 0

    def _read(self, target: Tensor) -> Any:
        buffer = raw_bytes(target)
        if self.file.readinto(buffer) != len(buffer):  # type: ignore[attr-defined]
            raise Refusal("was truncated while it was being read.")
        return buffer

    def _add(self, buffer: Any) -> None:
        self.checksum = zlib.crc32(buffer, self.checksum)

    def take(self, count: int, dtype: torch.dtype) -> Tensor:
        values = torch.empty(count, dtype=dtype, device="cpu")
        self._add(self._read(values))
        return values

    def fill(self, tensor: Tensor) -> None:
        """Read straight into a contiguous tensor. The checksum runs beside the reading."""
        if tensor.numel() <= 4 * PIECE or not threading.main_thread().is_alive():
            return self._add(self._read(tensor))  # Python starts no threads while it exits.
        tensor.zero_()  # New pages cost more than the reading, and this gets them on all cores.
        with ThreadPoolExecutor(max_workers=1) as worker:
            for part in pieces(tensor, PIECE):
                worker.submit(self._add, self._read(part))


def read_entry(file: BinaryIO, name: str, entry: Entry, mask: Tensor | None) -> Tensor:
    """Read the tensor whose data starts at the file's position."""
    if entry.stride is None:
        tensor = torch.empty(entry.shape, dtype=entry.dtype, device="cpu")
    else:
        tensor = torch.empty_strided(entry.shape, entry.stride, dtype=entry.dtype, device="cpu")
    source = _Source(file)
    if mask is not None:
        if int(mask.count_nonzero()) != entry.count:
            raise Refusal(f"is damaged: the size of {brief(name)} disagrees with its mask.")
        for part, kept in zip(pieces(tensor, PIECE), pieces(mask, PIECE), strict=True):
            values = source.take(int(kept.count_nonzero()), entry.dtype)
            part.zero_().masked_scatter_(kept, values)
    elif entry.encoding == "bits":
        rest = np.empty(0, np.uint8)
        for part in pieces(tensor, PIECE):
            packed = source.take(-((len(rest) - part.numel()) // 8), torch.uint8).numpy()
            flags = np.concatenate([rest, np.unpackbits(packed, bitorder="little")])
            used, rest = np.split(flags, [part.numel()])
            part.copy_(torch.from_numpy(used).view(part.shape))
    elif tensor.is_contiguous():
        source.fill(tensor)
    else:
        for part in pieces(tensor, PIECE):
            part.copy_(source.take(part.numel(), entry.dtype).view(part.shape))
    if hex_crc(source.checksum) != entry.crc32:
        raise Refusal(f"is damaged: the data of {brief(name)} does not match its checksum.")
    return tensor
