"""Modules that cannot be run purely, and the way out of each."""

from torch import nn
from torch.nn.utils import parametrize

from .._base import torch_private as private
from .._base.errors import name_module
from .layers import is_stock
from .survey import Survey

# The attribute that marks the modules of an `as_module` result.
PART = "_reparam"


def refuse_unsupported(survey: Survey) -> None:
    """Raise for a module that keeps its weights where a replica cannot replace them."""
    survey.require_initialised()
    for path, module in zip(survey.paths, survey.modules, strict=True):
        if is_stock(type(module)) and "_hf_hook" not in module.__dict__:
            continue
        if swaps_tensors(module):
            raise ValueError(
                f"{name_module(path)} is offloaded by accelerate, whose hook would put the "
                "module's own weights back at each call. Pass the module without offloading, and "
                "offload fr.as_module(...) or fr.materialize(...)."
            )
        problem = _problem(module)
        if problem:
            raise TypeError(f"{name_module(path)} {problem}")


def swaps_tensors(module: nn.Module) -> bool:
    """Return whether a hook of accelerate loads, moves or casts the module's tensors around each
    call.
    """
    hook = module.__dict__.get("_hf_hook")
    for each in getattr(hook, "hooks", [hook]):
        if getattr(each, "offload", False) or type(each).__name__ in (
            "CpuOffload",
            "LayerwiseCastingHook",
        ):
            return True
    return False


def _problem(module: nn.Module) -> str:
    if isinstance(module, (nn.DataParallel, nn.parallel.DistributedDataParallel)):
        return (
            f"is a {type(module).__name__}, which works on its own parameters only. Pass its "
            ".module, and wrap fr.as_module(...) in DistributedDataParallel."
        )
    if private.is_sharded(module):
        return (
            "is under fully_shard (FSDP), which would ignore the weights passed in. Pass the "
            "unsharded module, and apply fully_shard to fr.as_module(...)."
        )
    if private.parametrize_is_caching() and parametrize.is_parametrized(module):
        return (
            "is parametrized and parametrize.cached() would reuse an earlier call's weights. "
            "Leave the cached() block, or convert with fr.interop.from_torch(module)."
        )
    return ""


def refuse_managed(survey: Survey, name: str) -> None:
    """Raise if torch's own prune, weight_norm, spectral_norm or parametrize computes a tensor."""
    index, attribute = survey.owner(name)
    if index is None:
        return
    state = survey.modules[index].__dict__
    if PART in state and attribute in state[PART].sites:
        raise ValueError(
            f"transforms names {name!r}, which fr.as_module already derives or ties here. Pass the "
            "plain module or its skeleton, with net.originals()."
        )
    children = state[private.CHILDREN]
    managed = "parametrizations" in children and attribute in children["parametrizations"]
    for hook in state[private.FORWARD_PRE_HOOKS].values():
        managed = managed or private.legacy_hook_target(hook) == attribute
    if managed:
        raise ValueError(
            f"transforms names {name!r}, which torch's own prune or parametrize already manages "
            "and would overwrite. Convert the module first, with fr.interop.from_torch(module)."
        )
