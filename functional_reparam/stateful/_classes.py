"""Subclasses of the user's classes, in which a weight is a property and a forward is a call.

They keep their base's name and signatures, which trainers and transformers inspect.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import astuple, dataclass
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from .._base.protocol import Memo
from .._base.torch_private import (
    RNN_NAMES,
    RNN_REFRESH,
    RNN_WEIGHT_REFS,
    RNN_WEIGHTS,
    asked_by_bookkeeper,
    break_graph,
    is_eager_autograd,
)
from .._call.kernels import with_composable_kernels
from .._modules.layers import is_stock
from .._modules.operations import operation_of
from .._modules.unsupported import PART
from .._weights.acting import run_layer
from .._weights.derive import Value
from .._weights.unbuilt import Unbuilt
from ._frames import Calls, Frame, Part, close_frame, in_call, lost_write, open_frame
from ._reads import read
from ._records import as_record, from_record
from ._sites import Site
from ._storage import METHODS
from ._trainers import saving_originals, watch_gradients

# Where a module's own `forward` attribute moves, as it would hide the class's.
OWN_FORWARD = "_reparam_forward"
_NEEDS_A_CALL = (
    "A part of an fr.as_module result with random, stateful or written weights cannot be one "
    "graph. Compile the whole module, or allow graph breaks."
)


@dataclass(frozen=True)
class Recipe:
    """What a subclass adds to its base. Pickles hold these values in this order.

    Attributes:
        attributes: The names that become properties.
        is_root: Whether it gains the root's methods.
        varies: Whether each of its methods is a call.
        borrows: Whether it reads a weight whose originals are stored outside it.
        acts: Whether its forward runs links on its input.
        has_own_forward: Whether the instance had a `forward` attribute.
    """

    attributes: tuple[str, ...]
    is_root: bool
    varies: bool
    borrows: bool
    acts: bool
    has_own_forward: bool


def convert(module: nn.Module, part: Part, varies: bool, borrows: bool) -> None:
    """Give a module of the copied tree its subclass."""
    state = vars(module)
    has_own_forward = "forward" in state
    if has_own_forward:
        state[OWN_FORWARD] = state.pop("forward")
    if part.sites and isinstance(module, nn.RNNBase):
        state[RNN_WEIGHTS] = state[RNN_WEIGHT_REFS] = []
    state[PART] = part
    acts = any(site.weight.acting for site in part.sites.values())
    recipe = Recipe(tuple(part.sites), part.is_root, varies, borrows, acts, has_own_forward)
    module.__class__ = _subclass(type(module), recipe)  # type: ignore[arg-type]


@functools.cache
def _subclass(base: Any, recipe: Recipe) -> Any:
    attributes = recipe.attributes
    body: dict[str, Any] = {name: _property(base, name) for name in attributes}
    body |= {"__module__": base.__module__, "__qualname__": base.__qualname__}
    body |= {"__doc__": base.__doc__, PART: None} | _pickling(base, recipe)
    if recipe.varies:
        body |= {name: _as_call(method, name, method) for name, method in _methods(base).items()}
    if recipe.has_own_forward or base.forward is not nn.Module.forward:
        forward = _acting(base) if recipe.acts else base.forward
        forward = _own_forward if recipe.has_own_forward else forward
        body["forward"] = _as_call(forward, "forward", base.forward)
    if attributes:
        body |= {name: _guarded(base, name) for name in ("register_parameter", "register_buffer")}
    if attributes and issubclass(base, nn.RNNBase):
        body |= _UNCACHED_RNN
    if hasattr(base, "__deepcopy__"):
        body["__deepcopy__"] = _checked_deepcopy(base)
    if recipe.borrows:
        body["parameters"] = _with_borrowed(base)
    if recipe.is_root:
        body |= METHODS | {"_watch_gradients": watch_gradients}
    if recipe.is_root and hasattr(base, "save_pretrained"):
        body["save_pretrained"] = saving_originals(base.save_pretrained)
    return type(base)(base.__name__, (base,), body)


def _pickling(base: Any, recipe: Recipe) -> dict[str, Any]:
    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        state = dict(self.__getstate__())
        if PART in state:
            state[PART] = as_record(state[PART])
        return _blank, (base, *astuple(recipe)), state

    def restore(self: nn.Module, state: dict[str, Any]) -> None:
        part = {PART: from_record(state[PART])} if PART in state else {}
        base.__setstate__(self, state | part)
        if recipe.attributes and isinstance(self, nn.RNNBase):  # Its `__getstate__` deletes this.
            vars(self)[RNN_WEIGHT_REFS] = []

    return {"__reduce_ex__": reduce, "__setstate__": restore}


def _blank(base: type, *recipe: Any) -> Any:
    return object.__new__(_subclass(base, Recipe(*recipe)))


def _methods(base: type) -> dict[str, FunctionType]:
    """The public methods that a class adds to torch's own."""
    names = {name for cls in base.__mro__ if not is_stock(cls) for name in vars(cls)}
    found = {name: inspect.getattr_static(base, name) for name in names if name[0] != "_"}
    return {
        name: method
        for name, method in found.items()
        if isinstance(method, FunctionType) and not hasattr(nn.Module, name)
    }


def _as_call(function: Callable[..., Any], name: str, model: Callable[..., Any]) -> Any:
    """`function` inside a frame, with the signature of `model`."""

    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        part = getattr(self, PART)
        if part is None:  # Made by the class, as a slice of a Sequential is.
            return model(self, *args, **kwargs)
        calls = part.calls
        if torch.compiler.is_compiling():
            unique = [] if calls.traced is not None else _unique(self, calls)
            if not unique:
                return function(self, *args, **kwargs)
            if part.is_root and not any([s.is_sharded(m) for m, s in unique]):  # noqa: C419
                # A graph cannot remember a draw from inside a checkpoint, so all come first.
                try:
                    calls.traced = {}
                    for reader, site in unique:
                        _traced(calls.traced, site, reader)
                    return function(self, *args, **kwargs)
                finally:
                    calls.traced = None
            break_graph(_NEEDS_A_CALL)
        frame = Frame()
        try:
            open_frame(frame, part, self, name)
            if frame.starts_call and not is_eager_autograd():
                return with_composable_kernels(
                    self.modules(), lambda a, k: function(self, *a, **k), args, kwargs
                )
            return function(self, *args, **kwargs)
        finally:
            frame.is_open = False
            close_frame(frame, calls)

    # Dynamo limits the recompilations of each code object, so classes must not share one.
    method.__code__ = method.__code__.replace(co_name=name)
    return functools.update_wrapper(method, model, updated=())


def _unique(module: nn.Module, calls: Calls) -> list[tuple[nn.Module, Site]]:
    found = []
    for reader in module.modules():
        part = getattr(reader, PART, None)
        if part is not None and part.calls is calls:
            found += [(reader, site) for site in part.sites.values() if site.is_unique(reader)]
    return found


def _traced(values: Memo, site: Site, reader: nn.Module) -> Value:
    key = (site.weight.chain.name,)
    if key not in values:
        values[key] = site.advance(reader, site.tensors(reader), values)
    return values[key]  # type: ignore[no-any-return]


def _value(module: nn.Module, attribute: str) -> Value:
    part = getattr(module, PART)
    site: Site = part.sites[attribute]
    if not site.weight.chain.links:
        return site.tensors(module)[site.weight.chain.name]
    if torch.compiler.is_compiling():
        if not site.is_unique(module):
            return site.weight.derive(site.tensors(module), site.training(module))[0]
        if part.calls.traced is not None:
            return _traced(part.calls.traced, site, module)
    return read(part.calls, site, module)


def _property(base: Any, attribute: str) -> property:
    def get(self: nn.Module) -> Tensor:
        part = getattr(self, PART)
        if part is None:
            return base.__getattr__(self, attribute)  # type: ignore[no-any-return]
        site = part.sites[attribute]
        if not torch.compiler.is_dynamo_compiling() and asked_by_bookkeeper():
            stored: Tensor | None = site.stored(self, site.weight.chain.name)
            if stored is None:
                raise AttributeError(attribute)
            return stored
        try:
            value = _value(self, attribute)
            return value() if isinstance(value, Unbuilt) else value
        except AttributeError as error:
            # Python would fall back on __getattr__, and find the underived tensor.
            raise RuntimeError(f"Deriving {site.weight.chain.name!r} failed: {error}") from error

    def assign(self: nn.Module, value: object) -> None:
        if not _is_tied_again(self, attribute, value):
            raise RuntimeError(_cannot_set(self, attribute))

    return property(get, assign)


def _is_tied_again(module: nn.Module, attribute: str, value: object) -> bool:
    site = getattr(module, PART).sites[attribute]
    return value is not None and value is site.stored(module, site.weight.chain.name)


def _cannot_set(module: nn.Module, attribute: str) -> str:
    name = getattr(module, PART).sites[attribute].weight.chain.name
    return (
        f"{attribute!r} of this {type(module).__name__} is derived from or tied to {name!r}, and "
        "cannot be set. Pass the result of fr.assign to load_state_dict, or change the module "
        "before fr.init."
    )


def _guarded(base: Any, name: str) -> Callable[..., None]:
    """A `register_*` that keeps ties, which transformers' `tie_weights` sets anew."""
    inherited = getattr(base, name)

    @functools.wraps(inherited)
    def register(self: nn.Module, *args: Any, **kwargs: Any) -> None:
        part = getattr(self, PART)
        attribute, value = [*args, *kwargs.values()][:2]
        site = None if part is None else part.sites.get(attribute)
        if site is not None:
            weight = site.weight
            if _is_tied_again(self, attribute, value):
                return
            if site.stores.get(weight.chain.name) != (None, attribute):
                raise RuntimeError(_cannot_set(self, attribute))
            if weight.is_buffer and weight.chain.links and in_call(part.calls):
                raise RuntimeError(lost_write(weight.chain.name))
        inherited(self, *args, **kwargs)

    return register


def _with_borrowed(base: Any) -> Callable[..., Iterator[nn.Parameter]]:
    """Lets freezing a tied head freeze the tie. FSDP asks without `recurse`, for what is held."""

    @functools.wraps(base.parameters)
    def parameters(self: nn.Module, recurse: bool = True) -> Iterator[nn.Parameter]:
        found = {id(tensor): tensor for tensor in base.parameters(self, recurse)}
        for reader in self.modules() if recurse else ():
            part = getattr(reader, PART, None)
            for site in part.sites.values() if part is not None else ():
                found |= {id(t): t for t in site.originals(reader) if isinstance(t, nn.Parameter)}
        return iter(found.values())

    return parameters


def _checked_deepcopy(base: Any) -> Callable[..., Any]:
    def deepcopy(self: nn.Module, memo: dict[int, Any]) -> Any:
        twin = base.__deepcopy__(self, memo)
        if type(twin) is not type(self):
            raise TypeError(
                f"{base.__name__}.__deepcopy__ drops the transforms. Call fr.as_module again, on "
                "fr.clone(net.originals())."
            )
        return twin

    return deepcopy


def _own_forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(self, OWN_FORWARD)(*args, **kwargs)


def _acting(base: type) -> Callable[..., Tensor]:
    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Tensor:
        weight, operation = _value(self, "weight"), operation_of(self, base)
        if operation is None:  # Its settings have changed since.
            return base.forward(self, *args, **kwargs)  # type: ignore[attr-defined, no-any-return]
        return run_layer(weight, operation, getattr(self, "bias", None), *args, *kwargs.values())

    return forward


def _ignore(*args: object) -> None:
    """Stands in for what would cache an RNN's weights, or move their storage."""


_UNCACHED_RNN = {
    RNN_WEIGHTS: property(lambda rnn: [getattr(rnn, n) for n in getattr(rnn, RNN_NAMES)], _ignore),
    RNN_WEIGHT_REFS: property(lambda rnn: [None for _ in getattr(rnn, RNN_NAMES)], _ignore),
    RNN_REFRESH: _ignore,
    "flatten_parameters": _ignore,
    "__setattr__": nn.Module.__setattr__,
}
