"""Making the originals from a module's tensors."""

from itertools import combinations

import torch
from torch import Tensor, nn

from .._base.dicts import Transforms
from .._base.errors import listing, suggest
from .._base.globs import Patterns, as_patterns, matches
from .._base.protocol import Field, Role, Tensors
from .._base.tensors import detached_copy, is_inexact
from .._base.torch_private import has_values, memory_of
from .._call import refuse_parameter_hooks
from .._modules.layers import statistics_of
from .._weights.chain import Chain
from .._weights.plan import Plan
from .starting import in_starting_order, refuse_unclaimed_stacks, start


def init(
    module: nn.Module,
    transforms: Transforms,
    *,
    trainable: Patterns | None = None,
    requires_grad: bool = True,
    copy: bool = True,
    generator: torch.Generator | None = None,
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Make fresh originals that derive to the module's weights, as `(params, buffers)`.

    Each link reproduces a weight that satisfies it, and projects any other. Every
    forward and inverse runs once, so mistakes surface here. What is frozen or a buffer in the
    module lands in `buffers`, except that an adapter's factors are always trainable.

    Args:
        module: Any module. It is read, never changed. One that is wholly on the meta device gives
            meta originals, for a checkpoint to be loaded into.
        transforms: For each tensor name, a transform or a tuple of them, applied left to right.
        trainable: One glob over keys, or several, that alone decides what goes into `params`.
            Running state and tensors that cannot have a gradient stay in `buffers`.
        requires_grad: False suits loops that use `torch.func.grad` alone.
        copy: False lets what lands in `buffers` share the module's memory.
        generator: For transforms that draw their first values.

    Examples:
        >>> params, buffers = fr.init(nn.Linear(3, 2), {"weight": (fr.Mask(), fr.WeightNorm())})
        >>> list(params), list(buffers)
        (['weight', 'weight_magnitude', 'bias'], ['weight_mask'])
    """
    plan = Plan(module, transforms)
    meta = [name for name, slot in plan.survey.slots.items() if slot.tensor.is_meta]
    if meta and len(meta) < len(plan.survey.slots):
        raise ValueError(
            f"The module has {listing(meta)} on the meta device, with no values to start from, "
            "beside real tensors. Load the weights first."
        )
    _refuse_shared_memory(plan)
    refuse_parameter_hooks(plan.survey, {})
    refuse_unclaimed_stacks(plan, plan.chains.values())
    tensors, roles = _started(plan, generator)
    Plan(module, transforms, tensors).check(tensors)

    able = [key for key in tensors if roles[key] != "state" and is_inexact(tensors[key])]
    if trainable is None:
        chosen = {key for key in able if roles[key] == "trainable"}
    else:
        chosen = _matching(as_patterns(trainable, "trainable"), able, list(tensors))
    params, buffers = {}, {}
    for key in roles:
        tensor = tensors.pop(key).detach()
        if key in chosen:
            params[key] = (
                detached_copy(tensor).requires_grad_() if requires_grad else detached_copy(tensor)
            )
        else:
            buffers[key] = (
                tensor if not copy and key in plan.survey.slots else detached_copy(tensor)
            )
    return params, buffers


def _started(plan: Plan, generator: torch.Generator | None) -> tuple[Tensors, dict[str, Role]]:
    """Return the first value of every key, and in the module's order what each is for."""
    slots, statistics = plan.survey.slots, statistics_of(plan.survey)
    tensors = {name: slot.tensor for name, slot in slots.items() if name not in plan.chains}
    chains: dict[str, Chain] = {}
    derived: Tensors = {}
    for chain in in_starting_order(plan):
        weight = slots[chain.name].tensor
        chains[chain.name], stored = start(plan, chain, weight, tensors, 0, generator, derived)
        tensors |= stored
    roles: dict[str, Role] = {}
    for name, slot in slots.items():
        frozen: Role = "state" if name in statistics else "fixed"
        like_weight: Role = "trainable" if slot.learns else frozen
        fields = chains[name].fields if name in chains else {name: Field(None)}
        for key, field in fields.items():
            if roles.get(key) != "trainable":  # A shared tensor trains if any owner does.
                roles[key] = like_weight if field.role in ("input", "weight") else field.role
    return tensors, roles


def _refuse_shared_memory(plan: Plan) -> None:
    by_memory: dict[int, list[str]] = {}
    for name, slot in plan.survey.slots.items():
        tensor = slot.tensor
        is_plain = type(tensor) is nn.Parameter and tensor.layout == torch.strided
        if is_plain and tensor.numel() and has_values(tensor):
            by_memory.setdefault(memory_of(tensor), []).append(name)
    for names in by_memory.values():
        for pair in combinations(names, 2):
            one, other = (plan.survey.slots[name].tensor for name in pair)
            moves = (
                one.requires_grad or other.requires_grad or not plan.chains.keys().isdisjoint(pair)
            )
            if moves and one is not other and _overlap(one, other):
                raise ValueError(
                    f"{pair[0]!r} and {pair[1]!r} are two parameters on the same memory, but their "
                    "originals would move apart. To tie them, use one Parameter, and transpose it "
                    "inside forward if need be, or derive one with fr.From. To part them, clone "
                    "one."
                )


def _overlap(one: Tensor, other: Tensor) -> bool:
    """Return whether two views of one memory have an entry in common."""
    starts = [int(each.storage_offset()) for each in (one, other)]
    ends = [
        start + 1 + sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True))
        for start, x in zip(starts, (one, other), strict=True)
    ]
    if max(starts) >= min(ends) or starts[0] == starts[1]:
        return starts[0] == starts[1]
    marks = torch.zeros(max(ends) - min(starts), dtype=torch.bool, device="cpu")
    marks.as_strided(one.shape, one.stride(), starts[0] - min(starts)).fill_(True)
    return bool(marks.as_strided(other.shape, other.stride(), starts[1] - min(starts)).any())


def _matching(patterns: tuple[str, ...], able: list[str], keys: list[str]) -> set[str]:
    for pattern in patterns:
        found = [key for key in keys if matches(key, [pattern])]
        if not found:
            hint = suggest(pattern, keys) or f" The keys are {listing(keys)}."
            raise ValueError(f"trainable={pattern!r} matches no key.{hint}")
        if set(found).isdisjoint(able):
            raise ValueError(
                f"trainable={pattern!r} matches only {listing(found)}. Running state and bool or "
                "integer tensors cannot be trained; for a mask, use Mask(real=True)."
            )
    return {key for key in able if matches(key, patterns)}
