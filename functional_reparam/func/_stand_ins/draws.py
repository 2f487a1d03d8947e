"""Random operators that draw the same numbers under any transform, and for a member alone.

Torch draws in the order of a tensor's memory, which `vmap` can change, and on CUDA its dropout has
a kernel that `vmap` does not use. So these draw in the order that the running style asks for, by
the route of a plain call.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..._base import torch_private as private
from ..._base.tensors import tensors_in
from ..._base.writes import is_in_place
from .contract import StandIn, in_order, order_of
from .style import Order, current_style, index_order, is_transformed

# No gradient passes through these.
_SOURCES = """rand randn randint randperm rand_like randn_like randint_like bernoulli multinomial
    normal poisson binomial"""
_METHODS = """bernoulli multinomial bernoulli_ normal_ uniform_ exponential_ random_ cauchy_
    log_normal_ geometric_"""
_CHANNEL_DROPOUTS = functional.dropout1d, functional.dropout2d, functional.dropout3d
# These draw too, and their operators are right as they are.
_OTHERS = """alpha_dropout alpha_dropout_ feature_alpha_dropout feature_alpha_dropout_ rrelu rrelu_
    feature_dropout feature_dropout_ native_dropout gumbel_softmax _standard_gamma _sample_dirichlet
    fractional_max_pool2d fractional_max_pool3d fractional_max_pool2d_with_indices
    fractional_max_pool3d_with_indices scaled_dot_product_attention lstm gru rnn_tanh rnn_relu"""


def must_order_draws() -> bool:
    """Return whether draws must go in the style's order.

    Inside torch's checkpoint they must not, since its recomputation runs without stand-ins.
    """
    style = current_style()
    if style.draw_order is None:
        return False
    return style.in_own_checkpoint or is_transformed() or private.saving_hook() is None


def memory_order(tensor: Tensor) -> Order:
    """Return the order in which torch draws for a tensor."""
    return index_order(tensor) if 0 in tensor.stride() else order_of(tensor)


def _draw_order(tensor: Tensor) -> Order:
    return (current_style().draw_order or memory_order)(tensor)


def _in_draw_order(tensor: Tensor) -> Tensor:
    return in_order(tensor, _draw_order(tensor))


def device_of_draw(args: Any, kwargs: dict[str, Any]) -> torch.device:
    """Return the device from whose generator a random function draws."""
    if kwargs.get("device") is not None:
        return torch.device(kwargs["device"])
    tensor = next(tensors_in((args, kwargs)), None)
    return torch.get_default_device() if tensor is None else tensor.device


def _for_each_member(device: torch.device, draw: Callable[[int], Tensor]) -> Tensor:
    generators = current_style().generators
    assert generators is not None and generators.level is not None
    stack = private.hidden(torch.stack)(generators.draw_for_each(device, draw))
    return private.as_batched(stack, generators.level)


def _members_take_turns() -> bool:
    generators = current_style().generators
    return generators is not None and generators.are_together()


def _noise(drop: Callable[[Tensor], Tensor], like: Tensor) -> Tensor | None:
    """Return what a dropout makes of ones, or None if the running `vmap`s must decide that."""
    shape, dtype, device, order = like.shape, like.dtype, like.device, _draw_order(like)

    def draw(member: int) -> Tensor:
        return drop(in_order(torch.ones(shape, dtype=dtype, device=device), order))

    if _members_take_turns():
        return _for_each_member(device, draw)
    return private.hidden(draw)(0) if set(private.vmap_randomness().values()) <= {"same"} else None


def _noise_on_cpu(p: float, like: Tensor) -> Tensor | None:
    """Do what `_noise` does for a plain dropout, straight from the members' generators."""
    generators = current_style().generators
    if not (generators and like.is_cpu and _members_take_turns() and generators.are_on_cpu()):
        return None

    @private.hidden
    def draw(shape: torch.Size, dtype: torch.dtype) -> Tensor:
        stack = torch.empty(len(generators.members), *shape, dtype=dtype, device="cpu")
        for row, member in zip(stack.unbind(), generators.members, strict=True):
            row.bernoulli_(1 - p, generator=member.generator)
        return stack.div_(1 - p)

    return private.as_batched(draw(like.shape, like.dtype), generators.level or 0)


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    if not (training and 0 < p < 1 and input.numel() and must_order_draws()):
        return functional.dropout(input, p, training, inplace)
    noise = _noise_on_cpu(p, input)
    noise = _noise(functools.partial(functional.dropout, p=p), input) if noise is None else noise
    if noise is None:
        blank = torch.empty((), dtype=input.dtype, device=input.device).expand(input.shape)
        noise = torch.bernoulli(blank, 1 - p) / (1 - p)
    return input.mul_(noise) if inplace else input * noise


def _channel_dropout(
    func: Any, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    noise = _noise(functools.partial(func, p=p), input) if training else None
    if noise is None:
        return func(input, p, training, inplace)  # type: ignore[no-any-return]
    return input.mul_(noise) if inplace else input * noise


def _source(func: Any, /, *args: Any, **kwargs: Any) -> Tensor:
    """Draw in the style's order, and give the result its usual strides."""
    if "out" in kwargs:
        return func(*args, **kwargs)  # type: ignore[no-any-return]
    first = next(tensors_in((args, kwargs)), None)
    given = args, kwargs
    if first is not None:
        given = private.pytree.tree_map_only(Tensor, _in_draw_order, given)
    is_usual = kwargs.get("generator") is None and not kwargs.get("requires_grad")
    if is_usual and _members_take_turns():
        drawn = _source_by_member(func, *given)
    else:
        drawn = func(*given[0], **given[1])
    if is_in_place(func):
        target: Tensor = args[0]
        return drawn if drawn is target else target.copy_(drawn)
    if first is not None and func.__name__.endswith("_like") and "memory_format" not in kwargs:
        return in_order(drawn, memory_order(first))
    return drawn


def _source_by_member(func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
    generators = current_style().generators
    assert generators is not None
    tensors = list(tensors_in((args, kwargs)))
    if any(private.batch_levels(each) not in ([], [generators.level]) for each in tensors):
        raise RuntimeError("An argument of this draw is batched by another vmap.")

    def draw(member: int) -> Tensor:
        def own(tensor: Tensor) -> Tensor:
            values = private.values_by_member(tensor)
            values = values[member] if private.batch_levels(tensor) else values
            return values.clone(memory_format=torch.contiguous_format)

        given = private.pytree.tree_map_only(Tensor, own, (args, kwargs)) if tensors else None
        return func(*given[0], **given[1]) if given else func(*args, **kwargs)  # type: ignore[no-any-return]

    return _for_each_member(device_of_draw(args, kwargs), draw).clone()  # For the running `grad`.


def _stand_in(plain: Callable[..., Tensor]) -> StandIn:
    return StandIn(plain, lambda *args, **kwargs: must_order_draws(), is_checked=False)


_SOURCE_FUNCTIONS = [getattr(torch, name) for name in _SOURCES.split()]
_SOURCE_FUNCTIONS += [getattr(Tensor, name) for name in _METHODS.split()]
REPLACEMENTS: dict[Any, StandIn] = {
    functional.dropout: _stand_in(dropout),
    torch.dropout: _stand_in(lambda input, p, train: dropout(input, p, train)),
    torch.dropout_: _stand_in(lambda input, p, train: dropout(input, p, train, inplace=True)),
    **{f: _stand_in(functools.partial(_channel_dropout, f)) for f in _CHANNEL_DROPOUTS},
    **{f: _stand_in(functools.partial(_source, f)) for f in _SOURCE_FUNCTIONS},
}
_RANDOM = {*REPLACEMENTS, nn.init.uniform_, nn.init.normal_, nn.init.kaiming_uniform_}
_RANDOM |= {getattr(s, name, None) for name in _OTHERS.split() for s in (torch, functional)}


def may_draw(func: Any) -> bool:
    """Return whether a function that a mode is shown may draw random numbers."""
    return func in _RANDOM or private.is_foreign_operator(func)
