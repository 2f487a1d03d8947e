"""What a block and its parent pass to each other through the block's attributes."""

from collections.abc import Collection
from typing import Any, TypeAlias

from torch import Tensor, nn

from .._base import torch_private as private
from .._base.tensors import is_same
from .._base.torch_private import BOOKKEEPING, BUFFERS, CHILDREN, PARAMETERS
from ..func._trees import take_apart

# The path of a submodule within the block, and the name of something that it holds.
Key: TypeAlias = tuple[str, str]
Settings: TypeAlias = dict[Key, Any]


def apply_settings(block: nn.Module, settings: Settings) -> None:
    """Put these values into the replica of a block."""
    for (path, name), value in settings.items():
        state = vars(block.get_submodule(path))
        holder = next((state[k] for k in (PARAMETERS, BUFFERS) if name in state[k]), state)
        holder[name] = value


class Snapshot:
    """All that a block holds at one moment. Of its parameters it keeps no copy."""

    def __init__(self, block: nn.Module) -> None:
        self._block = block
        parameters = set(map(id, block.parameters()))
        self._before = {key: _Value(value, parameters) for key, value in _held(block).items()}

    def changes(self, also: Collection[Key] = ()) -> Settings:
        """Return what is new or has changed since, and what the block holds under `also`."""
        return {
            key: value
            for key, value in _held(self._block).items()
            if key in also or key not in self._before or not self._before[key].equals(value)
        }


class _Value:
    def __init__(self, value: Any, parameters: set[int]) -> None:
        tensors, self._rest = take_apart(value)
        self._tensors = [x if id(x) in parameters else x.clone() for x in tensors]
        self._versions = private.versions(self._tensors)

    def equals(self, value: Any) -> bool:
        tensors, rest = take_apart(value)
        if not rest.is_like(self._rest) or private.versions(self._tensors) != self._versions:
            return False
        return all(map(_is_same, tensors, self._tensors))


def _is_same(one: Tensor, other: Tensor) -> bool:
    return one is other or is_same(one, other)


def _held(block: nn.Module) -> Settings:
    found: Settings = {}
    for path, module in block.named_modules():
        state = vars(module)
        names = ["training", *(name for name in state if name not in BOOKKEEPING)]
        if path:  # The block's own hooks run outside it.
            names += [private.FORWARD_HOOKS, private.FORWARD_PRE_HOOKS]
        held = {name: state[name] for name in names}
        held |= state[CHILDREN] | state[PARAMETERS] | state[BUFFERS]
        found |= {(path, name): value for name, value in held.items()}
    return found
