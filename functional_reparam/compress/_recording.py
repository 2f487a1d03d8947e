"""What each block of a model is given on one batch, so that it can run again by itself."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import optree
import torch
from torch import Tensor, nn

from .._base.errors import describe
from .._base.tensors import differs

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
        leaves: The flattened `(args, kwargs)`, with None for what the block before returns.
        structure: From leaves back to `(args, kwargs)`.
        carried: For each of those places, the leaf of that block's output that belongs there.
        device: Where the model holds its activations.
        mask: Which tokens of the first argument are not padding, or None for all.
    """

    leaves: list[Any]
    structure: Any
    carried: dict[int, int]
    device: torch.device | None
    mask: Tensor | None

    def arguments(self, output: Any, device: torch.device | None) -> Any:
        """Return `(args, kwargs)` after this output, as copies that the block may write."""
        given = _trees.tree_leaves(output)
        leaves = [
            given[self.carried[i]] if i in self.carried else x for i, x in enumerate(self.leaves)
        ]
        return moved(self.structure.unflatten(leaves), device, copy=True)

    def batch(self, output: Any, device: torch.device | None) -> dict[str, Any]:
        """Return them as a batch from which the Hessians can tell its padding."""
        arguments = self.arguments(output, device)
        if self.mask is None:
            return {"arguments": arguments}
        tokens, mask = arguments[0][0], self.mask.to(device)
        return {"arguments": arguments, "inputs_embeds": tokens, "attention_mask": mask}


class Recording:
    """The calls of all blocks on one batch, by path and in their order."""

    def __init__(self, module: nn.Module, batch: Any) -> None:
        named = dict(batch) if isinstance(batch, Mapping) else {}
        if isinstance(batch, (tuple, list)):
            named = dict(zip(inspect.signature(module.forward).parameters, batch, strict=False))
        if any(map(_is_cache, named.values())):
            refuse("a batch brings a cache", ", or leave that out")
        mask: Any = named.get("attention_mask")
        self._mask: Tensor | None = mask != 0 if _has_padding(mask) else None
        has_decoder = getattr(getattr(module, "config", None), "is_encoder_decoder", False)
        self._has_two_masks = has_decoder or "decoder_attention_mask" in named
        labels = named.get("labels") if has_decoder else None
        self._is_padded = self._mask is not None or _has_padding(
            named.get("decoder_attention_mask")
        )
        self._is_padded |= isinstance(labels, Tensor) and bool((labels < 0).any())
        self.calls: dict[str, Call] = {}
        self._copies: dict[int, tuple[Tensor, Tensor]] = {}
        self._returned: list[tuple[Any, Any]] = []

    def run(
        self, path: str, net: Callable[..., Any], arguments: Any, device: torch.device | None
    ) -> Any:
        """Note a block's call, and run it just as it will run by itself: with no cache."""
        if path in self.calls:
            refuse(f"{path!r} runs twice")
        arguments = _trees.tree_map(lambda x: None if _is_cache(x) else x, arguments)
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
        self.calls[path] = Call(kept, structure, carried, home, self._mask_of(path, arguments))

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
        self._copies, self._returned = {}, []

    def _copy(self, leaf: Any) -> Any:
        """One copy serves all blocks that get a tensor, for as long as it stays the same."""
        if not isinstance(leaf, Tensor):
            return leaf
        if id(leaf) not in self._copies or differs(*self._copies[id(leaf)]):
            self._copies[id(leaf)] = leaf, leaf.clone()
        return self._copies[id(leaf)][1]

    def _mask_of(self, path: str, arguments: Any) -> Tensor | None:
        """The batch's mask, if the block's own attention mask shows that it has those tokens."""
        mask, tokens = self._mask, next(iter(arguments[0]), None)
        if not self._is_padded:
            return None
        if mask is not None and isinstance(tokens, Tensor) and not self._has_two_masks:
            fits = tokens.shape[:-1] == mask.shape and mask.shape[0] != mask.shape[1]
            if fits and any(_hides(leaf, mask) for leaf in _trees.tree_leaves(arguments)):
                return mask
        raise ValueError(
            f"A batch has padding, and it is not certain which inputs of {path!r} that is. With "
            "blocks=, its first argument must be (batch, length, width) with batch ≠ length, and "
            "it must be given the batch's only mask. Pass batches without padding, or no blocks=."
        )


def _is_cache(value: Any) -> bool:
    """Whether this is one of transformers' caches, which a second run would append to."""
    names = [(cls.__module__, cls.__name__) for cls in type(value).__mro__]
    return ("transformers.cache_utils", "Cache") in names


def _has_padding(mask: Any) -> bool:
    return isinstance(mask, Tensor) and mask.ndim == 2 and not mask.all()


def _hides(given: Any, mask: Tensor) -> bool:
    """Whether an argument is this mask, or an attention mask that hides just its padding."""
    if not isinstance(given, Tensor):
        return False
    if given.ndim == 4:
        seen = given if given.dtype == torch.bool else given == 0
        given = seen[:, 0, 0] if seen.shape[2] == 1 else seen[:, 0].diagonal(0, 1, 2)
    return given.shape == mask.shape and torch.equal(given.to(mask.device) != 0, mask)
