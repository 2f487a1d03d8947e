"""Run the CUDA tests and a short benchmark in under 10 minutes, and end with a table.

    python -m tests.cuda [--device cpu]

Each part has a process of its own, since one CUDA error spoils all later work in its process.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from xml.etree import ElementTree

import torch

HERE = Path(__file__).parent
FILES = [*sorted(HERE.glob("test_*.py")), HERE.parent / "call" / "test_recurrent.py"]
ROWS = ["narrow, as_module", "ResNet", "LoRA step, distilgpt2"]
SECONDS_FOR_A_FILE, SECONDS_FOR_THE_BENCHMARK = 100, 150


def run(arguments, seconds):
    """Return what went wrong with a Python command, or an empty string."""
    try:
        code = subprocess.run([sys.executable, "-m", *arguments], timeout=seconds).returncode
    except subprocess.TimeoutExpired:
        return f"stopped after {seconds} s"
    return f"exit status {code}" if code else ""


def tested(file, device):
    """Return the number of passed tests, and what went wrong."""
    chosen = "not cpu" if device == "cuda" else "not (cuda] or cuda- or cudnn)"
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder) / "report.xml"
        options = ["-q", "--tb=short", "-k", chosen, f"--junitxml={report}"]
        problem = run(["pytest", *options, str(file)], SECONDS_FOR_A_FILE)
        cases = list(ElementTree.parse(report).iter("testcase")) if report.exists() else []
    failed = [c for c in cases if c.find("failure") is not None or c.find("error") is not None]
    skipped = [case for case in cases if case.find("skipped") is not None]
    passed = len(cases) - len(failed) - len(skipped)
    problems = [case.get("name") for case in failed] or [problem or ("" if passed else "none ran")]
    return passed, ", ".join(problems)


def benchmarked(device):
    arguments = ["tests.measure.benchmarks", "--device", device, "--seconds", "2", *ROWS]
    return "", run(arguments, SECONDS_FOR_THE_BENCHMARK)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    device = parser.parse_args().device
    if device == "cuda" and not torch.cuda.is_available():
        return "There is no CUDA device."
    table = []
    for file in [*FILES, None]:
        start = time.monotonic()
        passed, problem = tested(file, device) if file else benchmarked(device)
        table.append(
            (file.name if file else "benchmark", passed, time.monotonic() - start, problem)
        )
    name = torch.cuda.get_device_name() if device == "cuda" else "the CPU"
    print(f"\ntorch {torch.__version__} on {name}\n\n| part | passed | seconds | verdict |")
    print("|---|---|---|---|")
    for part, passed, seconds, problem in table:
        print(
            f"| {part} | {passed} | {seconds:.0f} | {f'FAILED: {problem}' if problem else 'ok'} |"
        )
    return int(any(problem for *_, problem in table))


sys.exit(main())
