"""A save that is killed leaves nothing that outlives the next one."""

import os
import subprocess
import sys
import time

import torch

import functional_reparam as fr

WAITS_BEFORE_ITS_END = """
import os, sys, torch, functional_reparam as fr
os.replace = lambda *names: (print(flush=True), sys.stdin.read())
fr.save(sys.argv[1], {"w": torch.ones(9)}, {})
"""


def test_the_next_save_removes_it_but_spares_one_that_is_running(tmp_path):
    command = [sys.executable, "-c", WAITS_BEFORE_ITS_END, tmp_path / "step_1"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        fr.save(tmp_path / "step_2", {}, {})
        assert len(os.listdir(tmp_path)) == 2
        child.kill()
    fr.save(tmp_path / "step_3", {}, {})
    assert sorted(os.listdir(tmp_path)) == ["step_2", "step_3"]


def test_that_of_another_machine_goes_after_an_hour(tmp_path):
    for name, age in [
        (".new.1.00000000.fr-unfinished", 60),
        (".old.1.00000000.fr-unfinished", 4000),
    ]:
        (tmp_path / name).write_bytes(b"data")
        os.utime(tmp_path / name, (time.time() - age,) * 2)
    fr.save(tmp_path / "run", {"w": torch.ones(1)}, {})
    assert sorted(os.listdir(tmp_path)) == [".new.1.00000000.fr-unfinished", "run"]
