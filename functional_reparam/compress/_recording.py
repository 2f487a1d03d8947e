"""What each block of a model is given on one batch, so that it can run again by itself."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import optree
import torch
from torch import Tensor

from .._base.errors import describe
from .._base.tensors import differs
from .._samples.calibration.padding import Labelled, Padding

_CONSTANTS = (Tensor, bool, int, float, str, torch.dtype, torch.device)
_trees: Any = optree


def refuse(problem: str, way_out: str = "") -> NoReturn:
    raise ValueError(
        "blocks= must name submodules that run once each, on what the one before returns, but "
        f"{problem}. Name other blocks or none{way_out}."
    )


def moved(tree: Any, device: torch.device | None, copy: bool = False) -> Any:
    """Return a tree with its tensors on a device, or where they are for None."""
    if device is None and not copy:
        return tree
    return _trees.tree_map(lambda x: x.to(device, copy=copy) if isinstance(x, Tensor) else x, tree)


@dataclass
class Call:
    """One block's arguments.

    Attributes:
        leaves: The flattened `(args, kwargs, settings)`, with None for what the block before
            returns.
        structure: From leaves back to that triple.
        carried: For each of those places, the leaf of that block's output that belongs there.
        device: Where the model holds its activations.
        labels: By place, the tokens that its entries belong to, if the batch has padding.
        sizes: The number of tokens of each of the batch's masks.
    """

    leaves: list[Any]
    structure: Any
    carried: dict[int, int]
    device: torch.device | None
    labels: dict[int, Tensor]
    sizes: list[int]

    def arguments(self, output: Any, device: torch.device | None) -> Any:
        """Return the triple after this output, as copies that the block may write."""
        given = _trees.tree_leaves(output)
        leaves = [
            given[self.carried[i]] if i in self.carried else x for i, x in enumerate(self.leaves)
        ]
        return moved(self.structure.unflatten(leaves), device, copy=True)

    def batch(self, output: Any, device: torch.device | None) -> Any:
        """Return them as a batch from which the Hessians can tell its padding."""
        batch = {"arguments": self.arguments(output, device)}
        leaves = _trees.tree_leaves(batch)
        labels = [(leaves[place], label) for place, label in self.labels.items()]
        return Labelled(batch, labels, self.sizes) if labels else batch


class Recording:
    """The calls of all blocks on one batch, by path and in their order."""

    def __init__(self, batch: Any) -> None:
        given = batch.values() if isinstance(batch, Mapping) else batch
        if isinstance(batch, (Mapping, tuple, list)) and any(map(_is_cache, given)):
            refuse("a batch brings a cache", ", or leave that out")
        self.calls: dict[str, Call] = {}
        self._copies: dict[int, tuple[Tensor, Tensor]] = {}
        self._kept_labels: dict[int, Tensor] = {}  # By the id of a copy.
        self._returned: list[tuple[Any, Any]] = []

    def run(
        self, path: str, net: Callable[..., Any], arguments: Any, device: torch.device | None
    ) -> Any:
        """Note a block's call, and run it just as it will run by itself: with no cache."""
        if path in self.calls:
            refuse(f"{path!r} runs twice")
        arguments = _trees.tree_map(lambda x: None if _is_cache(x) else x, arguments)
        for (_, name), value in arguments[2].items():
            if not all(isinstance(leaf, _CONSTANTS) for leaf in _trees.tree_leaves(value)):
                refuse(f"the model changes {name!r} in {path!r}, which is no tensor or number")
        leaves, structure = _trees.tree_flatten(arguments)
        for leaf in leaves:
            if not isinstance(leaf, _CONSTANTS):
                refuse(f"{path!r} is given {describe(leaf)}, which may carry more between them")
            if isinstance(leaf, Tensor) and leaf.isnan().any():
                refuse(
                    f"{path!r} is given NaN: from the batch, or as other code reads their weights"
                )
        carried = {
            place: index
            for place, leaf in enumerate(leaves)
            for index, (returned, copy) in enumerate(self._returned)
            if leaf is returned and isinstance(leaf, Tensor) and not differs(leaf, copy)
        }
        if self.calls and not carried:
            refuse(f"{path!r} is not given the very output of {list(self.calls)[-1]!r}")
        home = next((leaf.device for leaf in leaves if isinstance(leaf, Tensor)), None)
        kept = [None if place in carried else self._copy(x) for place, x in enumerate(leaves)]
        self.calls[path] = Call(kept, structure, carried, home, *self._labels(leaves, kept))

        given = moved(arguments, device, copy=True)
        output = net(given)
        (after, changed), results = _trees.tree_flatten(given), _trees.tree_leaves(output)
        if changed != structure or any(
            isinstance(new, Tensor)
            and all(new is not x for x in results)
            and differs(old.to(device), new)
            for old, new in zip(leaves, after, strict=True)
        ):
            refuse(f"{path!r} writes into an argument that it does not return")
        output = moved(output, device and home)
        self._returned = [(x, moved(x, None, copy=True)) for x in _trees.tree_leaves(output)]
        return output

    def finish(self) -> None:
        """Drop what only the running batch needs."""
        self._copies, self._kept_labels, self._returned = {}, {}, []

    def _copy(self, leaf: Any) -> Any:
        """Copy a tensor once for all blocks that get it, for as long as it stays the same."""
        if not isinstance(leaf, Tensor):
            return leaf
        if id(leaf) not in self._copies or differs(*self._copies[id(leaf)]):
            self._copies[id(leaf)] = leaf, leaf.clone()
        return self._copies[id(leaf)][1]

    def _labels(self, leaves: list[Any], kept: list[Any]) -> tuple[dict[int, Tensor], list[int]]:
        """Return what the tracer that follows the batch's padding knows of these arguments."""
        padding, labels = Padding.running(), dict[int, Tensor]()
        if padding is None:
            return labels, []
        for place, (leaf, copy) in enumerate(zip(leaves, kept, strict=True)):
            if id(copy) in self._kept_labels:
                labels[place] = self._kept_labels[id(copy)]
            elif isinstance(leaf, Tensor):
                labels[place] = padding.labels_of(leaf)
                if copy is not None:
                    self._kept_labels[id(copy)] = labels[place]
        return labels, padding.sizes


def _is_cache(value: Any) -> bool:
    """Return whether this is one of transformers' caches, which a second run would append to."""
    names = [(cls.__module__, cls.__name__) for cls in type(value).__mro__]
    return ("transformers.cache_utils", "Cache") in names
