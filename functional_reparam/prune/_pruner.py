"""Pruning or regrowing on a schedule, while a module from `as_module` trains."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import torch
from torch import Tensor, nn

from .._base.dicts import Transforms, flatten
from .._base.errors import describe, listing
from .._base.protocol import Tensors
from .._base.tensors import widen
from .._originals.materialize import skeleton
from ._amounts import AlreadyPruned, fraction
from ._masks import masks
from ._patterns import Block, Channel, NofM
from ._regrow import regrow as regrown
from ._reset import reset_optimizer
from ._schedules import cosine_schedule, polynomial_schedule
from ._targets import Targets


class Pruner:
    """Gradual magnitude pruning (Zhu and Gupta 2017), or with `regrow` RigL (Evci et al. 2020).

    What it does depends only on the step's number, the weights and that step's gradients. So it
    has no state to save, a resumed run is the same bit for bit, and all ranks get the same masks.

    Args:
        module: The plain module, of which it keeps a skeleton.
        transforms: The transforms. The tensors with a `Mask` are pruned.
        sparsity: The last sparsity, or one for each tensor, as from `erk`. None suits `NofM`.
        end: The number of steps after which the masks stay as they are.
        start: The number of steps before the first pruning.
        every: The steps between two changes.
        pattern: As for `masks`. `NofM` is reached at `start`, in one go.
        over: As for `masks`.
        regrow: Reach the sparsity at `start`, and from then on move this share of the kept entries
            to where the gradient is largest. The share falls to zero at `end`.

    Examples:
        >>> layer, transforms = nn.Linear(10, 10), {"weight": fr.Mask()}
        >>> net = fr.as_module(layer, fr.init(layer, transforms), transforms)
        >>> optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
        >>> pruner = fr.prune.Pruner(layer, transforms, 0.9, end=8, every=2)
        >>> for step in range(10):
        ...     with pruner.step(net, optimizer, step):
        ...         optimizer.zero_grad()
        ...         net(torch.randn(4, 10)).square().mean().backward()
        ...         optimizer.step()
        >>> int(net.weight.count_nonzero())
        10
    """

    def __init__(
        self,
        module: nn.Module,
        transforms: Transforms,
        sparsity: float | Mapping[str, float] | None = None,
        *,
        end: int,
        start: int = 0,
        every: int = 100,
        pattern: Any = None,
        over: Literal["tensor", "global", "output"] = "tensor",
        regrow: float = 0.0,
    ) -> None:
        self._module, self._transforms, self._sparsity = skeleton(module), transforms, sparsity
        self._times, self._options = (
            {"start": start, "end": end, "every": every},
            {"pattern": pattern, "over": over},
        )
        self._share = float(fraction(regrow, "regrow"))
        polynomial_schedule(0, 0.0, **self._times)
        if sparsity is None and not isinstance(pattern, NofM):
            raise ValueError("Say how much to prune: a sparsity from 0 to 1.")
        self._sparsity_at(end)
        if regrow and (
            over == "output" or not isinstance(pattern, (NofM, Block, Channel, type(None)))
        ):
            raise ValueError("regrow works with neither over='output' nor coupled groups.")
        self._gradients: Tensors = {}

    @contextlib.contextmanager
    def step(self, net: nn.Module, optimizer: torch.optim.Optimizer, step: int) -> Iterator[None]:
        """Stand around one training step: its forward, its backward and the optimizer's step.

        Args:
            net: What `as_module` returned, or a module that contains it, such as DDP's.
            optimizer: Its optimizer, which forgets the past of the entries that are grown.
            step: The number of steps that are done, counted from 0.
        """
        owner = self._owner(net)
        self._begin(owner, step)
        try:
            yield
        finally:
            owner._watch_gradients(None)
        self._end(owner, [optimizer], step + 1)

    def for_lightning(self) -> Any:
        """Return this pruner as a callback for Lightning's `Trainer`."""
        from ._for_lightning import LightningPruner

        return LightningPruner(self)

    def for_transformers(self) -> Any:
        """Return this pruner as a callback for transformers' `Trainer`."""
        from ._for_transformers import TransformersPruner

        return TransformersPruner(self)

    def _owner(self, net: nn.Module) -> Any:
        modules = net.modules() if isinstance(net, nn.Module) else ()
        found = [module for module in modules if hasattr(type(module), "load_originals")]
        if len(found) > 1:  # As a student beside its teacher.
            found = [m for m in found if any(p.requires_grad for p in m.parameters())]
        if len(found) != 1:
            raise TypeError(
                f"A Pruner needs one trained result of fr.as_module, but {describe(net)} holds "
                f"{len(found)}."
            )
        return found[0]

    def _is_due(self, done: int) -> bool:
        start, end, every = self._times.values()
        return done == end or (start <= done < end and (done - start) % every == 0)

    def _moves(self, done: int) -> bool:
        return (
            bool(self._share)
            and self._times["start"] < done < self._times["end"]
            and self._is_due(done)
        )

    def _sparsity_at(self, done: int) -> Any:
        times = self._times
        if self._share or isinstance(self._options["pattern"], NofM):
            times = times | {"end": times["start"]}
        if isinstance(self._sparsity, Mapping):
            return {k: polynomial_schedule(done, v, **times) for k, v in self._sparsity.items()}
        return (
            None if self._sparsity is None else polynomial_schedule(done, self._sparsity, **times)
        )

    def _begin(self, net: Any, done: int) -> None:
        if done == 0:
            self._end(net, [], 0)
        self._gradients = {}
        net._watch_gradients(self._add if self._moves(done + 1) else None)

    def _add(self, name: str, gradient: Tensor) -> None:
        self._gradients[name] = widen(gradient.detach()) + self._gradients.get(name, 0)

    def _end(self, net: Any, optimizers: list[Any], done: int) -> None:
        net._watch_gradients(None)
        if self._moves(done):
            self._regrow(net, optimizers, done)
        elif self._is_due(done) and not (self._share and done > self._times["start"]):
            three, amount = (
                (self._module, net.originals(), self._transforms),
                self._sparsity_at(done),
            )
            # A model that starts sparse waits for the schedule to catch up with it.
            with contextlib.suppress(AlreadyPruned):
                net.load_originals(masks(*three, amount, **self._options))

    def _regrow(self, net: Any, optimizers: list[Any], done: int) -> None:
        originals, start = net.originals(), self._times["start"]
        only = list(self._sparsity) if isinstance(self._sparsity, Mapping) else None
        chosen = Targets(self._module, originals, self._transforms, only).chosen
        gradients, self._gradients = self._gradients, {}
        if not gradients:
            raise RuntimeError(
                f"Regrowing {listing(t.name for t in chosen)} needs this step's gradients, and "
                "none arrived. Run forward and backward inside pruner.step, on trained weights, "
                "uncompiled."
            )
        scores = {}
        for target in chosen:
            unused = torch.zeros_like(target.tensors[target.key], dtype=torch.float32)
            total = gradients.pop(target.chain.name, unused).float()
            if torch.distributed.is_available() and torch.distributed.is_initialized():
                torch.distributed.all_reduce(total)
            scores[target.name] = total.abs()
        if not all(score.isfinite().all() for score in scores.values()):
            return  # Mixed precision skips such a step too.
        share = cosine_schedule(done - start, self._share, end=self._times["end"] - start)
        three = self._module, originals, self._transforms
        after, grown = regrown(*three, share, grow_scores=scores, only=only, **self._options)
        new, old = flatten(after), flatten(originals)
        net.load_originals({key: new[key] for key in new if new[key] is not old[key]})
        for optimizer in optimizers:
            held = {id(tensor) for group in optimizer.param_groups for tensor in group["params"]}
            reset_optimizer(optimizer, old, {k: v for k, v in grown.items() if id(old[k]) in held})
