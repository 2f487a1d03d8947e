"""Threads, interrupts and long runs."""

import gc
import itertools
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.func import vmap
from torch.testing import assert_close

import functional_reparam as fr
from tests.call.helpers import interrupted
from tests.oracle import Pruned, mlp, score, snapshot


def test_eight_threads_share_one_module():
    case, x = Pruned(mlp), torch.randn(2, 4)
    before = snapshot(case.module)
    members = [fr.apply(torch.randn_like, case.params) for _ in range(8)]
    expected = [case.net(params)(x) for params in members]

    def wrong(index):
        return sum(not torch.equal(case.net(members[index])(x), expected[index]) for _ in range(75))

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(8) as pool:
            assert sum(pool.map(wrong, range(8))) == 0
    finally:
        sys.setswitchinterval(interval)
    assert snapshot(case.module) == before


def global_state():
    return (
        torch.is_grad_enabled(),
        torch.is_autocast_enabled("cpu"),
        torch.backends.mkldnn.enabled,
        torch.backends.cudnn.enabled,
        torch.backends.mha.get_fastpath_enabled(),
        torch.overrides.has_torch_function((torch.ones(1),)),
    )


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("setting", ["plain", "autocast", "vmap"])
def test_an_interrupt_at_any_line_changes_nothing(setting):
    case = Pruned(lambda: nn.Sequential(nn.BatchNorm1d(2), nn.RNNCell(2, 2)), ["1.weight_hh"])
    net, x = case.net(return_updates=True), torch.randn(3, 2)
    before, originals = snapshot(case.module), fr.clone((case.params, case.buffers))

    def everywhere(x):
        state = global_state()
        for line in itertools.count():
            if not interrupted(lambda: net(x), line):
                break
            assert global_state() == state, line
        assert line > 100
        return x

    with torch.autocast("cpu", enabled=setting == "autocast"):
        vmap(everywhere)(x[None]) if setting == "vmap" else everywhere(x)
    assert snapshot(case.module) == before
    assert_close((case.params, case.buffers), originals, atol=0, rtol=0)
    assert_close(net(x)[0], case.plain(x))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.rnn, self.sizes = nn.BatchNorm1d(4), nn.GRU(4, 4), [4, 4]
        self.rnn.register_forward_hook(lambda layer, args, output: output[0])

    def forward(self, x):
        return self.rnn(self.norm(x))


@pytest.mark.parametrize(("build", "name"), [(mlp, "0.weight"), (Block, "rnn.weight_hh_l0")])
def test_nothing_outlives_a_call_even_without_the_collector(build, name):
    alive = weakref.WeakValueDictionary()

    def watched(weight):
        derived = 2 * weight
        alive[id(derived)] = derived
        return derived

    model, transforms, x = build(), {name: watched}, torch.randn(2, 4)
    originals = fr.init(model, transforms)

    def step():
        score(fr.reparametrize(model, originals, transforms, return_updates=True)(x)[0]).backward()

    step()
    gc.collect()
    gc.disable()
    try:
        objects = len(gc.get_objects())
        for _ in range(1000):
            step()
        assert not alive
        assert len(gc.get_objects()) - objects < 100
    finally:
        gc.enable()
