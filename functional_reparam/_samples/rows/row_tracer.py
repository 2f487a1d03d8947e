"""Following the rows from the arguments to the input of each adapted layer."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._base import torch_private as private
from ..._base.tensors import tensors_in
from ..tracing.labels import MIXED, OWN, SHARED, UNKNOWN, reduce
from ..tracing.rules import has_rule, is_contraction, is_entrywise, labels_of_results
from ..tracing.step import Step
from ..tracing.tracer import Tracer
from .arguments import Batches
from .places import Place, RowsRefused, find_place, refusal

_NOT_ADDED = (
    "all rows share its layer's input, and the module does not combine the output with them, row "
    "by row"
)


class _Note(NamedTuple):
    """What lies before a tensor.

    Attributes:
        name: The last adapted weight, if any.
        is_guess: Whether that weight's place is yet to be confirmed.
        is_repeated: Whether the guess has made the layer's output larger.
        is_by_size: Whether only the size of the layer's input speaks for the guess.
        is_routed: Whether values decided the order of the tensor's rows.
        arguments: The numbers of the arguments whose rows have gone into the tensor.
    """

    name: str = ""
    is_guess: bool = False
    is_repeated: bool = False
    is_by_size: bool = False
    is_routed: bool = False
    arguments: frozenset[int] = frozenset()


class RowTracer(Tracer):
    """Follows the rows from the first dimension of the arguments.

    A layer whose input does not come from the arguments gets a guess for its place. The guess is
    confirmed when the layer's output meets the same rows. It is refuted when the output meets other
    rows, or when its own rows are pooled first.

    Attributes:
        depends_on_values: Whether other data may give other places through the same operators.
    """

    def __init__(self, count: int) -> None:
        super().__init__()
        self.count, self.depends_on_values = count, False
        self._repeated: str | None = None
        self._has_mixed = self._has_batch = False
        self._batches = Batches(0)

    def mark(self, arguments: Any, constants: Iterable[Tensor]) -> Any:
        """Return the arguments of a call, with their rows labelled.

        Args:
            arguments: `(args, kwargs)`.
            constants: The module's own tensors that may serve as an index, and change over time.
        """
        tensors = [each for each in tensors_in(arguments) if each.ndim]
        batch = self._batched(tensors)
        self._has_batch, self._batches = bool(batch), Batches(len(batch))
        copies, owners = {}, dict[int, Tensor]()
        for tensor in batch:  # Rows that share memory cannot have labels of their own.
            is_second = owners.setdefault(private.memory_of(tensor), tensor) is not tensor
            if is_second or not tensor.stride(0):
                copies[id(tensor)] = tensor.clone(memory_format=torch.contiguous_format)
        for tensor in [*constants, *tensors]:
            self.write(tensor, torch.tensor(SHARED))
        for number, tensor in enumerate(batch):
            note = _Note(arguments=frozenset([number]))
            self.write(copies.get(id(tensor), tensor), Place().labels(tensor, self.count), note)
        if not copies:
            return arguments
        return private.pytree.tree_map_only(Tensor, lambda t: copies.get(id(t), t), arguments)

    def _batched(self, tensors: list[Tensor]) -> list[Tensor]:
        """Return the arguments whose first dimension may hold the rows."""
        batch = [each for each in tensors if len(each) == self.count]
        if not batch:  # The caller may have flattened the tokens.
            batch = [each for each in tensors if len(each) % self.count == 0]
            batch = [each for each in batch if self.count not in each.shape[1:-1]]
        if tensors and not batch:
            raise ValueError(
                f"rows has {self.count} entries, but that is not the first dimension of any "
                f"argument: their shapes are {[tuple(each.shape) for each in tensors]}. Put the "
                "batch first, or map a call for one row over the members with fr.func.vmap."
            )
        return batch

    def run(self, function: Callable[[], Any]) -> Any:
        """Return what a function gives, or raise if it refutes a place."""
        try:
            with self:
                output = function()
        except (RuntimeError, ValueError) as error:
            if self._repeated is None or isinstance(error, RowsRefused):
                raise
            raise refusal(self._repeated, _NOT_ADDED) from error
        self._batches.require_one_where_crossed()
        with private.without_modes_or_transforms():
            self._check(output)
        return output

    def layer(self, name: str, x: Tensor, leading: int, run: Callable[[Place], Tensor]) -> Tensor:
        """Return what a layer gives for the place of `x`, among so many leading dimensions."""
        note, place = self._note_at_layer(x), None
        with private.without_modes_or_transforms():
            label = reduce(self.read(x), range(leading, x.ndim), MIXED)
            if x.numel() and not label.any():
                place, guess = self._guess(name, x, leading)
                note = note if note.is_guess else guess
            elif leading and not x.numel() and len(x) and len(x) % self.count == 0:
                place = Place()
            else:
                place = find_place(label, leading, self.count)
        if place is None:
            raise refusal(
                name,
                f"in its layer's input, of shape {tuple(x.shape)}, no dimension holds the "
                f"{self.count} rows in order. They are routed or mixed, or come from an operator "
                "that is not known",
            )
        with self.paused():
            output = run(place)
        if place.repeat:
            self._repeated = name
        if note.is_routed:
            self.depends_on_values = True
        if not note.is_guess:
            note = _Note(name, arguments=note.arguments)
        self.write(output, place.labels(output, self.count), note)
        return output

    def linear(self, x: Tensor, run: Callable[[], Tensor]) -> Tensor:
        """Run a linear layer without adapters as one step, whatever kernel its weight takes."""
        if x.is_nested or self.shadow(x) is None:
            return run()
        note = self._note_at_layer(x)
        with self.paused():
            output = run()
        with private.without_modes_or_transforms():
            self.write(output, reduce(self.read(x), [-1], MIXED), note)
        return output

    def _guess(self, name: str, x: Tensor, leading: int) -> tuple[Place, _Note]:
        """Return a place for an input that does not come from the batch, and its note."""
        if leading and len(x) % self.count == 0:
            values = private.values_by_member(x).movedim(-x.ndim, 0)
            if (values == values[:1]).all():  # The module has repeated it for each row.
                return Place(), _Note(name, is_guess=True)
            if len(x) == self.count and x.is_floating_point():  # It may have added noise.
                return Place(), _Note(name, is_guess=True, is_by_size=True)
        repeat = "first" if leading and len(x) == 1 else "new"
        return Place(repeat=repeat), _Note(name, is_guess=True, is_repeated=True)

    def _note_of(self, tensor: Tensor) -> _Note:
        return getattr(self.shadow(tensor), "note", None) or _Note()

    def _note_at_layer(self, x: Tensor) -> _Note:
        note = self._note_of(x)
        if note.is_repeated:
            raise refusal(note.name, _NOT_ADDED)
        return note

    def view(self, step: Step) -> None:
        note = self._note_of(step.tensors[0])
        if note.is_repeated and step.name not in ("expand", "detach", "alias"):
            raise refusal(note.name, _NOT_ADDED)

    def note(self, step: Step, label: Tensor) -> _Note:
        notes = [self._note_of(tensor) for tensor in step.tensors]
        names = [note.name for note in notes if note.name]
        name = names[-1] if names else ""
        if name and step.indices and step.has_clashed:
            raise refusal(name, "what it gives for one row ends up in another")
        arguments = frozenset[int]().union(*[note.arguments for note in notes])
        if len(self._batches.of(arguments)) > 1 and has_rule(step.func):
            self._compare_arguments(step, label, arguments, name)

        routes = any(map(self.shadow, step.indices))
        was_routed = any(note.is_routed for note in notes)
        # Other data may clash here, unless the rows choose by their own results, as beams do.
        is_own_choice = step.name == "index_select" and notes[1].name
        if name and routes and step.has_met and not (was_routed or is_own_choice):
            self.depends_on_values = True
        if is_contraction(step.func) and (label == MIXED).all():
            self._has_mixed = True

        result = _Note(name)
        if guesses := [note for note in notes if note.is_guess]:
            weakest = max(guesses, key=lambda note: (note.is_repeated, note.is_by_size))
            result = self._test_guess(weakest, step, label)
        is_routed = (routes or was_routed) and not self._is_anchored(step)
        return result._replace(is_routed=is_routed, arguments=arguments)

    def _compare_arguments(
        self, step: Step, label: Tensor, arguments: frozenset[int], name: str
    ) -> None:
        """Note whether the rows of several arguments line up in this step, or cross."""
        notes = [self._note_of(tensor) for tensor in step.tensors]
        sides = [self._batches.of(note.arguments) for note in notes if note.arguments]
        if len(sides) < 2:
            return
        sides_differ = len(set(sides)) > 1
        if step.name in ("cat", "stack"):
            is_crossed = sides_differ and find_place(label, label.ndim, self.count) is None
        elif sides_differ and (label >= OWN).any():
            adapted = [tensor for tensor in step.tensors if self._note_of(tensor).name]
            is_crossed = step.has_clashed or bool((label == MIXED).any())
            is_crossed = is_crossed or _loses_rows(step, adapted)
        else:
            is_crossed = step.has_clashed
        if is_crossed and name:
            self._batches.note_crossed(arguments, name)
        if not is_crossed and all(len(side) == 1 for side in sides) and self._aligns(step, label):
            self._batches.note_aligned(arguments)

    def _aligns(self, step: Step, label: Tensor) -> bool:
        """Return whether a step that has no clash puts each row beside the same row of another."""
        if step.name not in ("cat", "stack"):
            return step.has_met
        place = find_place(label, label.ndim, self.count)
        return place is not None and place.rounds == 1

    def _is_anchored(self, step: Step) -> bool:
        """Return whether an argument with the rows in a fixed order decides that of the result."""
        if is_entrywise(step.func) or step.name == "masked_scatter":
            anchors = [each for each in step.tensors if each.shape == step.results[0].shape]
        else:
            anchors = step.tensors[:1] if is_contraction(step.func) else []
        fixed = [each for each in anchors if not self._note_of(each).is_routed]
        return any((step.label(each) >= OWN).all() for each in fixed)

    def _test_guess(self, guess: _Note, step: Step, label: Tensor) -> _Note:
        """Return the note of a guess after this step, or raise if the step refutes it."""
        guessed = [tensor for tensor in step.tensors if self._note_of(tensor).is_guess]
        sure = [
            tensor
            for tensor in step.tensors
            if not self._note_of(tensor).is_guess and (step.label(tensor) >= OWN).any()
        ]
        fits = is_entrywise(step.func) and all(each.ndim == label.ndim for each in sure)
        if step.has_clashed or _loses_rows(step, guessed) or (guess.is_repeated and not fits):
            raise refusal(guess.name, _NOT_ADDED)
        if sure and self._aligns(step, label):
            self._repeated = None
            return _Note(guess.name)
        return guess

    def _check(self, output: Any) -> None:
        """Refuse an output that rests on a weak guess, or in which all rows are mixed."""
        noted = [(each, note) for each in tensors_in(output) if (note := self._note_of(each)).name]
        for tensor, note in noted:
            if not note.is_guess:
                continue
            is_first = find_place(self.read(tensor), min(tensor.ndim, 1), self.count) == Place()
            if note.is_repeated or not is_first or (note.is_by_size and self._has_batch):
                raise refusal(note.name, _NOT_ADDED)
            if self._has_batch:  # Only equal values speak for the guess.
                self.depends_on_values = True
        if noted and self._has_mixed and all((self.read(t) == MIXED).all() for t, _ in noted):
            raise refusal(
                noted[0][1].name,
                "the module mixes the entries of its arguments' first dimension, so that is not "
                "the batch",
            )


def _loses_rows(step: Step, tensors: list[Tensor]) -> bool:
    """Return whether the rows of these operands are pooled, mixed or unknown in the result."""

    def label_alone(tensor: Tensor) -> Tensor:
        label = step.label(tensor)
        if any(tensor is each for each in tensors):
            return label
        return label.new_zeros(()).expand(label.shape)

    label = labels_of_results(replace(step, label=label_alone))[0]
    return bool((((label > SHARED) & (label <= UNKNOWN)) | (label == MIXED)).any())
