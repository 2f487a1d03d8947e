"""Recurrent layers from plain operators, with the signatures of torch's fused kernels."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import PackedSequence

from ..._base import torch_private as private
from . import draws
from .contract import StandIn
from .style import is_transformed

_NAMES = """input data batch_sizes hx params has_biases num_layers dropout train bidirectional
    batch_first"""
_State = tuple[Tensor, ...]
# From the input's and the hidden state's shares of the gates, and the state, to the next state.
_Cell = Callable[[Tensor, Tensor, _State], _State]


def _tanh(from_input: Tensor, from_hidden: Tensor, state: _State) -> _State:
    return ((from_input + from_hidden).tanh(),)


def _relu(from_input: Tensor, from_hidden: Tensor, state: _State) -> _State:
    return ((from_input + from_hidden).relu(),)


def _gru(from_input: Tensor, from_hidden: Tensor, state: _State) -> _State:
    input_reset, input_keep, input_new = from_input.chunk(3, -1)
    hidden_reset, hidden_keep, hidden_new = from_hidden.chunk(3, -1)
    new = (input_new + (input_reset + hidden_reset).sigmoid() * hidden_new).tanh()
    return (new + (input_keep + hidden_keep).sigmoid() * (state[0] - new),)


def _lstm(from_input: Tensor, from_hidden: Tensor, state: _State) -> _State:
    admit, forget, candidate, emit = (from_input + from_hidden).chunk(4, -1)
    memory = forget.sigmoid() * state[1] + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * memory.tanh(), memory


def _as_state(hx: Tensor | Sequence[Tensor]) -> _State:
    return (hx,) if isinstance(hx, Tensor) else tuple(hx)


def _one_step(
    cell: _Cell,
    input: Tensor,
    hx: Any,
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None = None,
    b_hh: Tensor | None = None,
) -> Any:
    state = _as_state(hx)
    from_input = functional.linear(input, w_ih, b_ih)
    state = cell(from_input, functional.linear(state[0], w_hh, b_hh), state)
    return state[0] if isinstance(hx, Tensor) else state


def _sweep(
    cell: _Cell,
    rows: Tensor,
    sizes: list[int],
    state: _State,
    weights: Sequence[Tensor],
    has_biases: bool,
    backwards: bool,
) -> tuple[Tensor, _State]:
    """Run one direction of one layer. Step t has the `sizes[t]` rows of the longest sequences."""
    b_ih, b_hh = weights[2:4] if has_biases else (None, None)
    projection = weights[-1] if len(weights) % 2 else None
    steps = functional.linear(rows, weights[0], b_ih).split(sizes)
    outputs = []
    for step in reversed(steps) if backwards else steps:
        size, whole = len(step), len(step) == len(state[0])
        active = state if whole else tuple(part[:size] for part in state)
        new = cell(step, functional.linear(active[0], weights[1], b_hh), active)
        if projection is not None:
            new = (functional.linear(new[0], projection), *new[1:])
        outputs.append(new[0])
        pairs = zip(new, state, strict=True)
        state = new if whole else tuple(torch.cat([now, old[size:]]) for now, old in pairs)
    return torch.cat(outputs[::-1] if backwards else outputs), state


def _layers(
    cell: _Cell,
    rows: Tensor,
    sizes: list[int],
    hx: Any,
    weights: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
) -> tuple[Tensor, ...]:
    directions = 2 if bidirectional else 1
    each = len(weights) // (layers * directions)
    finals = []
    for layer in range(layers):
        if layer and dropout and training:
            rows = draws.dropout(rows, dropout)
        outputs = []
        for direction in range(directions):
            index = layer * directions + direction
            start = tuple(part[index] for part in _as_state(hx))
            own = weights[index * each : (index + 1) * each]
            output, final = _sweep(cell, rows, sizes, start, own, has_biases, direction == 1)
            outputs.append(output)
            finals.append(final)
        rows = torch.cat(outputs, -1)
    return rows, *(torch.stack(parts) for parts in zip(*finals, strict=True))


def _in_order(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """Return the arguments of a recurrent layer without keywords."""
    return (*args, *[kwargs[name] for name in _NAMES.split() if name in kwargs])


def _sequence_is_needed(*args: Any, **kwargs: Any) -> bool:
    args = _in_order(args, kwargs)
    dropout, training = args[5:7] if isinstance(args[3], bool) else args[6:8]
    return is_transformed() or (dropout > 0 and training and draws.must_order_draws())


def _sequence(cell: _Cell, *given: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    input, *args = _in_order(given, kwargs)
    if not isinstance(args[2], bool):  # Packed: the batch sizes come before the state.
        return _layers(cell, input, _sizes(args[0]), *args[1:])
    *args_of_layers, batch_first = args
    steps = input.transpose(0, 1) if batch_first else input
    length, batch = steps.shape[:2]
    rows, *finals = _layers(cell, steps.flatten(0, 1), [batch] * length, *args_of_layers)
    output = rows.unflatten(0, (length, batch))
    return output.transpose(0, 1) if batch_first else output, *finals


def _sizes(tensor: Tensor) -> list[int]:
    sizes = private.same_in_batch(tensor)
    if sizes is None:
        raise RuntimeError(
            "Under vmap all members must have the same sequence lengths, or their packed shapes "
            "would differ. Run the padded sequences, and mask the outputs."
        )
    return sizes


def _pack(padded: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    steps, longest_first = padded.transpose(0, 1) if batch_first else padded, _sizes(lengths)
    if (
        longest_first != sorted(longest_first, reverse=True)
        or len(longest_first) != steps.shape[1]
        or not 0 < longest_first[-1] <= longest_first[0] <= len(steps)
    ):
        raise RuntimeError(
            f"The lengths {longest_first} must be positive, in decreasing order, and fit a "
            f"batch of {steps.shape[1]} with {len(steps)} steps."
        )
    sizes = [sum(length > step for length in longest_first) for step in range(longest_first[0])]
    rows = torch.cat([steps[step, :size] for step, size in enumerate(sizes)])
    return rows, torch.tensor(sizes, device="cpu")


def _pad(
    rows: Tensor, batch_sizes: Tensor, batch_first: bool, value: float, total: int
) -> tuple[Tensor, Tensor]:
    sizes = _sizes(batch_sizes)
    steps = [
        torch.cat([step, rows.new_full((sizes[0] - len(step), *rows.shape[1:]), value)])
        for step in rows.split(sizes + [0] * (total - len(sizes)))
    ]
    lengths = [sum(size > index for size in sizes) for index in range(sizes[0])]
    return torch.stack(steps, 1 if batch_first else 0), torch.tensor(lengths, device="cpu")


def with_plain_sizes(value: Any) -> Any:
    """Unbatch the sizes of a sequence that was packed under `vmap`, for its layers."""
    if not isinstance(value, PackedSequence):
        return value
    return value._replace(batch_sizes=torch.tensor(_sizes(value.batch_sizes), device="cpu"))


_CELLS = {"rnn_tanh": _tanh, "rnn_relu": _relu, "gru": _gru, "lstm": _lstm}
REPLACEMENTS: dict[Any, StandIn] = {
    private.PACK: StandIn(_pack, is_checked=False),
    private.PAD: StandIn(_pad, is_checked=False),
}
for _name, _cell in _CELLS.items():
    _layer, _step = functools.partial(_sequence, _cell), functools.partial(_one_step, _cell)
    REPLACEMENTS[getattr(torch, _name)] = StandIn(_layer, _sequence_is_needed, casts=False)
    REPLACEMENTS[getattr(torch, f"{_name}_cell")] = StandIn(_step, casts=False)
