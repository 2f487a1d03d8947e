import pytest
import torch
from torch import nn
from torch.func import grad, jvp, vmap
from torch.testing import assert_close

import functional_reparam as fr
from tests.call.helpers import NORMS, STATEFUL, WAYS_OUT, Custom, after_convolution, state_of
from tests.oracle import Pruned, score


@pytest.mark.parametrize("kind", STATEFUL)
def test_merged_updates_follow_an_ordinary_module(kind):
    case = after_convolution(STATEFUL[kind])
    net = case.net(return_updates=True)
    for x in torch.randn(3, 5, 2, 6):
        before = fr.clone(case.buffers)
        output, updates = net(x)
        assert_close(case.buffers, before, atol=0, rtol=0)
        case.buffers |= updates
        assert_close(output, case.plain(x))
        assert_close({key: case.buffers[key] for key in state_of(case)}, state_of(case))
    assert "0.weight_mask" not in updates


@pytest.mark.parametrize("kind", STATEFUL)
def test_dropping_state_raises(kind):
    case = after_convolution(STATEFUL[kind])
    before = fr.clone(case.buffers)
    with pytest.raises(RuntimeError, match=WAYS_OUT):
        case.net()(torch.randn(5, 2, 6))
    assert_close(case.buffers, before, atol=0, rtol=0)


@pytest.mark.parametrize("kind", NORMS)
def test_eval_mode_has_no_updates(kind):
    case, x = after_convolution(NORMS[kind]), torch.randn(5, 2, 6)
    output, updates = case.net(training=False, return_updates=True)(x)
    assert updates == {}
    assert_close(output, case.plain.eval()(x))


def test_state_that_is_absent_unused_or_nan_is_no_change():
    model = nn.ModuleDict(
        {"used": nn.BatchNorm1d(4, track_running_stats=False), "idle": nn.BatchNorm1d(4)}
    )
    model.register_buffer("missing", torch.tensor(float("nan")))
    x = torch.randn(3, 4)
    assert_close(
        fr.reparametrize(model, fr.init(model, {}), {}, method="used")(x), model["used"](x)
    )


def test_a_spectral_norm_whose_state_is_dropped_raises():
    layer, transforms = nn.Linear(1, 1), {"weight": fr.SpectralNorm()}
    with pytest.raises(RuntimeError, match=f"'weight_u', 'weight_v'.*{WAYS_OUT}"):
        fr.reparametrize(layer, fr.init(layer, transforms), transforms)(torch.ones(1))


@pytest.mark.parametrize("kind", NORMS)
def test_state_under_grad_and_vmap(kind):
    case, xs = after_convolution(NORMS[kind]), torch.randn(2, 5, 2, 6)

    def loss(params, x):
        output, updates = case.net(params, return_updates=True)(x)
        return score(output), updates

    batched = vmap(grad(loss, has_aux=True), (None, 0))(case.params, xs)
    for index, x in enumerate(xs):
        fresh = after_convolution(NORMS[kind])
        expected = fresh.plain_gradients(score(fresh.plain(x)))
        member = tuple({key: value[index] for key, value in part.items()} for part in batched)
        for grads, updates in (member, grad(loss, has_aux=True)(case.params, x)):
            assert_close(grads, expected, atol=1e-4, rtol=1e-4)
            assert_close(
                {key: (case.buffers | updates)[key] for key in state_of(fresh)}, state_of(fresh)
            )


@pytest.mark.parametrize("kind", ["batch", "instance", "functional", "rebound"])
@pytest.mark.parametrize("transform", ["grad", "vmap", "jvp"])
def test_dropping_state_raises_under_torch_func(kind, transform):
    case, x = after_convolution(STATEFUL[kind]), torch.randn(5, 2, 6)
    stacked = fr.apply(lambda t: torch.stack([t, t]), case.buffers)
    with pytest.raises(RuntimeError, match=WAYS_OUT):
        if transform == "grad":
            grad(lambda p: score(case.net(p)(x)))(case.params)
        elif transform == "jvp":
            jvp(case.net(), (x,), (x,))
        else:
            vmap(lambda b: case.net(buffers=b)(x))(stacked)


def test_a_shared_norm_layer_is_updated_at_each_use():
    def build():
        norm = nn.BatchNorm1d(4)
        return nn.Sequential(norm, nn.Linear(4, 4), norm)

    case, x = Pruned(build), torch.randn(5, 4)
    _, updates = case.net(return_updates=True)(x)
    case.plain(x)
    assert_close(updates, state_of(case))


@pytest.mark.parametrize(
    ("write", "transforms", "message"),
    [
        (
            lambda m, x: m.register_buffer("late", x),
            {},
            "creates the buffer 'late'.*persistent=False",
        ),
        (lambda m, x: setattr(m, "mean", None), {}, "removes the buffer 'mean'"),
        (lambda m, x: m.mean.add_(1), {"mean": torch.neg}, "writes the derived buffer 'mean'"),
    ],
)
def test_state_that_the_originals_cannot_hold(write, transforms, message):
    model = Custom(write)
    net = fr.reparametrize(model, fr.init(model, transforms), transforms, return_updates=True)
    with pytest.raises(RuntimeError, match=message):
        net(torch.ones(4))


def test_a_cache_may_be_made_during_the_call():
    model = Custom(lambda m, x: m.register_buffer("cache", x, persistent=False))
    fr.reparametrize(model, fr.init(model, {}), {})(torch.ones(4))
    assert not hasattr(model, "cache")


class ActNorm(nn.Module):
    """Sets a parameter from its first batch, and notes that in a buffer."""

    def __init__(self):
        super().__init__()
        self.shift = nn.Parameter(torch.zeros(2))
        self.register_buffer("is_set", torch.tensor(False))

    def forward(self, x):
        if not self.is_set:
            self.shift.data.copy_(-x.mean(0))
            self.is_set.fill_(True)
        return x + self.shift


def test_an_initialisation_from_data_is_returned_whole():
    model, x = ActNorm(), torch.randn(8, 2) + 5
    _, updates = fr.reparametrize(model, fr.init(model, {}), {}, return_updates=True)(x)
    assert_close(updates, {"is_set": torch.tensor(True), "shift": -x.mean(0)})
    model(x)
    assert_close(fr.reparametrize(model, fr.init(model, {}), {})(x), x - x.mean(0))


def test_a_generator_may_not_change_state():
    class Stream(nn.Sequential):
        def steps(self, xs):
            yield from map(self, xs)

    case, xs = Pruned(lambda: Stream(nn.Linear(4, 4), nn.BatchNorm1d(4))), torch.randn(2, 3, 4)
    found = list(case.net(method="steps", training=False)(xs))
    assert_close(found, list(case.plain.eval().steps(xs)))
    with pytest.raises(RuntimeError, match=r"generator that changes '1\.running_mean'"):
        list(case.net(method="steps", return_updates=True)(xs)[0])


def test_an_ensemble_with_cumulative_statistics():
    model, xs = nn.BatchNorm1d(4, momentum=None), torch.randn(3, 2, 5, 4)
    params, buffers = fr.init(model, {})
    buffers = fr.apply(lambda t: torch.stack([t, t]), buffers)
    step = vmap(lambda b, x: fr.reparametrize(model, (params, b), {}, return_updates=True)(x))
    for x in xs:
        buffers |= step(buffers, x)[1]
    assert_close(buffers["running_mean"], xs.mean((0, 2)))
    with pytest.raises(RuntimeError, match="same num_batches_tracked"):
        step(buffers | {"num_batches_tracked": torch.arange(2)}, xs[0])
