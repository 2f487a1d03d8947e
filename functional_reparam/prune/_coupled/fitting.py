"""Setting the sizes that a model keeps in attributes, and checking the smaller model's shapes.

An attribute such as `num_heads` may have to follow any dimension of its own value that shrinks in
its module. A stale one need not raise, so each operator's shapes are compared with those that the
labels predict. At the first that differs, choices for the running modules are tried until the call
gets further. A choice holds for all modules whose paths differ only in their numbers.
A size may also lie in an object that the module holds, as `config.num_heads` does. Other modules
may share that object and need another size, so the module first gets a copy.
"""

import copy
import itertools
import re
from collections.abc import Iterator
from enum import Enum
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from ..._base.torch_private import NORM_LAYER
from ..._modules.replica.bytecode import names_in_use
from .analysis import Analysis, Step
from .labels import Array, Labels, dims_of
from .running import Run

_MOST_TRIES = 64
_SIZE = re.compile(r"(heads?|dim|size|features|channels|width)$")
Choice = tuple[str, str]  # A role, and the name of an attribute, or of one of its attributes.


class Misfit(Exception):
    """The smaller model does not do what the masked one does."""

    def __init__(self, reason: str, position: tuple[bool, int], stack: list[str]) -> None:
        super().__init__(reason)
        self.position, self.stack = position, stack


def _role(path: str, module: nn.Module) -> str:
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", path) + type(module).__name__


def _attributes(holder: Any) -> dict[str, Any]:
    """Return what a plain object holds. Classes, functions and tensors hold no sizes to fit."""
    is_plain = not callable(holder) and not isinstance(holder, (Tensor, ModuleType, Enum))
    return getattr(holder, "__dict__", {}) if is_plain else {}


def _sizes(labels: Labels, removed: Array) -> dict[int, int]:
    """Return the new size of each labelled dimension."""
    sizes = {}
    for array in labels:
        for dim in dims_of(array):
            others = tuple(each for each in range(array.ndim) if each != dim)
            sizes[dim] = int((~removed[array]).any(others).sum())
    return sizes


class Fitter:
    """Fits the attributes of `small`, which is a model with the `removed` classes cut out."""

    def __init__(self, small: nn.Module, analysis: Analysis, removed: Array) -> None:
        self.small, self.analysis, self.removed = small, analysis, removed
        self.modules = dict(small.named_modules())
        self.shrunk: dict[str, dict[int, list[int]]] = {path: {} for path in self.modules}
        self.old = {path: dict(vars(module)) for path, module in self.modules.items()}
        self.roles: dict[str, list[str]] = {}
        for path, module in self.modules.items():
            self.roles.setdefault(_role(path, module), []).append(path)
        self.outputs: list[Tensor] = []
        self.chosen: dict[Choice, int] = {}
        for step in itertools.chain(*analysis.steps.values()):
            for shape, labels in step.outputs:
                self._note(step.stack[-3:], shape, _sizes(labels, removed))
        for name, own in analysis.stored.items():
            parts, sizes = name.split("."), {d: int((~removed[c]).sum()) for d, c in own.items()}
            self._note([".".join(parts[:-1]), ".".join(parts[:-2])], analysis.shapes[name], sizes)

    def _note(self, paths: list[str], shape: tuple[int, ...], sizes: dict[int, int]) -> None:
        for path, (dim, size) in itertools.product(paths, sizes.items()):
            if size != shape[dim] and path in self.shrunk:
                known = self.shrunk[path].setdefault(shape[dim], [])
                if size not in known:
                    known.append(size)

    def _options(self, path: str, name: str) -> list[Any]:
        """Return the values that an attribute may have to take, its old one first."""
        outer, _, inner = name.partition(".")
        value: Any = self.old[path].get(outer)
        value = _attributes(value).get(inner) if inner else value
        parts = list(value) if type(value) in (tuple, list, torch.Size) else [value]
        if not parts or len(parts) > 8 or any(type(part) is not int for part in parts):
            return [value]
        each = [[part, *self.shrunk[path].get(part, [])] for part in parts]
        found = list(itertools.islice(itertools.product(*each), 16))
        return [new[0] if type(value) is int else type(value)(new) for new in found]

    def _apply(self, choices: dict[Choice, int]) -> None:
        for (role, name), index in choices.items():
            outer, _, inner = name.partition(".")
            for path in self.roles[role]:
                options, state = self._options(path, name), vars(self.modules[path])
                if len(options) == 1:
                    continue
                value = options[min(index, len(options) - 1)]
                if inner:
                    old, holder = self.old[path][outer], copy.copy(state[outer])
                    vars(holder)[inner] = value
                    is_changed = any(v is not vars(old).get(k) for k, v in vars(holder).items())
                    value = holder if is_changed else old
                state[outer] = value

    def _tries(self, stack: list[str]) -> Iterator[dict[Choice, int]]:
        classes = [type(self.modules[path]) for path in stack if path in self.modules]
        read = names_in_use(classes)
        counts: dict[Choice, int] = {}
        for path in [path for path in reversed(stack) if path in self.modules]:
            module = self.modules[path]
            known = read | {"normalized_shape", "num_groups", "num_features"}
            names = [name for name in vars(module) if name in known]
            names += [f"{a}.{b}" for a in names for b in _attributes(vars(module)[a]) if b in read]
            for name in names:
                if len(self._options(path, name)) > 1:
                    counts.setdefault((_role(path, module), name), len(self._options(path, name)))
        for size in (1, 2, 3):
            for keys in itertools.combinations(counts, size):
                others = [[i for i in range(counts[k]) if i != self.chosen.get(k, 0)] for k in keys]
                yield from (
                    dict(zip(keys, each, strict=True)) for each in itertools.product(*others)
                )

    def fit(self, hopeless: set[tuple[type, str]]) -> None:
        """Raise a `Misfit` unless the shapes come out right. `hopeless` keeps failed searches."""
        misfit = self._misfit()
        while misfit is not None:
            inner = type(self.modules.get(misfit.stack[-1] if misfit.stack else ""))
            problem = inner, re.sub(r"\d+|'.*?'", "", str(misfit))
            tries = () if problem in hopeless else self._tries(misfit.stack)
            for choices in itertools.islice(tries, _MOST_TRIES):
                self._apply(choices)
                later = self._misfit()
                if later is None or later.position > misfit.position:
                    self.chosen |= choices
                    misfit = later
                    break
                self._apply({choice: self.chosen.get(choice, 0) for choice in choices})
            else:
                hopeless.add(problem)
                raise misfit

    def share(self) -> list[str]:
        """Write the copies' sizes into the objects that they copy, if that suits all modules.

        Return the names of the copies that must stay.
        """
        held = {name.partition(".")[0] for _, name in self.chosen if "." in name}
        copies = {
            (path, name): vars(module)[name]
            for path, module in self.modules.items()
            for name in sorted(held & self.old[path].keys())
            if vars(module)[name] is not self.old[path][name]
        }
        before = {(path, name): dict(vars(self.old[path][name])) for path, name in copies}
        for (path, name), own in copies.items():
            changes = {k: v for k, v in vars(own).items() if v is not before[path, name][k]}
            vars(self.old[path][name]).update(changes)
            vars(self.modules[path])[name] = self.old[path][name]
        if not copies or self._misfit() is None:
            return []
        for (path, name), own in copies.items():
            vars(self.old[path][name]).update(before[path, name])
            vars(self.modules[path])[name] = own
        self.fit(set())
        return [f"{path}.{name}".removeprefix(".") for path, name in copies]

    def tidy(self) -> None:
        """Update the sizes that no forward reads too, where there is no doubt about them."""
        classes = {type(module) for module in self.modules.values()}
        read = names_in_use(classes)
        for path, module in self.modules.items():
            is_stock = type(module).__module__.startswith("torch.nn.")
            if isinstance(module, NORM_LAYER) and not module.affine:  # No tensor shows its size.
                vars(module)["num_features"] = self._options(path, "num_features")[-1]
            for name in [] if is_stock else [n for n in vars(module) if _SIZE.search(n)]:
                if name not in read and "head_" not in name.removeprefix("all_head"):
                    options = self._options(path, name)
                    vars(module)[name] = options[-1] if len(options) == 2 else options[0]

    def _misfit(self) -> Misfit | None:
        self.outputs = []
        for training, steps in self.analysis.steps.items():
            check = _Check(steps, self.removed)
            run = Run(self.small, training, check)
            try:
                outputs = run(self.analysis.example)
            except Exception as error:
                where = repr(run.stack[-1]) if run.stack and run.stack[-1] else "the root module"
                cause = str(error).partition("\n")[0]
                reason = f"the code of {where} needs their number ({cause})"
                return Misfit(reason, (training, check.position), run.stack)
            if [each.shape for each in outputs] != self.analysis.outputs[training]:
                return Misfit("they are the model's output", (training, check.position), [])
            self.outputs += outputs
        return None


class _Check:
    """Compares a call's shapes with the prediction, for as long as it takes the traced course."""

    def __init__(self, steps: list[Step], removed: Array) -> None:
        self.steps, self.removed, self.position, self.is_on_course = steps, removed, 0, True

    def __call__(self, func: Any, arguments: Any, outputs: list[Tensor], stack: list[str]) -> None:
        step = self.steps[self.position] if self.position < len(self.steps) else None
        self.is_on_course &= step is not None and step.operator == str(func)
        if self.is_on_course and step is not None:
            for output, (shape, labels) in zip(outputs, step.outputs, strict=False):
                for dim, size in _sizes(labels, self.removed).items():
                    if size != shape[dim] and output.shape[dim : dim + 1] != (size,):
                        raise ValueError(
                            f"{func} gives shape {tuple(output.shape)}, without {size}"
                        )
        self.position += 1
