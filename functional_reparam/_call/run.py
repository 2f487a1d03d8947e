"""One call: originals, then derived weights, then a replica, then output and updates."""

import functools
from types import GeneratorType
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from .._base import torch_private as private
from .._base.protocol import Tensors
from .._base.tensors import surely_differ, tensors_in
from .._base.torch_private import BUFFERS
from .._modules.survey import Survey
from .._replica.replica import Replica
from .._weights.plan import Plan
from . import guards, norm_layers
from .kernels import with_composable_kernels
from .options import Options
from .sealed import is_sealed
from .state import changed
from .weights import CallWeights
from .writes import written_parameters, written_while_tracing


def run(
    plan: Plan,
    tensors: Tensors,
    options: Options,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> tuple[Any, Tensors]:
    """Call the module on checked originals."""
    survey, eager = plan.survey, not torch.compiler.is_compiling()
    guards.refuse_meta_weights(tensors, (args, kwargs))
    versions = private.versions(tensors.values()) if eager else []

    sealed = eager and options.method is None and is_sealed(survey)
    written = _written(survey, options.method, sealed)
    derived = CallWeights(plan, tensors, options, written, sealed and not private.in_torch_func())
    unwritten = {name: derived.built[name] for name in written}
    for name in written:
        derived.built[name] = _writable(unwritten[name], (args, kwargs))
    replica, buffers, statistics = _seat(plan, derived, options.training, sealed)

    first_node = private.next_node_number() if eager else 0
    try:
        with derived.running():
            output = _call(survey, replica.modules[0], buffers, options.method, args, kwargs)
    finally:
        replica.finish()
    if eager:
        guards.refuse_written(tensors, versions)
        if torch.is_grad_enabled() and not sealed:
            guards.refuse_escaped(survey, tensors, (args, kwargs), output, first_node)
        if isinstance(output, GeneratorType):
            output = guards.without_late_state(output, survey, replica.modules)

    if not sealed:
        guards.refuse_new_buffers(survey, replica.modules)
    after = _buffers_after(plan, derived, buffers)
    certain = derived.certain + list(statistics)
    updates = changed(tensors, derived.state | after, set(certain), options.return_updates)
    if eager and written:
        kept = [key for key in updates if key in after and key not in certain]
        guards.refuse_half_kept(survey, written, unwritten, derived.built, kept)
    # A recomputed checkpoint writes the replica's buffers once more.
    return output, {key: new.clone() if key in after else new for key, new in updates.items()}


def _written(survey: Survey, method: str | None, sealed: bool) -> dict[str, list[int]]:
    if torch.compiler.is_dynamo_compiling():
        return {name: [] for name in written_while_tracing(survey.modules[0], method)}
    return written_parameters(survey, method, sealed)


def _writable(weight: Tensor, arguments: object) -> Tensor:
    """A copy that is batched wherever an argument is, so that it can take in values from them."""
    if private.in_torch_func():
        for argument in tensors_in(arguments):
            weight = weight + argument.new_zeros((), dtype=weight.dtype, device=weight.device)
    return weight.clone()


def _seat(
    plan: Plan, derived: CallWeights, training: bool | None, sealed: bool
) -> tuple[Replica, Tensors, set[str]]:
    """The replica, its copies of the buffers by path, and a set for its norm layers to fill."""
    survey = plan.survey
    seated = derived.values()
    buffers: Tensors = {}
    for name, slot in survey.slots.items():
        if slot.kind == BUFFERS:
            seated[name] = seated[name].clone()
            for index, _, attribute in slot.sites.values():
                buffers[survey.paths[index] + attribute] = seated[name]
    replica = Replica(survey, seated, training, sealed=sealed)
    derived.seat(replica.modules)
    statistics: set[str] = set()
    if buffers:
        for path, twin in zip(survey.paths, replica.modules, strict=True):
            if isinstance(twin, private.NORM_LAYER):
                norm_layers.watch(twin, path, statistics)
    return replica, buffers, statistics


class _Method(nn.Module):
    """Lets `functional_call`, which only calls modules, reach another method."""

    def __init__(self, module: nn.Module, method: str) -> None:
        super().__init__()
        self.module, self.method = module, method

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return find_method(self.module, self.method)(*args, **kwargs)


def find_method(module: nn.Module, method: str) -> Any:
    """Follow a dotted name. None if it leads nowhere."""
    target: Any = module
    for part in method.split("."):
        target = getattr(target, part, None)
    return target


def _call(
    survey: Survey,
    root: nn.Module,
    buffers: Tensors,
    method: str | None,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """Run the replica. `buffers` is left holding what the forward made of each buffer."""
    target, prefix = (root, "") if method is None else (_Method(root, method), "module.")
    carried = {prefix + path: tensor for path, tensor in buffers.items()}

    call = functools.partial(functional_call, target, carried, tie_weights=False)
    output = with_composable_kernels(survey, call, args, kwargs)
    for path in list(buffers):
        buffers[path] = carried.get(prefix + path)  # type: ignore[assignment]
    return output


def _buffers_after(plan: Plan, derived: CallWeights, buffers: Tensors) -> Tensors:
    """The buffers after the call by key, if the originals can hold them."""
    survey = plan.survey
    after: Tensors = {}
    for path, new in buffers.items():
        name = survey.aliases[path].name
        if not isinstance(new, Tensor):
            raise RuntimeError(guards.no_place(path, "removes the buffer", "Keep it a tensor."))
        if name in after and new is not after[name] and surely_differ(after[name], new):
            raise RuntimeError(guards.no_place(path, "unties the buffer", "Write it in place."))
        if name not in plan.chains or not plan.chains[name].links:
            after[name] = new
        elif surely_differ(derived.built[name], new):
            raise RuntimeError(
                guards.no_place(path, "writes the derived buffer", "Drop its transform.")
            )
    return after
