"""`save` and `load`."""

import os
import sys
import warnings
from typing import Any, BinaryIO

import torch
from torch import Tensor

from .._base.dicts import Transforms
from .._base.errors import describe
from ._atomic import replacing
from ._compact import hidden_values, mask_keys
from ._container import header_bytes, locate, read_header
from ._description import decode_transforms, encode_transforms, reading
from ._entries import Entry, read_entry, write_entry
from ._format import VERSION, Refusal, brief, expect
from ._memory import blocks_of, tensor_from, tensor_record
from ._tree import TreeDecoder, TreeEncoder, entries_for
from ._types import Types, by_name


def save(
    path: str | os.PathLike[str], originals: Any, transforms: Transforms, *, compact: bool = False
) -> None:
    """Write originals and transforms to one safetensors file, atomically.

    Structure, key order, dtypes, strides, shared memory and `requires_grad` are kept; devices and
    `.grad` are not. Masks take one bit an entry. If anything fails, an earlier file stays whole.

    Args:
        path: The file to write. Its folder must exist.
        originals: Any pytree of tensors and plain scalars, such as `(params, buffers)` or
            `{"originals": ..., "optimizer": optimizer.state_dict(), "step": 7}`.
        transforms: The transforms. Your own classes and functions are stored by name.
        compact: Also drop the values under a bool mask, wherever that changes no output. They
            load as zeros, so a connection that is regrown later starts from zero.

    Raises:
        TypeError: For what cannot be stored, such as a lambda. Nothing is written then.

    Examples:
        >>> transforms = {"weight": fr.Mask()}
        >>> fr.save("layer.safetensors", fr.init(nn.Linear(3, 2), transforms), transforms)
        >>> (params, buffers), transforms = fr.load("layer.safetensors")
        >>> list(params), list(buffers), transforms
        (['weight', 'bias'], ['weight_mask'], {'weight': Mask()})
    """
    name = _file_name(path)
    custom: dict[str, Any] = {}
    described = encode_transforms(transforms, custom)
    encoder = TreeEncoder(custom)
    tree = encoder.encode(originals)
    blocks = blocks_of(encoder.tensors)
    masks, chains = mask_keys(transforms)
    hidden = hidden_values(originals, chains, blocks, encoder.paths) if compact else {}
    if compact and not hidden:
        warnings.warn(
            f"compact=True drops nothing from {name!r}: no tensor stands beside a bool mask that "
            "hides its values from every output.",
            stacklevel=2,
        )
    entries = entries_for(blocks, encoder.paths, masks, hidden)
    stored = dict(zip(entries, blocks, strict=True))
    records = {id(t): tensor_record(t, b, key) for key, b in stored.items() for t in b.members}
    # Wide dtypes go first, so that every array is aligned for readers that map the file.
    arrays = {
        key: entries[key].array for key in sorted(entries, key=lambda k: -entries[k].array.width)
    }

    def header() -> bytes:
        document = {
            "version": VERSION,
            "types": list(custom),
            "transforms": described,
            "tree": tree,
            "tensors": [records[id(tensor)] for tensor in encoder.tensors],
            "entries": {key: entry.to_json() for key, entry in entries.items()},
        }
        return header_bytes(arrays, document)

    data_start = len(header())
    with replacing(name) as file:
        file.seek(data_start)
        for key in arrays:
            mask = stored[entries[key].mask].base if entries[key].mask else None
            write_entry(file, entries[key], stored[key].base, mask)
        file.seek(0)
        file.write(header())


def load(
    path: str | os.PathLike[str],
    *,
    device: torch.device | str | int | None = None,
    types: Types = (),
) -> tuple[Any, dict[str, Any]]:
    """Read and check a file that `save` wrote, and return `(originals, transforms)`.

    No pickle runs and nothing is imported. The tensors are leaves that do not depend on the file.

    Args:
        path: The file.
        device: Where all tensors of the originals go. None is the CPU.
        types: Your own classes and functions that the file names. A dict from saved name to class
            or function serves after a renaming.

    Raises:
        ValueError: When the file is truncated, damaged, foreign or of a newer version, or needs
            more `types`. The message names the file and the cause.

    Examples:
        >>> transforms = {"bias": torch.tanh}
        >>> fr.save("run.safetensors", {"bias": torch.zeros(2), "step": 7}, transforms)
        >>> fr.load("run.safetensors", types=[torch.tanh])[0]
        {'bias': tensor([0., 0.]), 'step': 7}
    """
    name, custom = _file_name(path), by_name(types)
    target = torch.empty(0, device="cpu" if device is None else device).device
    with open(name, "rb") as file, reading(repr(name)):
        document, table = read_header(file)
        transforms = decode_transforms(document, custom)
        bases = _read_entries(file, document, table, target)
        records = expect(document["tensors"], list, "the list of tensors")
        tensors = [tensor_from(record, bases) for record in records]
        return TreeDecoder(custom, tensors).decode(document["tree"]), transforms


def _file_name(path: Any) -> str:
    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(f"path comes first and must name a file, not be {describe(path)}.")
    if sys.byteorder != "little":
        raise NotImplementedError("Checkpoints need a little-endian machine.")
    return os.fsdecode(path)


def _read_entries(
    file: BinaryIO, document: dict[str, Any], table: dict[str, Any], device: torch.device
) -> dict[str, Tensor]:
    records = expect(document["entries"], dict, "the list of entries")
    entries = {key: Entry.from_json(key, record) for key, record in records.items()}
    starts = locate(file, table, {key: entry.array for key, entry in entries.items()})
    kept = {key: entry for key, entry in entries.items() if entry.encoding == "kept"}
    for key, entry in kept.items():
        mask = entries[entry.mask]
        if (mask.dtype, mask.encoding, mask.shape) != (torch.bool, "bits", entry.shape):
            raise Refusal(f"is damaged: the shape of {brief(key)} disagrees with its mask.")
    masks: dict[str, Tensor | None] = {entry.mask: None for entry in kept.values()}
    bases = {}
    for key in sorted(entries, key=lambda key: (key not in masks, starts[key])):
        file.seek(starts[key])
        tensor = read_entry(file, key, entries[key], masks[kept[key].mask] if key in kept else None)
        if key in masks:
            masks[key] = tensor
        bases[key] = tensor.to(device)
    return bases
