import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _fresh_start():
    torch.manual_seed(0)
    torch.set_grad_enabled(True)  # So that one failure cannot spread.
    # torch compiles all callable objects through one function, with one limit of 8 recompilations.
    torch.compiler.reset()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """On an older torch, skip the tests that meet the library's refusal to be compiled there."""
    try:
        return (yield)
    except Exception as error:
        if torch.__version__ < "2.13" and "needs torch 2.13" in str(error):
            pytest.skip("compiling fr.reparametrize needs torch 2.13")
        raise
