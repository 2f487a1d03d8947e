"""The rules for operators that take weights: products, convolutions, norms and recurrences."""

from typing import Any

import numpy as np
from torch import Tensor

from ..._base.tensors import tensors_in
from .labels import Array, dims_of
from .rules import Arguments, rule, unknown
from .tracer import Tracer, placed


def _product(t: Tracer, operands: list[tuple[Tensor, str]], letters: str, output: Tensor) -> None:
    """Follow an einsum of two tensors, and any more that are added.

    Upper case letters broadcast.
    """
    (left, one), (right, other) = operands[:2]
    summed = [letter for letter in dict.fromkeys(one + other) if letter not in letters]
    space = [*letters, *summed]
    labels = t.align([(x, [space.index(c) for c in own]) for x, own in operands], len(space))
    inner = set(range(len(letters), len(space)))
    weight, own = (right, other) if right in t.weights else (left, one)
    if weight in t.weights:  # Its mask takes a removed channel out of the sum.
        labels = [array for array in labels if not dims_of(array) <= inner]
        made = {dim for dim, c in enumerate(own) if c in letters and not (c in one and c in other)}
        t.produced += [array for array in t.of(weight) if dims_of(array) <= made]
    labels = t.fix(labels, inner, "sums over them")
    t.give(output, [array.reshape(array.shape[: len(letters)]) for array in labels])


def _letters(tensor: Tensor, last: str) -> str:
    return ("ABCDEFGHIJKL" + last)[-tensor.ndim :] if tensor.ndim else ""


@rule("linear")
def _linear(t: Tracer, func: Any, arguments: Arguments, outputs: list[Tensor]) -> None:
    x, weight, bias = arguments["input"], arguments["weight"], arguments.get("bias")
    if weight.ndim != 2:
        return unknown(t, func, arguments, outputs)
    added = [] if bias is None else [(bias, _letters(bias, "o"))]
    operands = [(x, _letters(x, "i")), (weight, "oi"), *added]
    _product(t, operands, _letters(outputs[0], "o"), outputs[0])


@rule("matmul mm bmm addmm baddbmm")
def _matmul(t: Tracer, func: Any, arguments: Arguments, outputs: list[Tensor]) -> None:
    *added, left, right = [x for x in arguments.values() if isinstance(x, Tensor)]
    if min(left.ndim, right.ndim) < 2:
        return unknown(t, func, arguments, outputs)
    operands = [(left, _letters(left, "ri")), (right, _letters(right, "io"))]
    operands += [(x, _letters(x, "ro")) for x in added]
    _product(t, operands, _letters(outputs[0], "ro"), outputs[0])
    # transformers multiplies experts like this for few tokens, and with `grouped_mm` for many.
    t.aligned += [a for x in (left, right) if x.ndim == 3 and x in t.weights for a in t.of(x)]


@rule("_grouped_mm grouped_mm_fallback")
def _grouped_product(t: Tracer, func: Any, arguments: Arguments, outputs: list[Tensor]) -> None:
    """Follow a product of runs of rows with a stack. All experts lose the same channels."""
    x, stack, *_ = arguments.values()
    if (x.ndim, stack.ndim) != (2, 3) or stack not in t.weights:
        return unknown(t, func, arguments, outputs)
    t.fix(t.of(stack), [0], "picks among them")
    inputs, made = t.couple(t.vector(x, 1, alone=True), t.vector(stack, 1)), t.vector(stack, 2)
    t.produced.append(made)
    t.aligned += [inputs, made]
    t.give_vector(outputs[0], made, 1)


@rule("einsum")
def _einsum(t: Tracer, func: Any, arguments: Arguments, outputs: list[Tensor]) -> None:
    inputs, arrow, result = arguments["equation"].replace(" ", "").partition("->")
    tensors, parts = [*arguments["tensors"], outputs[0]], [*inputs.split(","), result]
    if not arrow or len(tensors) != 3:
        return unknown(t, func, arguments, outputs)
    spelt = [
        part.replace("...", "0123456789"[10 - (x.ndim - len(part) + 3) :])
        for x, part in zip(tensors, parts, strict=True)
    ]
    if any(len(set(part)) < len(part) for part in spelt):
        return unknown(t, func, arguments, outputs)
    _product(t, list(zip(tensors[:2], spelt, strict=False)), spelt[2], outputs[0])


@rule("scaled_dot_product_attention")
def _attention(t: Tracer, func: Any, arguments: Arguments, outputs: list[Tensor]) -> None:
    query, key, value = (arguments[name] for name in ("query", "key", "value"))
    tensors, ndim = [query, key, value, arguments.get("attn_mask")], outputs[0].ndim
    if arguments.get("enable_gqa") and key.shape[-3] != query.shape[-3]:
        if key.shape[-3] > 1:
            heads = t.vector(query, -3).reshape(key.shape[-3], -1)
            t.couple(heads, t.vector(key, -3)[:, None], t.vector(value, -3)[:, None])
        for tensor in (key, value):
            t.fix(t.of(tensor), {tensor.ndim - 2, tensor.ndim - 1})
        tensors = [query, tensors[-1]]
    # The last two dimensions of each get places of their own.
    operands = [
        (x, [*range(ndim - 2), ndim + 2 * i, ndim + 2 * i + 1][-x.ndim :])
        for i, x in enumerate(tensors)
        if x is not None
    ]
    for x, _ in operands:
        t.labels[x] = t.fix(t.of(x), {x.ndim - 2, x.ndim - 1})
    t.give(outputs[0], [array.reshape(array.shape[:ndim]) for array in t.align(operands, ndim + 8)])


def _in_groups(t: Tracer, count: int, *vectors: Array) -> None:
    """Make each of `count` groups one class, in all these dimensions together."""
    firsts = vectors[0].reshape(count, -1)[:, :1]
    t.couple(firsts, *[vector.reshape(count, -1) for vector in vectors])
    if count == 1:
        t.classes.freeze(firsts, t.reason("mixes them"))


@rule("multi_head_attention_forward")
def _torch_attention(t: Tracer, func: Any, arguments: Arguments, outputs: list[Tensor]) -> None:
    """Tie each head to a part of the input and the output, which have one width in torch."""
    count, width = arguments["num_heads"], arguments["embed_dim_to_check"]
    names = ["in_proj_weight"] * 3
    if arguments.get("use_separate_proj_weight"):
        names = ["q_proj_weight", "k_proj_weight", "v_proj_weight"]
    weights, last = [arguments[name] for name in names], arguments["out_proj_weight"]
    if any(weight not in t.weights for weight in (*weights, last)) or len(last) != width:
        return unknown(t, func, arguments, outputs)
    for name, weight in zip(("query", "key", "value"), weights, strict=True):
        t.couple(t.vector(arguments[name], -1, alone=True), t.vector(weight, 1))
    biases = [arguments.get(name) for name in ("in_proj_bias", "out_proj_bias", "bias_k", "bias_v")]
    vectors = [t.vector(weight, 0) for weight in (*weights, last)]
    vectors += [t.vector(x, -1) for x in (weights[0], last, *biases) if x is not None]
    channels = vectors[0][:width]
    t.couple(channels, *[vector.reshape(-1, width) for vector in vectors])
    _in_groups(t, count, channels)
    t.produced.append(channels)
    t.heads.append(channels)
    t.give_vector(outputs[0], channels, -1)
    if len(outputs) > 1 and not arguments.get("average_attn_weights", True):
        t.give_vector(outputs[1], channels[:: width // count], -3)


@rule("conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d")
def _convolution(t: Tracer, func: Any, arguments: Arguments, outputs: list[Tensor]) -> None:
    x, weight, bias = arguments["input"], arguments["weight"], arguments.get("bias")
    if weight not in t.weights:
        return unknown(t, func, arguments, outputs)
    dim, groups, is_transposed = (
        1 - weight.ndim,
        arguments.get("groups", 1),
        "transpose" in t.place[1],
    )
    inputs = t.vector(x, dim, alone=True)
    if groups == 1:
        t.couple(inputs, t.vector(weight, 0 if is_transposed else 1))
        made = t.vector(weight, 1 if is_transposed else 0)
    else:
        t.fix(t.of(weight), [1], "has groups of a fixed size")
        _in_groups(t, groups, t.vector(weight, 0), inputs)
        made = t.vector(weight, 0).reshape(groups, -1)[:, 0].repeat(outputs[0].shape[dim] // groups)
    t.produced.append(made)
    t.give_vector(outputs[0], made if bias is None else t.couple(made, t.vector(bias, 0)), dim)


@rule("batch_norm instance_norm group_norm prelu")
def _per_channel(t: Tracer, func: Any, arguments: Arguments, outputs: list[Tensor]) -> None:
    x, *vectors = [value for value in arguments.values() if isinstance(value, Tensor)]
    dim = min(1, x.ndim - 1)
    channels = t.couple(
        t.vector(x, dim, alone=True), *[t.vector(v, 0) for v in vectors if v.numel() > 1]
    )
    if "num_groups" in arguments:
        _in_groups(t, arguments["num_groups"], channels)
    t.give_vector(outputs[0], channels, dim)


@rule("layer_norm rms_norm")
def _across_channels(t: Tracer, func: Any, arguments: Arguments, outputs: list[Tensor]) -> None:
    tensors = [value for value in arguments.values() if isinstance(value, Tensor)]
    ndim, count = outputs[0].ndim, len(arguments["normalized_shape"])
    labels = t.align([(x, range(ndim - x.ndim, ndim)) for x in tensors], ndim)
    last = [array.ravel() for array in labels if dims_of(array) == {ndim - 1}]
    if count == 1 and last and t.place[1] == "rms_norm":
        t.couple(t.scaled.setdefault(t.place[0], last[0]), last[0])
    elif count == 1 and last and not t.exact:
        t.inexact += last
    else:
        way_out = "; exact=False cuts them all the same" if count == 1 and last else ""
        t.fix(labels, range(ndim - count, ndim), f"takes their mean and variance{way_out}")
    t.give(outputs[0], labels)


def _cell(t: Tracer, weights: list[Tensor], inputs: Array, state: Array, cells: Array) -> None:
    """Follow one layer in one direction. Its gates lie one after the other along dimension 0."""
    t.couple(inputs, t.vector(weights[0], 1))
    t.couple(state, t.vector(weights[1], 1))
    for index, weight in enumerate(weights):
        if index > 1 and weight.ndim == 2:  # An LSTM's projection.
            t.couple(cells, t.vector(weight, 1))
            t.produced.append(t.couple(t.vector(weight, 0), state))
        else:
            t.couple(cells, t.vector(weight, 0).reshape(-1, len(cells)))
    t.produced.append(t.vector(weights[0], 0))


@rule("lstm gru rnn_tanh rnn_relu lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell")
def _recurrent(t: Tracer, func: Any, arguments: Arguments, outputs: list[Tensor]) -> None:
    """Cut all layers and directions alike, since one attribute holds their width."""
    x, first = next(iter(arguments.values())), arguments["hx"]
    states = [
        t.vector(each, -1, alone=True) for each in ([first] if isinstance(first, Tensor) else first)
    ]
    inputs = t.vector(x, -1, alone=True)
    if "params" not in arguments:
        weights = list(
            tensors_in([arguments.get(name) for name in ("w_ih", "w_hh", "b_ih", "b_hh")])
        )
        _cell(t, weights, inputs, t.couple(*states), states[0])
        results = states
    else:
        weights, directions = list(arguments["params"]), 1 + arguments["bidirectional"]
        each = len(weights) // (arguments["num_layers"] * directions)
        if each % 2 == 0:
            t.couple(*states)
        for index, start in enumerate(range(0, len(weights), each)):
            given = inputs if index < directions else np.tile(states[0], directions)
            _cell(t, weights[start : start + each], given, states[0], states[-1])
        results = [np.tile(states[0], directions), *states]
    for output, vector in zip(outputs, results, strict=True):
        t.give(output, [placed(vector, [output.ndim - 1], output.ndim)] if len(vector) > 1 else [])
