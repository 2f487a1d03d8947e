"""What other libraries' modules do: their own `train`, casts, odd names and references."""

import copy

import pytest
import torch
from torch import nn
from torch.ao.quantization import FakeQuantize, PerChannelMinMaxObserver
from torch.testing import assert_close

import functional_reparam as fr
from tests.oracle import Pruned, snapshot

X = torch.linspace(-1, 2, 12).view(3, 4)


class Frozen(nn.Sequential):
    """Keeps its first two layers frozen in training."""

    def __init__(self):
        super().__init__(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4), nn.BatchNorm1d(4))

    def train(self, mode=True):
        super().train(mode)
        self[0].eval(), self[1].eval()
        if mode:
            self[0].requires_grad_(False)
        return self


@pytest.mark.parametrize("compiled", [False, True])
def test_training_runs_the_modules_own_train(compiled):
    model, transforms = Frozen().eval(), {"0.weight": fr.Dropout(0.5)}
    (params, buffers), before = fr.init(model, transforms), snapshot(model)
    net = fr.reparametrize(model, (params, buffers), transforms, training=True, return_updates=True)
    net = torch.compile(net, fullgraph=True, backend="eager") if compiled else net
    for _ in range(2):
        output, updates = net(X)
        assert_close(output, copy.deepcopy(model).train()(X))
        assert {key[0] for key in updates} == {"3"}
    output[0, 0].backward()
    assert params["0.bias"].grad is None and params["2.bias"].grad is not None
    assert snapshot(model) == before and all(each.requires_grad for each in params.values())


def test_a_train_that_merges_weights_writes_a_copy():
    class Merging(nn.Linear):
        is_merged = False

        def train(self, mode=True):
            if self.is_merged == mode:
                self.weight.data += -1 if mode else 1
                self.is_merged = not mode
            return super().train(mode)

        def forward(self, x):
            return super().forward(x) + (0 if self.is_merged else x.sum(1, keepdim=True))

    model = Merging(4, 4)
    params, _ = fr.init(model, {})
    assert_close(fr.reparametrize(model, params, {}, training=False)(X), model(X))
    assert_close(params, dict(model.named_parameters()))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("link", [fr.LoRA(2), fr.Mask(), ()], ids=repr)
def test_a_forward_that_casts_a_layer(link, dtype):
    class Router(nn.Sequential):
        def forward(self, x):
            return self[0].to(dtype)(x.to(dtype))

    model, transforms = Router(nn.Linear(4, 4)), {"0.weight": link}
    originals = fr.apply(
        lambda x: x + 1 if x.is_floating_point() else x, fr.init(model, transforms)
    )
    expected, before = fr.materialize(model, originals, transforms)(X), fr.clone(originals)
    assert_close(fr.reparametrize(model, originals, transforms)(X), expected, atol=1e-5, rtol=1e-5)
    assert_close(originals, before)


@pytest.mark.filterwarnings("ignore")
def test_an_observer_resizes_its_buffers():
    options = {"qscheme": torch.per_channel_affine, "ch_axis": 1}
    model = FakeQuantize(PerChannelMinMaxObserver, 0, 255, **options)
    plain, (params, buffers) = copy.deepcopy(model), fr.init(model, {})
    for x in (X, 2 * X):
        output, updates = fr.reparametrize(model, (params, buffers), {}, return_updates=True)(x)
        buffers |= updates
        assert_close((output, buffers), (plain(x), dict(plain.named_buffers())))


@pytest.mark.parametrize("make", [fr.reparametrize, fr.as_module, fr.materialize])
def test_a_name_with_a_dot_and_a_tuple_without_a_length(make):
    class Label(tuple):
        def __len__(self):
            raise NotImplementedError

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self._parameters["a.b"], self.labels = nn.Parameter(torch.eye(4)), [Label((1, [2]))]

        def forward(self, x):
            return x @ getattr(self, "a.b") * self.labels[0][1][0]

    case = Pruned(Model)
    assert_close(make(case.module, (case.params, case.buffers), case.transforms)(X), case.plain(X))


def test_a_layer_in_a_class_attribute_is_refused():
    class Model(nn.Sequential):
        def forward(self, x):
            return type(self).layers[0](x)

    model = Model(nn.Linear(4, 4))
    Model.layers = list(model)
    with torch.no_grad(), pytest.raises(RuntimeError, match=r"class attribute Model\.layers"):
        fr.reparametrize(model, fr.init(model, {}), {})(X)


def test_a_layer_in_another_file_is_refused_without_gradients_too(monkeypatch):
    class Model(nn.Sequential):
        def forward(self, x):
            return copy.kept(x)

    model = Model(nn.Linear(4, 4))
    monkeypatch.setattr(copy, "kept", model[0], raising=False)
    with torch.no_grad(), pytest.raises(RuntimeError, match=r"module's own '0\.weight'"):
        fr.reparametrize(model, fr.init(model, {}), {})(X)


def test_a_hook_on_a_parameter_is_refused():
    model = nn.Linear(4, 4)
    originals = fr.init(model, {})
    model.bias.register_hook(torch.neg)
    for use in (
        lambda: fr.init(model, {}),
        lambda: fr.as_module(model, originals, {}),
        lambda: fr.reparametrize(model, originals, {})(X),
    ):
        with pytest.raises(ValueError, match="'bias' has a gradient hook"):
            use()
    fr.reparametrize(model, dict(model.named_parameters()), {})(X).sum().backward()
    assert_close(model.bias.grad, torch.full([4], -3.0))


@pytest.mark.parametrize(
    ("layer", "x"),
    [(nn.Linear(4, 4), X), (nn.Conv1d(3, 4, 2), X), (nn.Embedding(4, 4), torch.arange(2))],
)
def test_a_sparse_weight_that_names_a_place_twice_is_refused(layer, x):
    transforms = {"weight": fr.compress.Sparse()}
    params, buffers = fr.init(layer, transforms)
    net = fr.reparametrize(layer, (params, buffers), transforms)
    assert_close(net(x), layer(x))
    buffers["weight_columns"][1] = 0
    with pytest.raises(ValueError, match="each column of a row once"):
        net(x)
