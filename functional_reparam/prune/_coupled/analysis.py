"""Tracing a model in both modes, and reading its groups off the classes of labels."""

import itertools
import warnings
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor, nn

from ..._base.tensors import is_inexact, tensors_in
from ..._base.torch_private import PARAMETERS
from ..._modules.survey import Survey
from . import layers  # noqa: F401  # It registers its rules.
from .labels import Array, Labels, dims_of
from .rules import RULES, name_of, rule_for
from .running import Run
from .tracer import Tracer

_ALIGNMENT = 8  # `grouped_mm` needs rows of a multiple of 16 bytes, in half precision too.


@dataclass
class Step:
    """One operator of a trace: the running modules, and its outputs' shapes and classes."""

    operator: str
    stack: list[str]
    outputs: list[tuple[tuple[int, ...], Labels]]


@dataclass
class Candidate:
    """The classes that come from the same layers' outputs.

    Attributes:
        name: The first tensor that produces them.
        units: The classes that nothing has frozen.
        producers: For each dimension that produces them, its classes.
        reason: Why they cannot be cut, if so.
        is_exact: Whether cutting them gives what masking them does.
        multiple_of: What the widths that are kept must be multiples of.
        attentions: The weights of `nn.MultiheadAttention` whose heads go with them.
    """

    name: str
    units: Array
    producers: list[Array]
    reason: str
    is_exact: bool
    multiple_of: int
    attentions: list[str]


@dataclass
class Analysis:
    """What the traces say. Every label here is the root of its class.

    Attributes:
        example: The batch.
        count: A bound on the labels.
        stored: For each tensor, the classes along each of its labelled dimensions.
        shapes: Each tensor's shape.
        scaled: For each root mean square norm, the classes that it runs across.
        steps: By mode, the operators. Training mode is missing if the example fails in it.
        outputs: By mode, the shapes that the model returns.
    """

    example: Any
    count: int
    stored: dict[str, dict[int, Array]]
    shapes: dict[str, tuple[int, ...]]
    scaled: dict[str, Array]
    steps: dict[bool, list[Step]]
    outputs: dict[bool, list[tuple[int, ...]]]
    candidates: list[Candidate] = field(default_factory=list)


def analyse(module: nn.Module, example: Any, exact: bool, excluded: list[str]) -> Analysis:
    modes = [False, True]
    try:
        Run(module, training=True)(example)
    except Exception as error:
        modes, failure = [False], f"{type(error).__name__}: {error}"
    survey, t = Survey(module), Tracer(exact)
    for name, slot in survey.slots.items():
        t.stored[name] = t.classes.fresh(slot.tensor.shape) if is_inexact(slot.tensor) else []
    t.limit = len(t.classes)
    used: set[str] = set()
    steps, outputs = {}, {}
    for training in modes:
        steps[training], outputs[training] = _trace(t, module, example, training, used)
    if True not in modes:
        warnings.warn(
            f"Only eval mode is traced and checked, since training mode fails on the example "
            f"({failure}). To train the smaller model, pass an example with all that training "
            "needs, such as targets.",
            stacklevel=3,
        )
    for name in excluded:
        for array in t.stored[name]:
            t.classes.freeze(array, f"{name!r} is excluded")
    _leave_one_dimension(t)
    unused = [n for n, s in survey.slots.items() if n not in used and s.kind == PARAMETERS]
    _freeze_beside(t, {name: survey.slots[name].tensor.shape for name in unused})

    find = t.classes.find
    for step in itertools.chain(*steps.values()):
        step.outputs = [(shape, list(map(find, labels))) for shape, labels in step.outputs]
    stored = {n: {min(dims_of(a)): find(a.ravel()) for a in own} for n, own in t.stored.items()}
    shapes = {name: tuple(slot.tensor.shape) for name, slot in survey.slots.items()}
    scaled = {path: find(vector) for path, vector in t.scaled.items()}
    return Analysis(example, len(t.classes), stored, shapes, scaled, steps, outputs, _candidates(t))


def _trace(
    t: Tracer, module: nn.Module, example: Any, training: bool, used: set[str]
) -> tuple[list[Step], list[tuple[int, ...]]]:
    steps: list[Step] = []

    def look(func: Any, arguments: dict[str, Any], outputs: list[Tensor], stack: list[str]) -> None:
        used.update(names[id(x)] for x in tensors_in(arguments) if id(x) in names)
        t.place = stack[-1] if stack else "", name_of(func)
        if outputs or t.place[1] in RULES:
            rule_for(func)(t, func, arguments, outputs)
        steps.append(Step(str(func), list(stack), [(tuple(x.shape), t.of(x)) for x in outputs]))

    run = Run(module, training, look)
    names = {id(tensor): name for name, tensor in run.tensors.items()}
    for name, tensor in run.tensors.items():
        t.give(tensor, t.stored[name])
        if run.survey.slots[name].kind == PARAMETERS:
            t.weights[tensor] = True
    try:
        outputs = run(example)
    except Exception as error:
        error.add_note(f"Raised on the example in {'training' if training else 'eval'} mode.")
        raise
    if not outputs:
        raise ValueError("The module returns no tensor on the example, so nothing can be checked.")
    for array in [array for output in outputs for array in t.of(output)]:
        t.classes.freeze(array, "they are the model's output")
    return steps, [tuple(output.shape) for output in outputs]


def _leave_one_dimension(t: Tracer) -> None:
    """Keep only the longest side of a grid free, since arbitrary units cannot leave it."""
    for grid in t.grids:
        roots = t.classes.find(grid)
        varying = [d for d in dims_of(grid) if (roots != roots.take([0], d)).any()]
        if len(varying) > 1:
            varying.remove(max(varying, key=lambda dim: grid.shape[dim]))
            t.classes.fix([grid], varying, "they are viewed as several dimensions")


def _freeze_beside(t: Tracer, unused: dict[str, Any]) -> None:
    """Freeze the channels that a layer may read although the example did not reach it."""
    widths = {size: name for name, shape in unused.items() if len(shape) > 1 for size in shape[:2]}
    for array in t.produced:
        if array.size in widths:
            reason = f"the example does not reach {widths[array.size]!r}, which has this width"
            t.classes.freeze(array, reason)


def _candidates(t: Tracer) -> list[Candidate]:
    classes, owners = t.classes, list(t.stored)
    ends = np.cumsum([sum(array.size for array in own) for own in t.stored.values()])
    inexact, aligned = (
        classes.find(np.concatenate([np.zeros(0, np.int64), *map(np.ravel, labels)]))
        for labels in (t.inexact, t.aligned)
    )

    def owner(label: int) -> str:
        return owners[int(np.searchsorted(ends, label, "right"))]

    merged: list[list[Array]] = []
    home = np.full(len(classes), -1)  # The entry of `merged` that each class is in.
    for labels in {a.tobytes(): a.ravel() for a in t.produced if a.size > 1}.values():
        roots = classes.find(labels)
        joined = [labels]
        for index in set(home[roots].tolist()) - {-1}:
            joined, merged[index] = merged[index] + joined, []
        home[classes.find(np.concatenate(joined))] = len(merged)
        merged.append(joined)
    found = {}
    for joined in filter(None, merged):
        first = min(int(labels.min()) for labels in joined)
        producers = [classes.find(labels) for labels in joined]
        every = np.unique(np.concatenate(producers))
        units, why = every[classes.why[every] == 0], classes.why[every]
        reason = "" if len(units) > 1 else classes.reasons[why.max()] or "they form a single unit"
        if first < t.limit:
            heads = [own[0] for own in t.heads if classes.find(own[:1]) in every]
            found[first] = Candidate(
                owner(first),
                units,
                producers,
                reason,
                is_exact=not np.isin(units, inexact).any(),
                multiple_of=_ALIGNMENT if np.isin(units, aligned).any() else 1,
                attentions=[owner(label) for label in heads if label < t.limit],
            )
    return [found[first] for first in sorted(found)]
