"""Building a module that owns its originals."""

import warnings

import torch
from torch import Tensor, nn

from .._base.dicts import Originals, Transforms
from .._base.errors import describe, listing
from .._base.layout import ASSUMED
from .._base.protocol import Tensors
from .._base.tensors import is_inexact
from .._base.torch_private import BUFFERS, NON_PERSISTENT, PARAMETERS, is_compile_wrapper
from .._call.writes import find_writes
from .._modules.layers import statistics_of
from .._modules.survey import holder
from .._modules.unsupported import PART
from .._replica.references import References
from .._replica.replica import Replica
from .._weights.acting import acting_links
from .._weights.chain import Chain
from .._weights.derive import varies
from .._weights.plan import Plan, bind
from ._classes import convert
from ._frames import Calls, Part, lost_write
from ._sites import Site, Weight
from ._storage import METHODS, RootLedger, keep_ledger, take


def as_module(
    module: nn.Module,
    originals: Originals,
    transforms: Transforms,
    *,
    frozen_as_parameters: bool | None = None,
) -> nn.Module:
    """Return a new module that owns the originals as parameters and buffers.

    It is for whatever needs an `nn.Module`: DDP, `fully_shard`, a trainer. It is an instance of
    the class of `module`, with the same submodules, attributes and methods. Its `state_dict()` has
    exactly the keys of `originals`, and its `originals()` method returns them as
    `(params, buffers)`, and `load_originals(tensors)` copies some or all of them in. A call stores
    its own state updates. An attribute such as `layer.weight` is the derived weight;
    `get_parameter` gives what is stored.

    Args:
        module: The program. It is neither changed nor kept, and may be a skeleton.
        originals: What requires a gradient becomes a parameter, and the rest buffers. If nothing
            does, the first of two dicts is trained. Their memory is taken over and not copied, so
            training changes their values. Build optimizers from the result's `parameters()`.
        transforms: For each tensor name, a transform or a tuple of them, applied left to right.
        frozen_as_parameters: Hold frozen weights, such as the base under an adapter, as parameters
            without a gradient, as the module does. Pass True: `parameters()` and `.dtype` then see
            them, and `fully_shard` shards them. False makes them buffers, which an optimizer state
            that was saved that way needs. None is False with a warning, if any weight is frozen.

    Examples:
        >>> layer, transforms = nn.Linear(2, 1), {"weight": fr.Mask()}
        >>> net = fr.as_module(layer, fr.init(layer, transforms), transforms)
        >>> list(net.state_dict())
        ['weight', 'bias', 'weight_mask']
        >>> net.load_originals({"weight_mask": torch.tensor([[True, False]])})
        >>> net.weight != 0
        tensor([[ True, False]])
        >>> params, buffers = net.originals()
    """
    if frozen_as_parameters is not None and not isinstance(frozen_as_parameters, bool):
        raise TypeError(
            f"frozen_as_parameters must be True or False, not {describe(frozen_as_parameters)}."
        )
    plan, tensors = bind(module, originals, transforms)
    _refuse_unfit(plan)
    survey, written = plan.survey, set(find_writes(plan.survey, None, plan.chains).parameters)
    tensors, borrowed = take(plan, originals, tensors, written, bool(frozen_as_parameters))
    if frozen_as_parameters is None:
        _warn_of_hidden(plan, tensors)
    markers = {name: torch.empty(0) for name, chain in plan.chains.items() if chain.links}
    twins = Replica(survey, tensors | markers, lasting=True).modules
    repeats = _register(plan, tensors, twins)
    _convert_all(twins, _sites(plan, tensors, written, twins))
    _refuse_kept(twins, markers)
    keep_ledger(twins[0], RootLedger(keys=list(tensors), repeats=repeats, borrowed=borrowed))
    root: nn.Module = twins[0]
    return root


def _warn_of_hidden(plan: Plan, tensors: Tensors) -> None:
    names = [name for name, slot in plan.survey.slots.items() if slot.kind == PARAMETERS]
    hidden = [
        name for name in names if type(tensors.get(name)) is Tensor and is_inexact(tensors[name])
    ]
    if hidden:
        warnings.warn(
            f"The frozen weights {listing(hidden)} become buffers, which parameters() and code "
            "that asks for the model's dtype do not see. Pass frozen_as_parameters=True, or False "
            "to keep them as buffers.",
            stacklevel=3,
        )


def _refuse_unfit(plan: Plan) -> None:
    survey = plan.survey
    if is_compile_wrapper(survey.modules[0]):
        raise TypeError("The module is compiled. Pass the plain one, and compile the result.")
    if any(PART in vars(module) for module in survey.modules):
        raise TypeError(
            "The module is or contains a result of fr.as_module. Pass the plain module, with all "
            "its transforms."
        )
    for name in METHODS:
        if hasattr(survey.modules[0], name):
            raise ValueError(
                f"{survey.title} has an attribute {name!r}, which the method of that name would "
                "hide. Rename it, or wrap the module in another."
            )
    for name in statistics_of(survey) & plan.chains.keys():
        raise ValueError(lost_write(name))


def _refuse_kept(twins: list[nn.Module], markers: Tensors) -> None:
    """Raise if the copy still leads to a marker, which stood in for a derived tensor."""
    roots = [vars(twin) for twin in twins]
    if References(roots, map(id, markers.values())).leading:
        kept = [name for name in markers if References(roots, [id(markers[name])]).leading]
        raise ValueError(
            f"The module keeps {listing(kept)} in a container, closure or second attribute, where "
            "it would stay underived. Keep the layer there, and read its attribute in forward."
        )


def _place(plan: Plan, key: str) -> tuple[int, str]:
    """The module and attribute that a key points to, and so where a state dict puts it."""
    index, attribute = plan.survey.owner(key)
    if index is None:
        raise ValueError(
            f"The shared key {key!r} has a dot, but {key.rpartition('.')[0]!r} is no submodule "
            "that could hold it. Write it with underscores."
        )
    return index, attribute


def _register(plan: Plan, tensors: Tensors, twins: list[nn.Module]) -> dict[str, str]:
    """Put each original where its key points. Return the keys that second names would repeat."""
    survey, repeats = plan.survey, dict[str, str]()
    for slot in survey.slots.values():
        for index, kind, attribute in set(slot.sites.values()):
            del holder(twins[index], kind)[attribute]
            vars(twins[index])[NON_PERSISTENT].discard(attribute)
    paths: dict[int, list[str]] = {}
    for path, index in survey.by_path.items():
        paths.setdefault(index, []).append(path)
    for key, tensor in tensors.items():
        index, attribute = _place(plan, key)
        if key not in survey.slots and hasattr(twins[index], attribute):
            raise ValueError(
                f"The key {key!r} is already an attribute of the module. Give the transform a "
                "name= to set its keys apart."
            )
        kind = PARAMETERS if isinstance(tensor, nn.Parameter) else BUFFERS
        holder(twins[index], kind)[attribute] = tensor
        repeats |= {path + attribute: key for path in paths[index] if path + attribute != key}
    return repeats


def _sites(
    plan: Plan, tensors: Tensors, written: set[str], twins: list[nn.Module]
) -> list[dict[str, Site]]:
    """For each module, the attributes that are derived, or tied to a tensor stored elsewhere."""
    sites: list[dict[str, Site]] = [{} for _ in twins]
    for name in (*plan.survey.slots, *plan.nested):
        slot, home = plan.survey.slots.get(name), _place(plan, name)
        places = (
            [home] if slot is None else [(i, attribute) for i, _, attribute in slot.sites.values()]
        )
        if name not in plan.ordered and len(set(places)) == 1:
            continue
        weight = _weight(plan, name, tensors, name in written)
        for index, attribute in places:
            if weight.chain.links or (index, attribute) != home:
                owner = plan.owners.get(name, home[0])
                site = Site(weight, None if owner == index else twins[owner], {}, {})
                for key in weight.chain.reads:
                    at, called = _place(plan, key)
                    found = site.sources if key in weight.chain.upstream else site.stores
                    found[key] = None if at == index else twins[at], called
                sites[index][attribute] = site
    return sites


def _weight(plan: Plan, name: str, tensors: Tensors, written: bool) -> Weight:
    chain, slot = plan.ordered.get(name), plan.survey.slots.get(name)
    if chain is None:
        return Weight(Chain(name, tuple(tensors[name].shape), ASSUMED, ()))
    layer = plan.survey.modules[plan.owners[name]]
    acting = 0 if slot is None or written else acting_links(chain, slot, layer)[0]
    with torch.no_grad():
        given = chain.given(tensors)
    modes = varies(chain, given, False, acting), varies(chain, given, True, acting)
    return Weight(chain, acting, written, slot is not None and slot.kind == BUFFERS, modes)


def _convert_all(twins: list[nn.Module], sites: list[dict[str, Site]]) -> None:
    """Convert the root, and each module that reads a weight or contains one that does."""
    calls = Calls()
    sites_of = {id(twin): own.values() for twin, own in zip(twins, sites, strict=True)}
    for twin, own in zip(twins, sites, strict=True):
        below = {id(None), *map(id, twin.modules())}
        read = [site for child in twin.modules() for site in sites_of[id(child)]]
        inside = [site.weight for site in read]
        if twin is twins[0] or (inside and not is_compile_wrapper(twin)):
            builds = any(weight.builds_full_tensor for weight in inside)
            may_vary = any(True in weight.varies or weight.chain.upstream for weight in inside)
            places = [place for site in read for place in (site.stores | site.sources).values()]
            borrows = any(id(module) not in below for module, _ in places)
            convert(twin, Part(calls, own, twin is twins[0], builds), may_vary, borrows)
