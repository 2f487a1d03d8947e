import pytest
import torch
from torch import nn
from torch.func import grad, jvp, vmap
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.testing import assert_close

import functional_reparam as fr
from tests.oracle import Pruned, outputs, score

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")

OPTIONS = [
    {},
    {"num_layers": 2, "bidirectional": True, "batch_first": True},
    {"num_layers": 2, "bias": False},
]
LAYERS = [(kind, options) for kind in (nn.RNN, nn.GRU, nn.LSTM) for options in OPTIONS] + [
    (nn.RNN, {"nonlinearity": "relu"}),
    (nn.LSTM, {"proj_size": 2, "num_layers": 2, "bidirectional": True}),
    (nn.LSTM, {"proj_size": 2, "bias": False}),
]
CELLS = [
    (kind, {"bias": bias})
    for kind in (nn.RNNCell, nn.GRUCell, nn.LSTMCell)
    for bias in (True, False)
]
CELLS += [(nn.RNNCell, {"nonlinearity": "relu"})]


class Packing(nn.Module):
    def __init__(self, rnn):
        super().__init__()
        self.rnn = rnn

    def forward(self, x, state=None):
        first = self.rnn.batch_first
        packed = pack_padded_sequence(x, [2, 3, 1], first, enforce_sorted=False)
        output, state = self.rnn(packed, state)
        return pad_packed_sequence(output, first, -1.0, total_length=4)[0], state


def caller(case, form):
    """A function that runs a layer on one (3, 3, 3) input in the given form."""
    is_cell = isinstance(case.plain, nn.RNNCellBase)

    def prepare(x):
        x = x[0] if is_cell else x
        return x[0] if form == "unbatched" else x

    if form not in ("state", "packed"):
        return lambda layer, x: layer(prepare(x))
    with torch.no_grad():
        result = case.plain(prepare(torch.randn(3, 3, 3).double()))
    return lambda layer, x: layer(prepare(x), result if is_cell else result[1])


@pytest.mark.parametrize(
    ("kind", "options", "form"),
    [(*layer, form) for layer in LAYERS for form in ("plain", "state", "packed", "unbatched")]
    + [(*cell, form) for cell in CELLS for form in ("plain", "state", "unbatched")],
)
def test_against_torchs_layer(kind, options, form):
    wrap = Packing if form == "packed" else lambda layer: layer
    case = Pruned(lambda: wrap(kind(3, 4, **options)).double())
    call, xs = caller(case, form), torch.randn(2, 3, 3, 3).double()
    assert_close(outputs(call(case.net(), xs[0])), outputs(call(case.plain, xs[0])))

    def loss(params, x):
        return score(call(case.net(params), x))

    batched = vmap(lambda x: outputs(call(case.net(), x)))(xs)
    per_sample = vmap(grad(loss), (None, 0))(case.params, xs)
    for index, x in enumerate(xs):
        assert_close([part[index] for part in batched], outputs(call(case.plain, x)))
        expected = case.plain_gradients(score(call(case.plain, x)))
        assert_close({key: value[index] for key, value in per_sample.items()}, expected)

    # Forward over reverse, against central differences of the plain layer's gradient.
    x, direction = xs
    _, found = jvp(lambda x: grad(loss)(case.params, x), (x,), (direction,))
    up, down = (
        case.plain_gradients(score(call(case.plain, x + h * direction))) for h in (1e-6, -1e-6)
    )
    assert_close(found, {key: (up[key] - down[key]) / 2e-6 for key in up}, atol=1e-6, rtol=1e-5)
    twice = grad(lambda x: sum(g.sum() for g in grad(loss)(case.params, x).values()))(x)
    assert_close((twice * direction).sum(), sum(value.sum() for value in found.values()))


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_a_sequence_packed_outside_the_call():
    case, xs = Pruned(lambda: nn.LSTM(3, 4, bidirectional=True)), torch.randn(2, 3, 2, 3)
    packed = pack_padded_sequence(xs[1], [3, 1])
    expected = case.plain(packed)
    found = vmap(lambda x: outputs(case.net()(pack_padded_sequence(x, [3, 1]))))(xs)
    assert_close([part[1] for part in found], outputs(expected))
    found = grad(lambda params: score(case.net(params)(packed)))(case.params)
    assert_close(found, case.plain_gradients(score(expected)))


def test_lengths_that_cannot_be_packed_under_vmap():
    class Lengths(nn.Module):
        def forward(self, x, lengths):
            return pack_padded_sequence(x, lengths).data

    net, xs = fr.reparametrize(Lengths(), {}, {}), torch.ones(2, 3, 2, 1)
    with pytest.raises(RuntimeError, match="same sequence lengths"):
        vmap(net)(xs, torch.tensor([[3, 1], [2, 2]]))
    with pytest.raises(RuntimeError, match="decreasing order"):
        vmap(net, (0, None))(xs, torch.tensor([1, 3]))


def test_dropout_between_layers():
    x = torch.randn(5, 2, 3)
    Pruned(lambda: nn.LSTM(3, 4, 3, dropout=0.5)).check(x)
    certain = Pruned(lambda: nn.GRU(3, 4, 2, dropout=1.0))
    for training in (True, False):
        found = vmap(certain.net(training=training), randomness="same")(x[None])[0][0]
        assert_close(found, certain.plain.train(training)(x)[0])
    half = Pruned(lambda: nn.GRU(3, 4, 2, dropout=0.5))
    for randomness in ("same", "different"):
        one, two = vmap(half.net(), randomness=randomness)(torch.stack([x, x]))[0]
        assert torch.equal(one, two) == (randomness == "same")


def test_the_fused_kernel_runs_outside_torch_func_only():
    case, x = Pruned(lambda: nn.LSTM(3, 4)), torch.randn(1, 5, 2, 3)
    for run, fused in ((lambda: case.net()(x[0]), True), (lambda: vmap(case.net())(x), False)):
        run()  # The first call of a kind has torch check its arguments.
        with torch.profiler.profile() as profile:
            run()
        assert ("aten::lstm" in {event.name for event in profile.events()}) == fused


def test_a_cell_refuses_a_state_of_another_batch_size():
    net = Pruned(lambda: nn.GRUCell(3, 4)).net()
    with pytest.raises(RuntimeError, match="batch size"):
        vmap(net)(torch.ones(2, 5, 3), torch.ones(2, 1, 4))


def flattening(kind, flatten):
    class Flattening(kind):
        def forward(self, x):
            if flatten:
                self.flatten_parameters()
            return super().forward(x)

    return Flattening(8, 16, 2)


def test_flatten_parameters_never_sees_the_callers_tensors(monkeypatch):
    case, x = Pruned(lambda: flattening(nn.GRU, True), ["weight_hh_l0"]), torch.randn(5, 2, 8)
    expected = case.plain(x)
    monkeypatch.setattr(nn.RNNBase, "flatten_parameters", lambda self: pytest.fail("flattened"))
    assert_close(case.net()(x), expected)
    assert_close(vmap(case.net())(x[None])[0][0], expected[0])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.filterwarnings("ignore:RNN module weights")
@pytest.mark.parametrize("flatten", [False, True])
@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM])
def test_cudnn(kind, flatten):
    case = Pruned(lambda: flattening(kind, flatten).double().cuda(), ["weight_hh_l0"])
    xs = torch.randn(2, 5, 2, 8, dtype=torch.float64, device="cuda")
    addresses = [value.data_ptr() for value in case.params.values()]
    case.check(xs[0])
    found = vmap(grad(lambda p, x: score(case.net(p)(x))), (None, 0))(case.params, xs)
    assert_close(
        {k: v[1] for k, v in found.items()}, case.plain_gradients(score(case.plain(xs[1])))
    )
    assert addresses == [value.data_ptr() for value in case.params.values()]
    on_cpu = case.net(*fr.to((case.params, case.buffers), "cpu"))(xs[0].cpu())
    assert_close(fr.to(on_cpu, "cuda"), case.plain(xs[0]))
