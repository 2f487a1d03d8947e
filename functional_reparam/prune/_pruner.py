"""Pruning or regrowing on a schedule: as a pure function, or on a module from `as_module`."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from numbers import Integral
from typing import Any, Literal

import torch
from torch import Tensor, nn

from .._base.dicts import Originals, OriginalsT, Transforms, flatten, parts_of, replaced
from .._base.errors import describe, listing
from .._base.protocol import Tensors
from .._base.tensors import widen
from .._originals.materialize import skeleton
from ._amounts import fraction
from ._masks import check_choices, kept_entries
from ._patterns import Block, Channel, NofM
from ._ranking import is_eager
from ._regrow import regrow as regrown
from ._reset import reset_optimizer, reset_state
from ._schedules import cosine_schedule, polynomial_schedule
from ._targets import Targets, anywhere, narrowed, on_host, renewed, whole


class Pruner:
    """Gradual magnitude pruning (Zhu and Gupta 2017), or with `regrow` RigL (Evci et al. 2020).

    What it does depends only on the step's number, the weights and that step's gradients. So it
    has no state to save, a resumed run is the same bit for bit, and all ranks get the same masks.
    A functional loop calls `update`, and a loop over a module from `as_module` enters `step`.
    What is sparser than the schedule stays as it is until the schedule catches up.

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
        check_choices(self._sparsity_at(end), None, pattern, over)
        if regrow and (
            over == "output" or not isinstance(pattern, (NofM, Block, Channel, type(None)))
        ):
            raise ValueError("regrow works with neither over='output' nor coupled groups.")
        self._gradients: Tensors = {}

    def update(
        self,
        originals: OriginalsT,
        step: int,
        state: Any = None,
        *,
        grow_scores: Callable[[OriginalsT], Mapping[str, Tensor]] | None = None,
    ) -> tuple[OriginalsT, Any]:
        """Return `(originals, state)` with the pruning or regrowth that is due after `step` steps.

        Call it once for each count: with 0 before training, and then after each step. It changes
        no argument, and under `vmap` each member gets what it would get alone.

        Args:
            originals: The tensors, with those that train in the first dict. Regrown weights come
                back as fresh leaves, which a `torch.optim` optimizer would not hold.
            step: The number of steps that are done.
            state: A functional optimizer's state for the first dict, as for `reset_state`. It
                forgets the past of the entries that are grown.
            grow_scores: A function of the originals that gives scores by tensor name, called only
                at a step that regrows. The highest are grown: `gradient_scores` is RigL, and
                `random_scores` SET. If any is NaN or +inf, as after an overflow, nothing moves.

        Examples:
            >>> layer, transforms = nn.Linear(10, 10), {"weight": fr.Mask()}
            >>> pruner = fr.prune.Pruner(layer, transforms, 0.9, end=8, every=2)
            >>> originals = fr.init(layer, transforms)
            >>> (params, buffers), _ = pruner.update(originals, 8)
            >>> int(buffers["weight_mask"].sum()), int(originals[1]["weight_mask"].sum())
            (10, 100)
        """
        if isinstance(step, bool) or not isinstance(step, Integral) or step < 0:
            came = repr(step) if isinstance(step, (int, float)) else describe(step)
            raise ValueError(
                f"step must be a Python integer from 0 up, not {came}. Count the steps outside "
                "vmap, and pass int(step)."
            )
        if grow_scores is not None and not callable(grow_scores):
            raise TypeError(
                f"grow_scores must be a function of the originals, not {describe(grow_scores)}. "
                "For scores at hand, pass lambda originals: scores."
            )
        if self._moves(step):
            return self._regrown(originals, step, state, grow_scores)
        changed = {}
        if self._is_due(step) and not (self._share and step > self._times["start"]):
            targets = self._targets(originals)
            for key, kept in self._kept(targets, step).items():
                mask = targets.tensors[key]
                changed[key] = renewed(narrowed(mask, kept), mask, "Pruner.update", key)
        return replaced(originals, changed), state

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

    @property
    def _only(self) -> list[str] | None:
        """The tensors that a mapping of sparsities names. Groups go by names of their own."""
        return list(self._sparsity) if self._share and isinstance(self._sparsity, Mapping) else None

    def _targets(self, originals: Originals) -> Targets:
        return Targets(self._module, originals, self._transforms, self._only)

    def _kept(self, targets: Targets, done: int) -> Tensors:
        return kept_entries(targets, self._sparsity_at(done), at_least=True, **self._options)

    def _regrown(self, originals: Any, done: int, state: Any, grow_scores: Any) -> tuple[Any, Any]:
        if grow_scores is None:
            raise ValueError(
                f"Step {done} regrows, and needs grow_scores: a function of the originals that "
                "returns fr.prune.gradient_scores for RigL, or fr.prune.random_scores for SET."
            )
        targets, start = self._targets(originals), self._times["start"]
        scores = targets.scores(grow_scores(originals), "grow_scores(originals)", targets.chosen)
        self._refuse_dense(targets, done)
        is_sound = _all([whole(scores[target.name]) < math.inf for target in targets.chosen])
        if is_eager(is_sound) and not is_sound:  # Mixed precision skips such a step too.
            return replaced(originals, {}), state
        share = cosine_schedule(done - start, self._share, end=self._times["end"] - start)
        three = self._module, originals, self._transforms
        after, grown = regrown(*three, share, grow_scores=scores, only=self._only, **self._options)
        if not is_eager(is_sound):  # Under vmap, each member skips the step for itself.
            after = replaced(after, _where(is_sound, flatten(after), targets.tensors))
            grown = {key: flags & is_sound.to(flags.device) for key, flags in grown.items()}
        return after, None if state is None else _reset(state, parts_of(originals)[0], grown)

    def _refuse_dense(self, targets: Targets, done: int) -> None:
        """Refuse a loop that has missed `start`, in which regrowth would keep the model dense."""
        is_dense = _all([target.alive() for target in targets.chosen])
        if anywhere(is_dense) and anywhere(is_dense & ~_all(self._kept(targets, done).values())):
            raise ValueError(
                f"Step {done} regrows, but nothing of {listing(t.name for t in targets.chosen)} is "
                f"pruned yet. The pruner must also see step {self._times['start']}, where it "
                "reaches the sparsity. Count the steps from 0."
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
        if not self._is_due(done):
            return
        old = flatten(net.originals())
        # An optimizer owns its state. These flags stand in for it, and show what was grown.
        flags = {k: torch.tensor(True, device=x.device).expand(x.shape) for k, x in old.items()}
        new, stays = self.update(old, int(done), flags, grow_scores=self._watched_scores)
        net.load_originals({key: new[key] for key in new if new[key] is not old[key]})
        grown = {key: ~stays[key] for key in flags if stays[key] is not flags[key]}
        for optimizer in optimizers if grown else ():
            held = {id(tensor) for group in optimizer.param_groups for tensor in group["params"]}
            reset_optimizer(optimizer, old, {k: v for k, v in grown.items() if id(old[k]) in held})

    def _watched_scores(self, originals: Originals) -> Tensors:
        """Return the sizes of the gradients that this step has reported, summed over the ranks."""
        chosen = self._targets(originals).chosen
        gradients, self._gradients = self._gradients, {}
        if not gradients:
            raise RuntimeError(
                f"Regrowing {listing(t.name for t in chosen)} needs this step's gradients, and "
                "none arrived. Run forward and backward inside pruner.step, on trained weights, "
                "uncompiled."
            )
        scores = {}
        for target in chosen:
            device = target.tensors[target.key].device
            unused = torch.zeros(target.chain.shape, device=device)
            total = gradients.pop(target.chain.name, unused).float()
            if torch.distributed.is_available() and torch.distributed.is_initialized():
                torch.distributed.all_reduce(total)
            scores[target.name] = total.abs()
        return scores


def _all(flags: Iterable[Tensor]) -> Tensor:
    """Return whether all flags are set, as a scalar on the host that `vmap` can follow."""
    return torch.stack([on_host(each.all()) for each in flags]).all()


def _where(flag: Tensor, new: Tensors, old: Tensors) -> Tensors:
    """Return each tensor that has changed, with its old value where the flag is not set."""
    changed = {key: tensor for key, tensor in new.items() if tensor is not old[key]}
    return {key: x.where(flag.to(x.device), old[key].detach()) for key, x in changed.items()}


def _reset(state: Any, params: Mapping[str, Tensor], grown: Tensors) -> Any:
    """Reset the state of the grown weights that train. The others have none."""
    trained = {key: flags for key, flags in grown.items() if key in params}
    if not trained:
        raise ValueError(
            f"state belongs to the first dict of originals, which has none of the regrown "
            f"{listing(grown)}. Pass (params, buffers), with those weights among the params."
        )
    return reset_state(state, params, trained)
