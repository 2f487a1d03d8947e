"""Finding where the rows of the batch lie in the input of each adapted layer."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._base import torch_private as private
from ..._base.tensors import tensors_in
from ..tracing.labels import MIXED, OWN, REAL, SHARED, UNKNOWN, reduce
from ..tracing.rules import Step, is_contraction, is_entrywise, is_even
from ..tracing.tracer import Tracer


class Place(NamedTuple):
    """The dimension of a layer's input that runs `rounds` times through the rows, in order.

    An input that all rows share is first repeated for each, along its first dimension if
    `repeat` is "first", or along a "new" one.
    """

    dim: int = 0
    rounds: int = 1
    repeat: str = ""

    def split(self, x: Tensor, count: int) -> Tensor:
        """Return a layer's input with a first dimension for the rows."""
        if self.repeat:
            x = x[None] if self.repeat == "new" else x
            return x.expand(count, *x.shape)
        x = x.unflatten(self.dim, (self.rounds, count, -1))
        return x.movedim(self.dim + 1, 0).flatten(self.dim + 1, self.dim + 2)

    def join(self, y: Tensor) -> Tensor:
        """Undo `split` on the layer's output."""
        y = y.unflatten(self.dim + 1, (self.rounds, -1)).movedim(0, self.dim + 1)
        return y.flatten(self.dim, self.dim + 2).contiguous()


Places = dict[tuple[str, tuple[int, ...]], Place]  # By a weight's name and the input's shape.


class _Note(NamedTuple):
    """What lies before a tensor.

    Attributes:
        name: The last adapted weight, if any.
        is_guess: Whether its place is yet to be confirmed.
        is_repeated: Whether its layer's output has grown by that place.
        is_routed: Whether values decided the order of the tensor's rows.
    """

    name: str = ""
    is_guess: bool = False
    is_repeated: bool = False
    is_routed: bool = False


def refusal(name: str, problem: str) -> RuntimeError:
    return RuntimeError(
        f"rows cannot give each row its own {name!r}: {problem}. Leave it without an adapter, or "
        "map a call for one row over the members with fr.func.vmap."
    )


class RowTracer(Tracer):
    """Follows the rows from the first dimension of the arguments.

    A layer whose input does not come from them gets a place on trial. That is confirmed when its
    output meets the same rows, and refuted when it meets others.

    Attributes:
        places: What has been found.
        is_routed: Whether values decided where a row went, so that other data may give other
            places.
    """

    def __init__(self, count: int, places: Places) -> None:
        super().__init__()
        self.count, self.places, self.is_routed = count, places, False
        self._repeated: str | None = None
        self._has_mixed = self._has_rivals = False

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        """Return what a function gives, or raise if it refutes a place."""
        try:
            with self:
                output = function(*args)
        except (RuntimeError, ValueError) as error:
            if self._repeated is None or str(error).startswith("rows cannot"):
                raise
            raise refusal(self._repeated, _NOT_ADDED) from error
        with private.untransformed():
            self._check(output)
        return output

    def mark(self, arguments: Any) -> Any:
        """Return the arguments of a call, with their rows labelled."""
        tensors = [each for each in tensors_in(arguments) if each.ndim]
        batch = (
            [each for each in tensors if len(each) == self.count]
            or [
                each  # Tokens that the caller has flattened.
                for each in tensors
                if len(each) % self.count == 0 and self.count not in each.shape[1:-1]
            ]
        )
        if tensors and not batch:
            raise ValueError(
                f"rows has {self.count} entries, but that is not the first dimension of any "
                f"argument: their shapes are {[tuple(each.shape) for each in tensors]}. Put the "
                "batch first, or map a call for one row over the members with fr.func.vmap."
            )
        self._has_rivals = len(batch) > 1  # One of them may have that size by accident.
        copies, owners = {}, dict[int, Tensor]()
        for tensor in batch:  # Rows that share memory cannot have labels of their own.
            is_second = owners.setdefault(private.memory_of(tensor), tensor) is not tensor
            if is_second or not tensor.stride(0):
                copies[id(tensor)] = tensor.clone(memory_format=torch.contiguous_format)
        for tensor in tensors:
            self.write(tensor, torch.tensor(SHARED))
        for tensor in [copies.get(id(each), each) for each in batch]:
            self.write(tensor, self._pattern(Place(), tensor))
        if not copies:
            return arguments
        return private.pytree.tree_map_only(Tensor, lambda t: copies.get(id(t), t), arguments)

    def _pattern(self, place: Place, like: Tensor) -> Tensor:
        """Return the labels of a tensor whose rows have this place."""
        with private.untransformed():
            rows = torch.arange(self.count, dtype=torch.int32, device=like.device) + OWN + REAL
            each = like.shape[place.dim] // self.count // place.rounds
            rows = rows.repeat_interleave(each).repeat(place.rounds)
            return rows.view(-1, *[1] * (like.ndim - place.dim - 1))

    def layer(self, name: str, x: Tensor, leading: int, run: Callable[[Place], Tensor]) -> Tensor:
        """Return what a layer gives for the place of `x`, among so many leading dimensions."""
        with private.untransformed():
            label = reduce(self.read(x), range(leading, x.ndim), MIXED)
            is_shared = bool(x.numel()) and not label.any()
            place = self._guess(x, leading) if is_shared else self._find(label, leading)
            if leading and not x.numel() and len(x) in range(self.count, len(x) + 1, self.count):
                place = Place()
        if place is None:
            raise refusal(
                name,
                f"in its layer's input, of shape {tuple(x.shape)}, no dimension holds the "
                f"{self.count} rows in order. They are routed or mixed, or come from an operator "
                "that is not known",
            )
        if self.places.setdefault((name, tuple(x.shape)), place) != place:
            raise refusal(name, "its layer gets inputs of one shape with the rows in two orders")
        note = self._note_at_layer(x)
        with self.paused():
            output = run(place)
        self._repeated = name if place.repeat else self._repeated
        self.is_routed = self.is_routed or note.is_routed
        note = note if note.is_guess else _Note(name, is_shared, bool(place.repeat))
        self.write(output, self._pattern(place, output), note)
        return output

    def linear(self, forward: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
        """Run a linear layer without adapters as one step, whatever kernel its weight takes."""
        x = next(tensors_in((args, kwargs)))
        if x.is_nested or self.shadow(x) is None:
            return forward(*args, **kwargs)
        note = self._note_at_layer(x)
        with self.paused():
            output = forward(*args, **kwargs)
        with private.untransformed():
            self.write(output, reduce(self.read(x), [-1], MIXED), note)
        return output

    def _note_of(self, tensor: Tensor) -> _Note:
        return getattr(self.shadow(tensor), "note", None) or _Note()

    def _note_at_layer(self, x: Tensor) -> _Note:
        note = self._note_of(x)
        if note.is_repeated:
            raise refusal(note.name, _NOT_ADDED)
        return note

    def _find(self, label: Tensor, leading: int) -> Place | None:
        for dim in range(leading):
            line = reduce(label, [d for d in range(label.ndim) if d != dim], MIXED).flatten()
            is_constant = line == SHARED  # As a class token is. It belongs to the row around it.
            rounds = len(line[~is_constant].unique_consecutive()) // self.count
            if rounds and len(line) % (rounds * self.count) == 0:
                expected = self._pattern(Place(dim, rounds), label)
                if ((line == expected.flatten()) | is_constant).all():
                    return Place(dim, rounds)
        return None

    def _guess(self, x: Tensor, leading: int) -> Place:
        if leading and len(x) % self.count == 0:
            values = private.values_by_member(x).movedim(-x.ndim, 0)
            if (values == values[:1]).all() or (len(x) == self.count and x.is_floating_point()):
                return Place()
        return Place(repeat="first" if leading and len(x) == 1 else "new")

    def view(self, step: Step) -> None:
        note = self._note_of(step.tensors[0])
        if note.is_repeated and step.name not in ("expand", "detach", "alias"):
            raise refusal(note.name, _NOT_ADDED)

    def note(self, step: Step, label: Tensor) -> _Note:
        notes = [self._note_of(tensor) for tensor in step.tensors]
        names = [note.name for note in notes if note.name]
        routes, was_routed = any(map(self.shadow, step.indices)), any(n.is_routed for n in notes)
        if names and step.indices and step.has_clashed:
            raise refusal(names[-1], "what it gives for one row ends up in another")
        if self._has_rivals and (step.name == "cat" or step.has_clashed):
            self._refuse_crossed(step, notes)
        # Other data may clash here, unless the rows choose by their own results, as beams do.
        is_own_choice = step.name == "index_select" and notes[1].name
        if names and routes and step.has_met and not (was_routed or is_own_choice):
            self.is_routed = True
        if is_contraction(step.func) and (label == MIXED).all():
            self._has_mixed = True
        guess = next((note for note in notes if note.is_guess), None)
        note = _Note("".join(names[-1:])) if guess is None else self._try(guess, step, label)
        return note._replace(is_routed=(routes or was_routed) and not self._is_anchored(step))

    def _refuse_crossed(self, step: Step, notes: list[_Note]) -> None:
        """Refuse a layer's rows that lie along a dimension of another tensor's samples.

        Where all pairs of rows are compared, each side is only broadcast along the other's rows.
        """
        if not (step.name == "cat" or is_entrywise(step.func)) or not any(n.name for n in notes):
            return
        dims = [_dims_of_rows(step.label(tensor)) for tensor in step.tensors]
        for note, own in zip(notes, dims, strict=True):
            for other, its in zip(step.tensors, dims, strict=True):
                crossed = [d for d in own if -d <= other.ndim and other.shape[d] > 1]
                if note.name and its and not own & its and any(map(other.stride, crossed)):
                    raise refusal(
                        note.name,
                        f"it reads an argument whose first size is {self.count}, but that does not "
                        "line up with the batch of another. If all rows share it, expand it to "
                        "the batch",
                    )

    def _is_anchored(self, step: Step) -> bool:
        """Whether an argument with the rows in a fixed order decides that of the result."""
        if is_entrywise(step.func) or step.name == "masked_scatter":
            anchors = [each for each in step.tensors if each.shape == step.results[0].shape]
        else:
            anchors = step.tensors[:1] if is_contraction(step.func) else []
        fixed = [each for each in anchors if not self._note_of(each).is_routed]
        return any((step.label(each) >= OWN).all() for each in fixed)

    def _try(self, guess: _Note, step: Step, label: Tensor) -> _Note:
        """Return the note of a place on trial after this step, or raise if that refutes it."""
        sure = [
            tensor
            for tensor in step.tensors
            if not self._note_of(tensor).is_guess and (step.label(tensor) >= OWN).any()
        ]
        fits = is_entrywise(step.func) and all(each.ndim == label.ndim for each in sure)
        is_lost = step.has_clashed or ((label > SHARED) & (label <= UNKNOWN)).any()
        if is_lost or (guess.is_repeated and not fits):
            raise refusal(guess.name, _NOT_ADDED)
        joined = self._find(label, label.ndim) if step.name == "cat" else None
        if sure and (step.has_met or (joined and joined.rounds == 1)):
            self._repeated = None
            return _Note(guess.name)
        return guess

    def _check(self, output: Any) -> None:
        noted = [(each, note) for each in tensors_in(output) if (note := self._note_of(each)).name]
        for tensor, note in noted:
            is_first = (
                not note.is_guess or self._find(self.read(tensor), min(tensor.ndim, 1)) == Place()
            )
            if note.is_repeated or not is_first:
                raise refusal(note.name, _NOT_ADDED)
        if noted and self._has_mixed and all((self.read(t) == MIXED).all() for t, _ in noted):
            raise refusal(
                noted[0][1].name,
                "the module mixes the entries of its arguments' first dimension, so that is not "
                "the batch",
            )


def _dims_of_rows(label: Tensor) -> set[int]:
    """The dimensions, from the end, along which samples follow one another, unless they mix."""
    if (label == MIXED).any():
        return set()
    return {dim for dim in range(-label.ndim, 0) if not is_even(label, [dim])}


_NOT_ADDED = (
    "all rows share its layer's input, and the module does not combine the output with them, row "
    "by row"
)
