"""Runs `operator_checks.py` in a process of its own: torch's test tools change global settings."""

import subprocess
import sys
from pathlib import Path


def test_the_stand_ins_on_torchs_samples():
    checks = Path(__file__).with_name("operator_checks.py")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", str(checks)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=checks.parents[2])
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-2000:]
