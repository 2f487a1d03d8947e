"""From masked units to an ordinary smaller module, and back from its state dict."""

import copy
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor, nn

from ..._base.dicts import Originals, Transforms
from ..._base.errors import describe, listing
from ..._originals.materialize import materialize
from .._targets import Targets
from .analysis import Analysis, analyse
from .comparing import require_equal
from .cutting import cut
from .describing import update_config
from .fitting import Fitter, Misfit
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
    the modes that were traced, and must give what the masked model gives, unless a group is
    inexact.

    Args:
        module: The program.
        originals: Its tensors.
        transforms: Its transforms.
        groups: What `groups` returned for the module.
        config: For a transformers model: the entries of its config that change, as a dict, or a
            whole new config. It is refused if `from_pretrained` would load a model with other
            outputs. If loading would fail, it only warns.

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
    update_config(small, masked, config, analysis)
    return small


def _smaller(module: nn.Module, analysis: Analysis, removed: Array, compare: bool) -> nn.Module:
    small = cut(module, analysis, removed)
    try:
        fitter = Fitter(small, analysis, removed)
        fitter.fit(set())
        copies = fitter.share()
        if compare:
            require_equal(fitter.outputs, module, analysis)
    except Misfit as misfit:
        raise ValueError(
            f"These units cannot be cut out: {misfit}. Leave the tensors concerned out, with "
            "fr.prune.groups(exclude=...)."
        ) from None
    if copies:
        warnings.warn(
            f"{listing(copies)} are now copies, since their layers need different sizes in them. A "
            "later change of the shared one, such as set_attn_implementation, does not reach them.",
            stacklevel=3,
        )
    fitter.tidy()
    for name, parameter in small.named_parameters():
        parameter.data = parameter.data.to(module.get_parameter(name).dtype)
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
    """Return any choice of units that leaves these shapes."""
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
