"""A Python loop as the oracle, and every nesting of derivatives around a function."""

import torch
from torch.utils._pytree import tree_leaves, tree_map

from tests.sweep import compositions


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
