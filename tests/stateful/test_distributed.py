"""Two real gloo ranks. They start once, and run all checks of `ranks.py`."""

import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import functional_reparam as fr
from tests.stateful.models import train

if not torch.distributed.is_available():
    pytest.skip("this torch has no torch.distributed", allow_module_level=True)

from tests.stateful.ranks import CHECKS, adam, resumable, resume

fcntl = pytest.importorskip("fcntl")

ROOT = Path(__file__).parents[2]
ENVIRONMENT = os.environ | {
    "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
    "OMP_NUM_THREADS": "1",
    "PYTHONPATH": str(ROOT),
}


def run_all(commands, folder):
    """Run Python once for each command, all at once, and return what they printed."""
    log = folder / "log.txt"
    with log.open("w") as file:
        options = {"cwd": ROOT, "env": ENVIRONMENT, "stdout": file, "stderr": file}
        processes = [subprocess.Popen([sys.executable, *c], **options) for c in commands]
        try:
            codes = [process.wait(timeout=400) for process in processes]
        finally:
            for process in processes:
                process.terminate()  # torchrun passes this on to its workers.
                process.wait(timeout=60)
    assert not any(codes), log.read_text()
    return log.read_text()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "ranks"
    folder.mkdir(exist_ok=True)
    with (folder / "lock").open("w") as lock:  # The workers of pytest -n share one run.
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "log.txt").exists():
            run_all([["-m", "tests.stateful.ranks", str(folder), rank] for rank in "01"], folder)
    return folder


@pytest.mark.parametrize("name", CHECKS)
def test_on_two_ranks(folder, name):
    for rank in "01":
        failure = json.loads((folder / f"{rank}.json").read_text())[name]
        assert failure is None, f"On rank {rank}:\n{failure}"


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("layout", ["ddp", "whole"])
def test_saved_on_two_ranks_and_resumed_on_one(folder, layout):
    expected, batches = resumable(0)
    train(expected, batches, adam(expected))
    net, _ = resumable(1)
    optimizer = adam(net)
    resume(net, optimizer, folder / layout, no_dist=True)
    train(net, batches[2:], optimizer)
    assert_close(net.state_dict(), expected.state_dict())


@pytest.mark.parametrize(("layout", "share"), [("blocks", 0.5), ("ddp", 1)])
def test_the_example(tmp_path, layout, share):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    address = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    example = ["examples/distributed.py", "--quick", "--cpu", f"--layout={layout}"]
    printed = run_all([torchrun + address + example], tmp_path)
    assert float(re.search(r"accuracy: (\S+)", printed)[1]) > 0.7
    assert "sparsity: 0.800" in printed
    held, total = map(int, re.search(r"rank 0: (\d+) of (\d+)", printed).groups())
    assert held == share * total


def test_data_parallel_is_refused_by_name(monkeypatch):
    """torch's own `replicate`, with a copy in place of its broadcast between GPUs."""
    replicating = sys.modules["torch.nn.parallel.replicate"]
    monkeypatch.setattr(
        replicating, "_broadcast_coalesced_reshape", lambda xs, devices, detach=False: [xs, xs]
    )
    layer, transforms = torch.nn.Linear(2, 2), {"weight": fr.Mask()}
    assert len(replicating.replicate(layer, [0, 1])) == 2
    with pytest.raises(TypeError, match="Use DistributedDataParallel"):
        replicating.replicate(fr.as_module(layer, fr.init(layer, transforms), transforms), [0, 1])
