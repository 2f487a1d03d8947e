"""From masked units to an ordinary smaller module, and back from its state dict."""

import copy
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..._base.dicts import Originals, Transforms
from ..._base.errors import describe, listing
from ..._modules.survey import Survey
from ..._originals.materialize import materialize
from .._targets import Targets
from .analysis import Analysis, analyse
from .cutting import cut
from .fitting import Fitter, Misfit, require_equal
from .groups import Groups, plain_survey
from .labels import Array
from .masking import members_of, per_unit


def shrink(
    module: nn.Module,
    originals: Originals,
    transforms: Transforms,
    groups: Groups,
    config: Any = None,
) -> nn.Module:
    """Return an ordinary module without the units that are masked in all their tensors.

    Other links are folded in, as by `fr.materialize`. The result is run on the groups' example in
    both modes, and must give what the masked model gives, unless a group is inexact.

    Args:
        module: The program.
        originals: Its tensors.
        transforms: Its transforms.
        groups: What `groups` returned for the module.
        config: For a transformers model: the entries of its config that change, as a dict, or a
            whole new config. A config that does not describe the result draws a warning.

    Examples:
        >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
        >>> groups = fr.prune.groups(model, torch.ones(1, 4))
        >>> transforms = dict.fromkeys(groups.tensors, fr.Mask())
        >>> params, buffers = fr.init(model, transforms)
        >>> buffers |= fr.prune.masks(model, (params, buffers), transforms, 0.75, pattern=groups)
        >>> fr.prune.shrink(model, (params, buffers), transforms, groups)[0]
        Linear(in_features=4, out_features=2, bias=True)
    """
    if not isinstance(groups, Groups):
        raise TypeError(f"groups must be what fr.prune.groups returns, not {describe(groups)}.")
    analysis, members = groups._analysis, members_of(Targets(module, originals, transforms), groups)
    masked = materialize(module, originals, transforms)
    alive = {name: target.alive() for name, target in members.items()}
    nonzero = {name: masked.get_parameter(name) != 0 for name in members}
    removed, is_exact = np.zeros(analysis.count, bool), True
    for group in groups:
        goes = per_unit(group, alive) == 0
        if goes.all():
            raise ValueError(
                f"Every unit of the group {group.name!r} is masked. Keep at least one."
            )
        for name in [n for n, _ in group.members if per_unit(group, {n: nonzero[n]})[goes].any()]:
            raise ValueError(
                f"{members[name].chain} gives {name!r} values where its Mask has none, so those "
                "units still count. Put the Mask last."
            )
        removed[group._found.units[goes.numpy()]] = True
        is_exact &= group.is_exact or not goes.any()
    small = _smaller(masked, analysis, removed, is_exact)
    _describe(small, masked, config)
    return small


def _smaller(module: nn.Module, analysis: Analysis, removed: Array, compare: bool) -> nn.Module:
    small = cut(module, analysis, removed)
    try:
        fitter = Fitter(small, analysis, removed)
        fitter.fit(set())
        if compare:
            require_equal(fitter.outputs, module, analysis.example)
    except Misfit as misfit:
        raise ValueError(
            f"These units cannot be cut out: {misfit}. Leave the tensors concerned out, with "
            "fr.prune.groups(exclude=...)."
        ) from None
    fitter.tidy()
    return small


def resize(module: nn.Module, state_dict: Mapping[str, Tensor], example: Any) -> nn.Module:
    """Return a copy of `module` that is cut to the widths of a state dict, and has loaded it.

    It reloads what `shrink` made, from the model's own code and whatever its widths are.

    Args:
        module: The model at its full size. It is not changed.
        state_dict: That of the smaller model.
        example: A small batch, as for `groups`.

    Examples:
        >>> def mlp(width):
        ...     return nn.Sequential(nn.Linear(4, width), nn.ReLU(), nn.Linear(width, 2))
        >>> fr.prune.resize(mlp(8), mlp(3).state_dict(), torch.ones(1, 4))[2]
        Linear(in_features=3, out_features=2, bias=True)
    """
    survey = plain_survey(module)
    if not isinstance(state_dict, Mapping):
        raise TypeError(f"state_dict must be a dict of tensors, not {describe(state_dict)}.")
    # A file may hold a tied tensor under any one of its names.
    given = {survey.aliases[k].name: v for k, v in state_dict.items() if k in survey.aliases}
    analysis = analyse(module, example, exact=False, excluded=[])
    small = _smaller(copy.deepcopy(module), analysis, _removed_for(analysis, given), compare=False)
    tied = {
        k: given[survey.aliases[k].name]
        for k in small.state_dict()
        if k in survey.aliases and survey.aliases[k].name in given
    }
    try:
        small.load_state_dict(tied | dict(state_dict))
    except RuntimeError as error:
        raise ValueError(f"No cut of {survey.title} fits this state dict. {error}") from None
    return small


def _removed_for(analysis: Analysis, tensors: Mapping[str, Tensor]) -> Array:
    """Any choice of units that leaves these shapes."""
    excess, places = {}, dict[int, list[tuple[tuple[str, int], int]]]()
    for name, own in analysis.stored.items():
        for dim, classes in own.items():
            if name in tensors and tensors[name].ndim == len(analysis.shapes[name]):
                excess[name, dim] = len(classes) - tensors[name].shape[dim]
                for unit, width in zip(*np.unique(classes, return_counts=True), strict=True):
                    places.setdefault(int(unit), []).append(((name, dim), int(width)))
    removed = np.zeros(analysis.count, bool)
    for unit in [int(u) for each in analysis.candidates if not each.reason for u in each.units]:
        if unit in places and all(excess[place] >= width for place, width in places[unit]):
            removed[unit] = True
            excess.update({place: excess[place] - width for place, width in places[unit]})
    return removed


def _describe(small: Any, masked: nn.Module, config: Any) -> None:
    """Update a transformers model's config, and warn unless it builds this very model."""
    if not hasattr(small, "save_pretrained") or not hasattr(small, "config"):
        if config is not None:
            raise ValueError(
                f"config= is for transformers' models, and {type(small).__name__} is none."
            )
        return
    if config is not None and not isinstance(config, Mapping):
        if type(config) is not type(small.config):
            raise TypeError(
                f"config must be a dict or a {type(small.config).__name__}, not {describe(config)}."
            )
        config = {k: v for k, v in vars(copy.deepcopy(config)).items() if k[0] != "_"}
    for name, value in (config or {}).items():
        if not hasattr(small.config, name):
            raise ValueError(
                f"config names {name!r}, which {type(small.config).__name__} does not have."
            )
        setattr(small.config, name, value)
    before, after = _epsilons(masked), _epsilons(small)
    changed = {before[key]: value for key, value in after.items() if value != before[key]}
    for name, value in vars(small.config).items():
        if "eps" in name and isinstance(value, float):
            setattr(small.config, name, changed.get(value, value))
    try:
        with torch.device("meta"):
            rebuilt = type(small)(copy.deepcopy(small.config))
        ours, theirs = (
            {name: slot.tensor.shape for name, slot in Survey(each).aliases.items()}
            | _epsilons(each)
            for each in (small, rebuilt)
        )
        problem = listing([name for name in theirs if ours.get(name) != theirs[name]])
    except Exception as error:
        problem = f"its constructor ({error})"
    if problem:
        warnings.warn(
            f"The config no longer describes the model, in {problem}, so from_pretrained cannot "
            "load it. Pass the new sizes as config=, if all layers have the same. Otherwise "
            "reload it with fr.prune.resize.",
            stacklevel=3,
        )


def _epsilons(model: nn.Module) -> dict[str, Any]:
    return {
        f"{path}.{name}": value
        for path, module in model.named_modules()
        for name, value in vars(module).items()
        if "eps" in name and type(value) is float
    }
