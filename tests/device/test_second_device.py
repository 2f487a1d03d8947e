"""`checks.py` runs in a process of its own, because a device cannot be unregistered."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest


def run(*arguments):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-2000:]


@pytest.mark.skipif(not shutil.which("c++"), reason="the second device needs a C++ compiler")
def test_the_library_on_a_second_device():
    run("-m", "pytest", "-q", "--tb=short", Path(__file__).with_name("checks.py"))


def test_scoring_an_rnn_leaves_the_tf32_settings_alone():
    """These settings cannot be put back either."""
    code = """if True:
        import torch, functional_reparam as fr
        gru, transforms = torch.nn.GRU(2, 2).eval(), {"weight_hh_l0": fr.Mask()}
        cudnn, seen = torch.backends.cudnn, set()
        for precision in ("none", "ieee", "none"):
            torch.backends.fp32_precision = "ieee"
            seen.add((cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision, cudnn.enabled))
            torch.backends.fp32_precision = precision
            fr.prune.gradient_scores(
                gru, fr.init(gru, transforms), transforms, [torch.ones(1, 2)],
                lambda net, x: net(x)[0].sum(),
            )
        assert len(seen) == 1, seen
    """
    run("-c", code)
