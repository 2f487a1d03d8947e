"""Converting a live module that uses torch's own tools."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize, prune
from torch.nn.utils.spectral_norm import SpectralNorm as SpectralNormHook
from torch.nn.utils.weight_norm import WeightNorm as WeightNormHook

from ..._base.errors import listing
from ..._base.tensors import detached_copy, leaf_like
from ..._base.torch_private import (
    BOOKKEEPING,
    BUFFERS,
    CHILDREN,
    FORWARD_PRE_HOOKS,
    PARAMETERS,
    legacy_hook_target,
)
from ..._modules.replica.references import References
from ..._modules.replica.replica import copy_module
from ..._modules.survey import Survey
from ..._modules.unsupported import refuse_unsupported
from ..._originals.materialize import materialize
from ...transforms import Mask, SpectralNorm, WeightNorm
from .keys import LISTS, find_all
from .links import as_builtin
from .read import Pair, read, split, tie_error


def from_torch(module: nn.Module) -> tuple[nn.Module, Pair, dict[str, Any]]:
    """Convert a module that uses torch's prune, norms, `orthogonal` or `register_parametrization`.

    torch's own tools become built-in transforms, and any other parametrization is copied and
    serves as it is. The module is left untouched, and shares no tensor with the results.

    Returns:
        `(plain_module, (params, buffers), transforms)`. The plain module has none of torch's
        tools and holds the eval-mode weights. What required a gradient is in `params`.

    Raises:
        ValueError: When the names of a tied tensor are pruned or parametrized differently.

    Examples:
        >>> layer = nn.utils.parametrizations.weight_norm(nn.Linear(4, 2))
        >>> plain, (params, buffers), transforms = fr.interop.from_torch(layer)
        >>> type(plain).__name__, list(params), transforms
        ('Linear', ['weight', 'weight_magnitude', 'bias'], {'weight': WeightNorm()})
    """
    live = Survey(module)
    refuse_unsupported(live)
    flat = {alias: slot.tensor for alias, slot in live.aliases.items()}
    meta = [key for key, tensor in flat.items() if tensor.is_meta]
    if meta:
        raise ValueError(f"The module has {listing(meta)} on the meta device. Load it first.")
    with torch.no_grad():
        # Running a parametrization may write its buffers, so the copy has its own.
        twin = copy_module(live, _stand_in)
        pairs = list(zip(live.paths, live.modules, Survey(twin).modules, strict=True))
        chains: dict[str, list[Any]] = {}
        inside_lists = tuple(f"{path}{LISTS}." for path, each, _ in pairs if _lists(each))
        for path, original, copy in pairs:
            if not path.startswith(inside_lists):
                chains |= _strip(live, path, original, copy)
    survey = Survey(twin)
    found = find_all(survey, list(flat), list(survey.slots), "")
    builders, transforms = read(survey, flat, found, _one_for_each_tie(survey, chains))
    tensors = {key: value for each in builders.values() for key, value in each.tensors.items()}
    trained: dict[int, str] = {}
    for key, tensor in tensors.items():
        if tensor.requires_grad and trained.setdefault(id(tensor), key) != key:
            raise ValueError(
                f"{trained[id(tensor)]!r} and {key!r} are one trainable tensor, shared through a "
                "parametrization, and would train apart here. Give each its own copy first."
            )
    originals = split(twin, tensors, transforms, set(trained.values()))
    return materialize(twin, originals, transforms), originals, transforms


def _stand_in(name: str, tensor: Tensor) -> Tensor:
    return leaf_like(tensor if isinstance(tensor, nn.Parameter) else detached_copy(tensor), tensor)


def _hooks(module: nn.Module) -> dict[str, Any]:
    hooks = vars(module)[FORWARD_PRE_HOOKS].values()
    return {name: hook for hook in hooks if (name := legacy_hook_target(hook))}


def _lists(module: Any) -> dict[str, Any]:
    # A torch.compile wrapper answers for its child, so asking torch is not enough.
    holds = LISTS in vars(module)[CHILDREN] and parametrize.is_parametrized(module)
    lists = module.parametrizations.items() if holds else ()
    return {name: each for name, each in lists if isinstance(each, parametrize.ParametrizationList)}


def _strip(live: Survey, path: str, original: nn.Module, copy: nn.Module) -> dict[str, list[Any]]:
    """Make the copy of one module plain. Return the chains of the tensors that this restores."""
    hooks, lists = _hooks(copy), _lists(copy)
    inner = {f"{name}_{suffix}" for name in hooks for suffix in ("orig", "g", "v")}
    chains, restored = {}, {}
    for name in [name for name in (*hooks, *lists) if name not in inner]:
        shape = (lists[name].eval()() if name in lists else vars(copy)[name]).shape
        chains[path + name], leaf = _unwind(live, path, original, copy, name)
        # The leaf itself keeps a tie. Only its shape and kind are read.
        restored[name] = leaf if leaf.shape == shape else leaf_like(leaf.new_empty(shape), leaf)
    if not restored:
        return {}
    state = vars(copy)
    copy.__class__ = parametrize.type_before_parametrizations(copy)
    if lists:
        del state[CHILDREN][LISTS]
    for key in BOOKKEEPING:
        if key.endswith("_hooks"):
            for handle in [handle for handle, hook in state[key].items() if _is_torch_hook(hook)]:
                del state[key][handle]
    for name, tensor in restored.items():
        state[PARAMETERS if isinstance(tensor, nn.Parameter) else BUFFERS][name] = tensor
    if "weight" in restored and "weight" in state[PARAMETERS]:
        state[PARAMETERS] = {"weight": restored["weight"], **state[PARAMETERS]}
    return chains


def _is_torch_hook(hook: Any) -> bool:
    hook = getattr(hook, "hook", hook)  # Hooks for load_state_dict are wrapped.
    source = getattr(hook, "__module__", None) or ""
    return bool(legacy_hook_target(hook)) or source.startswith("torch.nn.utils.")


def _unwind(
    live: Survey, path: str, original: nn.Module, copy: nn.Module, name: str
) -> tuple[list[Any], Tensor]:
    """Remove what stores a tensor from the copy. Return its chain, and the leaf at its start."""
    state, hook = vars(copy), _hooks(copy).get(name)
    if name in _lists(copy):
        theirs, copied = _lists(original)[name], _lists(copy)[name]
        inputs = (
            ["original"] if theirs.is_tensor else [f"original{i}" for i in range(theirs.ntensors)]
        )
        parts = [_unwind(live, path, theirs, copied, each) for each in inputs]
        links = [_independent(live, link, path + name) for link in theirs]
        before = [link for chain, _ in parts[:-1] for link in chain]
        return [*parts[-1][0], links[0], *before, *links[1:]], parts[-1][1]
    if hook is None:
        return [], state[PARAMETERS if name in state[PARAMETERS] else BUFFERS].pop(name)
    state.pop(name, None)

    def inner(suffix: str) -> tuple[list[Any], Tensor]:
        return _unwind(live, path, original, copy, f"{name}_{suffix}")

    cls, base = type(hook), prune.BasePruningMethod
    if cls is WeightNormHook:
        links, leaf = inner("v")
        return [*links, WeightNorm(), *inner("g")[0]], leaf
    if cls is SpectralNormHook:
        link: Any = SpectralNorm(dim=hook.dim, iterations=hook.n_power_iterations)
        owned = ["u", "v"]
    elif issubclass(cls, base) and (cls.apply_mask, cls.__call__) == (
        base.apply_mask,
        base.__call__,
    ):
        link, owned = Mask(), ["mask"]
    else:
        raise ValueError(
            f"{path + name!r} is computed by a {cls.__name__}, which changes how torch's own hook "
            "works. Write it as an fr.Transform, or fold it in with the hook's remove()."
        )
    for suffix in owned:
        inner(suffix)
    links, leaf = inner("orig")
    return [*links, link], leaf


def _independent(live: Survey, link: nn.Module, name: str) -> Any:
    """Return a built-in for one of torch's parametrizations, or a copy of the user's."""
    if (builtin := as_builtin(link)) is not link:
        return builtin
    survey = Survey(link)
    outside = {*live.index_of, *(id(slot.tensor) for slot in live.slots.values())}
    outside -= {*survey.index_of, *(id(slot.tensor) for slot in survey.slots.values())}
    held = [v for each in survey.modules for k, v in vars(each).items() if k not in BOOKKEEPING]
    if any(map(References(held, outside).leads_back, held)):
        raise ValueError(
            f"The {type(link).__name__} on {name!r} refers to another part of {live.title}, but a "
            "transform sees only its own tensors. Compute that weight in the module's forward."
        )
    return copy_module(survey, lambda _, tensor: leaf_like(detached_copy(tensor), tensor))


def _one_for_each_tie(survey: Survey, chains: dict[str, list[Any]]) -> dict[str, list[Any]]:
    """Return the chains by first name, if all names of a tie have the same."""
    by_site = {survey.aliases[alias].sites[alias]: links for alias, links in chains.items()}
    result = {}
    for name, slot in survey.slots.items():
        first = by_site.get(slot.sites[name], [])
        for alias, site in slot.sites.items():
            links = by_site.get(site, [])
            if len(links) != len(first) or not all(map(_alike, links, first)):
                raise tie_error(
                    name, f"it has {first or 'nothing'} and {alias!r} {links or 'nothing'}"
                )
        if first:
            result[name] = first
    return result


def _alike(one: Any, other: Any) -> bool:
    """Return whether two links have the same options. Their tensors are compared later."""
    if not (isinstance(one, nn.Module) and isinstance(other, nn.Module)):
        return bool(one == other)
    options = [
        [
            (type(m), {k: v for k, v in vars(m).items() if k not in BOOKKEEPING})
            for m in link.modules()
        ]
        for link in (one, other)
    ]
    try:
        return options[0] == options[1]
    except RuntimeError:  # Tensors as plain attributes.
        return False
