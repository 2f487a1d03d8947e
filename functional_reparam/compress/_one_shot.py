"""Pruning, quantizing and factoring a trained model from a few batches."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from .._base.dicts import OriginalsT, Transforms
from .._base.errors import describe
from .._base.globs import Patterns
from .._base.protocol import Tensors
from .._base.rows import require_runs
from .._originals.changes import Changes
from .._samples.calibration.batches import each_batch
from .._weights.chain import Chain
from .._weights.plan import Plan, as_links
from ..prune import NofM
from ..transforms import Mask, Quantize
from ._blocks import Blocks
from ._fitting import (
    alive,
    is_compressed,
    keys_of,
    require_additive,
    solved,
    target,
    with_later_links,
)
from ._hessians import bound, chosen, hessian_shape
from ._idle import measure_with_idle
from ._pack import pack_chain, packed_links

# The Hessians of one pass over the batches have at most so many entries, unless one alone has more.
_MOST_ENTRIES = 1 << 26


def one_shot(
    module: nn.Module,
    originals: OriginalsT,
    transforms: Transforms,
    batches: Iterable[Any],
    sparsity: float | Mapping[str, float] | None = None,
    pattern: NofM | None = None,
    only: Patterns | None = None,
    progress: bool = True,
    *,
    blocks: Patterns | None = None,
    pack: bool = False,
    device: torch.device | str | None = None,
) -> tuple[OriginalsT, dict[str, Any]]:
    """Find originals that keep each layer's outputs on the batches closest.

    It returns `(originals, transforms)`.

    | a chain that starts with | gets |
    |---|---|
    | `Mask` | its pattern and corrected weights, by ADMM. What is pruned stays pruned |
    | `Quantize` | codes by GPTQ, and `learned=True` to store their grid, which is not trained |
    | both, in either order | both |
    | `LowRank` | the factors that best keep the outputs of the module's own weight |

    Later links stay as they are, and may only add to the weight, as `LoRA` does. The changed
    tensors are new leaves. Without `blocks` the Hessians take at most 256 MiB at a time, so a
    large model runs the batches many times.

    Args:
        module: The program.
        originals: Its tensors.
        transforms: Its transforms.
        batches: As for `hessians`. A few thousand tokens are enough.
        sparsity: The fraction of each tensor that is pruned afterwards, or one for each by name.
            Without it or a pattern, the masks stay as they are.
        pattern: None for single entries, or a `fr.prune.NofM`.
        only: Names or globs of the tensors to change. None is all matrices that have such a chain.
        progress: Show a progress bar.
        blocks: Globs of submodules that run in sequence, such as `"model.layers.*"`. Each is
            calibrated on the outputs of the compressed one before it, so the work is linear in
            depth, and only one block's weights and Hessians are built at a time.
        pack: Pack each weight as soon as it is solved, as `fr.compress.pack` would.
        device: Where one block at a time runs and is solved. The results go back to where the
            originals are.

    Examples:
        >>> layer, transforms = nn.Linear(16, 4), {"weight": (fr.Mask(), fr.Quantize(4))}
        >>> originals, batches = fr.init(layer, transforms), [torch.randn(64, 16)]
        >>> (params, buffers), transforms = fr.compress.one_shot(
        ...     layer, originals, transforms, batches, sparsity=0.5, progress=False
        ... )
        >>> int(buffers["weight_mask"].sum()), transforms
        (32, {'weight': (Mask(), Quantize(bits=4, learned=True))})
    """
    plan, tensors = bound(module, originals, transforms, "compress.one_shot")
    chains = chosen(plan, only, is_compressed, "a Mask, Quantize or LowRank")
    amounts = _amounts(plan, chains, tensors, sparsity, pattern)
    device = _device(device, blocks, pack)
    batches = list(each_batch(batches, "", progress=False))
    changes, result = Changes(plan, originals, tensors, "compress.one_shot"), dict(transforms)
    bar = tqdm(total=len(chains), desc="One shot", unit="tensor", leave=False, disable=not progress)
    names = {chain.name for chain in chains}

    def weight_of(name: str) -> Tensor:
        """Return a weight as the batches see it before it is compressed."""
        chain = plan.chains.get(name)
        if chain is not None and name in names:
            return with_later_links(chain, target(plan, chain, tensors), tensors)
        return tensors[name] if chain is None else chain.weight(tensors)

    def solve(old: Chain, hessian: Tensor) -> Tensor:
        """Compress a weight where its Hessian is, note the result, and return it."""
        there = {key: tensors[key].to(hessian.device) for key in old.needs()}
        wanted, given = target(plan, old, tensors).to(hessian.device), plan.given[old.name]
        new, stored = solved(old, wanted, hessian, there, amounts.get(old.name))
        weight, like = new.weight(stored), tensors[old.inputs[0]]
        stored = {
            key: tensors[key] if value is there.get(key) else value.to(like.device)
            for key, value in stored.items()
        }
        links = [
            ours.transform if type(theirs) is Quantize else theirs
            for ours, theirs in zip(new.links, as_links(transforms[given]), strict=True)
        ]
        if pack and packed_links(new):
            links = pack_chain(changes, new, stored, links, like)
        else:
            changes.replace(list(old.fields), stored, new, like, frozen=True)
        result[given] = tuple(links) if len(links) > 1 else links[0]
        bar.update()
        return weight

    with torch.no_grad(), bar:
        for chain in chains:
            hessian_shape(chain)  # It refuses an embedding.
            require_additive(chain, target(plan, chain, tensors), tensors)
        if blocks is not None:
            Blocks(plan, blocks, weight_of, device).compress(chains, batches, solve)
        else:
            weights = {name: weight_of(name).detach() for name in plan.survey.slots}
            for part in _passes(chains):
                found = measure_with_idle(plan, weights, part, batches)
                for chain in part:
                    weights[chain.name] = solve(chain, found.pop(chain.name))
    return changes.finish(module, result, inplace=False), result


def _device(device: Any, blocks: Patterns | None, pack: Any) -> torch.device | None:
    """Check the options that say where the work is done and kept."""
    if not isinstance(pack, bool):
        raise TypeError(f"pack must be True or False, not {describe(pack)}.")
    if device is None:
        return None
    if blocks is None:
        raise ValueError(
            f"device={device!r} holds one block at a time, so it needs blocks=, such as "
            "'model.layers.*'. To run the whole model there, move the originals with fr.to."
        )
    if torch.device(device).type == "meta":
        raise ValueError("device must be one that computes, such as 'cuda', not 'meta'.")
    return torch.device(device)


def _amounts(
    plan: Plan, chains: list[Chain], tensors: Tensors, sparsity: Any, pattern: Any
) -> dict[str, Any]:
    """Return what each masked tensor is to be pruned to."""
    if not isinstance(pattern, (NofM, type(None))):
        raise TypeError(f"pattern must be None or a fr.prune.NofM, not {describe(pattern)}.")
    fixed = 1 - pattern.n / pattern.m if pattern else 0.0
    masked = {chain.name: chain for chain in chains if keys_of(chain, Mask, "mask")}
    if sparsity is None and pattern is None:
        return {}
    if not masked:
        raise ValueError("There is a sparsity or a pattern, but no chosen tensor has a Mask.")
    if isinstance(sparsity, Mapping):
        given = {plan.survey.find(name, "sparsity").name: value for name, value in sparsity.items()}
    else:
        given = dict.fromkeys(masked, fixed if sparsity is None else sparsity)
    amounts = {}
    for name, chain in masked.items():
        if name not in given:
            continue
        value = given[name]
        if (
            isinstance(value, bool)
            or not isinstance(value, (int, float, Tensor))
            or not 0 <= value <= 1
        ):
            raise ValueError(f"sparsity must be a fraction from 0 to 1, not {value!r}.")
        if pattern is not None:
            require_runs(name, chain.shape, chain.layout, pattern.m, repr(pattern))
            if abs(float(value) - fixed) > 1e-6:
                raise ValueError(f"{pattern} fixes the sparsity. Leave out sparsity={value}.")
        size, kept = math.prod(chain.shape), int(alive(chain, tensors).sum())
        if size - kept > round(float(value) * size):
            raise ValueError(
                f"{name!r} is already sparser than {value}, and what is pruned stays pruned."
            )
        amounts[name] = pattern or float(value)
    return amounts


def _passes(chains: list[Chain]) -> Iterator[list[Chain]]:
    part: list[Chain] = []
    sizes = {chain.name: math.prod(hessian_shape(chain)) for chain in chains}
    for chain in chains:
        if part and sum(sizes[each.name] for each in (*part, chain)) > _MOST_ENTRIES:
            yield part
            part = []
        part.append(chain)
    yield part
