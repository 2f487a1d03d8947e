"""Random programs under each transform of `fr.func`, against a loop."""

import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.func import grad_and_value
from torch.testing import assert_close

import functional_reparam as fr
from tests.func.helpers import of_gradients, of_stacks
from tests.func.programs import OURS, by_loop, problem, programs, run, tolerance

pytestmark = pytest.mark.filterwarnings("ignore:fr.func.* ran as a loop")


def summed(gradients, values):
    return {key: each.sum(0) for key, each in gradients.items()}, values


def clipped(gradients, values):
    norms = torch.cat([each.flatten(1) for each in gradients.values()], 1).norm(dim=1)
    shares = (2 / norms).clamp(max=1)
    return {key: torch.tensordot(shares, each, 1) for key, each in gradients.items()}, values


def of_each(f, params, batch, **options):
    return fr.func.vmap(grad_and_value(f), (None, 0, 0), **options)(params, *batch)


def by_backward(f, params, batch, **options):
    own = {key: value.clone().requires_grad_() for key, value in params.items()}
    values = fr.func.vmap(f, (None, 0, 0), **options)(own, *batch)
    found = torch.autograd.grad(values.sum(), list(own.values()), materialize_grads=True)
    return dict(zip(own, found, strict=True)), values


def as_an_ensemble(f, params, batch, **options):
    stacks = {key: value.expand(len(batch[0]), *value.shape) for key, value in params.items()}
    values, pull = torch.func.vjp(lambda p: fr.func.vmap(f, **options)(p, *batch), stacks)
    return pull(torch.ones_like(values))[0], values


def by_sum_grad(f, params, batch, **options):
    return fr.func.sum_grad(f, **options)(params, *batch)


def statistics(f, params, batch, chunk_size, randomness):
    gradients, values = fr.func.per_sample_grad(f, randomness=randomness)(params, *batch)
    return of_gradients(gradients), values


ROUTES = {
    "per_sample_grad": (statistics, lambda stacks, values: (of_stacks(stacks), values)),
    "vmap of grad": (of_each, lambda *both: both),
    "an ensemble": (as_an_ensemble, lambda *both: both),
    "backward of vmap": (by_backward, summed),
    "sum_grad": (by_sum_grad, summed),
    "clipped": (functools.partial(by_sum_grad, max_norm=2), clipped),
}


@pytest.mark.parametrize("route", ROUTES)
@settings(max_examples=120)
@given(programs, st.sampled_from([3, 1, 5]), st.sampled_from([None, 2, 1]), st.integers(0, 99))
def test_a_program_gives_the_loops_result(route, program, count, chunk_size, seed):
    (ours, reduced), (params, batch, generators) = ROUTES[route], problem(seed, count)
    f = functools.partial(run, program, OURS)
    found = ours(f, params, batch, chunk_size=chunk_size, randomness=generators())
    expected = reduced(*by_loop(program, params, batch, generators()))
    assert_close(found, expected, **tolerance(program))
