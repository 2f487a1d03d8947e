"""Running the blocks of a model one at a time, each on the outputs of the one before it."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .._base.errors import listing
from .._base.globs import Patterns, as_patterns
from .._base.protocol import Tensors
from .._call import named_blocks
from .._originals.materialize import skeleton
from .._samples.calibration.batches import network_on
from .._weights.chain import Chain
from .._weights.plan import Plan
from ._idle import measure_with_idle
from ._recording import Call, Recording, moved, refuse
from ._settings import Key, Settings, Snapshot, apply_settings

# It takes a chain and its Hessian, and returns the compressed weight.
Solve = Callable[[Chain, Tensor], Tensor]


class Blocks:
    """The submodules that `blocks=` names.

    Args:
        plan: The whole model's.
        patterns: Their globs.
        weight_of: Derives a tensor, by first name, as it is before it is compressed.
        device: Where a block runs, or None to leave all tensors where they are.
    """

    def __init__(
        self,
        plan: Plan,
        patterns: Patterns,
        weight_of: Callable[[str], Tensor],
        device: torch.device | None,
    ) -> None:
        survey, self.weight_of, self.device = plan.survey, weight_of, device
        indices = named_blocks(survey, as_patterns(patterns, "blocks") or ("",), "blocks")
        self.plan, hollow = plan, skeleton(survey.modules[0])
        paths = [survey.paths[index][:-1] for index in indices]
        self.plans = {path: _plan_alone(plan, hollow, path) for path in paths}
        self.homes = {
            name: {_block_of(alias, paths) for alias in slot.sites}
            for name, slot in survey.slots.items()
        }

    def compress(self, chains: list[Chain], batches: list[Any], solve: Solve) -> None:
        """Run each block three times on each batch: to record, to measure and to go on."""
        shared = [chain.name for chain in chains if len(self.homes[chain.name]) > 1]
        if shared:
            refuse(f"{listing(shared)} is tied across them", ", or leave it out with only=")
        recordings = self._record(
            [c for c in chains if self.homes[c.name] == {None}], batches, solve
        )
        order = list(recordings[0].calls)
        for recording in recordings:
            if list(recording.calls) != order or len(order) < len(self.plans):
                missed = [path for path in self.plans if path not in recording.calls]
                refuse(f"a batch skips {listing(missed)}" if missed else "their order varies")
        outputs: list[Any] = [None] * len(recordings)
        for path in order:
            calls = [recording.calls.pop(path) for recording in recordings]
            own = [chain for chain in chains if self.homes[chain.name] == {path}]
            weights = self._weights(path)
            if own:
                inputs = functools.partial(map, self._batch, calls, outputs)
                found = measure_with_idle(self.plans[path], weights, own, _Again(inputs))
                for chain in own:
                    weights[chain.name] = solve(chain, found.pop(chain.name))
            if path != order[-1]:
                self._advance(path, weights, calls, outputs)
            weights.clear()

    def _batch(self, each: Call, output: Any) -> Any:
        return each.batch(output, self.device)

    def _advance(self, path: str, weights: Tensors, calls: list[Call], outputs: list[Any]) -> None:
        """Replace the outputs of the block before by this one's."""
        net = network_on(self.plans[path], weights, training=False)
        for index, each in enumerate(calls):
            output = net(each.arguments(outputs[index], self.device))
            outputs[index] = moved(output, self.device and each.device)

    def _weights(self, path: str) -> Tensors:
        aliases, names = self.plan.survey.aliases, self.plans[path].survey.slots
        return {name: self.weight_of(aliases[name].name).to(self.device).detach() for name in names}

    def _record(self, outside: list[Chain], batches: list[Any], solve: Solve) -> list[Recording]:
        """Run the whole model once, and compress what lies outside the blocks."""
        shell, recordings = skeleton(self.plan.survey.modules[0]), list[Recording]()

        snapshots: dict[str, Snapshot] = {}
        # A write into a tensor may last, and then shows as a change in the first batch only.
        ever_set: dict[str, set[Key]] = {path: set() for path in self.plans}

        def take_snapshots(replica: nn.Module, args: Any) -> None:
            snapshots.update({path: Snapshot(replica.get_submodule(path)) for path in self.plans})

        def run_block(block: nn.Module, path: str, /, *args: Any, **kwargs: Any) -> Any:
            settings = snapshots[path].changes(also=ever_set[path])
            ever_set[path].update(settings)
            net = network_on(self.plans[path], self._weights(path), training=False)
            net = functools.partial(net, report=functools.partial(apply_settings, block))
            return recordings[-1].run(path, net, (args, kwargs, settings), self.device)

        def recorded() -> Iterator[Any]:
            recordings.clear()
            for batch in batches:
                recordings.append(Recording(batch))
                yield batch
                recordings[-1].finish()

        for path in self.plans:
            block = shell.get_submodule(path)
            vars(block)["forward"] = functools.partial(run_block, block, path)
        shell.register_forward_pre_hook(take_snapshots, prepend=True)
        plan = Plan(shell, dict.fromkeys(self.plan.chains, ()))
        weights = {name: self._in_shell(name) for name in self.plan.survey.slots}
        found = measure_with_idle(plan, weights, outside, _Again(recorded))
        for chain in outside:
            solve(chain, found.pop(chain.name))
        return recordings

    def _in_shell(self, name: str) -> Tensor:
        """Return a weight for the whole model's run. One that only a block may read is NaN."""
        weight = self.weight_of(name)
        if name in self.plan.chains and None not in self.homes[name] and weight.is_floating_point():
            return weight.new_full((), torch.nan).expand(weight.shape)
        return weight.detach()


class _Again:
    """An iterable that starts a generator anew each time."""

    def __init__(self, start: Callable[[], Iterator[Any]]) -> None:
        self.start = start

    def __iter__(self) -> Iterator[Any]:
        return self.start()


def _block_of(name: str, paths: list[str]) -> str | None:
    return next((path for path in paths if name.startswith(f"{path}.")), None)


class _Alone(nn.Module):
    """Holds one block under its path in the model, so that its tensors keep their names."""

    def __init__(self, path: str, block: nn.Module) -> None:
        super().__init__()
        *parents, last = path.split(".")
        holder, self._path = self, path
        for name in parents:
            holder.add_module(name, nn.Module())
            holder = holder.get_submodule(name)  # type: ignore[assignment]
        holder.add_module(last, block)

    def forward(self, arguments: Any, report: Callable[[Settings], None] | None = None) -> Any:
        """Run the block without its own hooks, whose work is in the recorded arguments.

        Args:
            arguments: `(args, kwargs)`, and what the parent had set on the block.
            report: Is told what the block then stores, which the parent may read.
        """
        args, kwargs, settings = arguments
        block = self.get_submodule(self._path)
        apply_settings(block, settings)
        if report is None:
            return block.forward(*args, **kwargs)
        snapshot = Snapshot(block)
        output = block.forward(*args, **kwargs)
        report(snapshot.changes())
        return output


def _plan_alone(plan: Plan, hollow: nn.Module, path: str) -> Plan:
    names = [
        [n for n in plan.survey.slots[name].sites if _block_of(n, [path])] for name in plan.chains
    ]
    return Plan(_Alone(path, hollow.get_submodule(path)), {own[0]: () for own in names if own})
