"""Which tensors `rows=` chooses among, and checking them."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..._base import torch_private as private
from ..._base.errors import describe
from ..._base.product import Operation
from ..._base.protocol import Tensors
from ..._modules.operations import operation_of
from ..._weights.chain import Chain, Link
from ..._weights.derive import weights_of
from ..._weights.plan import Plan


def no_weight(chain: Chain) -> str:
    """Return the error for code that needs one weight where each row has its own."""
    return (
        f"With rows, {chain.name!r} has no single weight. But one is needed: a link follows "
        "the adapters, code outside its layer or a From reads it, or it is tied. Leave it "
        "without an adapter, or map a call for one row over the members with fr.func.vmap."
    )


def _trainable_keys(chain: Chain, link: Link) -> list[str]:
    owned = [key for key in link.keys.values() if key in chain.declared]
    return [key for key in owned if chain.declared[key].role == "trainable"]


def member_keys(chain: Chain, link: Link) -> list[str]:
    """Return the trainable keys of a link that can act on its layer's input."""
    return [] if link.transform.on_input is None else _trainable_keys(chain, link)


def adapter_keys(chain: Chain, link: Link) -> list[str]:
    """Return the trainable keys of a link, unless it samples or ranks, and so is no adapter."""
    is_adapter = link.traits.deterministic and not link.traits.peers
    return _trainable_keys(chain, link) if is_adapter else member_keys(chain, link)


def _keys(plan: Plan) -> dict[str, bool]:
    """Return each key of an adapter, and whether it must be a stack."""
    links = [(chain, link) for chain in plan.chains.values() for link in chain.links]
    return {key: bool(member_keys(*each)) for each in links for key in adapter_keys(*each)}


def stacked_keys(plan: Plan, tensors: Tensors) -> list[str]:
    """Return the keys that hold a member for each choice of `rows`."""
    return [
        key
        for key, must in plan.cached(_keys).items()
        if isinstance(tensors.get(key), Tensor)
        and (must or tensors[key].ndim == len(plan.shapes[key] or ()) + 1)
    ]


def check_members(plan: Plan, tensors: Tensors, strict: bool, rows: object) -> Tensors:
    """Do what `Plan.check` does, for originals whose adapters are stacks."""
    if not isinstance(rows, Tensor) or rows.dtype not in (torch.int32, torch.int64):
        came = rows.dtype if isinstance(rows, Tensor) else describe(rows)
        raise TypeError(f"rows must be a tensor of integers, not {came}.")
    if rows.ndim != 1 or not len(rows):
        raise ValueError(f"rows needs one entry for each row, but has shape {tuple(rows.shape)}.")
    for key, must in plan.cached(_keys).items():
        if must and key in plan.nested:
            raise ValueError(f"rows cannot choose a member of {key!r}, which has a chain.")
    stacks = {key: tensors[key] for key in stacked_keys(plan, tensors)}
    first = next(iter(stacks), "")
    for key, stack in stacks.items():
        if stack.shape[1:] != plan.shapes[key] or stack.shape[:1] != stacks[first].shape[:1]:
            raise ValueError(
                f"With rows, originals[{key!r}] must be a stack of members of shape "
                f"{plan.shapes[key]}, as many as in {first!r}, but it has shape "
                f"{tuple(stack.shape)}. Build it with torch.stack."
            )
    checked = plan.check(tensors | {key: t.detach()[0] for key, t in stacks.items()}, strict)
    if not stacks:
        raise ValueError(
            "rows chooses among stacked adapters, but there are none. Give transforms one such as "
            "fr.LoRA, and stack its trainable tensors with torch.stack."
        )
    count = len(stacks[first])
    if private.has_values(rows) and private.any_in_batch((rows < -1) | (rows >= count)):
        raise ValueError(f"rows must lie from -1 to {count - 1}, since there are {count} members.")
    return checked | stacks


class Choice:
    """Which member each row uses.

    Attributes:
        index: One member for each row, or -1 for none.
        count: The number of rows.
        chosen: The values of `index`, where Python can read them.
        has_base: Whether some row may go without adapters.
        stacks: By key, the tensors that hold all members.
    """

    def __init__(self, plan: Plan, tensors: Tensors, index: Tensor) -> None:
        self.index, self.count = index, len(index)
        self.chosen: list[int] | None = None
        if private.has_values(index) and not private.batch_levels(index):
            with private.without_modes_or_transforms():
                self.chosen = private.unwrapped(index).tolist()
        self.has_base = self.chosen is None or -1 in self.chosen
        self.stacks = {key: tensors[key] for key in stacked_keys(plan, tensors)}


@dataclass
class Adapted:
    """The weights that differ from row to row.

    Attributes:
        acting: Those whose adapters act on their layer's input.
        built: By a layer's index, those that are built for each member.
        built_keys: The stacks that the latter are made of.
        other_linear: The indices of the linear layers that have no such weight.
    """

    acting: list[str]
    built: dict[int, list[Chain]]
    built_keys: list[str]
    other_linear: list[int]


def find_adapted(
    plan: Plan, stacks: tuple[str, ...], has_base: bool, written: tuple[str, ...]
) -> Adapted:
    """Sort the weights that differ from row to row, and refuse those that cannot.

    An adapter that is no stack differs only if some row goes without adapters.
    """
    weights, chains = plan.cached(weights_of, written), []
    built: dict[int, list[Chain]] = {}
    for chain in plan.chains.values():
        keys = [adapter_keys(chain, link) for link in chain.links]
        differs = [any([has_base or key in stacks for key in own]) for own in keys]
        if True not in differs:
            continue
        chains.append(chain)
        if not all(keys[differs.index(True) :]) or chain.name in written:
            raise ValueError(no_weight(chain))
        if differs.index(True) < weights[chain.name].start:
            built[plan.owners[chain.name]] = []
    for chain in chains:
        if plan.owners[chain.name] in built:
            _require_buildable(plan, chain)
            built[plan.owners[chain.name]].append(chain)
    acting = [chain for chain in chains if plan.owners[chain.name] not in built]
    keys_built = [key for own in built.values() for c in own for key in c.reads if key in stacks]
    read = [key for other in plan.ordered.values() for key in other.sources]
    for chain in chains:
        if chain.name in read or any([key in read and key in stacks for key in chain.declared]):
            raise ValueError(no_weight(chain))
    owners = [plan.owners[chain.name] for chain in chains]
    layers = [(i, m) for i, m in enumerate(plan.survey.modules) if "forward" not in m.__dict__]
    linear = [i for i, m in layers if type(operation_of(m)) is Operation and i not in owners]
    return Adapted([chain.name for chain in acting], built, keys_built, linear)


def _require_buildable(plan: Plan, chain: Chain) -> None:
    """Refuse a weight unless one layer holds it, and can be run once for each member."""
    slot, layer = plan.survey.slots[chain.name], plan.survey.modules[plan.owners[chain.name]]
    sites, state = list(slot.sites.values()), vars(layer)
    is_alone = not state[private.BUFFERS] and not isinstance(layer, (nn.RNNBase, nn.RNNCellBase))
    is_simple = operation_of(layer) is not None or (is_alone and not state[private.CHILDREN])
    is_fixed = [link.traits.deterministic and not link.is_stateful for link in chain.links]
    if sites.count(sites[0]) < len(sites) or slot.kind != private.PARAMETERS:
        raise ValueError(no_weight(chain))
    if not is_simple or "forward" in state or not all(is_fixed):
        raise ValueError(
            f"With rows, {chain.name!r} has no single weight, so its layer must run once for each "
            "member. That takes a layer without submodules, buffers or state, and links that draw "
            "nothing. Leave it without an adapter, or map a call for one row over the members "
            "with fr.func.vmap."
        )
