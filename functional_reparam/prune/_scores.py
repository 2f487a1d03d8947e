"""Scores from the weights, from chance and from gradients."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from .._base import torch_private as private
from .._base.dicts import Originals, Transforms
from .._base.errors import describe, listing, require_generator
from .._base.globs import Patterns
from .._base.protocol import Context, Tensors
from .._base.tensors import widen
from .._samples.calibration.batches import each_batch, network_on
from ._calibration import derived_weights, unrounded, with_readers
from ._targets import Targets

Loss: TypeAlias = Callable[[Callable[..., Any], Any], Tensor]


def magnitude_scores(
    module: nn.Module, originals: Originals, transforms: Transforms, *, only: Patterns | None = None
) -> dict[str, Tensor]:
    """Return `|W|` for each masked tensor: the default of `masks`, to build other scores from.

    They are differentiable under `torch.func`, and in originals that have a graph.

    Examples:
        >>> layer, transforms = nn.Linear(3, 2), {"weight": fr.Mask()}
        >>> scores = fr.prune.magnitude_scores(layer, fr.init(layer, transforms), transforms)
        >>> torch.equal(scores["weight"], layer.weight.abs())
        True
    """
    chosen = Targets(module, originals, transforms, only).chosen
    return {target.name: target.weight(keeps_graph=True).abs() for target in chosen}


def uniform(like: Tensor, generator: torch.Generator | None) -> Tensor:
    """Return random scores in single precision, since half precision would mostly give ties."""
    require_generator(generator)
    ctx = Context("", tuple(like.shape), generator=generator)
    return ctx.rand(ctx.shape, torch.empty((), dtype=torch.float32, device=like.device))


def random_scores(
    module: nn.Module,
    originals: Originals,
    transforms: Transforms,
    *,
    generator: torch.Generator | None = None,
    only: Patterns | None = None,
) -> dict[str, Tensor]:
    """Return uniform random scores for each masked tensor.

    `generator=None` is torch's global generator. Under `vmap`, pass it `randomness=`.

    Examples:
        >>> layer, transforms = nn.Linear(3, 2), {"weight": fr.Mask()}
        >>> originals, generator = fr.init(layer, transforms), torch.Generator().manual_seed(0)
        >>> scores = fr.prune.random_scores(layer, originals, transforms, generator=generator)
        >>> fr.prune.masks(layer, originals, transforms, 0.5, scores=scores)["weight_mask"].sum()
        tensor(3)
    """
    chosen = Targets(module, originals, transforms, only).chosen
    return {target.name: uniform(target.tensors[target.key], generator) for target in chosen}


def gradient_scores(
    module: nn.Module,
    originals: Originals,
    transforms: Transforms,
    batches: Iterable[Any],
    loss: Loss,
    *,
    training: bool | None = None,
    only: Patterns | None = None,
    progress: bool = True,
) -> dict[str, Tensor]:
    """Return `|∂L/∂W|`, by which RigL grows connections. It is dense: pruned entries have one too.

    `W` is the derived eval-mode weight and `L` the sum of the batches' losses. All uses of `W`
    count, also those through `From`. No `.grad` is touched, and changes to running statistics are
    dropped.

    Args:
        module: The program.
        originals: Its tensors.
        transforms: Its transforms.
        batches: Whatever `loss` takes, one after the other.
        loss: `loss(net, batch)` returns a scalar. `net` takes the module's own arguments.
        training: The mode of all submodules. None follows `module`, so beside a net from
            `as_module` pass `net.training`.
        only: Names or globs of the tensors to score. None is all that have a `Mask`.
        progress: Show a progress bar.

    Examples:
        >>> layer, transforms = nn.Linear(2, 1), {"weight": fr.Mask()}
        >>> originals, batches = fr.init(layer, transforms), [torch.tensor([3.0, -4.0])]
        >>> fr.prune.gradient_scores(layer, originals, transforms, batches, lambda f, x: f(x).sum())
        {'weight': tensor([[3., 4.]])}
    """
    targets = Targets(module, originals, transforms, only)
    weights = derived_weights(targets)
    gradients = _gradients(
        targets, weights, each_batch(batches, "Gradients", progress), loss, training
    )
    return {target.name: gradients.pop(target.chain.name).abs() for target in targets.chosen}


def taylor_scores(
    module: nn.Module,
    originals: Originals,
    transforms: Transforms,
    batches: Iterable[Any],
    loss: Loss,
    *,
    training: bool | None = None,
    only: Patterns | None = None,
    progress: bool = True,
) -> dict[str, Tensor]:
    """Return `|W ⊙ ∂L/∂W|`, the first-order change in the loss when an entry is removed.

    At initialisation this is SNIP (Lee et al. 2019), and on a trained model the Taylor criterion
    (Molchanov et al. 2019). The arguments are those of `gradient_scores`.

    Examples:
        >>> layer, transforms = nn.Linear(4, 3), {"weight": fr.Mask()}
        >>> originals = fr.init(layer, transforms)
        >>> batches = [(torch.randn(5, 4), torch.randn(5, 3))]
        >>> def loss(net, batch):
        ...     return nn.functional.mse_loss(net(batch[0]), batch[1])
        >>> fr.prune.taylor_scores(layer, originals, transforms, batches, loss)["weight"].shape
        torch.Size([3, 4])
    """
    targets = Targets(module, originals, transforms, only)
    weights = derived_weights(targets)
    gradients = _gradients(
        targets, weights, each_batch(batches, "Taylor", progress), loss, training
    )
    return {
        target.name: (
            unrounded(target, weights).conj() * gradients.pop(target.chain.name)
        ).real.abs()
        for target in targets.chosen
    }


def loss_of_weights(
    targets: Targets, weights: Tensors, loss: Loss, training: bool | None
) -> Callable[[Tensors, Any], Tensor]:
    """Return the loss as a function of the chosen weights, by first name, and of a batch."""
    if not callable(loss):
        raise TypeError(f"loss must be a function loss(net, batch), not {describe(loss)}.")

    def objective(chosen: Tensors, batch: Any) -> Tensor:
        net = network_on(targets.plan, with_readers(targets, weights, chosen), training)
        value = loss(net, batch)
        if not isinstance(value, Tensor) or value.numel() != 1:
            came = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else describe(value)
            raise TypeError(f"loss(net, batch) must return a scalar tensor, but gave {came}.")
        return value.reshape(())

    return objective


def _gradients(
    targets: Targets, weights: Tensors, batches: Iterable[Any], loss: Loss, training: bool | None
) -> Tensors:
    """Return the gradients summed over the batches, by first name."""
    objective = loss_of_weights(targets, weights, loss, training)
    chosen = {target.chain.name: weights[target.chain.name] for target in targets.chosen}
    # Plain autograd where possible: torch.func cannot enter activation checkpointing.
    differentiate = torch.func.grad(objective) if private.in_torch_func() else _autograd(objective)
    totals: Tensors = {}
    for batch in batches:
        for name, gradient in differentiate(chosen, batch).items():
            totals[name] = totals[name] + gradient if name in totals else widen(gradient)
    if not totals:
        raise ValueError(
            "loss(net, batch) has no gradient in the weights to score. Compute it by calling net, "
            "not the module, and outside torch.inference_mode()."
        )
    unused = [target.name for target in targets.chosen if target.chain.name not in totals]
    if unused:
        warnings.warn(
            f"The loss does not depend on {listing(unused)}, so those scores are all zero. Leave "
            "the tensors out with only=, or add batches that reach them.",
            stacklevel=3,
        )
    return {name: totals[name] if name in totals else widen(w * 0) for name, w in chosen.items()}


def _autograd(objective: Callable[[Tensors, Any], Tensor]) -> Callable[[Tensors, Any], Tensors]:
    def differentiate(chosen: Tensors, batch: Any) -> Tensors:
        leaves = {name: weight.detach().requires_grad_() for name, weight in chosen.items()}
        with torch.enable_grad():
            value = objective(leaves, batch)
        if not value.requires_grad:
            return {}
        found = torch.autograd.grad(value, list(leaves.values()), allow_unused=True)
        return {name: g.to_dense() for name, g in zip(leaves, found, strict=True) if g is not None}

    return differentiate
