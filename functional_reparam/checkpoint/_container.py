"""The safetensors container: a header that carries our document, and checks on its sizes.

The safetensors library wants all tensors contiguous and on the CPU at once, and maps a file
without checking its data. Files are therefore streamed here, and the tests read them with it.
"""

import json
import math
import os
import zlib
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np

from ._format import (
    CODES,
    MAX_CONTAINERS,
    MAX_HEADER_BYTES,
    Refusal,
    brief,
    dump,
    expect,
    parse,
    sizes,
)

METADATA = "__metadata__"
_DOCUMENT = "functional_reparam"
_CHECKSUM = "functional_reparam_crc32"
_WIDTHS = {code: dtype.itemsize for dtype, code in CODES.items()}
_PIECE = 1 << 20
_CROWDED = f"more than {MAX_CONTAINERS:,} lists and objects, which is the limit."
_USE_TORCH = "Read it with torch.load(weights_only=True) and fr.interop.from_state_dict"
_SIGNATURES = {
    b"PK\x03\x04": f"a zip archive, as torch.save writes. {_USE_TORCH}.",
    b"\x80\x02\x8a\x0a": f"a pickle, as torch.save used to write. {_USE_TORCH}.",
    b"version https://git-lfs": "a Git LFS pointer. Fetch the file itself with `git lfs pull`.",
}


@dataclass(frozen=True)
class Array:
    """What the container knows of a stored tensor."""

    code: str
    shape: tuple[int, ...]

    @property
    def width(self) -> int:
        return _WIDTHS[self.code]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.width


def hex_crc(checksum: int) -> str:
    """Return a CRC-32 at a fixed width, so that a header's size is known in advance."""
    return f"{checksum:08x}"


def header_bytes(arrays: dict[str, Array], document: dict[str, Any]) -> bytes:
    """Return all that precedes the data, for arrays that follow in this order."""
    text = dump(document)
    checksum = hex_crc(zlib.crc32(text.encode()))
    # accelerate and transformers refuse a file whose metadata does not name the framework.
    header: dict[str, Any] = {METADATA: {"format": "pt", _DOCUMENT: text, _CHECKSUM: checksum}}
    start = 0
    for name, array in arrays.items():
        offsets = [start, start + array.nbytes]
        header[name] = {"dtype": array.code, "shape": array.shape, "data_offsets": offsets}
        start = offsets[1]
    encoded = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    encoded += b" " * (-len(encoded) % 8)
    if len(encoded) > MAX_HEADER_BYTES:
        raise ValueError(
            f"The header would take {len(encoded):,} bytes, and the limit is {MAX_HEADER_BYTES:,}. "
            "Store long lists of numbers as tensors, or split the checkpoint."
        )
    if _is_crowded(text.encode()):
        raise ValueError(
            f"The header would have {_CROWDED} Store long lists of numbers as tensors."
        )
    return len(encoded).to_bytes(8, "little") + encoded


def _is_crowded(text: bytes) -> bool:
    """Return whether JSON has too many lists and objects, found without building them."""
    if text.count(b"[") + text.count(b"{") <= MAX_CONTAINERS:
        return False
    codes = np.frombuffer(text.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    count, in_string = 0, np.zeros(1, bool)
    for start in range(0, len(codes), _PIECE):
        piece = codes[start : start + _PIECE]
        in_string = np.logical_xor.accumulate(piece == ord('"')) ^ in_string[-1]
        count += int(np.count_nonzero(((piece == ord("[")) | (piece == ord("{"))) & ~in_string))
        if count > MAX_CONTAINERS:
            return True
    return False


def _parse(text: bytes, part: str) -> dict[str, Any]:
    if _is_crowded(text):
        raise Refusal(f"is damaged or too large: its {part} has {_CROWDED}")
    return parse(text, f"is damaged: its {part} is not valid JSON")


def read_header(file: BinaryIO) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the checked document and the container's table. The file is left at the data."""
    size = os.fstat(file.fileno()).st_size
    start = file.read(32)
    length = int.from_bytes(start[:8], "little")
    if size <= 8:
        raise Refusal(f"is truncated: it has only {size} bytes.")
    if start[8:9] != b"{" or length > size:
        for signature, kind in _SIGNATURES.items():
            if start.startswith(signature):
                raise Refusal(f"is not a checkpoint of fr.save but {kind}")
    if start[8:9] != b"{":
        raise Refusal("is not a safetensors file, or its first bytes are damaged.")
    if length > MAX_HEADER_BYTES:
        raise Refusal(
            f"is damaged or not a safetensors file: it declares a header of {length:,} bytes, and "
            f"the limit is {MAX_HEADER_BYTES:,}."
        )
    if 8 + length > size:
        raise Refusal(
            f"is truncated or damaged: it declares a header of {length:,} bytes, but has only "
            f"{size:,} in all."
        )
    file.seek(8)
    table = _parse(file.read(length), "header")
    metadata = table.pop(METADATA, None)
    if not isinstance(metadata, dict) or metadata.keys().isdisjoint((_DOCUMENT, _CHECKSUM)):
        raise Refusal(
            "is a safetensors file that fr.save did not write, or its header is damaged. Read "
            "another program's file with safetensors.torch.load_file and "
            "fr.interop.from_state_dict."
        )
    text = expect(metadata.get(_DOCUMENT, ""), str, "its document").encode(errors="replace")
    if hex_crc(zlib.crc32(text)) != metadata.get(_CHECKSUM):
        raise Refusal("is damaged: its header does not match its checksum.")
    return _parse(text, "document"), table


def locate(file: BinaryIO, table: dict[str, Any], arrays: dict[str, Array]) -> dict[str, int]:
    """Return where each array starts, if the table declares just these and they fill the file."""
    for name in table.keys() ^ arrays.keys():
        raise Refusal(f"is damaged: only one part of its header lists the tensor {brief(name)}.")
    spans = []
    for name, array in arrays.items():
        what = f"the entry {brief(name)}"
        entry = expect(table[name], dict, what)
        span = sizes(entry.get("data_offsets"), f"the position of {what}")
        if (entry.get("dtype"), sizes(entry.get("shape"), what)) != (array.code, array.shape):
            raise Refusal(f"is damaged: {what} should be {array.code} of shape {array.shape}.")
        if len(span) != 2 or span[1] - span[0] != array.nbytes:
            raise Refusal(f"is damaged: the offsets of {what} disagree with its shape and dtype.")
        spans.append((span[0], span[1], name))
    end = 0
    for start, stop, name in sorted(spans):
        if start != end:
            raise Refusal(f"is damaged: the data of {brief(name)} leaves a gap or overlaps.")
        end = stop
    found = os.fstat(file.fileno()).st_size - file.tell()
    if found != end:
        cause = "truncated" if found < end else "damaged"
        raise Refusal(
            f"is {cause}: its header declares {end:,} bytes of data, but it has {found:,}."
        )
    return {name: file.tell() + start for start, _, name in spans}
