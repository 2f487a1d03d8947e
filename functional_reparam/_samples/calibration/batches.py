"""Running batches of calibration data through weights that are already derived."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from ..._base.errors import describe
from ..._base.protocol import Tensors
from ..._call import CallOptions, run_call
from ..._weights.plan import Plan, bind


def network_on(plan: Plan, weights: Tensors, training: bool | None) -> Callable[..., Any]:
    """Return the module on these very weights. What it does to its state is dropped."""
    # Empty chains keep plain tensor attributes among the originals.
    bare = {given: () for name, given in plan.given.items() if name in plan.survey.slots}
    plain, tensors = bind(plan.survey.modules[0], weights, bare)
    options = CallOptions(training=training, discard=("*",))
    rnns = [module for module in plan.survey.modules if isinstance(module, torch.nn.RNNBase)]
    in_eval = any(not (rnn.training if training is None else training) for rnn in rnns)

    def net(*args: Any, **kwargs: Any) -> Any:
        if not (in_eval and torch.is_grad_enabled()):
            return run_call(plain, tensors, options, args, kwargs)[0]
        # cuDNN has no backward for them then. `cudnn.flags` would also rewrite the TF32 settings.
        was_enabled = torch.backends.cudnn.enabled
        try:
            torch.backends.cudnn.enabled = False
            return run_call(plain, tensors, options, args, kwargs)[0]
        finally:
            torch.backends.cudnn.enabled = was_enabled

    return net


def with_distinct_tensors(plan: Plan, weights: Tensors) -> Tensors:
    """Return the weights as distinct objects, though `From` may give its very source."""
    readers = [name for name, chain in plan.chains.items() if chain.sources]
    return weights | {name: weights[name].detach() for name in readers}


def each_batch(batches: Iterable[Any], title: str, progress: bool) -> Iterator[Any]:
    """Yield the batches with a progress bar, and raise if there are none."""
    if isinstance(batches, (Tensor, Mapping, str)) or not (
        isinstance(batches, Iterable) or hasattr(batches, "__getitem__")
    ):
        raise TypeError(
            f"batches must be a list or another iterable of batches, not {describe(batches)}. "
            "Put a single batch in a list."
        )
    if progress:
        from tqdm.auto import tqdm

        batches = tqdm(batches, desc=title, unit="batch", leave=False)
    empty = True
    for batch in batches:
        empty = False
        yield batch
    if empty:
        raise ValueError("batches is empty. If it is an iterator, it may have been used up.")


def call(net: Callable[..., Any], batch: Any) -> Any:
    """Pass a batch as the only argument, as arguments or as keywords."""
    if isinstance(batch, Mapping):
        return net(**batch)
    # A DataLoader turns tuples into lists. A PackedSequence is a tuple, but one argument.
    if isinstance(batch, (tuple, list)) and not isinstance(
        batch, torch.nn.utils.rnn.PackedSequence
    ):
        return net(*batch)
    return net(batch)
