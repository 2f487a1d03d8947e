"""Every way to nest derivatives and vmap, and the finite differences that each must match.

A function here takes a point, `(params, inputs)`, and returns a scalar. A derivative turns it into
its slope along a fixed random direction, which is again such a function, so they nest freely.
"""

import functools
import itertools

import torch
from torch import func
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves, tree_map

STEP = 1e-4
BATCHED = func.vmap
PARTS = {"params": (0,), "inputs": (1,), "both": (0, 1)}


def moved(point, direction, size):
    return tree_map(lambda value, step: value + size * step, point, direction)


def dot(leaves, direction):
    return sum((a * b).sum() for a, b in zip(leaves, tree_leaves(direction), strict=True))


def backward(f, point, direction):
    point = tree_map(lambda t: t if t.requires_grad else t.clone().requires_grad_(), point)
    leaves = tree_leaves(point)
    found = torch.autograd.grad(f(point), leaves, create_graph=True, materialize_grads=True)
    return dot(found, direction)


def last_backward(f, point, direction):
    point = tree_map(lambda t: t.clone().requires_grad_(), point)
    return dot(torch.autograd.grad(f(point), tree_leaves(point), materialize_grads=True), direction)


def dual(f, point, direction):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(tree_map(forward_ad.make_dual, point, direction))).tangent


def grad(f, point, direction):
    return dot(tree_leaves(func.grad(f)(point)), direction)


def jvp(f, point, direction):
    return func.jvp(f, (point,), (direction,))[1]


def jacrev(f, point, direction):
    """The forward runs once, and only the backward pass is under vmap."""
    rows = func.jacrev(lambda point: f(point) * torch.tensor([0.25, 0.75]).double())(point)
    return dot(tree_leaves(rows), direction)


def jacfwd(f, point, direction):
    """Only the tangents are batched."""
    along = func.jacfwd(lambda sizes: f(moved(point, direction, sizes.mean())))
    return along(torch.zeros(2, dtype=torch.float64)).sum()


def difference(f, point, direction):
    """Of fourth order. With two points, no step is both fine enough and clear of rounding."""
    near, far = (
        f(moved(point, direction, size)) - f(moved(point, direction, -size))
        for size in (STEP, 2 * STEP)
    )
    return (8 * near - far) / (12 * STEP)


def vmap(f, point, direction):
    pair = tree_map(lambda value, step: torch.stack([value, value + 0.1 * step]), point, direction)
    first, second = BATCHED(f)(pair)
    return first + 2 * second


def loop(f, point, direction):
    return f(point) + 2 * f(moved(point, direction, 0.1))


ORDINARY = {"backward": backward, "forward_ad": dual}
FUNCTIONAL = {"grad": grad, "jvp": jvp, "jacrev": jacrev, "jacfwd": jacfwd}
DERIVATIVES = ORDINARY | FUNCTIONAL
VMAPS = ["vmap:both", "vmap:inputs", "vmap:params"]


def torch_allows(steps):
    """Autograd's own calls do not run inside torch.func, and a dual level does not nest."""
    names = [step.partition(":")[0] for step in steps]
    if any(a not in ORDINARY and b in ORDINARY for a, b in itertools.pairwise(names)):
        return False
    return names[:1] != ["forward_ad"] or not {"forward_ad", "jvp", "jacfwd"} & set(names[1:])


def compositions():
    """Each as text, outermost step first. A step acts on the part after its colon, or on both."""
    found = []
    for order in range(3):
        for steps in itertools.product(DERIVATIVES, repeat=order):
            found.append(steps)
            for place, batching in itertools.product(range(order + 1), VMAPS):
                if not {"jacrev", "jacfwd"} & set(steps):
                    found.append((*steps[:place], batching, *steps[place:]))
            for part in ("params", "inputs") if order else ():
                if not {"jacrev", "jacfwd"} & set(steps):
                    found.append((f"{steps[0]}:params", *(f"{s}:{part}" for s in steps[1:])))
    return list(dict.fromkeys(" ".join(steps) for steps in found if torch_allows(steps)))


def _applied(step, parts, direction, f, point):
    """One step on some parts of the point, with the others held as they are."""
    parts = [part for part in parts if tree_leaves(point[part])] or [0, 1]

    def of_parts(chosen):
        return f(tuple(chosen[parts.index(i)] if i in parts else point[i] for i in (0, 1)))

    return step(of_parts, [point[i] for i in parts], [direction[i] for i in parts])


def canonical(composition):
    """The steps of the oracle. Compositions that must agree share them."""
    steps = [step.partition(":") for step in composition.split()]
    slopes = [("difference", part or "both") for name, _, part in steps if name != "vmap"]
    return (*slopes, *(("loop", part) for name, _, part in steps if name == "vmap"))


def evaluate(f, point, composition):
    """The value of a composition of `f`."""
    steps = [step.partition(":") for step in composition.split()]
    known = DERIVATIVES | {"vmap": vmap}
    chosen = [(known[name], part or "both") for name, _, part in steps]
    if chosen and chosen[0][0] is backward:
        chosen[0] = last_backward, chosen[0][1]
    return _nested(f, point, chosen)


def oracle(f, point, steps):
    """The same value from calls of `f` alone, given the `canonical` steps."""
    with torch.no_grad():
        known = {"difference": difference, "loop": loop}
        return _nested(f, point, [(known[name], part) for name, part in steps])


def _nested(f, point, steps):
    order = 0
    for step, part in reversed(steps):
        order += step not in (vmap, loop)
        generator = torch.Generator().manual_seed(0 if step in (vmap, loop) else order)
        draw = functools.partial(torch.randn, generator=generator, dtype=torch.float64)
        direction = tree_map(lambda value, draw=draw: draw(value.shape) / 2, point)
        f = functools.partial(_applied, step, PARTS[part], direction, f)
    return f(point)
