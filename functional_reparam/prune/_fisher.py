"""Scores from the squares of per-sample gradients."""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import optree
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from .._base import torch_private as private
from .._base.dicts import Originals, Transforms
from .._base.errors import describe, listing
from .._base.globs import Patterns
from .._base.protocol import Tensors
from .._base.tensors import widen
from .._samples.calibration.batches import each_batch
from ..func import per_sample_grad
from ._calibration import derived_weights, unrounded
from ._scores import Loss, loss_of_weights
from ._targets import Targets, anywhere


def fisher_scores(
    module: nn.Module,
    originals: Originals,
    transforms: Transforms,
    batches: Iterable[Any],
    loss: Loss,
    *,
    chunk_size: int = 8,
    training: bool | None = None,
    only: Patterns | None = None,
    progress: bool = True,
) -> dict[str, Tensor]:
    """Return the mean over all samples of `(W ⊙ ∂L/∂W)²`, where `L` is one sample's loss.

    This is `W²` times the diagonal of the empirical Fisher information: the saliency of Optimal
    Brain Damage (LeCun et al. 1989), with that diagonal in place of the Hessian's. In contrast to
    `taylor_scores`, the samples' gradients do not cancel at a minimum.

    Args:
        module: The program.
        originals: Its tensors.
        transforms: Its transforms.
        batches: Each is a tensor, or tuples, lists and mappings of tensors. Every tensor has the
            samples along its first dimension.
        loss: `loss(net, batch)` returns a scalar. It is given batches of one sample, under
            `fr.func.vmap`, and must leave padding out as it does in training.
        chunk_size: The most samples whose activations are alive at once.
        training: The mode of all submodules. None follows `module`. A batch norm must use its
            running statistics.
        only: Names or globs of the tensors to score. None is all that have a `Mask`.
        progress: Show a progress bar.

    Examples:
        >>> layer, transforms = nn.Linear(1, 1, bias=False), {"weight": fr.Mask()}
        >>> originals = {"weight": torch.tensor([[2.0]]), "weight_mask": torch.tensor([[True]])}
        >>> batches = [torch.tensor([[3.0], [-3.0]])]
        >>> fr.prune.fisher_scores(layer, originals, transforms, batches, lambda f, x: f(x).sum())
        {'weight': tensor([[36.]])}
    """
    if type(chunk_size) is not int or chunk_size < 1:
        raise ValueError(f"chunk_size must be a positive whole number, not {chunk_size!r}.")
    targets = Targets(module, originals, transforms, only)
    _refuse_batch_statistics(module, training)
    weights = derived_weights(targets)
    objective = loss_of_weights(targets, weights, loss, training)
    sizes = {target.chain.name: unrounded(target, weights) for target in targets.chosen}
    # A complex weight has a real gate in its place, whose gradient is the product with its size.
    gates = {name: torch.zeros_like(size.real) for name, size in sizes.items() if size.is_complex()}
    params = {name: gates.get(name, weights[name]) for name in sizes}

    def of_sample(params: Tensors, sample: Any) -> Tensor:
        gated = {name: weights[name] + params[name] * sizes[name] for name in gates}
        return objective(params | gated, sample)

    of_each = per_sample_grad(of_sample, randomness="different")
    totals, count = {name: widen(torch.zeros_like(size.real)) for name, size in sizes.items()}, 0
    with torch.no_grad():
        for batch in each_batch(batches, "Fisher", progress):
            for length, chunk in _chunks(batch, chunk_size):
                found, count = of_each(params, chunk)[0].sum_of_squares(), count + length
                for name in sizes:
                    totals[name] = totals[name] + found.pop(name)
        for name in sizes.keys() - gates.keys():
            totals[name] = totals[name] * widen(sizes[name]).square()
    if not count:
        raise ValueError("The batches hold no sample. Pass at least one.")
    scores = {target.name: totals.pop(target.chain.name) / count for target in targets.chosen}
    _report_zeros(scores)
    return scores


def _chunks(batch: Any, size: int) -> Iterator[tuple[int, Any]]:
    """Yield each chunk's length, and its samples as a stack of batches of one."""
    leaves, structure = optree.tree_flatten(_plain(batch), is_leaf=_is_packed)
    for path, leaf in zip(structure.accessors(), leaves, strict=True):
        where = path.codify("batch")
        if not isinstance(leaf, Tensor) or not leaf.ndim:
            came = "a scalar" if isinstance(leaf, Tensor) else describe(leaf)
            raise TypeError(
                f"{where} must be a tensor with the samples along its first dimension, not {came}. "
                "Pad sequences, and keep what all samples share in loss itself."
            )
        if len(leaf) != len(leaves[0]):
            raise ValueError(
                f"{where} has {len(leaf)} samples along its first dimension, but "
                f"{structure.accessors()[0].codify('batch')} has {len(leaves[0])}. Put the samples "
                "first, and keep what they share in loss itself."
            )
    for start in range(0, len(leaves[0]) if leaves else 0, size):
        parts = [leaf[start : start + size, None] for leaf in leaves]
        yield len(parts[0]), structure.unflatten(parts)


def _plain(batch: Any) -> Any:
    """Return a batch with dicts in place of other mappings, such as a tokenizer's output."""
    return optree.tree_map(
        lambda leaf: _plain(dict(leaf)) if isinstance(leaf, Mapping) else leaf,
        batch,
        is_leaf=_is_packed,
    )


def _is_packed(node: Any) -> bool:
    return isinstance(node, PackedSequence)


def _refuse_batch_statistics(module: nn.Module, training: bool | None) -> None:
    for name, layer in module.named_modules():
        trains = layer.training if training is None else training
        if isinstance(layer, private.BATCH_NORM) and (trains or layer.running_mean is None):
            raise ValueError(
                f"The batch norm {name!r} would use the statistics of its batch, so no sample has "
                "a gradient of its own. Pass training=False, on a layer with running statistics."
            )


def _report_zeros(scores: Tensors) -> None:
    zero = [
        name
        for name, score in scores.items()
        if private.has_values(score) and not anywhere(score != 0)
    ]
    if len(zero) == len(scores):
        raise ValueError(
            f"The scores of {listing(zero)} are all zero, so there is nothing to rank by. Compute "
            "loss(net, batch) by calling net, not the module, on weights that are not all zero."
        )
    if zero:
        warnings.warn(
            f"The scores of {listing(zero)} are all zero: the weights are zero, or the loss does "
            "not depend on them. Leave the tensors out with only=, or add batches that reach them.",
            stacklevel=3,
        )
