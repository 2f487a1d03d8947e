"""Finding adapted weights that a model uses without calling their layer, where peft adds nothing.

A run of the model decides. Where there is no batch to run it on, its code names the suspects.
"""

import dis
import inspect
from collections.abc import Collection, Iterator
from fnmatch import fnmatchcase
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._base.code import cached_by_class
from ..._base.draws import undoing_draws
from ..._base.errors import listing
from ..._base.protocol import Tensors
from ..._base.tensors import tensors_in
from ..._base.torch_private import BUFFERS
from ..._call.writes import find_writes
from ..._modules.replica.bytecode import METADATA, plain_function, reading_of, steps_of, with_inner
from ..._modules.replica.replica import Replica
from ..._modules.survey import Survey
from ..._samples.calibration.batches import call

CONTAINERS = (nn.Module, nn.Sequential, nn.ModuleList, nn.ModuleDict)


def refuse_direct_reads(
    survey: Survey, layers: dict[str, nn.Module], paths: Collection[str], example: Any
) -> None:
    """Raise if the model uses the weight of a layer at one of `paths` without calling the layer."""
    weighted = [path for path in paths if isinstance(getattr(layers[path], "weight", None), Tensor)]
    if not weighted:
        return
    batch = getattr(survey.modules[0], "dummy_inputs", None) if example is None else example
    advice = "Pass example=, a batch for the model, to show that it does not."
    if batch is not None:
        trial = _Trial(survey, layers, batch)
        if not trial.fails(weighted):
            return
        if not (failure := trial.fails([])):
            raise ValueError(
                f"The model reads the weight of {trial.first_read(weighted)!r} without calling "
                "the layer. There we apply the adapter, and peft ignores it. Leave those layers "
                "out whose weights it reads, or merge the adapter."
            )
        if example is not None:
            raise ValueError(f"The model does not run on example=: {failure}")
        advice = f"A trial run on its dummy_inputs failed ({failure}). {advice}"
    if suspects := [path for path in weighted if _may_be_read(layers, path)]:
        raise ValueError(
            f"Judging by its code, the model reads the weight of {listing(suspects)} without "
            f"calling the layer. There we apply the adapter, and peft ignores it. {advice}"
        )


class _Trial:
    """Runs the model with NaN in some weights, for everyone but their own layers."""

    def __init__(self, survey: Survey, layers: dict[str, nn.Module], batch: Any) -> None:
        self._survey, self._layers, self._batch = survey, layers, batch

    def fails(self, paths: list[str]) -> str:
        """Return what goes wrong with NaN in these layers' weights, or an empty string."""
        try:
            with torch.no_grad(), undoing_draws():
                output = call(self._model(paths), self._batch)
        except Exception as error:
            return repr(error)
        has_nan = any(bool(tensor.isnan().any()) for tensor in tensors_in(output))
        return "its output has NaN" if has_nan else ""

    def first_read(self, paths: list[str]) -> str:
        """Return the first of these layers that fails the trial, given that one does."""
        while len(paths) > 1:
            half = len(paths) // 2
            paths = paths[:half] if self.fails(paths[:half]) else paths[half:]
        return paths[0]

    def _model(self, paths: list[str]) -> Any:
        survey = self._survey
        written = find_writes(survey, None, {}).parameters
        tensors: Tensors = {
            name: slot.tensor.detach().clone()
            if slot.kind == BUFFERS or name in written
            else nn.Parameter(slot.tensor.detach(), requires_grad=False)
            for name, slot in survey.slots.items()
        }
        sound, probed = (Replica(survey, tensors, False, "sealed").modules for _ in range(2))
        for path in paths:
            index = survey.index_of[id(self._layers[path])]
            weight = sound[index].weight
            poison = torch.full((), torch.nan, device=weight.device).to(weight.dtype)
            probed[index].weight = nn.Parameter(poison.expand(weight.shape), requires_grad=False)
            probed[index].forward = sound[index].forward
        return probed[0]


class _Uses(NamedTuple):
    """What a class's `forward`, and the code that it leads to, does with layers.

    Attributes:
        names: Every attribute that it mentions.
        below_self: The paths from `self` to each layer whose weight it reads. An index is `*`.
        endings: The same from anything else, such as a variable. A path is
            empty if that thing is the layer itself.
    """

    names: set[str]
    below_self: set[str]
    endings: set[str]


def _may_be_read(layers: dict[str, nn.Module], path: str) -> bool:
    """Return whether the code of a module around this layer may use its weight's values."""
    parts, is_nearest = path.split("."), True
    for depth in reversed(range(len(parts))):
        holder: Any = type(layers[".".join(parts[:depth])])
        uses, relative = _uses_of(holder), ".".join(parts[depth:])
        if any(fnmatchcase(relative, read) for read in uses.below_self):
            return True
        if parts[depth] in uses.names:
            if any(fnmatchcase(f".{relative}", f"*.{ending}") for ending in uses.endings if ending):
                return True
            if is_nearest and "" in uses.endings:
                return True
        is_nearest = is_nearest and holder in CONTAINERS
    return False


@cached_by_class
def _uses_of(cls: type) -> _Uses:
    uses, seen = _Uses({"forward"}, set(), set()), set()
    waiting = list(_methods(cls, {"forward"}))
    while waiting:
        function = waiting.pop()
        if function in seen:
            continue
        seen.add(function)
        inner = plain_function(inspect.unwrap(function)) or function
        for code in with_inner(inner.__code__):
            for is_from_self, path in _weight_reads(code):
                (uses.below_self if is_from_self else uses.endings).add(path)
        reading = reading_of(function)
        waiting += _methods(cls, reading.names - uses.names)
        waiting += [f for f in reading.helpers if f.__module__ == function.__module__]
        uses.names.update(reading.names)
    return uses


def _methods(cls: type, names: Collection[str]) -> Iterator[FunctionType]:
    """Yield the methods and properties of these names, as each class above `nn.Module` has them."""
    for base in cls.__mro__[: cls.__mro__.index(nn.Module)]:
        for name in vars(base).keys() & (set(names) - {"__init__"}):
            if function := plain_function(vars(base)[name]):
                yield function


def _weight_reads(code: CodeType) -> Iterator[tuple[bool, str]]:
    """Yield, for each use of a `.weight`, whether it starts from `self`, and the path to it."""
    steps = steps_of(code)
    for end, step in enumerate(steps):
        if not _is_attribute(step) or step.argval != "weight" or steps[end + 1].argval in METADATA:
            continue
        start, path = end, list[str]()
        while _is_attribute(steps[start - 1]) or _is_item_of_an_attribute(steps[:start]):
            is_attribute = _is_attribute(steps[start - 1])
            path.insert(0, steps[start - 1].argval if is_attribute else "*")
            start -= 1 if is_attribute else 2
        root, before = steps[start - 1].argval, steps[start - 2].argval
        # Newer Pythons load two variables in one instruction.
        name = root[-1] if isinstance(root, tuple) and root else root
        if before != "isinstance":
            yield name == "self", ".".join(path)


def _is_item_of_an_attribute(steps: list[dis.Instruction]) -> bool:
    """Return whether these steps end as `.layers[i]` does."""
    if len(steps) < 3:
        return False
    holder, index, last = steps[-3:]
    is_item = last.opname == "BINARY_SUBSCR" or (last.opname, last.argrepr) == ("BINARY_OP", "[]")
    is_plain = index.opname.startswith(("LOAD_CONST", "LOAD_FAST", "LOAD_SMALL_INT"))
    return is_item and is_plain and _is_attribute(holder)


def _is_attribute(step: dis.Instruction) -> bool:
    return step.opname in ("LOAD_ATTR", "LOAD_METHOD")
