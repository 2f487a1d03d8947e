"""A sample of `python -m tests.measure.architectures`."""

import pytest

import functional_reparam as fr
from tests.measure.architectures.jobs import JOBS, Case, our_verdict, verdict


@pytest.mark.parametrize("name", ["llama", "distilbert", "t5", "mixtral", "mamba", "resnet"])
def test_the_four_jobs_equal_a_loop(name):
    case = Case(name)
    found = {job: our_verdict(case, job, case.with_loops(job)) for job in JOBS}
    assert found == dict.fromkeys(JOBS, "right")


def test_the_sweep_can_tell_wrong_from_right():
    case = Case("distilbert")

    def without_mask(params, batch):
        return case.ours(params, batch | {"attention_mask": None})

    expected = case.with_loops("per_sample")
    assert verdict(case, "per_sample", expected, without_mask, fr.func.vmap).startswith("WRONG")
