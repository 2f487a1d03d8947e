"""What each operator does to labels. An operator without a rule freezes all that it touches."""

import re
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from ..._base.tensors import tensors_in
from .labels import Labels, compact, dims_of
from .tracer import Tracer, placed

Arguments: TypeAlias = dict[str, Any]
Rule: TypeAlias = Callable[[Tracer, Any, Arguments, list[Tensor]], None]
RULES: dict[str, Rule] = {}


def rule(names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def name_of(func: Any) -> str:
    """Return the name of an operator or a function. One that works in place has the same."""
    return re.sub("(?<!_)_$", "", getattr(func, "overloadpacket", func).__name__)


def rule_for(func: Any) -> Rule:
    name = name_of(func)
    if name in RULES and not (name in ("max", "min") and torch.Tag.pointwise in func.tags):
        return RULES[name]
    if re.search(r"(pool|upsample_.*|_pad)\dd", name):
        return _spatial
    return _entrywise if torch.Tag.pointwise in func.tags else unknown


def _first(arguments: Arguments) -> Any:
    return next(iter(arguments.values()))


def unknown(t: Tracer, func: Any, arguments: Arguments, outputs: list[Tensor]) -> None:
    for tensor in tensors_in(arguments):
        t.fix(t.of(tensor), range(tensor.ndim), "is an operator that is not understood")
    for output in outputs:
        t.give(output, [])


@rule("tolist numpy __array__ __dlpack__")
def _exit(t: Tracer, func: Any, arguments: Arguments, outputs: list[Tensor]) -> None:
    for array in t.of(_first(arguments)):
        t.classes.freeze(array, t.reason("hands them to code outside torch"))


@rule("zeros ones full empty new_zeros new_ones new_full new_empty")
def _constant(t: Tracer, func: Any, arguments: Arguments, outputs: list[Tensor]) -> None:
    """Label a new constant, whose size may follow an attribute, as a first hidden state's does."""
    t.give(outputs[0], t.classes.fresh(outputs[0].shape))


@rule(
    "to _to_copy type_as clone contiguous detach alias lift_fresh zeros_like ones_like empty_like "
    "full_like rand_like randn_like bernoulli uniform normal fill zero dropout feature_dropout "
    "alpha_dropout"
)
def _same(t: Tracer, func: Any, arguments: Arguments, outputs: list[Tensor]) -> None:
    t.give(outputs[0], t.of(_first(arguments)))
    if _first(arguments) in t.weights:
        t.weights[outputs[0]] = True


@rule(
    "copy where masked_fill rsub square relu6 leaky_relu hardtanh hardswish hardsigmoid elu selu "
    "celu gelu silu mish softplus log_sigmoid threshold clamp clip true_divide floor_divide"
)
def _entrywise(t: Tracer, func: Any, arguments: Arguments, outputs: list[Tensor]) -> None:
    tensors, ndim = list(tensors_in(arguments)), outputs[0].ndim
    if any(tensor.ndim > ndim for tensor in tensors):
        return unknown(t, func, arguments, outputs)
    labels = t.align([(x, range(ndim - x.ndim, ndim)) for x in tensors], ndim)
    for output in outputs:
        t.give(output, labels)
    if all(tensor in t.weights or not tensor.ndim for tensor in tensors):
        t.weights[outputs[0]] = True
    is_square = t.place[1] == "mul" and len(tensors) == 2 and tensors[0] is tensors[1]
    exponent = arguments.get("exponent")
    if is_square or t.place[1] == "square" or (not isinstance(exponent, Tensor) and exponent == 2):
        t.squares[outputs[0]] = True


@rule(
    "view reshape _unsafe_view view_as reshape_as flatten unflatten squeeze unsqueeze t transpose "
    "permute movedim swapaxes mT numpy_T expand expand_as broadcast_to repeat tile "
    "repeat_interleave slice narrow select unbind chunk split split_with_sizes tensor_split "
    "unsafe_chunk unsafe_split flip roll unfold pixel_shuffle pixel_unshuffle index index_select "
    "embedding"
)
def _moves(t: Tracer, func: Any, arguments: Arguments, outputs: list[Tensor]) -> None:
    """Move the labels with the operator itself, which only makes entries change places."""
    source, *rest = arguments.values()
    name, labels = t.place[1], t.of(source)
    if "dtype" in arguments:
        return unknown(t, func, arguments, outputs)
    if name in ("index", "index_select", "embedding"):
        indexed = [i for i, x in enumerate(rest[0]) if x is not None] if name == "index" else []
        if name == "index":  # A mask covers as many dimensions as it has.
            extra = sum(x.ndim - 1 for x in rest[0] if x is not None and x.dtype == torch.bool)
            indexed = list(range(min(indexed), max(indexed) + extra + 1))
        indexed = indexed or [arguments.get("dim", 0) % source.ndim]
        labels = t.fix(labels, indexed, "picks among them")
        t.produced += labels if name == "embedding" else []
    others = dict(list(arguments.items())[1:])
    moved: list[Labels] = [[] for _ in outputs]
    for array in labels:
        stand_in = torch.tensor(array, device=source.device).expand(source.shape)
        if name in ("view", "_unsafe_view", "view_as"):
            parts = [stand_in.reshape(outputs[0].shape)]
        else:
            parts = list(tensors_in(func(stand_in, **others)))
        owners = [own for own, part in zip(moved, parts, strict=True) if part.numel()]
        found = [compact(part.cpu().numpy()) for part in parts if part.numel()]
        if any(each.size == 1 for each in found):
            t.fix([array], range(array.ndim), "picks one of them")
            continue
        # Equal parts must stay equal.
        is_cut = len(found) > 1 and arguments.get("dim", 0) % source.ndim in dims_of(array)
        if is_cut and len({each.shape for each in found}) == 1:
            t.couple(*found)
        for own, each in zip(owners, found, strict=True):
            own.append(each)
    for output, own in zip(outputs, moved, strict=True):
        t.give(output, _apart(t, own))
        if source in t.weights and name != "embedding":
            t.weights[output] = True


def _apart(t: Tracer, labels: Labels) -> Labels:
    """Let only one of two labelled dimensions shrink where they have been merged."""

    def priority(array: Any) -> tuple[bool, bool]:
        return t.classes.is_frozen(array), bool(t.classes.find(array).min() >= t.limit)

    kept: Labels = []
    for array in sorted(labels, key=priority):
        taken = set().union(*map(dims_of, kept))
        kept += t.fix([array], taken, "merges them with another dimension")
    return kept


@rule("index_add index_copy index_reduce")
def _put_rows(t: Tracer, func: Any, arguments: Arguments, outputs: list[Tensor]) -> None:
    """Follow experts that put their tokens back.

    The indexed dimension is fixed, and the others meet.
    """
    target, source, ndim = _first(arguments), arguments["source"], outputs[0].ndim
    if source.ndim != ndim or not ndim:
        return unknown(t, func, arguments, outputs)
    dim = arguments["dim"] % ndim
    places = [ndim if each == dim else each for each in range(ndim)]
    labels = t.align([(target, range(ndim)), (source, places)], ndim + 1)
    labels = t.fix(labels, {dim, ndim}, "picks among them")
    t.give(outputs[0], [array.reshape(array.shape[:ndim]) for array in labels])


@rule("scatter scatter_add scatter_reduce")
def _scatter(t: Tracer, func: Any, arguments: Arguments, outputs: list[Tensor]) -> None:
    """Follow the messages of a graph network, which are sent along one dimension."""
    target, index, source = _first(arguments), arguments["index"], arguments.get("src")
    ndim = target.ndim
    if not isinstance(source, Tensor) or not ndim or source.shape != index.shape:
        return unknown(t, func, arguments, outputs)
    dim = arguments["dim"] % ndim
    if any(source.shape[each] != target.shape[each] for each in range(ndim) if each != dim):
        return unknown(t, func, arguments, outputs)
    places = [ndim if each == dim else each for each in range(ndim)]
    labels = t.align([(target, range(ndim)), (source, places), (index, places)], ndim + 1)
    # Where the index is not merely expanded, each channel has receivers of its own.
    varying = {each for each in range(ndim) if index.stride(each) and index.shape[each] > 1}
    labels = t.fix(labels, {dim, ndim} | varying, "picks among them")
    t.give(outputs[0], [array.reshape(array.shape[:ndim]) for array in labels])


@rule("cat concat concatenate stack")
def _join(t: Tracer, func: Any, arguments: Arguments, outputs: list[Tensor]) -> None:
    parts, ndim = [x for x in _first(arguments) if x.numel()], outputs[0].ndim
    dim = arguments.get("dim", 0) % ndim
    if t.place[1] == "stack":
        places = [each for each in range(ndim) if each != dim]
        return t.give(outputs[0], t.align([(x, places) for x in parts], ndim))
    crossing = [[a for a in t.of(x) if dim in dims_of(a)] for x in parts]
    if any(len(dims_of(array)) > 1 for own in crossing for array in own):
        crossing = [[] for _ in parts]  # As the halves of each head.
    # Each part's joined dimension gets a place of its own, and the others meet.
    places_of = [[ndim + i if d == dim else d for d in range(ndim)] for i in range(len(parts))]
    joined = np.concatenate([t.vector(x, dim) for x in parts]) if any(crossing) else None
    labels = t.align(list(zip(parts, places_of, strict=True)), ndim + len(parts))
    beyond = set(range(ndim, ndim + len(parts)))
    if joined is not None:
        labels = [array for array in labels if not dims_of(array) & beyond]
    labels = [array.reshape(array.shape[:ndim]) for array in t.fix(labels, beyond)]
    t.give(outputs[0], labels + ([] if joined is None else [placed(joined, [dim], ndim)]))


@rule(
    "mean sum amax amin max min argmax argmin var std var_mean norm linalg_vector_norm linalg_norm "
    "logsumexp any all softmax _softmax log_softmax _log_softmax cumsum topk sort"
)
def _across(t: Tracer, func: Any, arguments: Arguments, outputs: list[Tensor]) -> None:
    x, given = (
        _first(arguments),
        arguments.get("dim", -1 if t.place[1] in ("topk", "sort") else None),
    )
    dims = {
        d % max(x.ndim, 1) for d in ([given] if isinstance(given, int) else given or range(x.ndim))
    }
    labels = t.of(x)
    if t.place[1] == "mean" and x in t.squares and len(dims) == 1:
        across = [array for array in labels if dims_of(array) == dims]
        if across and t.scaled.setdefault(t.place[0], across[0].ravel()).size == across[0].size:
            t.couple(t.scaled[t.place[0]], across[0].ravel())
            labels = [array for array in labels if array is not across[0]]
    labels = t.fix(labels, dims)
    for output in outputs:
        is_kept = output.ndim == x.ndim
        t.give(output, [array if is_kept else array.squeeze(tuple(dims)) for array in labels])


@rule("pad constant_pad_nd")
def _spatial(t: Tracer, func: Any, arguments: Arguments, outputs: list[Tensor]) -> None:
    """Follow pooling, resampling and padding, which act on the last dimensions."""
    x = _first(arguments)
    if "pad" in arguments:
        dims = {x.ndim - 1 - i // 2 for i, size in enumerate(arguments["pad"]) if size}
    else:
        dims = set(range(x.ndim - int(re.findall(r"(\d)d", t.place[1])[0]), x.ndim))
    labels = t.fix(t.of(x), dims)
    for output in outputs:
        t.give(output, labels)


@rule("_pack_padded_sequence _pad_packed_sequence")
def _packing(t: Tracer, func: Any, arguments: Arguments, outputs: list[Tensor]) -> None:
    t.give_vector(outputs[0], t.vector(_first(arguments), -1, alone=True), -1)
