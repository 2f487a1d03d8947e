"""What a forward keeps in plain attributes: state raises, a cache runs, and the module stays."""

import collections
import copy
import dataclasses
import enum
import threading
import types

import numpy as np
import pytest
import torch
import transformers as hf
from torch import nn
from torch.func import grad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import functional_reparam as fr
from tests.oracle import Pruned, snapshot

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
X = torch.linspace(-1, 2, 8).view(2, 4)
COMPILE = {"fullgraph": True, "backend": "eager"}


class Box:
    value = 0.0


@dataclasses.dataclass(slots=True)
class Slotted:
    value: float = 0.0


class Settings(dict):
    """A dict whose items are its attributes."""

    def __init__(self, **items):
        super().__init__(**items)
        self.__dict__ = self


class Holder(nn.Linear):
    """Runs `step(self, output)` after its product."""

    def __init__(self, step, held):
        super().__init__(4, 4)
        self.step, self.held = step, held

    def forward(self, x):
        return self.step(self, super().forward(x))


def holding(step, make):
    return Pruned(lambda: Holder(step, make()))


def assigns(change):
    def step(self, y):
        self.held = change(self.held, y.detach())
        return y + self.held

    return step


def in_value(self, y):
    self.held.value = self.held.value + 1
    return y * self.held.value


def in_item(self, y):
    self.held[0][0] += 1
    return y * self.held[0][0]


def appends(self, y):
    self.held.append(y.detach())
    return y + sum(self.held)


def through_data(self, y):
    self.held.data.lerp_(y.detach().mean(0), 0.01)
    return y - self.held


def for_evaluation(self, y):
    if self.training:
        self.held = y.detach().mean(0)
        return y
    return y - self.held


def builds_a_layer(self, y):
    if self.held is None:
        self.held = nn.Linear(4, 4)
    return self.held(y)


STATE = {
    "a carry": (assigns(torch.add), lambda: torch.zeros(4)),
    "a running maximum": (assigns(lambda old, y: old.maximum(y.max())), lambda: torch.zeros(())),
    "a first mean": (assigns(lambda old, y: y.mean() if old is None else old), lambda: None),
    "a counter": (assigns(lambda old, y: old + 1), int),
    "a helper": (in_value, Box),
    "a namespace": (in_value, lambda: types.SimpleNamespace(value=0)),
    "slots": (in_value, Slotted),
    "a subclass of dict": (in_value, lambda: Settings(value=0)),
    "a nested list": (in_item, lambda: ([0],)),
    "a default dict": (in_item, lambda: collections.defaultdict(collections.Counter)),
    "an array": (in_item, lambda: np.zeros((1, 1))),
    "a tensor": (in_item, lambda: torch.zeros(1, 1)),
    "a write through data": (through_data, lambda: torch.zeros(4)),
    "a history": (appends, lambda: collections.deque(maxlen=3)),
    "what evaluation reads": (for_evaluation, lambda: torch.zeros(4)),
    "a new layer": (builds_a_layer, lambda: None),
}


@pytest.mark.parametrize("name", STATE)
def test_state_raises_and_as_module_keeps_it(name):
    case = holding(*STATE[name])
    before = snapshot(case.module)
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"changes 'held'.*fr.as_module.*discard='held'"):
            case.net()(X)
    assert snapshot(case.module) == before
    net = fr.as_module(case.module, fr.clone((case.params, case.buffers)), case.transforms)
    runs = [(torch.manual_seed(0), each(X), each(2 * X))[2] for each in (net, case.plain)]
    assert_close(*runs)


@pytest.mark.parametrize("name", STATE)
def test_discarded_state_starts_anew_at_each_call(name):
    for _ in range(2):
        case = holding(*STATE[name])
        case.net(discard="h*")(3 * X)
        case.check(X, net=case.net(discard="h*"))


WAYS = {
    "grad": lambda net, x: grad(lambda x: net(x).sum())(x),
    "vmap": lambda net, x: torch.vmap(net)(x),
    "per sample": lambda net, x: fr.func.vmap(grad(lambda x: net(x).sum()))(x),
    "checkpoint": lambda net, x: checkpoint(net, x, use_reentrant=False).sum().backward(),
    "inference": lambda net, x: torch.inference_mode()(net)(x),
    "autocast": lambda net, x: torch.autocast("cpu")(net)(x),
}


def cached(self, y):
    if self.held.value is None:
        self.held.value = self.weight.sum(0)
    return y + self.held.value


def empty_box():
    box = Box()
    box.value = None
    return box


@pytest.mark.parametrize("way", WAYS)
def test_state_and_caches_are_told_apart_under_any_transform(way):
    with pytest.raises(RuntimeError, match="changes 'held'"):
        WAYS[way](holding(*STATE["a carry"]).net(), X)
    case = holding(cached, empty_box)
    found = WAYS[way](case.net(), X)
    assert_close(found, WAYS[way](case.plain, X))
    assert case.module.held.value is None


def records(self, y):
    self.held = y.softmax(-1)
    return y


CACHES = {
    "a product of weights": (cached, empty_box),
    "a record": (records, lambda: None),
    "a cast": (assigns(lambda old, y: old.to(y.dtype)), lambda: torch.ones(4).double()),
    "a table by shape": (lambda s, y: y + s.held.setdefault(y.shape, torch.ones_like(y)), dict),
}


@pytest.mark.parametrize("name", CACHES)
def test_a_cache_follows_each_calls_weights(name):
    case = holding(*CACHES[name])
    case.net(fr.apply(torch.neg, case.params))(X)
    case.check(X)


def test_nobody_sees_the_rehearsal():
    class Model(Holder):
        def forward(self, x, callback, cache):
            cache.append(callback(torch.rand((), generator=self.generator)))
            return super().forward(x) * torch.rand(())

    def callback(value):
        nonlocal count
        count += 1
        return value

    model, hooked, cache, count = Model(records, None), [], [], 0
    model.generator, twin = torch.Generator().manual_seed(1), torch.Generator().manual_seed(1)
    model.register_forward_hook(lambda *_: hooked.append(1))
    net = fr.reparametrize(model, fr.init(model, {}), {})
    torch.manual_seed(0)
    net(X, callback, cache)
    after = torch.rand(())
    assert (len(hooked), count) == (1, 1) and cache == [torch.rand((), generator=twin)]
    assert torch.equal(model.generator.get_state(), twin.get_state())
    assert after == torch.rand(2, generator=torch.manual_seed(0))[1]


@pytest.mark.parametrize("reduce", [torch.sum, lambda y: y.sum(1), lambda y: {"kl": y.sum()}])
def test_a_loss_term_that_is_left_on_self(reduce):
    def step(self, y):
        self.held = reduce(y.square())
        return y

    case = holding(step, float)
    with pytest.raises(RuntimeError, match="loss term in 'held'"):
        case.net()(X)
    with pytest.raises(RuntimeError, match="loss term in 'held'"):
        grad(lambda params: case.net(params)(X).sum())(case.params)
    case.check(X, net=case.net(discard="held"))


def test_a_term_that_the_output_has_is_only_a_record():
    def step(self, y):
        self.held = y.square().sum()
        return y.sum() + self.held

    holding(step, float).check(X)


class Kind(enum.Enum):
    FAST = 1


DEFAULT = Box()


def test_services_and_constants_stay_the_users_own():
    def step(self, y):
        kind, default, log = self.held
        log.lines.append("called")
        return y if kind is Kind.FAST and default is globals()["DEFAULT"] else None

    log = types.SimpleNamespace(lock=threading.Lock(), lines=[])
    model = Holder(step, (Kind.FAST, DEFAULT, log))
    assert fr.reparametrize(model, fr.init(model, {}), {})(X) is not None
    assert log.lines == ["called"]


def test_a_large_tensor_is_shared_until_a_call_writes_it():
    addresses = []

    def step(self, y):
        addresses.append(self.held.data_ptr())
        return y + (self.held.add_(1)[0] if len(y) == 1 else 0)

    model = Holder(step, torch.zeros(2**17))
    net = fr.reparametrize(model, fr.init(model, {}), {})
    net(X), net(X)
    assert [each == model.held.data_ptr() for each in addresses] == [False, True]
    with pytest.raises(RuntimeError, match="wrote into the module's own 'held'"):
        net(X[:1])


@pytest.mark.parametrize("made", [lambda w: 2 * w, lambda w: w.data])
def test_a_value_that_was_made_from_the_modules_weight_is_refused(made):
    model = Holder(lambda self, y: y @ self.held, None)
    model.held = made(model.weight)
    with torch.no_grad(), pytest.raises(RuntimeError, match=r"'held'.*module's own 'weight'"):
        fr.reparametrize(model, fr.init(model, {}), {})(X)


@pytest.mark.parametrize("make", [fr.reparametrize, fr.as_module, fr.materialize])
def test_a_cache_that_train_empties_is_not_taken_from_the_dense_model(make):
    class Model(Holder):
        def train(self, mode=True):
            self.held.value = None if mode else self.held.value
            return super().train(mode)

    case = Pruned(lambda: Model(cached, empty_box()).eval())
    with torch.no_grad():
        make(case.module, fr.clone((case.params, case.buffers)), case.transforms)(X)
        case.module(X)
        found = make(case.module, (case.params, case.buffers), case.transforms)(X)
    assert_close(found, case.plain(X))
    assert_close(case.module.held.value, case.module.weight.sum(0))


@pytest.mark.parametrize("name", ["a carry", "a counter", "a helper", "a nested list", "a tensor"])
def test_a_compiled_call_loses_no_state(name):
    case = holding(*STATE[name])
    before = snapshot(case.module)
    with pytest.raises(Exception, match="changes 'held'"):
        torch.compile(case.net(), **COMPILE)(X)
    assert_close(torch.compile(case.net(discard="held"), **COMPILE)(X), case.plain(X))
    assert snapshot(case.module) == before


def test_a_compiled_call_takes_a_cache_that_an_eager_call_has_shown():
    case = holding(cached, empty_box)
    case.net()(X)
    case.check(X, net=torch.compile(case.net(), **COMPILE))


@pytest.mark.parametrize("compiled", [False, True])
def test_a_classifier_of_transformers_keeps_its_config(compiled):
    config = hf.DistilBertConfig(vocab_size=9, dim=8, hidden_dim=8, n_layers=1, n_heads=2)
    model = hf.DistilBertForSequenceClassification(config).eval()
    plain, net = copy.deepcopy(model), fr.reparametrize(model, fr.init(model, {}), {})
    batch = {"input_ids": torch.randint(9, (2, 3)), "labels": torch.tensor([0, 1])}
    found = (torch.compile(net, **COMPILE) if compiled else net)(**batch)
    assert_close(found.loss, plain(**batch).loss)
    assert (model.config.problem_type, plain.config.problem_type is None) == (None, False)


def test_analyses_leave_the_module_alone():
    model = nn.Sequential(Holder(through_data, torch.zeros(4)), nn.Linear(4, 4), nn.Linear(4, 2))
    transforms, before = {"1.weight": fr.Mask()}, snapshot(model)
    originals = fr.init(model, transforms)
    fr.prune.groups(model, X)
    fr.prune.gradient_scores(model, originals, transforms, [X], lambda net, x: net(x).sum())
    fr.prune.wanda_scores(model, originals, transforms, [X])
    assert snapshot(model) == before


def test_weights_that_are_rescaled_once_are_a_cache():
    def step(self, y):
        if not self.held:
            self.held = True
            self.bias.data.div_(2)
        return self.bias * torch.ones_like(y)

    case = holding(step, bool)
    output, updates = case.net(return_updates=True)(X)
    assert_close((output, updates), (case.plain(X), {}))
