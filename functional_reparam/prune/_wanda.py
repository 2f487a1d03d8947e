"""Wanda: each weight times the norm of the inputs that it multiplies.

For any product `f(x, W)`, the gradient of `f(x², W).sum()` in `W` is, entry by entry, the sum of
the squared inputs that the entry meets, whatever the layout, groups or padding.
"""

import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .._base.autocast import without_autocast
from .._base.dicts import Originals, Transforms
from .._base.errors import listing
from .._base.globs import Patterns
from .._base.protocol import Tensors
from .._base.tensors import squared
from .._samples.calibration.batches import each_batch, network_on, with_distinct_tensors
from .._samples.calibration.watching import Product, Use, Watcher
from ._calibration import derived_weights, unrounded
from ._targets import Target, Targets, anywhere

_ROWWISE = {(functional.linear, (0, 1)), (torch.addmm, (0, 2))}


def wanda_scores(
    module: nn.Module,
    originals: Originals,
    transforms: Transforms,
    batches: Iterable[Any],
    *,
    only: Patterns | None = None,
    progress: bool = True,
) -> dict[str, Tensor]:
    """Return `|W| ⋅ ‖x‖₂`, where `x` is all the inputs that an entry multiplies (Sun et al. 2024).

    The batches run in eval mode on a replica, with the present masks. A shared or tied weight
    adds up all its uses, and an embedding's inputs are one-hot. The paper prunes these scores
    with `over="output"`. Padding is left out, as in `fr.compress.hessians`.

    In a stack of experts, one that no token reached draws a warning, and is scored on the mean
    inputs of the others.

    Args:
        module: The program.
        originals: Its tensors.
        transforms: Its transforms.
        batches: Each is a tensor (the only argument), a tuple or list (arguments) or a mapping
            (keywords).
        only: Names or globs of the tensors to score. None is all that have a `Mask`, but for
            vectors, such as biases, that enter no product.
        progress: Show a progress bar.

    Raises:
        ValueError: If the batches never bring a tensor into a linear map, convolution, matrix
            product or embedding lookup.

    Examples:
        >>> layer, transforms = nn.Linear(2, 1), {"weight": fr.Mask()}
        >>> originals = {"weight": torch.tensor([[2.0, -1.0]]), "bias": torch.zeros(1)}
        >>> originals["weight_mask"] = torch.tensor([[True, True]])
        >>> batches = [torch.tensor([[1.0, 3.0], [0.0, 4.0]])]
        >>> fr.prune.wanda_scores(layer, originals, transforms, batches, progress=False)
        {'weight': tensor([[2., 5.]])}
    """
    targets = Targets(module, originals, transforms, only)
    weights = with_distinct_tensors(targets.plan, derived_weights(targets))
    chosen = {target.name: weights[target.chain.name] for target in targets.chosen}
    net, squares = network_on(targets.plan, weights, training=False), _Squares(module, chosen)
    for batch in each_batch(batches, "Wanda", progress):
        squares.watch(net, batch)
    sums = squares.sums
    if only is None and sums:  # What is only added or scales, as a bias does, has no such score.
        targets.chosen = [
            t for t in targets.chosen if t.name in sums or sum(n > 1 for n in t.chain.shape) > 1
        ]
        chosen = {target.name: chosen[target.name] for target in targets.chosen}
    unseen = [name for name in chosen if name not in sums or anywhere(~sums[name].any())]
    if unseen:
        raise ValueError(
            f"Wanda found no inputs for {listing(unseen)}: the batches bring the layer nothing, or "
            "it does not pass its weight unchanged to a linear map, convolution, matrix product or "
            "embedding lookup. Add batches that reach it, or leave it out with only=."
        )
    _fill_idle_experts(targets.chosen, sums)
    return {t.name: unrounded(t, weights).abs() * sums.pop(t.name).sqrt() for t in targets.chosen}


def _fill_idle_experts(targets: list[Target], sums: Tensors) -> None:
    """Give an idle expert scores. With zeros it would be pruned whole, or in storage order."""
    filled = []
    for target in targets:
        found, layout = sums[target.name], target.chain.layout
        # An unclaimed stack is read as one too, since `torch.matmul` reads it so.
        leading = min(layout.out_dim, layout.in_dim) if layout.known else found.ndim - 2
        if leading < 1:
            continue
        members = found.flatten(0, leading - 1).flatten(1)
        idle = ~members.any(1, keepdim=True)
        if anywhere(idle):
            mean = members.sum(0) / (~idle).sum()
            sums[target.name] = torch.where(idle, mean, members).reshape(found.shape)
            filled.append(target.name)
    if filled:
        warnings.warn(
            f"No token reached some experts of {listing(filled)}, so Wanda scores them on the mean "
            "inputs of the other experts. Add batches that reach them.",
            stacklevel=3,
        )


class _Squares(Watcher):
    """Sums, for each entry of each weight, the squares of the inputs that it meets."""

    def __init__(self, module: nn.Module, weights: Tensors) -> None:
        super().__init__(module, weights, "Wanda cannot score")
        self.sums: Tensors = {}

    def product(self, use: Use, product: Product) -> None:
        func, position = product.func, product.position

        def of_squares(weight: Tensor) -> Any:
            inputs = [
                weight if i == position else _square(x, weight.dtype)
                for i, x in enumerate(product.leaves)
            ]
            # Where only the last dimension matters, one row of sums does for the whole batch.
            if (func, product.path) in _ROWWISE:
                rows = inputs[position - 1]
                inputs[position - 1] = rows.reshape(-1, rows.shape[-1]).sum(0, keepdim=True)
                if func is torch.addmm:
                    inputs[0] = weight.new_zeros(())
            args, kwargs = product.arguments(inputs)
            return func(*args, **kwargs)

        self._add(use, of_squares)

    def lookup(self, use: Use, pick: Callable[[Tensor], Tensor]) -> None:
        self._add(use, pick)

    def _add(self, use: Use, product: Callable[[Tensor], Tensor]) -> None:
        weight = self.weights[use.name]
        dtype = torch.promote_types(weight.real.dtype, torch.float32)
        stand_in = torch.zeros(weight.shape, dtype=dtype, device=weight.device)
        gradient = torch.func.grad(lambda x: product(use.view(x)).sum())
        with torch.inference_mode(False), torch.no_grad():  # Or torch 2.11's grad gives zeros.
            found = without_autocast(weight.device.type, lambda: gradient(stand_in))
        self.sums[use.name] = self.sums[use.name] + found if use.name in self.sums else found


def _square(value: Any, dtype: torch.dtype) -> Any:
    return squared(value).to(dtype) if isinstance(value, Tensor) else value
