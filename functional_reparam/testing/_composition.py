"""Checks that a transform composes with autograd, `vmap` and the compiler."""

from collections.abc import Callable
from types import FunctionType

import torch
from torch import Tensor

from .._base.protocol import Tensors
from ._calculus import Plane, as_leaves, gradients, require_vmap_is_loop, with_gradients
from ._fast_paths import linear_paths
from ._subject import Start, Subject, require_all_close, require_close


def check_derivatives(subject: Subject) -> None:
    for dtype in subject.precise_dtypes:
        _require_derivatives(subject.start(dtype), subject.definition)


def _require_derivatives(
    start: Start, definition: Callable[[Tensors, Tensors], Tensor] | None
) -> None:
    point = start.moved()
    weight = start.derive(point)
    plane = Plane(point, start.keys(), weight)
    if definition is None:
        expected, source = plane.finite_differences(start.derive), "finite differences"
    else:
        require_close(weight, definition(point, point), "the weight against its definition")
        expected = plane.finite_differences(lambda tensors: definition(tensors, point))
        source = "finite differences of the definition"
    plane.require_derivatives(start.derive, expected, f"{source} in {start.dtype}", 1e-5)


def check_vmap(subject: Subject) -> None:
    for dtype in subject.precise_dtypes:
        _require_vmap(subject.start(dtype))


def _require_vmap(start: Start) -> None:
    points = start.variants(3)
    plane = Plane(points[0], start.keys(), start.derive(points[0]))

    def in_training(tensors: Tensors) -> Tensors:
        weight, updates = start.train(tensors)
        return {"the result": weight} | updates

    everything, both = list(start.tensors), with_gradients(start.derive, plane)
    require_vmap_is_loop(both, points, everything, "vmap against a loop")
    require_vmap_is_loop(in_training, points, everything, "vmap against a loop, in training")
    for key in everything if len(everything) > 1 else ():
        require_vmap_is_loop(in_training, points, [key], f"vmap over {key!r} alone")


def check_compile(subject: Subject) -> None:
    start = subject.start(subject.dtypes[0])
    point = start.moved()
    leaves = as_leaves(point, start.keys())
    tensors = point | leaves
    weight, updates = start.train(tensors)
    is_random = not torch.equal(weight, start.train(tensors)[0])
    has_modes = bool(updates) or not torch.equal(weight, start.derive(tensors))
    paths = linear_paths(start)

    def run(tensors: Tensors) -> Tensors:
        results = {"the weight": start.derive(tensors)}
        if has_modes:
            results["the weight in training"], updates = start.train(tensors)
            results.update(updates)
        if paths is not None:
            results["on_input()"] = paths.fast(paths.arguments | tensors)
        return results

    def outcome(function: Callable[[Tensors], Tensors]) -> Tensors:
        results = function(tensors)
        if is_random:  # A compiler may draw other numbers.
            del results["the weight in training"]
        torch.manual_seed(1)
        terms = [
            (value * torch.randn(value.shape, dtype=value.dtype).to(value.device)).real.sum()
            for value in results.values()
            if value.requires_grad
        ]
        found = gradients(sum(terms, torch.zeros(())), list(leaves.values()))
        return results | {f"the gradient of {k!r}": v for k, v in zip(leaves, found, strict=True)}

    # The compiler caches by code object and gives up on one that it has seen too often.
    unseen = FunctionType(run.__code__.replace(), run.__globals__, closure=run.__closure__)
    compiled = torch.compile(unseen, fullgraph=True, dynamic=False, backend=subject.backend)
    require_all_close(outcome(compiled), outcome(run), "compiled against eager")
