"""Each example runs as a user would run it, and prints what it is there to show."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
NUMBER = r"\d+(?:\.\d+)?(?:e[-+]\d+)?|\bnan\b|\binf\b"


class Printed(str):
    def after(self, start):
        """Return the numbers that follow `start` on the only line that begins with it."""
        lines = [line.strip() for line in self.splitlines()]
        (line,) = (line for line in lines if line.startswith(start))
        return [float(number) for number in re.findall(NUMBER, line.removeprefix(start))]


@pytest.fixture
def run(tmp_path):
    def run(name, *options):
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        env = {"PYTHONPATH": path, "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
        command = [sys.executable, ROOT / "examples" / f"{name}.py", *options]
        done = subprocess.run(
            command, cwd=tmp_path, env=os.environ | env, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        print(done.stdout)
        return Printed(done.stdout)

    return run


@pytest.fixture
def quick(run, tmp_path):
    def quick(name, *options):
        printed = run(name, "--quick", "--plot", "curve.png", *options)
        assert [path.name for path in tmp_path.iterdir()] == ["curve.png"]
        assert (tmp_path / "curve.png").read_bytes().startswith(b"\x89PNG")
        return printed

    return quick


def test_quickstart(run):
    printed = run("quickstart")
    (dense,), (sparse,) = printed.after("dense accuracy:"), printed.after("90% sparse accuracy:")
    assert dense > 96 and sparse > 96
    assert printed.after("pruned to  0% with no fine-tuning:") == [dense]
    assert printed.after("pruned to 99% with no fine-tuning:")[0] < 60
    assert printed.after("per-sample gradients:") == [32, 300, 64, 0]
    assert printed.after("folded into a plain Sequential:") == [sparse]
    assert ", unchanged: True" in printed and "the module is unchanged: True" in printed


def test_lottery_tickets(quick):
    printed = quick("lottery_tickets")
    assert min(printed.after("0.0%")[::2]) > 92
    ticket, reinitialised, shuffled = printed.after("98.8%")[::2]
    assert ticket > reinitialised + 3 and reinitialised > shuffled + 10


def test_maml(quick):
    printed = quick("maml")
    for variant in ["plain", "masked", "weight-normed", "LoRA only"]:
        before, one_step, _, _, gradient_error = printed.after(variant)
        assert one_step < 0.8 * before
        assert gradient_error < 1e-6
    assert printed.after("implicit meta-gradient error:")[0] < 1e-5
    few, many = (
        printed.after(f"kB for {n} inner steps, implicit and unrolled:") for n in (10, 100)
    )
    assert many[0] < 1.05 * few[0] and many[1] > 2 * few[1]


def test_char_rnn(quick):
    printed = quick("char_rnn")
    assert printed.after("step  120:")[1] < printed.after("letter frequencies alone:")[0] - 0.7
    assert "in training mode agree: False" in printed and "in eval mode agree: True" in printed
    assert "changed the network: True" in printed and "changed its copy: False" in printed
    assert "resumed bit for bit: True" in printed
    *shape, error = printed.after("per-sample gradients:")
    assert shape == [8, 192, 48] and error < 1e-5


def test_sparse_lora(quick):
    printed = quick("sparse_lora", "--sparsity", "0.9")
    pruned, recovered = printed.after("90% sparse:")
    dense, tuned = printed.after("dense:")
    assert pruned > 1.1 * dense and recovered - dense < (pruned - dense) / 2
    assert printed.after("merged:") == [recovered, pytest.approx(90, abs=0.02)]
    in_peft, error = printed.after("in peft:")
    assert in_peft == tuned and error < 1e-4


def test_prune_distilgpt2(run, tmp_path):
    text = "Ünïcode, saved by Notepad.\r\n" * 40
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        (tmp_path / encoding).write_bytes(text.encode(encoding))
    printed = run("prune_distilgpt2", "--quick", "--text", "utf-8")
    rows = [line.rsplit(maxsplit=2) for line in printed.splitlines()[1:]]
    assert [sparsity for _, sparsity, _ in rows] == ["0%", "50%", "50%", "50%", "50%"]
    # A random model over bytes guesses about uniformly.
    assert all(200 < float(perplexity) < 320 for _, _, perplexity in rows)
    for encoding in ("utf-8-sig", "utf-16"):
        assert run("prune_distilgpt2", "--quick", "--text", encoding) == printed


def test_spectral_gan(quick):
    printed = quick("spectral_gan")
    lowest, highest, _ = printed.after("spectral norms over all steps:")
    assert lowest >= 1 and highest < 1.05
    assert printed.after("with the first state in place of the carried one:")[0] > 1.2
    assert printed.after("batches in the BatchNorm statistics:") == [200]
    assert "the modules are unchanged: True" in printed


def test_hypernetwork(quick):
    printed = quick("hypernetwork")
    # Predicting zero has an error of 4.2.
    assert printed.after("hypernetwork: 5-shot error")[0] < 2
    assert printed.after("MAML: 5-shot error")[0] < 3.5


def test_shrink_digits(quick):
    printed = quick("shrink_digits")
    dense, small, scratch = map(printed.after, ["dense:", "50% pruned:", "50% from scratch:"])
    assert small[0] == scratch[0] < 0.3 * dense[0]
    assert small[2] > 90


def test_ship_smollm(run):
    printed = run("ship_smollm", "--quick", "--steps", "20")
    stages = ["dense", "shrunk", "quantized", "packed", "recovered", "loaded"]
    dense, shrunk, quantized, packed, recovered, loaded = map(printed.after, stages)
    assert quantized[0] == packed[0] > recovered[0] == loaded[0] == printed.after("handed over")[0]
    assert dense[1] > shrunk[1] > 3 * packed[1]


def test_rigl_population(quick):
    printed = quick("rigl_population")
    assert "resumed bit for bit: True" in printed
    for sparsity in ("90.0%", "95.0%"):
        rigl, _, fixed, _, overlap = printed.after(sparsity)
        assert rigl > max(85, fixed) and overlap < 0.8


def test_private_training(run):
    printed = run("private_training", "--quick")
    (before,) = printed.after("before private training:")
    for arm, zeros in [("Opacus and peft", 0), ("(Mask, LoRA)", 0), ("(LoRA, Mask)", 50)]:
        accuracy, _, spent, found = printed.after(f"epsilon 8, {arm}:")
        assert accuracy > before + 25 and 7.9 < spent <= 8 and found == zeros
    for epsilon in (8, 4):
        gap, _, empty = printed.after(f"epsilon {epsilon}, largest difference from Opacus")
        assert gap < 1e-5 and (empty > 0) == (epsilon == 4)


def test_mislabelled(quick):
    printed = quick("mislabelled")
    assert printed.after("self-influence:")[0] > 0.7 * printed.after("of")[0]
