"""Subclasses of the user's classes, in which a weight is a property and a forward is a call.

They keep their base's name and signatures, which trainers and transformers inspect.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import astuple, dataclass
from types import FunctionType
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from .._base.torch_private import (
    REPLICATE,
    RNN_NAMES,
    RNN_REFRESH,
    RNN_WEIGHT_REFS,
    RNN_WEIGHTS,
    asked_by_bookkeeper,
    fx_tracer,
)
from .._modules.layers import is_stock
from .._modules.unsupported import PART
from .._weights.deferred.weight import Deferred
from ._forwards import OWN_FORWARD, acting_forward, as_call, own_forward, value_of
from ._frames import ModuleState, current_frame, lost_write
from ._markers import marking_alone, requiring_marks_alone
from ._records import as_record, from_record
from ._storage import METHODS
from ._tracing import traced_weight
from ._trainers import refusing_averages, saving_originals, watch_gradients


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


def convert(module: nn.Module, part: ModuleState, varies: bool, borrows: bool) -> None:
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
    module.__class__ = _subclass(type(module), recipe)


# A subclass holds its base, so the base's id is safe, and nothing here keeps either alive.
_SUBCLASSES: WeakValueDictionary[tuple[int, Recipe], type] = WeakValueDictionary()


def _subclass(base: Any, recipe: Recipe) -> Any:
    known = _SUBCLASSES.get((id(base), recipe))
    return known or _SUBCLASSES.setdefault((id(base), recipe), _new_subclass(base, recipe))


def _new_subclass(base: Any, recipe: Recipe) -> Any:
    attributes = recipe.attributes
    body: dict[str, Any] = {name: _property(base, name) for name in attributes}
    body |= {"__module__": base.__module__, "__qualname__": base.__qualname__}
    body |= {"__doc__": base.__doc__, PART: None} | _pickling(base, recipe)
    if recipe.varies:
        body |= {name: as_call(method, name, method) for name, method in _methods(base).items()}
    if recipe.has_own_forward or base.forward is not nn.Module.forward:
        forward = acting_forward(base) if recipe.acts else base.forward
        forward = own_forward if recipe.has_own_forward else forward
        body["forward"] = as_call(forward, "forward", base.forward)
    if attributes:
        body |= {name: _guarded(base, name) for name in ("register_parameter", "register_buffer")}
    if attributes and issubclass(base, nn.RNNBase):
        body |= _UNCACHED_RNN
    if hasattr(base, "__deepcopy__"):
        body["__deepcopy__"] = _checked_deepcopy(base)
    if recipe.borrows:
        body["parameters"] = _with_borrowed(base)
    if recipe.is_root:
        body |= METHODS | {"_watch_gradients": watch_gradients, REPLICATE: _refuse_data_parallel}
    if hasattr(base, "save_pretrained"):
        body["save_pretrained"] = saving_originals(base.save_pretrained)
    if recipe.is_root:
        body["named_modules"] = refusing_averages(base.named_modules)
    else:
        body["state_dict"] = marking_alone(base.state_dict)
        body["load_state_dict"] = requiring_marks_alone(base.load_state_dict)
    if issubclass(base, torch.fx.GraphModule):
        body |= _for_a_graph(base)
    try:
        return type(base)(base.__name__, (base,), body)
    except (TypeError, ValueError):  # Its `__init_subclass__` wants a keyword, such as a new name.
        return type(base)(base.__name__, (_Unannounced, base), body)


class _Unannounced:
    """Comes before a base, which then does not hear of its subclass."""

    def __init_subclass__(cls) -> None:
        pass


def _for_a_graph(base: Any) -> dict[str, Any]:
    """Have `recompile` write the new `forward` into the base, where ours looks it up."""

    def recompile(self: Any) -> Any:
        own, self.__class__ = type(self), base
        try:
            return self.recompile()
        finally:
            self.__class__ = own

    @functools.wraps(base.forward)
    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return base.forward(self, *args, **kwargs)

    return {"recompile": recompile, "forward": as_call(forward, "forward", base.forward)}


def _refuse_data_parallel(self: nn.Module) -> None:
    raise TypeError(
        "DataParallel cannot copy the result of fr.as_module to several devices, since it sets "
        "weights that are derived. Use DistributedDataParallel."
    )


def _pickling(base: Any, recipe: Recipe) -> dict[str, Any]:
    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        state = dict(self.__getstate__())
        if PART in state:
            state[PART] = as_record(state[PART])
        return _blank, (base, *astuple(recipe)), state

    def restore(self: nn.Module, state: dict[str, Any]) -> None:
        part = {PART: from_record(state[PART])} if PART in state else {}
        # An RNN's own would read its weights, whose originals may not have been restored yet.
        is_rnn = recipe.attributes and base.__setstate__ is nn.RNNBase.__setstate__
        (nn.Module if is_rnn else base).__setstate__(self, state | part)
        if recipe.attributes and isinstance(self, nn.RNNBase):  # Its `__getstate__` deletes this.
            vars(self)[RNN_WEIGHT_REFS] = []

    return {"__reduce_ex__": reduce, "__setstate__": restore}


def _blank(base: type, *recipe: Any) -> Any:
    return object.__new__(_subclass(base, Recipe(*recipe)))


def _methods(base: type) -> dict[str, FunctionType]:
    """Return the public methods that a class adds to torch's own."""
    names = {name for cls in base.__mro__ if not is_stock(cls) for name in vars(cls)}
    names.discard("reset_parameters")  # It writes the weights, and not one draw of them.
    found = {name: inspect.getattr_static(base, name) for name in names if name[0] != "_"}
    return {
        name: method
        for name, method in found.items()
        if isinstance(method, FunctionType) and not hasattr(nn.Module, name)
    }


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
            if not torch.compiler.is_dynamo_compiling() and (tracer := fx_tracer()) is not None:
                return traced_weight(tracer, site, self, attribute)  # type: ignore[no-any-return]
            value = value_of(self, attribute)
            return value.read() if isinstance(value, Deferred) else value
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
    """Return a `register_*` that keeps ties, which transformers' `tie_weights` sets anew."""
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
            if weight.is_buffer and weight.chain.links and current_frame(part.calls) is not None:
                raise RuntimeError(lost_write(weight.chain.name))
        inherited(self, *args, **kwargs)

    return register


def _with_borrowed(base: Any) -> Callable[..., Iterator[nn.Parameter]]:
    """Let freezing a tied head freeze the tie. FSDP asks without `recurse`, for what is held."""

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


def _ignore(*args: object) -> None:
    """Stand in for what would cache an RNN's weights, or move their storage."""


_UNCACHED_RNN = {
    RNN_WEIGHTS: property(
        lambda rnn: [getattr(rnn, n).contiguous() for n in getattr(rnn, RNN_NAMES)], _ignore
    ),
    RNN_WEIGHT_REFS: property(lambda rnn: [None for _ in getattr(rnn, RNN_NAMES)], _ignore),
    RNN_REFRESH: _ignore,
    "flatten_parameters": _ignore,
    "__setattr__": nn.Module.__setattr__,
}
