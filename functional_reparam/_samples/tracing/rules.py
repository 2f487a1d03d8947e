"""For each of torch's operators, the labels of its results from those of its arguments.

Views need no rule, since labels belong to memory. A rule returns one label for all results, which
broadcasts to each, or a list with one for each of the first.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ..._base.tensors import tensors_in
from ..._base.torch_private import argument_names
from .labels import HINT, LEFT, MIXED, OWN, POOLED, SHARED, UNKNOWN, clash, compact, reduce
from .step import Step


def _entrywise(step: Step) -> Tensor:
    labels = [compact(step.label(tensor)) for tensor in step.tensors]
    label = step.merge(*labels)
    # A mask that multiplies says whose each entry is. One that is added may be that of the keys.
    if step.by_token and step.name != "mul":
        for each in labels:
            label = label.masked_fill((each == UNKNOWN) & (label < LEFT), UNKNOWN)
    return label


def _like_first(step: Step) -> list[Tensor]:
    return [step.label(step.tensors[0])]


def _copy(step: Step) -> Tensor:
    return step.label(step.tensors[1])


def _move(step: Step) -> Tensor:
    """Move the labels as the entries move. What is filled in has none."""
    changed: dict[str, Any] = {"value": SHARED} if "value" in step.given else {}
    for name in step.given.keys() & {"self", "src", "tensors"}:
        value = step.given[name]
        changed[name] = step.label(value) if name != "tensors" else list(map(step.label, value))
    return step.rerun(**changed)


def _pick(step: Step) -> Tensor:
    """Keep the label of what is picked. From a shared table, take the label of the index."""
    source, *indices = step.tensors
    label = step.label(source)
    picked = step.rerun(self=label)
    if step.name == "gather":
        dims, by_index = [step.given["dim"]], step.label(indices[0])
    elif step.name == "index_select":
        dims = [step.given["dim"]]
        after = (-1 - dims[0]) % max(source.ndim, 1)
        by_index = step.label(indices[0]).reshape(-1, *[1] * after)
    elif step.name == "index" and all(each.dtype != torch.bool for each in indices):
        dims = [dim for dim, each in enumerate(step.given["indices"]) if each is not None]
        by_index = replace(step).merge(*map(step.label, indices))
        is_adjacent = dims[-1] - dims[0] < len(dims)
        after = source.ndim - (dims[-1] + 1 if is_adjacent else len(dims))
        by_index = by_index.reshape(*by_index.shape, *[1] * after)
    else:
        dims, by_index = list(range(source.ndim)), picked
    if not step.by_token:
        step.merge(picked, by_index)
        deciding = [[dim] for dim in dims] if len(dims) == len(indices) else [dims] * len(indices)
        pairs = zip(indices, deciding, strict=True)
        step.indices = tuple(index for index, along in pairs if not is_even(label, along))
    return torch.where(picked >= LEFT, picked, torch.maximum(picked, by_index))


def _put(step: Step) -> Tensor:
    """Move the labels with what is written, unless a mask has chosen its place."""
    given, old = step.given, step.label(step.given["self"]).contiguous()
    source = next((given[name] for name in ("src", "source", "values") if name in given), None)
    indices = [each for each in step.tensors[1:] if each is not source]
    new, empty = None if source is None else step.label(source), torch.zeros_like(old)
    if step.name.startswith("scatter"):
        by_index = step.label(given["index"])
        if new is not None:
            new = new[tuple(map(slice, by_index.shape))]
            by_index = torch.where(new >= LEFT, new, torch.maximum(new, by_index))
        moved = empty.scatter_reduce(given["dim"], given["index"], by_index, "amax")
        least = moved.scatter_reduce(given["dim"], given["index"], by_index, "amin")
    else:
        assert new is not None
        places = torch.arange(old.numel(), device=old.device).view(old.shape)
        if step.name == "masked_scatter":
            places = places.masked_select(given["mask"])
            new = new.flatten()[: len(places)]
        elif "indices" in given:
            places = torch.ops.aten.index(places, given["indices"])
        else:
            places = places.index_select(given["dim"], given["index"])
        new = new.reshape(new.shape[max(new.ndim - places.ndim, 0) :]).expand(places.shape)
        spread = 0, places.flatten(), new.flatten()
        moved = empty.flatten().scatter_reduce(*spread, "amax")
        moved, least = moved.view(old.shape), moved.scatter_reduce(*spread, "amin").view(old.shape)
    moved = moved.masked_fill(clash(moved, least), UNKNOWN)
    is_within = step.name.startswith("scatter") and is_even(moved, [given["dim"]])
    if (moved >= LEFT).any() and not is_within:
        step.indices = tuple(indices)
    if any(index.dtype == torch.bool for index in indices):  # A row asks for values, as of images.
        step.merge(old, moved)
        return torch.where(old >= OWN, old, torch.maximum(old, moved))
    if given.get("accumulate") or "reduce" in given or step.name.endswith("add"):
        return step.merge(old, moved)
    return torch.where((moved >= HINT) | (moved == UNKNOWN), moved, torch.maximum(old, moved))


def is_even(label: Tensor, dims: list[int]) -> bool:
    """Return whether no two samples lie along these dimensions."""
    return not (reduce(label, dims, MIXED) == MIXED).any()


def _dims(step: Step, default: Any = None) -> list[int]:
    dims = step.given.get("dim", default)
    return [dims] if isinstance(dims, int) else list(dims or range(step.tensors[0].ndim))


def _reduction(step: Step) -> Tensor:
    dims = _dims(step)
    label = reduce(step.label(step.tensors[0]), dims)
    return label if step.results[0].ndim == label.ndim else label.squeeze(dims)


def _along(step: Step) -> Tensor:
    """Follow an operator whose results each read a whole line, and have no place in it."""
    return reduce(step.label(step.tensors[0]), _dims(step, -1), UNKNOWN)


def _in_place_along(step: Step) -> Tensor:
    """Follow an operator whose results each read a whole line, and keep their place in it."""
    label = step.label(step.tensors[0])
    return torch.maximum(compact(label), reduce(label, _dims(step, -1)))


def _layer_norm(step: Step) -> list[Tensor]:
    label = step.label(step.tensors[0])
    dims = range(-len(step.given["normalized_shape"]), 0)
    return [torch.maximum(compact(label), reduce(label, dims))]


def _product(step: Step) -> Tensor:
    tensors = step.tensors[:2] if "grouped" in step.name else step.tensors
    *added, left, right = map(step.label, tensors)
    return _multiplied(step, left, right, added)


def _linear(step: Step) -> Tensor:
    """Follow `linear`, which MPS keeps whole."""
    x, weight, *bias = map(step.label, step.tensors)
    if x.ndim == 1:
        return _multiplied(step, x[None], weight.t(), bias)[0]
    return _multiplied(step, x, weight.t(), bias)


def _encoded_product(step: Step) -> Tensor:
    """Follow a product with a weight that is packed, scaled or sparse in a layout of its own."""
    x, weight = map(step.label, step.tensors[:2])
    return _unknown(step) if weight.any() else reduce(x, [-1], UNKNOWN)


def _multiplied(step: Step, left: Tensor, right: Tensor, added: list[Tensor]) -> Tensor:
    if right.ndim == 1:
        label = step.merge(reduce(left, [-1]).squeeze(-1), reduce(right, [0]).squeeze(0))
    elif right.ndim > left.ndim:  # Tokens, sorted by the expert that takes them.
        label = reduce(left, [-1])
    else:
        # Attention pools tokens. A weight that reads several at once leaves their place open.
        left = reduce(left, [-1], POOLED if right.any() else UNKNOWN)
        label = step.merge(left, reduce(right, [-2]), is_product=True)
        label = label.masked_fill(left == UNKNOWN, UNKNOWN) if step.by_token else label
    return step.merge(label, *map(compact, added))


def _attention(step: Step) -> list[Tensor]:
    return [_attended(step, *map(step.label, step.tensors[:3]))]


def _attention_with_heads_last(step: Step) -> list[Tensor]:
    """Follow CUDA's own kernels, which take (batch, tokens, heads, width)."""
    if any(isinstance(step.given.get(name), Tensor) for name in ("cum_seq_q", "cu_seqlens_q")):
        return [_unknown(step)]  # The sequences lie in one row.
    labels = [step.label(tensor).transpose(1, 2) for tensor in step.tensors[:3]]
    return [_attended(step, *labels).transpose(1, 2)]


def _attended(step: Step, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    several = POOLED if step.by_token else MIXED
    read = [reduce(each, [-3, -2, -1], several) for each in (key, value)]
    label = reduce(query, [-1])
    if step.by_token:
        return torch.where(label >= LEFT, label, torch.maximum(label, read[0].clamp(max=POOLED)))
    if key.shape[:-2] == query.shape[:-2]:  # The heads may hold the batch.
        read = [reduce(each, [-2, -1], several) for each in (key, value)]
    masks = [reduce(step.label(mask), [-1], MIXED) for mask in step.tensors[3:4]]
    return step.merge(label, *read, *masks)


def _embedding(step: Step) -> Tensor:
    table, indices = map(step.label, step.tensors[:2])
    rows = reduce(table, [1])[step.tensors[1]]
    step.indices = (step.tensors[1],) if table.any() else ()
    return torch.where(rows >= LEFT, rows, torch.maximum(rows, indices[..., None]))


def _bags(step: Step) -> list[Tensor]:
    table, indices, offsets = step.tensors[:3]
    if step.label(table).any():
        return [_unknown(step)]
    places = torch.arange(len(indices), device=indices.device)
    spread = 0, torch.bucketize(places, offsets.long(), right=True) - 1, step.label(indices)
    top = step.label(offsets).scatter_reduce(*spread, "amax", include_self=False)
    top = top.masked_fill(clash(top, top.scatter_reduce(*spread, "amin")), POOLED)
    return [torch.where(top > SHARED, top, step.label(offsets))[: len(step.results[0]), None]]


def _bilinear(step: Step) -> Tensor:
    one, _, other = step.tensors
    if (one.ndim, other.ndim, step.given["sumdim"]) != (2, 2, [2, 3]):
        return _unknown(step)
    return step.merge(reduce(step.label(one), [1]), reduce(step.label(other), [1]))


def _distances(step: Step) -> Tensor:
    one, other = (reduce(step.label(tensor), [-1]) for tensor in step.tensors)
    return step.merge(one, other.mT, is_product=True)


def _spatial(step: Step) -> Tensor:
    """Follow pooling, upsampling and padding, which mix the last one to three dimensions."""
    count = next(n for n in (1, 2, 3) if f"{n}d" in step.name)
    return reduce(step.label(step.tensors[0]), range(-count, 0), UNKNOWN)


def _convolution(step: Step) -> Tensor:
    x, kernel = step.tensors[:2]
    is_pointwise = max(kernel.shape[2:]) == 1 and x.shape[2:] == step.results[0].shape[2:]
    label, by_kernel = step.label(x), step.label(kernel)
    if by_kernel.any():
        return _unknown(step)
    return reduce(label, [1] if is_pointwise else range(1, x.ndim), UNKNOWN)


def _recurrent(step: Step) -> list[Tensor]:
    """Keep each step's token. Samples must not lie along the time."""
    x = step.label(step.tensors[0])
    time = 1 if step.name != "mkldnn_rnn_layer" and step.given["batch_first"] else 0
    if x.ndim < 3:
        return [_unknown(step)]
    last = reduce(x, [time, 2], POOLED if step.by_token else MIXED)
    if step.by_token:
        return [reduce(x, [2]), last.squeeze(time), last.squeeze(time)]
    # A first state is (layers, batch, width), or (batch, width).
    starts = tensors_in([step.given.get(name) for name in ("hx", "cx", "hx_", "cx_")])
    by_start = [reduce(step.label(s), {*range(s.ndim)} - {s.ndim - 2}, MIXED) for s in starts]
    state = step.merge(last.squeeze(time), *[label.reshape(-1, 1) for label in by_start])
    return [state.unsqueeze(time), state, state]


def _cell(step: Step) -> Tensor:
    """Follow the fused step of a GRU or an LSTM, from its two sets of gates and its state."""
    return step.merge(*[reduce(step.label(tensor), [-1], UNKNOWN) for tensor in step.tensors[:3]])


def _by_first_dimension(count: int) -> Callable[[Step], list[Tensor]]:
    """Return the rule of operators whose results and first `count` tensors have the batch first."""

    def rule(step: Step) -> list[Tensor]:
        labels = [step.label(tensor) for tensor in step.tensors[:count]]
        label = step.merge(*[reduce(x, range(1, x.ndim), UNKNOWN).flatten() for x in labels])
        return [label.reshape(-1, *[1] * (result.ndim - 1)) for result in step.results]

    return rule


def _nonzero(step: Step) -> Tensor:
    """Label places in a tensor as belonging to no sample, even if only one sample has any."""
    return _unknown(step).clamp(max=MIXED if step.by_token else UNKNOWN)


def _unknown(step: Step) -> Tensor:
    labels = [step.label(tensor) for tensor in step.tensors]
    whole = torch.cat([reduce(each, range(each.ndim), UNKNOWN).flatten().cpu() for each in labels])
    return reduce(whole, [0], UNKNOWN)[0]


_RULES: dict[Callable[[Step], Any], str] = {
    _entrywise: """to_copy clone lazy_clone where masked_fill zeros_like ones_like empty_like
        full_like rand_like randn_like bernoulli native_dropout tril triu floor_divide complex polar
        hardswish log_sigmoid_forward prelu_kernel rrelu_with_noise mse_loss normal uniform
        exponential zero fill and or xor iand ior ixor rsub fused_dropout masked_scale""",
    _like_first: """native_batch_norm native_batch_norm_legit native_batch_norm_legit_no_training
        cudnn_batch_norm miopen_batch_norm batch_norm_elemt batch_norm_with_update
        batch_norm_no_update native_group_norm isin bucketize""",
    _copy: "copy",
    _move: """cat stack repeat flip roll constant_pad_nd slice_scatter select_scatter pixel_shuffle
        pixel_unshuffle channel_shuffle diag_embed""",
    _pick: "index unsafe_index index_select gather masked_select take",
    _put: """index_put index_put_impl index_add index_copy masked_scatter scatter scatter_add
        scatter_reduce""",
    _reduction: """sum nansum mean prod amax amin max min argmax argmin any all var std var_mean
        std_mean logsumexp linalg_vector_norm norm median count_nonzero""",
    _along: "sort topk glu fft_r2c fft_c2c fft_c2r",
    _in_place_along: "softmax safe_softmax log_softmax cumsum cumprod logcumsumexp cummax cummin",
    _layer_norm: "native_layer_norm fused_rms_norm",
    _product: """mm bmm mv addmm baddbmm addmv addmm_activation int_mm grouped_mm
        grouped_mm_fallback""",
    _linear: "linear",
    _encoded_product: """weight_int4pack_mm weight_int4pack_mm_for_cpu weight_int8pack_mm scaled_mm
        weight_int4pack_mm_with_scales_and_zeros scaled_mm_v2 scaled_grouped_mm scaled_grouped_mm_v2
        mixed_dtypes_linear sparse_semi_structured_linear""",
    _attention_with_heads_last: "flash_attention_forward efficient_attention_forward",
    _nonzero: "nonzero",
    _embedding: "embedding",
    _bags: "embedding_bag embedding_bag_forward_only",
    _bilinear: "trilinear",
    _distances: "cdist_forward euclidean_dist",
    _convolution: """convolution cudnn_convolution cudnn_convolution_transpose
        cudnn_convolution_relu miopen_convolution miopen_convolution_transpose
        miopen_convolution_relu miopen_depthwise_convolution mps_convolution
        mps_convolution_transpose conv_depthwise2d conv_depthwise3d""",
    _recurrent: "mkldnn_rnn_layer cudnn_rnn miopen_rnn lstm_mps",
    _cell: "thnn_fused_gru_cell thnn_fused_lstm_cell",
    _by_first_dimension(1): """multinomial affine_grid_generator cudnn_affine_grid_generator
        transformer_encoder_layer_fwd""",
    _by_first_dimension(2): "grid_sampler_2d grid_sampler_3d cudnn_grid_sampler",
    _by_first_dimension(3): "native_multi_head_attention",
}
_BY_NAME = {name: rule for rule, names in _RULES.items() for name in names.split()}
_SPATIAL = ("pool1d", "pool2d", "pool3d", "upsample_", "reflection_pad", "replication_pad")


def _patches(step: Step) -> Tensor:
    """Follow `unfold` and `fold`, which keep the batch if there is one."""
    label, result = step.label(step.tensors[0]), step.results[0]
    if max(label.ndim, result.ndim) < 4:
        return _unknown(step)
    return reduce(label, range(1, label.ndim), UNKNOWN).reshape(-1, *[1] * (result.ndim - 1))


@cache
def rule_of(func: Any) -> Callable[[Step], Any]:
    """Return the rule for an operator."""
    name = func.overloadpacket.__name__.strip("_")
    if torch.Tag.pointwise in func.tags or (name in ("max", "min") and "other" in names_of(func)):
        return _entrywise
    if name.startswith("scaled_dot_product"):
        return _attention
    if name in ("im2col", "col2im"):
        return _patches
    if any(part in name for part in _SPATIAL):
        return _spatial
    twin = getattr(getattr(torch.ops.aten, name, None), func.__name__.partition(".")[2], None)
    is_entrywise = twin is not None and torch.Tag.pointwise in twin.tags  # Of an in-place one.
    return _BY_NAME.get(name, _entrywise if is_entrywise else _unknown)


names_of = cache(argument_names)


def labels_of_results(step: Step) -> list[Tensor]:
    """Return a label for each of the first results of an operator."""
    found = rule_of(step.func)(step)
    return found if isinstance(found, list) else [found] * len(step.results)


def has_rule(func: Any) -> bool:
    return rule_of(func) is not _unknown


def is_entrywise(func: Any) -> bool:
    return rule_of(func) is _entrywise


def is_contraction(func: Any) -> bool:
    return rule_of(func) in (_product, _linear, _attention, _attention_with_heads_last, _recurrent)
