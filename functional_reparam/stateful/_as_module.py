"""Building a module that owns its originals."""

import torch
from torch import Tensor, nn

from .._base.dicts import Originals, Transforms
from .._base.errors import listing, require_flag, require_generator
from .._base.layout import ASSUMED
from .._base.protocol import Tensors
from .._base.torch_private import BUFFERS, NON_PERSISTENT, PARAMETERS, is_compile_wrapper
from .._call import refuse_parameter_hooks
from .._call.valueless import meta_constants, refuse_meta_constants
from .._call.writes import find_writes
from .._modules.layers import statistics_of
from .._modules.replica.references import References
from .._modules.replica.replica import Replica
from .._modules.survey import tensor_dict
from .._modules.unsupported import PART
from .._weights.chain import Chain
from .._weights.derive import Weight, weights_of
from .._weights.plan import Plan, bind
from ._classes import convert
from ._frames import Calls, ModuleState, lost_write
from ._markers import mark
from ._sites import Site
from ._storage import METHODS, RootLedger, keep_ledger, take_originals


def as_module(
    module: nn.Module,
    originals: Originals,
    transforms: Transforms,
    *,
    frozen_as_parameters: bool = True,
    lazy: bool = False,
    generator: torch.Generator | None = None,
) -> nn.Module:
    """Return a new module that owns the originals as parameters and buffers.

    It is for whatever needs an `nn.Module`: DDP, `fully_shard`, a trainer. It is an instance of
    the class of `module`, with the same submodules, attributes and methods. Its `state_dict()` has
    the keys of `originals`, and markers if those are just a plain module's keys. `originals()`
    returns `(params, buffers)`, and `load_originals(tensors)` copies some or all in. A call stores
    its own state updates. An attribute such as `layer.weight` is the derived weight;
    `get_parameter` gives what is stored. A write into the weight, as by `nn.init`, reaches the
    originals through the chain's inverse, or raises.

    Args:
        module: The program. It is neither changed nor kept, and may be a skeleton.
        originals: What requires a gradient becomes a parameter, and the rest buffers. If nothing
            does, the first of two dicts is trained. Their memory is taken over and not copied, so
            training changes their values. A second module gets copies.
            Build optimizers from the result's `parameters()`.
        transforms: For each tensor name, a transform or a tuple of them, applied left to right.
        frozen_as_parameters: Hold frozen weights, such as the base under an adapter, as parameters
            without a gradient, as the module does. False makes them buffers, which
            `parameters()`, `.dtype` and `fully_shard` do not see. Only an optimizer state that was
            saved that way needs it.
        lazy: Drop each weight when its layer has run, and derive it again in backward, as in
            `reparametrize`.
        generator: For transforms that draw random numbers. The module keeps it, and so does a
            pickle, but not a state dict. None is torch's global generator.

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
    require_flag(frozen_as_parameters, "frozen_as_parameters")
    require_flag(lazy, "lazy")
    require_generator(generator)
    plan, tensors = bind(module, originals, transforms)
    _refuse_unfit(plan)
    refuse_parameter_hooks(plan.survey, {})
    refuse_meta_constants(plan.survey, meta_constants(plan.survey, None), tensors)
    survey, written = plan.survey, set(find_writes(plan.survey, None, plan.chains).parameters)
    tensors, borrowed = take_originals(plan, originals, tensors, written, frozen_as_parameters)
    markers = {name: torch.empty(0) for name, chain in plan.chains.items() if chain.links}
    twins = Replica(survey, tensors | markers, purpose="lasting").modules
    repeats = _register(plan, tensors, twins)
    _convert_all(
        twins, _sites(plan, _weights(plan, tensors, written), twins), Calls(lazy, generator)
    )
    for key in {
        key for chain in plan.ordered.values() for key in _changing_sources(plan, chain, written)
    }:
        index, attribute = _place(plan, key)
        vars(twins[0])[PART].read_buffers[key] = twins[index] if index else None, attribute
    _point_optimizers_at_originals(plan, twins, markers, tensors)
    _refuse_kept(twins, markers)
    mark(twins[0])
    keep_ledger(twins[0], RootLedger(keys=list(tensors), repeats=repeats, borrowed=borrowed))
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


def _point_optimizers_at_originals(
    plan: Plan, twins: list[nn.Module], markers: Tensors, tensors: Tensors
) -> None:
    """Have an optimizer that the module holds train a derived weight's originals in its place."""
    names = {id(marker): name for name, marker in markers.items()}
    for held in References([vars(twin) for twin in twins], names).leading.values():
        for group in held.param_groups if isinstance(held, torch.optim.Optimizer) else ():
            params: list[Tensor] = []
            for param in group["params"]:
                if id(param) not in names:
                    params.append(param)
                    continue
                if held.state.pop(param, None):  # type: ignore[attr-defined]
                    raise ValueError(
                        f"The module holds an optimizer with a state for {names[id(param)]!r}, "
                        "which does not fit its originals. Clear that state, or take it out."
                    )
                own = [tensors[key] for key in plan.chains[names[id(param)]].fields]
                params += [tensor for tensor in own if tensor.requires_grad]
            group["params"] = list(dict.fromkeys(params))
            group.pop("param_names", None)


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
    """Return the module and attribute that a key points to, and so where a state dict puts it."""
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
            del tensor_dict(twins[index], kind)[attribute]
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
        tensor_dict(twins[index], kind)[attribute] = tensor
        repeats |= {path + attribute: key for path in paths[index] if path + attribute != key}
    return repeats


def _sites(plan: Plan, weights: dict[str, Weight], twins: list[nn.Module]) -> list[dict[str, Site]]:
    """Return, for each module, the attributes that are derived, or tied to a tensor stored
    elsewhere.
    """
    sites: list[dict[str, Site]] = [{} for _ in twins]
    for name in (*plan.survey.slots, *plan.nested):
        slot, home = plan.survey.slots.get(name), _place(plan, name)
        places = (
            [home] if slot is None else [(i, attribute) for i, _, attribute in slot.sites.values()]
        )
        if name not in plan.ordered and len(set(places)) == 1:
            continue
        weight = weights.get(name) or Weight(
            Chain(name, tuple(plan.shapes[name] or ()), ASSUMED, ())
        )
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


def _weights(plan: Plan, tensors: Tensors, written: set[str]) -> dict[str, Weight]:
    """Return the weights, each knowing whether it varies.

    A graph needs that before it derives any.
    """
    weights, derived = weights_of(plan, written), dict[str, Tensor]()
    for weight in weights.values():
        with torch.no_grad():
            given = weight.chain.given(tensors, derived)
        least = 1 if _changing_sources(plan, weight.chain, written) else 0
        weight.varying = [max(least, weight.count_varying(given, mode)) for mode in (False, True)]
    return weights


def _changing_sources(plan: Plan, chain: Chain, written: set[str]) -> list[str]:
    """Return the module's tensors that a chain starts from, and that the forward may change."""
    slots, stored = plan.survey.slots, [key for key in chain.sources if key not in chain.upstream]
    return [k for k in stored if k in slots and (slots[k].kind == BUFFERS or k in written)]


def _convert_all(twins: list[nn.Module], sites: list[dict[str, Site]], calls: Calls) -> None:
    """Convert the root, and each module that reads a weight or contains one that does."""
    sites_of = {id(twin): own.values() for twin, own in zip(twins, sites, strict=True)}
    for twin, own in zip(twins, sites, strict=True):
        below = {id(None), *map(id, twin.modules())}
        read = [site for child in twin.modules() for site in sites_of[id(child)]]
        inside = [site.weight for site in read]
        if twin is twins[0] or (inside and not is_compile_wrapper(twin)):
            builds = any(weight.start for weight in inside)
            may_vary = any(any(weight.varying) or weight.chain.upstream for weight in inside)
            places = [place for site in read for place in (site.stores | site.sources).values()]
            borrows = any(id(module) not in below for module, _ in places)
            convert(twin, ModuleState(calls, own, twin is twins[0], builds), may_vary, borrows)
