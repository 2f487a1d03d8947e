"""Exact comparison of trees, and editing a file's header without the library."""

import dataclasses
import json
import zlib

import torch

import functional_reparam as fr


def bits(tensor):
    copy = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach())
    return copy.as_strided((copy.numel(),), (1,)).view(torch.uint8).tolist()


def assert_same(found, expected):
    """Equal types, order and bits, at every level."""
    assert type(found) is type(expected)
    if isinstance(expected, torch.Tensor):
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        assert found.requires_grad == expected.requires_grad and found.is_leaf
        assert bits(found) == bits(expected)
    elif isinstance(expected, dict):
        assert_same(list(found.items()), list(expected.items()))
    elif isinstance(expected, (list, tuple)):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    elif dataclasses.is_dataclass(expected):
        assert_same(vars(found), vars(expected))
    elif isinstance(expected, (set, frozenset)):
        assert found == expected
    else:
        assert repr(found) == repr(expected)


def round_trip(folder, tree, transforms=None, types=(), **options):
    fr.save(folder / "run.safetensors", tree, transforms or {}, **options)
    return fr.load(folder / "run.safetensors", types=types)[0]


def split(raw):
    """A file's header, the document inside it, and its data."""
    length = int.from_bytes(raw[:8], "little")
    header = json.loads(raw[8 : 8 + length])
    return header, json.loads(header["__metadata__"]["functional_reparam"]), raw[8 + length :]


def join(header, document, data):
    """Undo `split`, with a checksum that fits the document."""
    if document is not None:
        text = document if isinstance(document, str) else json.dumps(document)
        checksum = f"{zlib.crc32(text.encode()):08x}"
        metadata = {"functional_reparam": text, "functional_reparam_crc32": checksum}
        header = header | {"__metadata__": metadata}
    encoded = json.dumps(header).encode()
    return len(encoded).to_bytes(8, "little") + encoded + data
