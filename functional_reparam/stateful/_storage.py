"""The originals as parameters and buffers: taking them in, handing them back, and loading them."""

from collections.abc import Iterator, Mapping
from typing import Any, TypedDict
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from .._base.dicts import Originals, flatten, parts_of
from .._base.errors import describe, suggest
from .._base.protocol import Tensors
from .._base.tensors import (
    is_encoded,
    is_inexact,
    require_plain,
)
from .._base.torch_private import (
    NON_PERSISTENT,
    PARAMETERS,
    WRAPPER_NAMES,
    has_values,
    is_dtensor,
    is_sharded,
)
from .._modules.layers import statistics_of
from .._modules.survey import Survey
from .._weights.plan import Plan
from ._markers import SUFFIX, require_originals

LEDGER = "_reparam_ledger"
_TAKEN: WeakValueDictionary[object, Tensor] = WeakValueDictionary()


class RootLedger(TypedDict):
    """What the root knows about its originals.

    Attributes:
        keys: All keys, in order.
        repeats: For a key that a submodule's second name would add to a state dict, the first.
        borrowed: The keys whose memory is still that of the user's module.
    """

    keys: list[str]
    repeats: dict[str, str]
    borrowed: set[str]


def take_originals(
    plan: Plan, given: Originals, tensors: Tensors, written: set[str], frozen_as_parameters: bool
) -> tuple[Tensors, set[str]]:
    """Return each original as a Parameter or a plain tensor, and the keys that are borrowed."""
    require_plain(tensors, "as_module")
    weights, state = _roles(plan)
    trainable = _trainable(plan, given, tensors, state)
    of_module = {_memory(slot.tensor) for slot in plan.survey.slots.values()} - {None}
    taken: Tensors = {}
    borrowed: set[str] = set()
    by_id: dict[int, Tensor] = {}
    for key in plan.shapes:
        tensor = tensors[key]
        if id(tensor) not in by_id:
            value, is_shared = tensor.detach(), _memory(tensor) in of_module
            if is_shared and key in weights and key not in trainable and key not in written:
                borrowed.add(key)
            elif (
                is_shared
                or _is_taken(tensor)
                or (value.layout == torch.strided and 0 in value.stride())
            ):
                value = value.clone()
            frozen = frozen_as_parameters and key in weights and is_inexact(value)
            if key in trainable or frozen or isinstance(tensor, nn.Parameter):
                value = nn.Parameter(value, key in trainable)
            by_id[id(tensor)] = value
        taken[key] = by_id[id(tensor)]
    _TAKEN.update({_memory(x): x for key, x in taken.items() if key not in borrowed and _memory(x)})
    return taken, borrowed


def _is_taken(tensor: Tensor) -> bool:
    """Return whether a living result of `as_module` has this tensor's memory."""
    owner = _TAKEN.get(_memory(tensor))
    return owner is not None and _memory(owner) == _memory(tensor)


def _roles(plan: Plan) -> tuple[set[str], set[str]]:
    """Return the keys that stand for a parameter of the module, and those of running state."""
    weights, state = set(), statistics_of(plan.survey)
    for name, slot in plan.survey.slots.items():
        fields = plan.chains[name].fields if name in plan.chains else {}
        state |= {key for key, field in fields.items() if field.role == "state"}
        if slot.kind == PARAMETERS:
            weights |= set(fields or [name])
    return weights - state, state


def _trainable(plan: Plan, given: Originals, tensors: Tensors, state: set[str]) -> set[str]:
    """Return what requires a gradient.

    If nothing does, as after loading a file, what `init` would say.
    """
    chosen = {key for key, tensor in tensors.items() if tensor.requires_grad}
    parts = parts_of(given)
    if not chosen and len(parts) == 2:
        chosen = set(parts[0])
    elif not chosen:
        for name, slot in plan.survey.slots.items():
            if name in plan.chains:
                chosen |= plan.chains[name].trained_keys(slot.learns)
            elif slot.learns:
                chosen.add(name)
    return {key for key in chosen - state if is_inexact(tensors[key])}


def _memory(tensor: Tensor) -> tuple[torch.device, int] | None:
    if (
        tensor.layout != torch.strided
        or is_encoded(tensor)
        or not has_values(tensor)
        or not tensor.numel()
    ):
        return None
    return tensor.device, tensor.untyped_storage().data_ptr()


def _unwrapped(name: str) -> str:
    return ".".join([part for part in name.split(".") if part not in WRAPPER_NAMES])


def _places(root: nn.Module) -> dict[str, tuple[dict[str, Any], str]]:
    """Return, for each key, the dict that holds it now and its name there."""
    survey = Survey(root)
    found = {
        _unwrapped(name): (vars(survey.modules[index])[kind], attribute)
        for slot in survey.slots.values()
        for name, (index, kind, attribute) in slot.sites.items()
    }
    keys = getattr(root, LEDGER)["keys"]
    keys = [*keys, *_added(survey, set(map(_unwrapped, keys)))]
    return {key: found[_unwrapped(key)] for key in keys if _unwrapped(key) in found}


def _added(survey: Survey, known: set[str]) -> Iterator[str]:
    """Yield the parameters and persistent buffers that have joined the module since it was made."""
    for name, slot in survey.slots.items():
        index, _, attribute = slot.sites[name]
        is_cache = attribute in vars(survey.modules[index])[NON_PERSISTENT]
        names = {_unwrapped(alias).removesuffix(SUFFIX) for alias in slot.sites}
        if not is_cache and known.isdisjoint(names):
            yield _unwrapped(name)


def _reshard(root: nn.Module) -> None:
    """Reshard all blocks, since FSDP's gathered copies are not the tensors that last."""
    for module in root.modules():
        if is_sharded(module) and hasattr(module, "reshard"):
            module.reshard()  # type: ignore[operator]


def originals(self: nn.Module) -> tuple[Tensors, Tensors]:
    """Return `(params, buffers)`: new dicts of this module's own tensors, not of copies.

    `params` holds what requires a gradient. Under `fully_shard`, parameters come as DTensors.
    """
    _reshard(self)
    tensors = {key: holder[name] for key, (holder, name) in _places(self).items()}
    params: Tensors = {
        key: t for key, t in tensors.items() if isinstance(t, nn.Parameter) and t.requires_grad
    }
    return params, {key: tensor for key, tensor in tensors.items() if key not in params}


def load_originals(self: nn.Module, originals: Originals) -> None:
    """Copy some or all originals in, such as new masks. Optimizers stay valid.

    Unlike `load_state_dict(strict=False)`, it raises for a key that is not this module's, and
    takes the same keys when parts of the module are compiled.
    """
    _reshard(self)
    tensors, places = flatten(originals), _places(self)
    markers = {key + SUFFIX for key in places}
    tensors = {key: tensor for key, tensor in tensors.items() if key not in markers}
    for key, tensor in tensors.items():
        if key not in places:
            raise ValueError(f"{key!r} is not one of the module's originals.{suggest(key, places)}")
        holder, name = places[key]
        if not isinstance(tensor, Tensor):
            raise TypeError(f"originals[{key!r}] must be a tensor, not {describe(tensor)}.")
        if tensor.shape != holder[name].shape:
            raise ValueError(
                f"originals[{key!r}] has shape {tuple(tensor.shape)}, but "
                f"{tuple(holder[name].shape)} is expected."
            )
        if is_dtensor(holder[name]) != is_dtensor(tensor):
            raise TypeError(f"originals[{key!r}] must be sharded just as the module's own is.")
    _refuse_rounded_masks({key: places[key] for key in tensors}, tensors, "")
    _stop_borrowing(getattr(self, LEDGER), {key: places[key] for key in tensors})
    with torch.no_grad():
        for key, tensor in tensors.items():
            holder, name = places[key]
            holder[name].copy_(tensor)


# What the root gains.
METHODS = {"originals": originals, "load_originals": load_originals}


def keep_ledger(root: nn.Module, ledger: RootLedger) -> None:
    """Have the root's state dict follow the ledger."""
    vars(root)[LEDGER] = ledger
    root.register_state_dict_post_hook(_after_saving)
    root.register_load_state_dict_pre_hook(_before_loading)


def _after_saving(root: nn.Module, state: dict[str, Any], prefix: str, metadata: object) -> None:
    for key in getattr(root, LEDGER)["repeats"]:
        state.pop(prefix + key, None)


def _before_loading(root: nn.Module, state: dict[str, Any], prefix: str, *rest: object) -> None:
    ledger = getattr(root, LEDGER)
    places = {key: place for key, place in _places(root).items() if prefix + key in state}
    held = {key: holder[name] for key, (holder, name) in places.items()}
    require_originals(root, held, state, prefix)
    _refuse_rounded_masks(places, state, prefix)
    _stop_borrowing(ledger, places)
    for repeat, key in ledger["repeats"].items():
        if key in places:
            state.setdefault(prefix + repeat, state[prefix + key])


def _stop_borrowing(ledger: RootLedger, places: Mapping[str, tuple[dict[str, Any], str]]) -> None:
    """Give tensors that are about to be written their own memory, apart from the user's module."""
    for key in ledger["borrowed"] & places.keys():
        holder, name = places[key]
        if not is_dtensor(holder[name]):
            holder[name].data = holder[name].detach().clone()
    ledger["borrowed"] = ledger["borrowed"] - places.keys()


def _refuse_rounded_masks(
    places: Mapping[str, tuple[dict[str, Any], str]], state: dict[str, Any], prefix: str
) -> None:
    for key, (holder, name) in places.items():
        new = state[prefix + key]
        if holder[name].dtype != torch.bool or not isinstance(new, Tensor):
            continue
        if is_inexact(new) and has_values(new) and ((new != 0) & (new != 1)).any():
            raise ValueError(
                f"{key!r} is a bool tensor, and loading would round the real values given for "
                "it. For a real-valued mask, start from Mask(real=True)."
            )
