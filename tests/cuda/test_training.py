"""Training and `fr.func` on a device, each against a plain module or a loop on that device."""

import copy

import pytest
import torch
from torch import nn
from torch.func import grad
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import functional_reparam as fr
from tests.cuda.helpers import CLOSE, on_each_device

pytestmark = on_each_device


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.add(func.overloadpacket.__name__)
        return func(*args, **(kwargs or {}))


@pytest.mark.filterwarnings("ignore:RNN module weights are not part")
@pytest.mark.parametrize("make", [fr.reparametrize, fr.as_module])
@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
def test_a_recurrent_layer_trains_as_a_plain_one(device, kind, make):
    """The plain layer gets the weights written in, and the chain rule is applied by hand."""
    rnn = kind(6, 8, 2, bidirectional=True)
    transforms = {"weight_hh_l0": fr.Mask(), "weight_ih_l1": fr.WeightNorm()}
    params, buffers = fr.init(rnn, transforms)
    buffers |= fr.prune.masks(rnn, (params, buffers), transforms, 0.5)
    params, buffers = fr.to((params, buffers), device)
    plain, own = copy.deepcopy(rnn).to(device), fr.clone(params)
    net = make(rnn, (params, buffers), transforms)
    held = net.originals()[0] if make is fr.as_module else params
    optimizer = torch.optim.SGD([*held.values(), *own.values()], lr=0.05)
    for x in torch.randn(5, 7, 3, 6, device=device):
        optimizer.zero_grad()
        with Operators() as seen:
            output = net(x)[0]
        output.sin().sum().backward()
        assert ("_cudnn_rnn" in seen.names) == (device == "cuda")

        weights = dict(own)
        weights["weight_hh_l0"] = own["weight_hh_l0"] * buffers["weight_hh_l0_mask"]
        lengths = weights.pop("weight_ih_l1_magnitude").view(-1, 1)
        weights["weight_ih_l1"] = lengths * nn.functional.normalize(own["weight_ih_l1"])
        plain.load_state_dict(weights)
        expected = plain(x)[0]
        grads = torch.autograd.grad(expected.sin().sum(), [plain.get_parameter(k) for k in weights])
        torch.autograd.backward(list(weights.values()), grads)
        assert_close(output, expected, **CLOSE)
        assert_close(
            *({k: v.grad for k, v in d.items()} for d in (held, own)), atol=2e-2, rtol=2e-2
        )
        optimizer.step()


class Tagger(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.table, self.conv = nn.Embedding(11, 8), nn.Conv1d(8, 8, 3, padding=1)
        self.block = nn.TransformerEncoderLayer(8, 2, 16, dropout, batch_first=True)
        self.head = nn.Linear(8, 3)

    def forward(self, tokens):
        return self.head(self.block(self.conv(self.table(tokens).mT).mT))


class Case:
    def __init__(self, device, dropout=0.0):
        self.model = Tagger(dropout).to(device)
        self.transforms = {"conv.weight": fr.Mask(), "block.linear1.weight": fr.LoRA(2)}
        params, self.buffers = fr.init(self.model, self.transforms, requires_grad=False)
        self.buffers |= fr.prune.masks(self.model, (params, self.buffers), self.transforms, 0.5)
        self.params = fr.apply(lambda t: t + torch.randn_like(t) / 10, params)
        self.tokens = torch.randint(11, (4, 5), device=device)

    def loss(self, params, tokens, **options):
        net = fr.reparametrize(self.model, (params, self.buffers), self.transforms, **options)
        return net(tokens[None]).float().sin().mean()

    def by_autograd(self, tokens, **options):
        leaves = {key: value.clone().requires_grad_() for key, value in self.params.items()}
        grads = torch.autograd.grad(self.loss(leaves, tokens, **options), list(leaves.values()))
        return dict(zip(leaves, grads, strict=True))

    def looped(self):
        return fr.stack(map(self.by_autograd, self.tokens))


@pytest.mark.parametrize("remat", [(), "block"])
@pytest.mark.parametrize(
    "wrap", [lambda f: f, fr.func.remat, fr.func.eager], ids=["as is", "remat", "eager"]
)
@pytest.mark.filterwarnings("ignore:fr.func.vmap ran as a loop")
def test_per_sample_gradients(device, wrap, remat):
    case = Case(device)
    loss = wrap(lambda params, tokens: case.loss(params, tokens, remat=remat))
    found = fr.func.vmap(grad(loss), (None, 0))(case.params, case.tokens)
    assert_close(found, case.looped(), **CLOSE)


def test_per_sample_statistics(device):
    case = Case(device)
    each = case.looped()
    flat = torch.cat([g.flatten(1) for g in each.values()], 1)
    gradients, _ = fr.func.per_sample_grad(case.loss)(case.params, case.tokens)
    assert_close(gradients.norms(), flat.norm(dim=1), **CLOSE)
    assert_close(gradients.dots(each), flat @ flat.T, **CLOSE)
    assert_close(
        gradients.sum_of_squares(), {k: g.square().sum(0) for k, g in each.items()}, **CLOSE
    )
    limit = float(flat.norm(dim=1).median())
    shares = (limit / flat.norm(dim=1)).clamp(max=1)
    total, _ = fr.func.sum_grad(case.loss, max_norm=limit)(case.params, case.tokens)
    assert_close(total, {k: torch.tensordot(shares, g, 1) for k, g in each.items()}, **CLOSE)


def test_a_branch_on_a_value(device):
    def magnitude(x):
        return x.square() if x.sum() > 0 else -x

    rows = torch.tensor([[1.0, 2], [-1, -3], [2, 5], [-4, 1]], device=device)
    assert_close(fr.func.vmap(magnitude)(rows), torch.stack(list(map(magnitude, rows))))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(device, dtype):
    case = Case(device)
    plain = fr.materialize(case.model, (case.params, case.buffers), case.transforms)
    with torch.autocast(device, dtype):
        expected = plain(case.tokens[:1]).float().sin().mean()
        found = case.loss(case.params, case.tokens[0])
        each, looped = (
            fr.func.vmap(grad(case.loss), (None, 0))(case.params, case.tokens),
            case.looped(),
        )
    assert_close(found, expected, atol=3e-2, rtol=3e-2)
    for key in each:
        assert (each[key] - looped[key]).norm() <= 0.2 * looped[key].norm() + 1e-3, key


def test_a_recomputed_block_drops_the_same_entries(device):
    case, found = Case(device, dropout=0.5), []
    for remat in ((), "block"):
        torch.manual_seed(1)
        by_autograd = case.by_autograd(case.tokens[0], remat=remat)
        torch.manual_seed(1)
        found.append((by_autograd, grad(case.loss)(case.params, case.tokens[0], remat=remat)))
    assert_close(*found, **CLOSE)


@pytest.mark.parametrize("on_the_host", [False, True])
def test_a_member_with_its_own_generator_runs_again_alone(device, on_the_host):
    case = Case(device, dropout=0.5)

    def losses(seeds):
        place = "cpu" if on_the_host else device
        generators = [torch.Generator(place).manual_seed(seed) for seed in seeds]
        tokens = case.tokens[:1].expand(len(seeds), -1)
        return fr.func.vmap(case.loss, (None, 0), randomness=generators)(case.params, tokens)

    together = losses([1, 2, 3])
    assert len(together.unique()) == 3
    assert_close(together, torch.cat([losses([seed]) for seed in (1, 2, 3)]), **CLOSE)
