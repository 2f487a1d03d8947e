"""A pytree's tensors: finding them, and choosing how each is stored."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._base.torch_private import has_values, unwrapped
from ._container import METADATA
from ._entries import Entry, is_binary
from ._format import MAX_DIMENSIONS, expect
from ._memory import Block
from ._values import Decoder, Encoder, Path


class TreeEncoder(Encoder):
    """Collects the distinct tensors, and every path to each."""

    def __init__(self, custom: dict[str, Any]) -> None:
        super().__init__(custom)
        self.tensors: list[Tensor] = []
        self.paths: dict[int, list[Path]] = {}
        self._index_of: dict[int, int] = {}

    def tensor(self, value: Tensor, path: Path) -> dict[str, Any]:
        if id(value) not in self.paths:
            if problem := _problem(value):
                raise self.refusal(path, *problem)
            self._index_of[id(value)] = len(self.tensors)
            self.tensors.append(value)
        self.paths.setdefault(id(value), []).append(path)
        return {"type": "tensor", "index": self._index_of[id(value)]}

    def other(self, value: Any, path: Path) -> dict[str, Any]:
        if (
            type(value) is not np.ndarray
            or value.dtype.kind not in "biufc"
            or value.dtype.char in "gG"
        ):
            return super().other(value, path)
        native = value.astype(value.dtype.newbyteorder("="), order="C")
        return {"type": "ndarray", "value": self.tensor(torch.from_numpy(native), path)}


def _problem(tensor: Tensor) -> tuple[str, str] | None:
    if type(tensor) not in (Tensor, nn.Parameter):
        return (
            f"a {type(tensor).__name__}",
            "Pass a plain tensor, or use another format beside fr.transforms_to_json.",
        )
    if tensor.is_nested or tensor.is_quantized or tensor.layout != torch.strided:
        return "a sparse, nested or quantized tensor", "Pass the dense tensors that it is made of."
    if not has_values(tensor):
        return "a tensor with no values, such as one on the meta device", "Give it values first."
    if unwrapped(tensor) is not tensor:
        return "a tensor inside a torch.func transform", "Return it, and save it outside."
    if tensor.ndim >= MAX_DIMENSIONS:
        return f"a tensor of {MAX_DIMENSIONS} dimensions or more", "Reshape it."
    return None


class TreeDecoder(Decoder):
    """Puts the tensors that were read back into their tree."""

    def __init__(self, custom: dict[str, Any], tensors: list[Tensor]) -> None:
        super().__init__(custom)
        self.tensors = dict(enumerate(tensors))

    def other(self, kind: str, node: dict[str, Any], depth: int) -> Any:
        if kind == "ndarray":
            return expect(self.decode(node["value"], depth + 1), Tensor, "an array").numpy(
                force=True
            )
        return self.tensors[node["index"]] if kind == "tensor" else super().other(kind, node, depth)


def entries_for(
    blocks: list[Block], paths: dict[int, list[Path]], masks: set[str], hidden: dict[int, int]
) -> dict[str, Entry]:
    """Choose each block's encoding, and a name that helps a person who lists the file."""
    entries: dict[str, Entry] = {}
    for index, block in enumerate(blocks):
        entry, path = Entry.of(block.base), paths[id(block.members[0])][0]
        is_mask = bool(path) and isinstance(path[-1], str) and path[-1] in masks
        if index in hidden:
            entry.encoding, entry.count = "kept", int(blocks[hidden[index]].base.count_nonzero())
        elif entry.dtype == torch.bool or (is_mask and is_binary(block.base)):
            entry.encoding = "bits"
        if len(path) == 2 and isinstance(path[0], int) and isinstance(path[1], str):
            path = path[1:]  # The keys of (params, buffers) need no prefix.
        name = "/".join(str(key) if isinstance(key, (str, int)) else "_" for key in path)
        name = (name or "tensor").encode(errors="replace").decode()
        if entry.encoding != "plain":
            name += f":{entry.encoding}"
        elif not block.is_whole(block.members[0]):
            name += ":shared"
        while name in entries or name == METADATA:
            name += f"#{index}"
        entries[name] = entry
    names = list(entries)
    for index, mask in hidden.items():
        entries[names[index]].mask = names[mask]
    return entries
