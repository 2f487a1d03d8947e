"""Reading a checkpoint that torch's own tools wrote."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from torch import Tensor, nn

from ..._base.dicts import Transforms
from ..._base.errors import describe, listing
from ..._base.protocol import Tensors
from ..._base.tensors import detached_copy, is_inexact, is_same
from ..._base.torch_private import BUFFERS, FORWARD_PRE_HOOKS, NON_PERSISTENT, legacy_hook_target
from ..._modules.layers import layout_of
from ..._modules.survey import Slot, Survey
from ..._weights.plan import Plan, as_links, bind, links_of
from .chain import Builder
from .forms import parse
from .keys import SELF, Found, find_all, flat_tensors, listed_modules

Pair: TypeAlias = tuple[dict[str, Tensor], dict[str, Tensor]]


def from_state_dict(
    module: nn.Module,
    state_dict: Mapping[str, Any],
    *,
    transforms: Transforms | None = None,
    prefix: str | None = None,
) -> tuple[Pair, dict[str, Any]]:
    """Read a checkpoint of torch's own tools, and return `((params, buffers), transforms)`.

    The keys and shapes decide what each tensor used. `module.` and `_orig_mod.` anywhere in a
    key, a trainer's wrapper and prefix, and missing aliases of a tie are all understood. The
    originals are copies, with the checkpoint's dtypes and devices.

    Args:
        module: The plain module, with none of torch's tools applied. It may be a skeleton.
        state_dict: A `state_dict()`, or a trainer's checkpoint that holds one.
        transforms: The whole chain of each tensor whose keys cannot tell it: your own
            parametrization modules, or `fr.Orthogonal(map=...)` for torch's `orthogonal`.
        prefix: What the module's keys start with, if the checkpoint holds it more than once.

    Raises:
        ValueError: When a key is missing or unknown, or `transforms` or `prefix` is needed.

    Examples:
        >>> from torch.nn.utils import prune
        >>> saved = prune.l1_unstructured(nn.Linear(4, 2), "weight", 0.5).state_dict()
        >>> (params, buffers), transforms = fr.interop.from_state_dict(nn.Linear(4, 2), saved)
        >>> list(params), list(buffers), transforms
        (['weight', 'bias'], ['weight_mask'], {'weight': Mask()})
    """
    if not isinstance(state_dict, Mapping):
        raise TypeError(
            f"state_dict must be a dict, not {describe(state_dict)}. Read a file with torch.load, "
            "and convert a live module with fr.interop.from_torch."
        )
    survey = Plan(module, {}).survey
    _require_plain(survey)
    flat = flat_tensors(state_dict, prefix)
    needed = [name for name, slot in survey.slots.items() if not _is_optional(survey, slot)]
    found = find_all(survey, list(flat), needed, prefix)
    builders, returned = read(survey, flat, found, {} if transforms is None else transforms)
    _require_all_parametrizations(survey, found, builders, listed_modules(state_dict))
    tensors, trained = {}, set()
    device = next((flat[each.key].device for each in found), None)
    for name, slot in survey.slots.items():
        if name not in builders:
            tensors[name] = slot.tensor if slot.tensor.is_meta else slot.tensor.to(device)
            continue
        tensors |= builders[name].tensors
        trained |= builders[name].chain().trained_keys(slot.learns)
    return split(module, tensors, returned, trained), returned


def _require_all_parametrizations(
    survey: Survey, found: list[Found], builders: dict[str, Builder], modules: set[str]
) -> None:
    """Raise if the checkpoint lists a parametrization that has no tensors and got no link."""
    for each in found:
        stem, is_listed, _ = each.key.rpartition(".original")
        builder = builders[survey.aliases[each.alias].name]
        parts = stem.split(".")
        # A trainer may have put a prefix before the keys, and not before the list.
        endings = (".".join(parts[start:]) for start in range(len(parts)))
        path = next((ending for ending in endings if f"{ending}.0" in modules), None)
        if is_listed and path and builder.listed and f"{path}.{builder.listed}" in modules:
            raise ValueError(
                f"state_dict lists a parametrization {path}.{builder.listed}, which has no tensors "
                "to tell what it was. Give the whole chain, as in "
                f"transforms={{{each.alias!r}: (..., TheParametrization())}}."
            )


def _require_plain(survey: Survey) -> None:
    for path, module in zip(survey.paths, survey.modules, strict=True):
        state = vars(module)
        managed = [legacy_hook_target(hook) for hook in state[FORWARD_PRE_HOOKS].values()]
        if any(managed) or nn.utils.parametrize.is_parametrized(module):
            where = f"its submodule {path[:-1]!r}" if path else "it"
            raise ValueError(
                f"from_state_dict takes the plain module, but torch's prune or parametrize is "
                f"applied to {where}. Load the checkpoint into it and call fr.interop.from_torch."
            )


def _is_optional(survey: Survey, slot: Slot) -> bool:
    """Return whether `load_state_dict` does without this tensor too."""
    return slot.name.rpartition(".")[2] == "num_batches_tracked" or all(
        kind == BUFFERS and attribute in vars(survey.modules[index])[NON_PERSISTENT]
        for index, kind, attribute in slot.sites.values()
    )


def read(
    survey: Survey, flat: Mapping[str, Tensor], found: list[Found], transforms: Transforms
) -> tuple[dict[str, Builder], dict[str, Any]]:
    """Build the chains of the tensors found. Return them by first name, and as transforms."""
    given = _by_first_name(survey, transforms)
    stored: dict[str, list[Found]] = {}
    for each in found:
        stored.setdefault(survey.aliases[each.alias].name, []).append(each)
    builders, returned = {}, {}
    for name, slot in survey.slots.items():
        if name not in stored:
            if name in given:
                raise ValueError(f"transforms names {given[name]!r}, but state_dict lacks it.")
            continue
        keys = _merged(slot, stored[name], flat, is_stated=name in given)
        form = parse({form: flat[key] for form, key in keys.items()}, keys, name)
        alias, shape = given.get(name, name), tuple(slot.tensor.shape)
        index, _, attribute = slot.sites[alias]
        owner = survey.modules[index]
        links = as_links(transforms[alias]) if name in given else None
        builder = Builder(name, shape, layout_of(owner, attribute, len(shape)), owner, links)
        builder.build(form)
        builders[name] = builder
        if builder.links:
            returned[alias] = builder.links[0] if len(builder.links) == 1 else tuple(builder.links)
    return builders, returned


def _by_first_name(survey: Survey, transforms: Transforms) -> dict[str, str]:
    if not isinstance(transforms, Mapping):
        raise TypeError(f"transforms must be a dict by tensor name, not {describe(transforms)}.")
    given: dict[str, str] = {}
    for alias, links in transforms.items():
        name = survey.find(alias, "transforms").name
        links_of(alias, links)
        if given.setdefault(name, alias) != alias:
            raise ValueError(
                f"transforms names both {given[name]!r} and its tie {alias!r}. Keep one."
            )
    return given


def _merged(
    slot: Slot, found: list[Found], flat: Mapping[str, Tensor], is_stated: bool
) -> dict[str, str]:
    """Return one key for each form. Any alias of a tie may lack keys, but none may disagree."""
    by_alias: dict[str, dict[str, str]] = {}
    keys: dict[str, str] = {}
    for each in found:
        by_alias.setdefault(each.alias, {})[each.form] = each.key
        first = keys.setdefault(each.form, each.key)
        if not is_same(flat[first], flat[each.key]):
            raise tie_error(slot.name, f"{first!r} and {each.key!r} differ")
    if not any(forms.keys() == keys.keys() for forms in by_alias.values()):
        raise tie_error(slot.name, f"it is stored as {listing(each.key for each in found)}")
    owners = {slot.sites[alias][0] for alias in by_alias}
    absent = [alias for alias, site in slot.sites.items() if site[0] not in owners]
    if absent and list(keys) != [SELF] and not is_stated:
        raise ValueError(
            f"state_dict has {listing(keys.values())} and nothing for the tied {listing(absent)}, "
            "so it does not show whether torch's tool acted on all names of the tie. If it did, "
            "give the tensor's chain in transforms=. If not, untie the module."
        )
    return keys


def tie_error(name: str, problem: str) -> ValueError:
    """Return the error for a tie whose aliases torch treats differently."""
    return ValueError(
        f"{name!r} is tied, but {problem}. torch prunes or parametrizes each name of a tie on its "
        "own, and here a tie has one weight. Untie it, by giving one layer a copy of the "
        "parameter, or treat all its names alike."
    )


def split(module: nn.Module, tensors: Tensors, transforms: Transforms, trained: set[str]) -> Pair:
    """Check the originals, and copy them into `(params, buffers)` in the order of `fr.init`."""
    plan, tensors = bind(module, tensors, transforms)
    params, buffers = {}, {}
    for key in plan.shapes:
        if key in trained and is_inexact(tensors[key]):
            params[key] = detached_copy(tensors[key]).requires_grad_()
        else:
            buffers[key] = detached_copy(tensors[key])
    return params, buffers
