"""Comparing `fr.func` with a loop and ordinary autograd, on one of torch's own samples.

Each check raises if ours differs, and raises `NoOracle` if torch itself cannot run the case.
"""

import contextlib
import warnings

import torch
from torch.func import grad, jvp
from torch.testing import assert_close
from torch.utils._pytree import tree_flatten, tree_leaves

import functional_reparam as fr
from tests.func.helpers import looped

MEMBERS = 3
STEP = 1e-6


class NoOracle(Exception):
    """Torch refuses the case in a plain call too."""


@contextlib.contextmanager
def oracle():
    try:
        yield
    except Exception as error:
        raise NoOracle from error


class Case:
    """A call, as a function from its tensors to a list of tensors."""

    def __init__(self, function, args, kwargs):
        self.function = function
        self.leaves, self.spec = tree_flatten((args, kwargs))
        self.places = [i for i, leaf in enumerate(self.leaves) if is_dense(leaf)]
        self.tensors = [self.leaves[i].detach() for i in self.places]
        self.floats = [i for i, tensor in enumerate(self.tensors) if tensor.is_floating_point()]

    def __call__(self, *tensors):
        leaves = list(self.leaves)
        for place, tensor in zip(self.places, tensors, strict=True):
            leaves[place] = tensor.clone()  # Some write their arguments.
        args, kwargs = self.spec.unflatten(leaves)
        return [each for each in tree_leaves(self.function(*args, **kwargs)) if is_dense(each)]

    def batches(self):
        """Yield stacks and their dimensions: of all tensors, of the first, and of all others.

        With three or four tensors, each is also stacked alone.
        """
        count = len(self.tensors)
        patterns = [(0,) * count, (0, *[None] * (count - 1)), (None, *[0] * (count - 1))]
        if count in (3, 4):
            patterns += [tuple(0 if i == j else None for j in range(count)) for i in range(count)]
        for dims in dict.fromkeys(patterns if count else []):
            if 0 in dims:
                pairs = zip(self.tensors, dims, strict=True)
                yield [tensor if dim is None else members(tensor) for tensor, dim in pairs], dims

    def scalar(self, *tensors):
        """A number that depends on every entry of every result."""
        results = [each for each in self(*tensors) if each.is_floating_point() or each.is_complex()]
        reals = [torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for x in results]
        return sum((x * ramp(x)).sin().sum() for x in reals) + torch.zeros((), dtype=torch.double)

    def with_floats(self, floats, tensors=None):
        given = dict(zip(self.floats, floats, strict=True))
        return [given.get(place, tensor) for place, tensor in enumerate(tensors or self.tensors)]

    def gradient(self, *tensors):
        """That of `scalar`, by ordinary autograd."""
        floats = [tensors[i].clone().requires_grad_() for i in self.floats]
        value = self.scalar(*self.with_floats(floats, tensors))
        return list(torch.autograd.grad(value, floats, materialize_grads=True))

    def differentiated(self):
        """Leave out of `floats` those that torch takes as constants, such as running statistics."""
        candidates, accepted = self.floats, []
        for place in candidates:
            self.floats = [place]
            with contextlib.suppress(Exception):
                if self.gradient(*self.tensors)[0].isfinite().all():
                    accepted.append(place)
        self.floats = accepted
        if not accepted:
            raise NoOracle
        return [self.tensors[place] for place in accepted]


def is_dense(value):
    return isinstance(value, torch.Tensor) and value.layout == torch.strided


def ramp(x):
    return torch.arange(1, x.numel() + 1, dtype=x.dtype).cos().reshape(x.shape)


def members(tensor):
    sizes = [1 - member / 16 for member in range(MEMBERS)]
    return torch.stack([tensor * size if tensor.is_floating_point() else tensor for size in sizes])


def loop(f, tensors, dims):
    def one(*member):
        given = iter(member)
        return f(*[t if dim is None else next(given) for t, dim in zip(tensors, dims, strict=True)])

    return looped(one, *[t for t, dim in zip(tensors, dims, strict=True) if dim == 0])


def mapped(f, tensors, dims):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return fr.func.vmap(f, dims, randomness="same")(*tensors)


def close(found, expected, tolerance=1e-6):
    assert_close(found, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


def values(case):
    for tensors, dims in case.batches():
        with oracle():
            expected = loop(case, tensors, dims)
        close(mapped(case, tensors, dims), expected)


def strides(case):
    """Under `grad`, which has no strides of its own as `vmap` has."""

    def orders(results):
        sized = [[(x.stride(d), d) for d in range(x.ndim) if x.shape[d] > 1] for x in results]
        return [[dim for _, dim in sorted(each)] for each in sized]

    with oracle():
        expected = orders([x for x in case(*case.tensors) if x.numel()])
    found = []

    def f(unused):
        found.append(orders([x for x in case(*case.tensors) if x.numel()]))
        return unused.sum()

    fr.func.sum_grad(lambda unused, _: f(unused), randomness="same")(torch.ones(1), torch.ones(1))
    assert found == [expected]


def errors(case):
    """Given a case that torch refuses."""
    try:
        case(*case.tensors)
    except Exception as error:
        expected = error
    else:
        raise NoOracle
    for tensors, dims in case.batches():
        found = None
        try:
            mapped(case, tensors, dims)
        except Exception as error:
            found = error
        assert type(found) is type(expected), f"{found!r} in place of {expected!r}"


def autocast(case):
    """The dtypes are the loop's, and the values are about as near to the exact ones."""
    for tensors, dims in case.batches():
        with oracle():
            exact = loop(case, tensors, dims)
            tensors = [x.float() if x.is_floating_point() else x for x in tensors]
            with torch.autocast("cpu", torch.bfloat16):
                expected = loop(case, tensors, dims)
        with torch.autocast("cpu", torch.bfloat16):
            found = mapped(case, tensors, dims)
        assert [x.dtype for x in found] == [x.dtype for x in expected]
        for ours, torchs, right in zip(found, expected, exact, strict=True):
            if right.is_floating_point() and right.numel() and torchs.isfinite().all():
                allowed = 4 * (torchs - right).abs().max() + 0.03 * right.abs().max() + 1e-3
                assert (ours - right).abs().max() <= allowed


def gradients(case):
    """With the gradient inside `vmap`, and outside it."""
    case.differentiated()
    for tensors, dims in case.batches():
        with oracle():
            expected = loop(case.gradient, tensors, dims)
        close(list(mapped(grad(case.scalar, tuple(case.floats)), tensors, dims)), expected)
        floats = [tensors[i].clone().requires_grad_() for i in case.floats]
        total = mapped(case.scalar, case.with_floats(floats, tensors), dims).sum()
        found = torch.autograd.grad(total, floats, materialize_grads=True)
        pairs = zip(expected, case.floats, strict=True)
        close(list(found), [each if dims[i] == 0 else each.sum(0) for each, i in pairs])


def recomputed(case):
    """`remat` under `grad`, and under ordinary autograd."""
    floats = case.differentiated()
    with oracle():
        expected = case.gradient(*case.tensors)
    again = fr.func.remat(case.scalar)
    close(list(grad(again, tuple(case.floats))(*case.tensors)), expected)
    floats = [each.clone().requires_grad_() for each in floats]
    found = torch.autograd.grad(again(*case.with_floats(floats)), floats, materialize_grads=True)
    close(list(found), expected)


def higher_derivatives(case):
    """Forward mode, and the three second derivatives, against differences of torch's gradient."""
    floats = case.differentiated()
    steps = [ramp(each) for each in floats]

    def moved(size):
        return case.with_floats([x + size * step for x, step in zip(floats, steps, strict=True)])

    def slope(size):
        return along(case.gradient(*moved(size)))

    def along(gradient):
        return sum((each * step).sum() for each, step in zip(gradient, steps, strict=True))

    def f(floats):
        return fr.func.vmap(lambda _: case.scalar(*case.with_floats(floats)), randomness="same")(
            torch.ones(2)
        ).mean()

    def forward(f):
        return lambda floats: jvp(f, (floats,), (steps,))[1]

    def reverse(f):
        return lambda floats: along(grad(f)(floats))

    with oracle():
        before, first, after = slope(-STEP), slope(0), slope(STEP)
        second = (after - before) / (2 * STEP)
        assert_close((after - first) / STEP, second, rtol=1e-2, atol=1e-2)  # There is no kink.
        # A padding row's gradient, for one, is no derivative.
        close((case.scalar(*moved(STEP)) - case.scalar(*moved(-STEP))) / (2 * STEP), first, 1e-3)
    close(forward(f)(floats), first)
    for outer, inner in [(reverse, reverse), (forward, reverse), (reverse, forward)]:
        close(outer(inner(f))(floats), second, 1e-3)
