"""First and second derivatives in every mode, and `vmap` against a loop."""

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.func import grad, jvp, vmap

from .._base.protocol import Tensors
from ._subject import require, require_all_close

Function: TypeAlias = Callable[[Tensors], Tensor]
_Scalar: TypeAlias = Callable[[Tensor], Tensor]


class Plane:
    """Two random directions through a point, and a random loss on a function's result.

    Every derivative is then one number, so each nesting of modes costs one call. An error in any
    entry of a Jacobian or a Hessian shows in that number, but for chance.
    """

    def __init__(self, point: Tensors, keys: Sequence[str], result: Tensor) -> None:
        self.point = point
        self.directions = {
            key: [torch.randn_like(point[key]) * _size(point[key]) for _ in range(2)]
            for key in keys
        }
        self.size, self.probe = _size(result), torch.randn_like(result)
        self.zero = torch.zeros((), dtype=torch.float64, device=result.device)

    def loss(self, result: Tensor) -> Tensor:
        # Not linear, so that a backward formula is also differentiated in its incoming gradient.
        terms = (result * self.probe).real / self.size
        return (terms + terms * terms / 4).sum() / math.sqrt(result.numel())

    def at(self, function: Function, a: Tensor | float, b: Tensor | float) -> Tensor:
        moved = {key: self.point[key] + a * u + b * v for key, (u, v) in self.directions.items()}
        return self.loss(function(self.point | moved))

    def finite_differences(self, function: Function) -> tuple[float, float]:
        """Return the first derivative along one direction, and the mixed second derivative."""

        def slope(h: float, b: float) -> float:
            return (self.at(function, h, b) - self.at(function, -h, b)).item() / (2 * h)

        return slope(1e-6, 0.0), (slope(3e-5, 3e-5) - slope(3e-5, -3e-5)) / 6e-5

    def by_autograd(self, function: Function) -> tuple[float, float]:
        """Return the same two numbers from `torch.autograd.grad`."""
        a, b = self.zero.clone().requires_grad_(), self.zero.clone().requires_grad_()
        (first,) = gradients(self.at(function, a, b), [a], create_graph=True)
        return first.item(), gradients(first, [b])[0].item()

    def require_derivatives(
        self, function: Function, expected: tuple[float, float], source: str, share: float
    ) -> None:
        """Fail unless every way to take the two derivatives gives the expected ones."""
        zero, leaf = self.zero, self.zero.clone().requires_grad_()
        first = {"backward()": gradients(self.at(function, leaf, zero), [leaf])[0].item()}
        with forward_ad.dual_level():
            loss = self.at(function, forward_ad.make_dual(zero, zero + 1), zero)
            tangent = forward_ad.unpack_dual(loss).tangent
            first["forward_ad"] = 0.0 if tangent is None else tangent.item()
        second = {"double backward": self.by_autograd(function)[1]}
        for name, inner in _MODES.items():

            def slope(b: Tensor, inner: Callable[[_Scalar, Tensor], Tensor] = inner) -> Tensor:
                return inner(lambda a: self.at(function, a, b), zero)

            first[name] = slope(zero).item()
            for outer_name, outer in _MODES.items():
                second[f"{outer_name} of {name}"] = outer(slope, zero).item()
        allowed = share * (1 + abs(expected[0]) + abs(expected[1]))
        for order, found, right in (("first", first, expected[0]), ("second", second, expected[1])):
            wrong = [f"{v:.7g} by {k}" for k, v in found.items() if not abs(v - right) <= allowed]
            message = f"a {order} derivative is {right:.7g} by {source}, but {', '.join(wrong)}"
            require(not wrong, message)


_MODES: dict[str, Callable[[_Scalar, Tensor], Tensor]] = {
    "grad": lambda function, x: grad(function)(x),
    "jvp": lambda function, x: jvp(function, (x,), (torch.ones_like(x),))[1],
}


def _size(tensor: Tensor) -> float:
    return tensor.abs().square().mean().sqrt().nan_to_num().item() or 1.0


def gradients(loss: Tensor, leaves: Sequence[Tensor], create_graph: bool = False) -> list[Tensor]:
    """Run `torch.autograd.grad`, with zeros where the loss does not depend on a leaf."""
    if not loss.requires_grad or not leaves:
        return [torch.zeros_like(leaf) for leaf in leaves]
    return list(
        torch.autograd.grad(loss, leaves, create_graph=create_graph, materialize_grads=True)
    )


def as_leaves(tensors: Tensors, keys: Sequence[str]) -> Tensors:
    """Return copies of `keys` that require grad."""
    return {key: tensors[key].detach().clone().requires_grad_() for key in keys}


def require_vmap_is_loop(
    function: Callable[[Tensors], Tensors],
    points: Sequence[Tensors],
    keys: Sequence[str],
    what: str,
) -> None:
    """Batch `keys` over the points and share the rest. Every call draws the same numbers."""
    members = [{key: point[key] for key in keys} for point in points]

    def call(member: Tensors) -> Tensors:
        torch.manual_seed(1)
        return function(points[0] | member)

    looped = stack([call(member) for member in members])
    require_all_close(vmap(call, randomness="same")(stack(members)), looped, what)


def with_gradients(function: Function, plane: Plane) -> Callable[[Tensors], Tensors]:
    """Return a function that gives the result and its loss's gradients, through `torch.func`."""

    def both(tensors: Tensors) -> Tensors:
        def loss(leaves: Tensors) -> tuple[Tensor, Tensor]:
            result = function(tensors | leaves)
            return plane.loss(result), result

        found, result = grad(loss, has_aux=True)({key: tensors[key] for key in plane.directions})
        return {"the result": result} | {f"the gradient of {k!r}": v for k, v in found.items()}

    return both


def stack(points: Sequence[Tensors]) -> Tensors:
    return {key: torch.stack([point[key] for point in points]) for key in points[0]}
