"""Building a module that owns its originals."""

import torch
from torch import nn

from .._base.dicts import Originals, Transforms
from .._base.errors import describe, listing
from .._base.layout import ASSUMED
from .._base.protocol import Tensors
from .._base.torch_private import BUFFERS, NON_PERSISTENT, PARAMETERS, is_compile_wrapper
from .._call.writes import written_parameters
from .._modules.layers import statistics_of
from .._modules.survey import Slot, holder
from .._modules.unsupported import PART
from .._replica.references import References
from .._replica.replica import Replica
from .._weights.chain import Chain
from .._weights.factored import can_factor
from .._weights.plan import Plan, bind
from ._calls import Calls, Part, lost_write
from ._classes import convert
from ._storage import METHODS, Ledger, keep_ledger, take
from ._weights import Site, Weight


def as_module(
    module: nn.Module,
    originals: Originals,
    transforms: Transforms,
    *,
    frozen_as_parameters: bool = False,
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
            without a gradient. Those can be unfrozen later, and `fully_shard` shards them, while
            every rank has all buffers.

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
    if not isinstance(frozen_as_parameters, bool):
        raise TypeError(
            f"frozen_as_parameters must be True or False, not {describe(frozen_as_parameters)}."
        )
    plan, tensors = bind(module, originals, transforms)
    _refuse_unfit(plan)
    survey, written = plan.survey, set(written_parameters(plan.survey))
    tensors, borrowed = take(plan, originals, tensors, written, frozen_as_parameters)
    markers = {name: torch.empty(0) for name, chain in plan.chains.items() if chain.links}
    twins = Replica(survey, tensors | markers, lasting=True).modules
    sites: list[dict[str, Site]] = [{} for _ in twins]
    repeats: dict[str, str] = {}
    for name, slot in survey.slots.items():
        repeats |= _register(plan, slot, tensors, twins)
        if name in markers or len(set(slot.sites.values())) > 1:
            _add_sites(plan, slot, _weight(plan, slot, tensors, name in written), twins, sites)
    _convert_all(twins, sites)
    _refuse_kept(twins, markers)
    keep_ledger(twins[0], Ledger(list(tensors), repeats, borrowed))
    root: nn.Module = twins[0]
    return root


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


def _register(plan: Plan, slot: Slot, tensors: Tensors, twins: list[nn.Module]) -> dict[str, str]:
    """Put a tensor's originals where its first name points. Return their repeated keys."""
    first = slot.sites[slot.name]
    keys = plan.chains[slot.name].fields if slot.name in plan.chains else [slot.name]
    for index, kind, attribute in set(slot.sites.values()):
        del holder(twins[index], kind)[attribute]
        vars(twins[index])[NON_PERSISTENT].discard(attribute)
    store, repeats = twins[first[0]], {}
    for key in keys:
        attribute = key.rpartition(".")[2]
        if key != slot.name and hasattr(store, attribute):
            raise ValueError(
                f"The key {key!r} is already an attribute of the module. Give the transform a "
                "name= to set its keys apart."
            )
        kind = PARAMETERS if isinstance(tensors[key], nn.Parameter) else BUFFERS
        holder(store, kind)[attribute] = tensors[key]
        for alias, site in slot.sites.items():
            if site == first and alias != slot.name:
                repeats[alias.removesuffix(first[2]) + attribute] = key
    return repeats


def _weight(plan: Plan, slot: Slot, tensors: Tensors, written: bool) -> Weight:
    chain = plan.chains.get(slot.name)
    if chain is None:
        return Weight(Chain(slot.name, tuple(slot.tensor.shape), ASSUMED, ()), False, False, False)
    factored = not written and can_factor(chain, slot, plan.survey.modules[plan.owners[slot.name]])
    weight = Weight(chain, factored, written, slot.kind == BUFFERS)
    weight.probe(tensors)
    return weight


def _add_sites(
    plan: Plan, slot: Slot, weight: Weight, twins: list[nn.Module], sites: list[dict[str, Site]]
) -> None:
    store = slot.sites[slot.name][0]
    owner = plan.owners.get(slot.name, store)
    for name, (index, _, attribute) in slot.sites.items():
        if weight.chain.links or slot.sites[name] != slot.sites[slot.name]:
            others = [None if other == index else twins[other] for other in (store, owner)]
            sites[index][attribute] = Site(weight, *others)


def _convert_all(twins: list[nn.Module], sites: list[dict[str, Site]]) -> None:
    """Convert the root, and each module that reads a weight or contains one that does."""
    calls = Calls()
    sites_of = {id(twin): own.values() for twin, own in zip(twins, sites, strict=True)}
    for twin, own in zip(twins, sites, strict=True):
        below = {id(None), *map(id, twin.modules())}
        read = [site for child in twin.modules() for site in sites_of[id(child)]]
        inside = [site.weight for site in read]
        if twin is twins[0] or (inside and not is_compile_wrapper(twin)):
            varies = any(True in weight.varies for weight in inside)
            builds = any(len(weight.chain.links) > weight.factored for weight in inside)
            borrows = any(id(site.store) not in below for site in read)
            convert(twin, Part(calls, own, twin is twins[0], builds), varies, borrows)
