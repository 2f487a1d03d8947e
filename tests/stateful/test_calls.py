"""A weight has one value in a call, also when a checkpoint recomputes it after the call."""

import copy
import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import functional_reparam as fr
from tests.stateful.models import Blocks, flat, gradients, start, train, train_purely

VARYING = (fr.SpectralNorm(), fr.Dropout(0.4))
KEEP_PRODUCTS = functools.partial(
    create_selective_checkpoint_contexts, [torch.ops.aten.mm.default, torch.ops.aten.addmm.default]
)
CHECKPOINTS = {
    "reentrant": functools.partial(checkpoint, use_reentrant=True),
    "plain": functools.partial(checkpoint, use_reentrant=False),
    "selective": functools.partial(checkpoint, use_reentrant=False, context_fn=KEEP_PRODUCTS),
    "nested": lambda f, x: checkpoint(
        lambda y: checkpoint(f, y, use_reentrant=False).sin().asin(), x, use_reentrant=False
    ),
}


def directly(function, x):
    return function(x)


class Reuses(nn.Module):
    """One weight, read in two regions, between them, through a tie and with no call of a layer."""

    def __init__(self):
        super().__init__()
        self.layer, self.twin = nn.Linear(5, 5), nn.Linear(5, 5)
        self.twin.weight = self.layer.weight
        self.run = directly

    def region(self, x):
        x = nn.functional.dropout(self.layer(x).tanh(), 0.3)
        return (self.twin(x) @ self.layer.weight).tanh()

    def forward(self, x):
        x = self.twin(self.run(self.region, x))
        return self.run(lambda y: (self.layer(y) @ self.twin.weight).tanh(), x)

    def both(self):
        return self.layer.weight, self.twin.weight

    def fit(self, batches):
        train(lambda x: self.twin(self.layer(x)), batches, torch.optim.SGD(self.parameters(), 0.1))


def build(transform=VARYING):
    model = Reuses()
    originals, transforms = start(model, transform)
    return fr.as_module(model, fr.clone(originals), transforms), model, originals, transforms


def two_calls_then_backward(call, x):
    torch.manual_seed(1)
    loss = call(x).square().sum() + call(2 * x).sum()
    loss.backward()
    return loss, torch.rand(1)


@pytest.mark.parametrize("run", [directly, *CHECKPOINTS.values()], ids=["none", *CHECKPOINTS])
@pytest.mark.parametrize("transform", [VARYING, fr.WeightNorm()], ids=["varying", "fixed"])
def test_one_draw_and_one_iteration_a_call(transform, run):
    net, model, (params, buffers), transforms = build(transform)
    net.run, x = run, torch.randn(4, 5, requires_grad=True)
    pure = fr.reparametrize(model, (params, buffers), transforms, return_updates=True)

    def call(x):
        output, updates = pure(x)
        buffers.update(updates)
        return output

    assert_close(two_calls_then_backward(net, x), two_calls_then_backward(call, x))
    assert_close(gradients(net.originals()), gradients((params, buffers)), rtol=1e-4, atol=1e-5)
    assert_close(net.originals()[1], buffers)


def test_a_weight_is_derived_once():
    count = []
    net, *_ = build(lambda weight: count.append(1) or weight.tanh())
    count.clear()
    net(torch.randn(2, 5))
    assert len(count) == 1


def test_a_read_without_gradients_does_not_serve_the_next():
    net, *_ = build(fr.Mask())
    twin, x = copy.deepcopy(net), torch.randn(2, 5)

    @torch.no_grad()
    def look(layer, args):
        assert not layer.weight.requires_grad

    net.layer.register_forward_pre_hook(look)
    for module in (net, twin):
        torch.manual_seed(1)
        module(x).sum().backward()
    assert_close(gradients(net.originals()), gradients(twin.originals()))


def test_another_method_is_one_call():
    net, model, originals, transforms = build()
    pure = fr.reparametrize(model, originals, transforms, method="both", return_updates=True)
    torch.manual_seed(1)
    expected, updates = pure()
    torch.manual_seed(1)
    assert_close(net.both(), expected)
    assert_close(net.originals()[1], updates)


def test_a_method_that_trains_sees_its_own_steps():
    net, model, originals, transforms = build(fr.SpectralNorm())
    batches = torch.randn(3, 4, 5)
    net.fit(batches)
    chain = nn.Sequential()
    chain.layer, chain.twin = model.layer, model.twin
    sgd = functools.partial(torch.optim.SGD, lr=0.1)
    assert_close(dict(net.state_dict()), train_purely(chain, originals, transforms, batches, sgd))


def test_a_submodule_called_alone_is_a_call():
    net, *_ = build()
    before, x = net.layer.weight_u.clone(), torch.randn(2, 5)
    assert not torch.equal(net.twin(x), net.twin(x))
    assert not torch.equal(net.layer.weight_u, before)


def test_an_interrupted_call_leaves_nothing_behind():
    net, *_ = build(fr.Dropout(0.5))

    def interrupt(*args):
        raise KeyboardInterrupt

    with net.twin.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        net(torch.randn(2, 5))
    assert torch.equal(net.layer.weight, net.get_parameter("layer.weight"))


def test_threads_do_not_share_a_call():
    net, *_ = build(fr.Dropout(0.5))
    seen = []

    def look(*args):
        thread = threading.Thread(target=lambda: seen.append(net.layer.weight))
        thread.start()
        thread.join()

    net.twin.register_forward_hook(look)
    net(torch.randn(2, 5))
    assert torch.equal(seen[0], net.get_parameter("layer.weight"))


@pytest.mark.parametrize("kind", ["reentrant", "plain"])
def test_a_checkpoint_around_the_whole_call(kind):
    net, *_ = build(fr.Dropout(0.4))
    twin, x = copy.deepcopy(net), torch.randn(4, 5, requires_grad=True)
    two_calls_then_backward(functools.partial(CHECKPOINTS[kind], net), x)
    two_calls_then_backward(twin, x)
    assert_close(gradients(net.originals()), gradients(twin.originals()))

    net, *_ = build(fr.SpectralNorm())
    with pytest.raises(RuntimeError, match=r"'layer.weight'.*Checkpoint inside the module"):
        CHECKPOINTS[kind](net, x).sum().backward()


def test_a_forgotten_call_is_refused():
    net, *_ = build()
    net.run, x = CHECKPOINTS["plain"], torch.randn(1, 5)
    outputs = [net(x) for _ in range(65)]
    outputs[1].sum().backward()
    with pytest.raises(RuntimeError, match="within 64 calls"):
        outputs[0].sum().backward()


def test_blocks_wrapped_afterwards():
    model = Blocks()
    originals, transforms = start(model, fr.SpectralNorm())
    net, batches = fr.as_module(model, fr.clone(originals), transforms), torch.randn(3, 4, 6)
    net.blocks[0] = checkpoint_wrapper(net.blocks[0])
    train(net, batches)
    assert_close(flat(net.originals()), train_purely(model, originals, transforms, batches))


@pytest.mark.parametrize("inner", [True, False])
def test_nested_checkpoints_with_backward_on_another_thread(inner):
    """CUDA runs backward on a thread of its own, which numbers its nodes from zero."""

    class Nested(nn.Sequential):
        def forward(self, x, saving):
            for _ in range(200):
                x = x * 1.0
            if not saving:
                return self[1](self[0](x).tanh())
            return checkpoint(
                lambda x: checkpoint(self[1], self[0](x).tanh(), use_reentrant=inner),
                x,
                use_reentrant=True,
            )

    def gradients(saving):
        torch.manual_seed(0)
        module, found = Nested(nn.Linear(4, 4), nn.Linear(4, 4)), []
        transforms = dict.fromkeys(["0.weight", "1.weight"], fr.Dropout(0.5))
        net = fr.as_module(module, fr.init(module, transforms), transforms)
        with ThreadPoolExecutor(1) as device:
            for _ in range(12):
                net.zero_grad()
                loss = net(torch.randn(3, 4, requires_grad=True), saving).square().sum()
                device.submit(loss.backward).result()
                found.append([each.grad for each in net.parameters()])
        return found

    with ThreadPoolExecutor(1) as fresh:
        assert_close(fresh.submit(gradients, True).result(), gradients(False))
