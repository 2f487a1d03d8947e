"""A Python loop as the oracle, and every nesting of derivatives around a function."""

import torch
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves, tree_map

from tests.measure.derivatives import compositions


def looped(f, *batch):
    """`f` on each member of the batch, stacked."""
    count = len(tree_leaves(batch)[0])
    results = [f(*tree_map(lambda x, i=i: x[i], batch)) for i in range(count)]
    return tree_map(lambda *leaves: torch.stack(leaves), *results)


def counted(f):
    """`f`, with the number of its calls in `.calls`."""

    def wrapper(*args, **kwargs):
        wrapper.calls += 1
        return f(*args, **kwargs)

    wrapper.calls = 0
    return wrapper


def a_point():
    return {"w": torch.randn(3, 3).double()}, [torch.randn(2, 3).double()]


def wrong_compositions(f, plain, point, chosen=None):
    """The compositions of `f` that differ from finite differences of `plain`, with their errors."""
    expected, wrong = {}, {}
    for composition in chosen or compositions.compositions():
        steps = compositions.canonical(composition)
        if steps not in expected:
            expected[steps] = compositions.oracle(plain, point, steps)
        try:
            error = (compositions.evaluate(f, point, composition) - expected[steps]).abs().item()
        except RuntimeError as problem:
            wrong[composition] = str(problem)[:200]
        else:
            if not error < 2e-5 * max(1, expected[steps].abs()):
                wrong[composition] = error
    return wrong


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return torch.from_numpy(x.detach().numpy() ** 3)

    @staticmethod
    def backward(ctx, gradient):
        return 3 * ctx.saved_tensors[0] ** 2 * gradient


SIGNS = torch.tensor([1.0, -1.0, 1.0, -1.0, 1.0])


def branching(x):
    return x.sin() if x.sum() > 0 else x.square()


def adds_in_place(x):
    total = torch.arange(3, dtype=x.dtype)
    total += x
    return total


READS = {
    "if": branching,
    "truth of a number": lambda x: x if x[0].relu() else -x,
    "item": lambda x: x * (x[0] > 0).item(),
    "int": lambda x: x * int(x[0].sign()),
    "tolist": lambda x: x * sum(x.sign().tolist()),
    "boolean index": lambda x: x[x.sign() * SIGNS[:3] > 0].sum(),
    "boolean index of integers": lambda x: x.long()[x.sign() * SIGNS[:3] > 0].sum(),
    "boolean write": lambda x: x.clone().index_put_((x > 0,), (x[x > 0] + 1)),
    "slice": lambda x: x[: (x[0] > 0) + 1].sum(),
    "arange": lambda x: x * torch.arange((x[0] > 0) + 2).sum(),
    "nonzero": lambda x: x * len((x > 0).nonzero()),
    "where": lambda x: x[torch.where(x > 0)[0]].sum(),
    "one_hot": lambda x: x * F.one_hot((x > 0).long()).sum(),
    "repeat_interleave": lambda x: x.repeat_interleave((x > 0).long() + 1).sum(),
    "equal": lambda x: x * torch.equal(x > 0, SIGNS[::2] > 0),
}


def _weights_and_directions(count, params):
    def ramp(like, *shape):
        return (
            torch.arange(torch.Size(shape).numel(), device=like.device).cos().view(shape).to(like)
        )

    return ramp(tree_leaves(params)[0].real, count), tree_map(
        lambda x: ramp(x, 3, *x.shape), params
    )


def of_gradients(gradients):
    """The four statistics of `per_sample_grad`."""
    weights, directions = _weights_and_directions(len(gradients), gradients.sum())
    return {
        "norms": gradients.norms(),
        "sum": gradients.sum(weights),
        "squares": gradients.sum_of_squares(),
        "dots": gradients.dots(directions),
    }


def of_stacks(stacks):
    """The same, from each member's whole gradient."""
    rows = torch.cat([x.reshape(len(x), -1) for x in tree_leaves(stacks)], 1)
    weights, directions = _weights_and_directions(len(rows), tree_map(lambda x: x[0], stacks))
    columns = torch.cat([x.reshape(3, -1) for x in tree_leaves(directions)], 1)
    return {
        "norms": rows.norm(dim=1),
        "sum": tree_map(lambda x: torch.tensordot(weights.to(x), x, 1), stacks),
        "squares": tree_map(lambda x: x.abs().square().sum(0), stacks),
        "dots": (rows.conj() @ columns.T).real,
    }
