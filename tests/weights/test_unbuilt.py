"""Links that act on a layer's input, adapters by row, and lazy derivation."""

import copy
import dataclasses
import weakref

import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import functional_reparam as fr

IDS = torch.tensor([[1, 0, 3], [2, 2, 8], [5, 0, 4], [7, 6, 1]])


class Subclass(nn.Linear):
    """Keeps torch's forward."""


LAYERS = {
    "linear": (lambda: Subclass(5, 7), (4, 3, 5)),
    "conv1d of transformers": (lambda: hf.pytorch_utils.Conv1D(7, 5), (4, 3, 5)),
    "circular": (lambda: nn.Conv1d(5, 7, 3, padding=1, padding_mode="circular"), (4, 5, 6)),
    "grouped": (lambda: nn.Conv2d(6, 10, 3, stride=2, groups=2), (4, 6, 5, 5)),
    "transposed": (lambda: nn.ConvTranspose2d(6, 10, 2, 2, groups=2), (4, 6, 3, 3)),
    "embedding": (lambda: nn.Embedding(9, 7, padding_idx=0), None),
}
CHAINS = [
    (fr.LoRA(2, 3), fr.IA3("in"), fr.LoRA(1, name="b"), fr.IA3(name="b"), fr.VeRA(3)),
    (fr.Mask(), fr.LoRA(2), fr.DoRA(1, name="b")),
]
each_layer = pytest.mark.parametrize("layer", LAYERS)


def case(layer, chain):
    make, shape = LAYERS[layer]
    module, transforms = make().double().requires_grad_(False), {"weight": chain}
    x = IDS if shape is None else torch.randn(shape).double()
    return module, moved(module, transforms), transforms, x


def moved(module, transforms):
    params, buffers = fr.init(module, transforms)
    masks = {k: torch.rand(v.shape) < 0.7 for k, v in buffers.items() if v.dtype == torch.bool}
    return fr.apply(lambda t: t + 0.3 * torch.randn_like(t), params), buffers | masks


def with_gradients(output, params):
    return output, torch.autograd.grad(output.sin().sum(), list(params.values()))


class Shapes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.made = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not func.is_view:
            self.made.append(result.numel())
        return result


@each_layer
@pytest.mark.parametrize("chain", CHAINS, ids=["adapters", "over a mask"])
def test_acting_links_equal_the_built_weight(layer, chain):
    module, originals, transforms, x = case(layer, chain)
    built = torch.func.functional_call(module, fr.derive(module, originals, transforms), x)
    expected = with_gradients(built, originals[0])
    net = fr.as_module(module, originals, transforms)
    assert_close(with_gradients(net(x), {k: net.get_parameter(k) for k in originals[0]}), expected)
    for lazy in (False, True):
        output = fr.reparametrize(module, originals, transforms, lazy=lazy)(x)
        assert_close(with_gradients(output, originals[0]), expected)


@each_layer
def test_adapters_build_nothing_of_the_weights_size(layer):
    module, originals, transforms, x = case(layer, CHAINS[0])
    net = fr.as_module(module, originals, transforms)
    for call in (net, fr.reparametrize(module, originals, transforms)):
        with Shapes() as shapes:
            call(x).sum().backward()
        assert shapes.made
        assert module.weight.numel() not in shapes.made


def test_a_transposed_convolution_takes_an_output_size():
    module, originals, transforms, x = case("transposed", fr.LoRA(2))
    found = fr.reparametrize(module, originals, transforms)(x, output_size=(7, 7))
    assert_close(found, fr.materialize(module, originals, transforms)(x, output_size=(7, 7)))


def stacked(module, transforms, count=3):
    members = [moved(module, transforms) for _ in range(count)]
    params = {
        k: torch.stack([m[0][k] for m in members]).detach().requires_grad_() for k in members[0][0]
    }
    return params, members[0][1]


@each_layer
@pytest.mark.parametrize("chain", CHAINS, ids=["adapters", "over a mask"])
def test_rows_equal_a_loop_over_merged_models(layer, chain):
    module, _, transforms, x = case(layer, chain)
    (params, buffers), rows = stacked(module, transforms), torch.tensor([2, -1, 0, 2])

    def alone(member, x):
        weights = fr.derive(
            module, ({k: v[member] for k, v in params.items()}, buffers), transforms
        )
        if member < 0:
            weights["weight"] = buffers["weight"] * buffers.get("weight_mask", 1)
        return torch.func.functional_call(module, weights, x[None])

    expected = torch.cat(list(map(alone, rows.tolist(), x)))
    found = fr.reparametrize(module, (params, buffers), transforms, rows=rows)(x)
    assert_close(with_gradients(found, params), with_gradients(expected, params))


def llama():
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    config = hf.LlamaConfig(vocab_size=9, num_hidden_layers=2, initializer_range=0.3, **sizes)
    model = hf.LlamaForCausalLM(config).double().requires_grad_(False).eval()
    return model, dict.fromkeys(fr.select(model, "*proj.weight"), fr.LoRA(2))


def test_rows_in_generate_with_beams():
    model, transforms = llama()
    (params, buffers), rows = stacked(model, transforms), torch.tensor([1, -1, 0, 2])
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "num_beams": 3, "pad_token_id": 0}
    options["attention_mask"] = torch.ones(4, 3).long()
    net = fr.reparametrize(model, (params, buffers), transforms, method="generate", rows=rows)
    for index, (member, found) in enumerate(zip(rows, net(IDS, **options), strict=True)):
        own = {key: value[member] for key, value in params.items()}, buffers
        merged = model if member < 0 else fr.materialize(model, own, transforms)
        assert_close(found, merged.generate(IDS, **options)[index])


def test_rows_give_per_sample_gradients_through_padding_and_checkpoints():
    model, transforms = llama()
    params, buffers = moved(model, transforms)
    model.train().gradient_checkpointing_enable({"use_reentrant": False})
    lengths = [3, 1, 2, 3]
    mask = torch.arange(3) < torch.tensor(lengths)[:, None]
    copies = {k: v.detach().expand(4, *v.shape).requires_grad_() for k, v in params.items()}
    net = fr.reparametrize(model, (copies, buffers), transforms, rows=torch.arange(4))
    net(IDS, attention_mask=mask).logits[mask].sin().sum().backward()
    for index, length in enumerate(lengths):
        logits = fr.reparametrize(model, (params, buffers), transforms)(
            IDS[None, index, :length]
        ).logits
        expected = with_gradients(logits, params)[1]
        assert_close(
            [value.grad[index] for value in copies.values()], expected, atol=1e-5, rtol=1e-4
        )


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, x, how):
        if how == "flat":
            return self.layer(x.flatten(0, 1)).view_as(x)
        if how == "dtype":
            return self.layer(x.to(self.layer.weight.dtype))
        if how == "weight":
            return F.linear(x, self.layer.weight)
        return self.layer(x.transpose(0, 1) if how == "transposed" else x.flatten(0, 1)[:4])


def test_rows_follow_flattened_and_transposed_tokens():
    module, transforms, x = (
        Routed().requires_grad_(False),
        {"layer.weight": fr.LoRA(2)},
        torch.randn(2, 6, 4),
    )
    originals, rows = stacked(module, transforms), torch.tensor([2, 0])
    net = fr.reparametrize(module, originals, transforms, rows=rows)
    assert_close(net(x, "flat"), net(x, "dtype"))
    assert_close(net(x, "transposed").transpose(0, 1), net(x, "dtype"))
    for how, message in [("some", "no dimension holds the 2 rows"), ("weight", "no single")]:
        with pytest.raises(RuntimeError, match=message):
            net(x, how)
    for rows, message in [([3, 0], "from -1 to 2"), ([[0]], "one entry")]:
        with pytest.raises(ValueError, match=message):
            fr.reparametrize(module, originals, transforms, rows=torch.tensor(rows))
    with pytest.raises(ValueError, match="must be a stack"):
        fr.reparametrize(module, fr.init(module, transforms), transforms, rows=torch.tensor([0]))


@pytest.mark.parametrize(
    ("transforms", "message"),
    [
        ({"linear1.weight": fr.LoRA(2)}, "routed or mixed"),
        ({"linear1.weight": (fr.LoRA(2), fr.Mask())}, "a link follows"),
    ],
)
def test_rows_that_a_layer_cannot_follow(transforms, message):
    layer = nn.TransformerEncoderLayer(4, 2, 4).requires_grad_(False)
    with pytest.raises((ValueError, RuntimeError), match=message):
        fr.reparametrize(layer, stacked(layer, transforms), transforms, rows=torch.arange(2))(
            torch.ones(2, 2, 4)
        )


@pytest.mark.parametrize("make", [fr.reparametrize, fr.as_module])
def test_dropout_is_never_skipped(make):
    module, x, lora = Routed(), torch.randn(2, 6, 4), fr.LoRA(2, dropout=0.5)
    transforms = {"layer.weight": lora}
    net = make(module, moved(module, transforms), transforms)
    assert not torch.equal(net(x, "dtype"), net(x, "dtype"))
    with pytest.raises(RuntimeError, match="dropout to 0"):
        net(x, "weight")
    transforms = {"layer.weight": (lora, fr.Mask())}
    with pytest.raises(RuntimeError, match="a later link"):
        make(module, moved(module, transforms), transforms)(x, "flat")
    assert make(module.eval(), moved(module, transforms), transforms)(x, "weight").shape == x.shape
    with pytest.raises(ValueError, match="embedding"):
        fr.init(nn.Embedding(3, 3), {"weight": lora})


def test_a_subclass_may_change_the_default_of_dropout():
    @dataclasses.dataclass(frozen=True)
    class Mine(fr.LoRA):
        dropout: float = 0.5

    module, originals, transforms, x = case("linear", Mine(2))
    outputs = []
    for links in (transforms, dict.fromkeys(transforms, fr.LoRA(2, dropout=0.5))):
        torch.manual_seed(1)
        outputs.append(fr.reparametrize(module, originals, links, training=True)(x))
    assert_close(*outputs)
    assert not torch.allclose(outputs[0], fr.materialize(module, originals, transforms)(x))


class Saves(nn.Sequential):
    def forward(self, x, saving, times=1):
        for _ in range(times):
            x = (
                checkpoint(self[0], x, use_reentrant=saving == "reentrant")
                if saving
                else self[0](x)
            )
        return x


@pytest.mark.parametrize("saving", ["reentrant", "plain"])
def test_a_draw_from_an_explicit_generator_is_replayed(saving):
    module, transforms = Saves(nn.Linear(8, 8)), {"0.weight": fr.LoRA(2, dropout=0.5)}
    originals, x = moved(module, transforms), torch.randn(5, 8, requires_grad=True)

    def gradients(*arguments):
        params, generator = fr.clone(originals[0]), torch.Generator().manual_seed(1)
        net = fr.reparametrize(module, params, transforms, generator=generator)
        net(x, *arguments).square().sum().backward()
        return [value.grad for value in params.values()], generator.get_state()

    assert_close(gradients(saving), gradients(None))
    with pytest.raises(RuntimeError, match="generator 2 times"):
        gradients(saving, 2)


class Adjoint(nn.Sequential):
    def forward(self, x, early):
        own = list(self.parameters()) if early else None
        y = super().forward(x).sum()
        return torch.autograd.grad(y, own or list(self.parameters()), materialize_grads=True)


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("link", [fr.LoRA(2), fr.DoRA(2), fr.IA3()], ids=repr)
def test_a_forward_that_differentiates_its_own_parameters(link, lazy):
    module, transforms, x = (
        Adjoint(nn.Linear(4, 4)),
        {"0.weight": (fr.Mask(), link)},
        torch.randn(3, 4),
    )
    originals = moved(module, transforms)
    net = fr.reparametrize(module, originals, transforms, lazy=lazy)
    assert_close(net(x, True), fr.materialize(module, originals, transforms)(x, True))
    with pytest.raises(RuntimeError, match=r"'0.weight', but read it only after"):
        net(x, False)


class Counting(fr.Transform):
    def __init__(self):
        self.made = []

    def forward(self, x, own, ctx):
        weight = x.tanh()
        self.made.append(weakref.ref(weight.untyped_storage()))
        self.most = max(getattr(self, "most", 0), sum(ref() is not None for ref in self.made))
        return weight


@pytest.mark.parametrize(("lazy", "alive"), [(False, 6), (True, 1)])
def test_lazy_weights_live_one_at_a_time(lazy, alive):
    module, link = nn.Sequential(*[nn.Linear(4, 4) for _ in range(6)]), Counting()
    transforms = dict.fromkeys(fr.select(module, "*.weight"), link)
    originals = fr.clone(dict(module.named_parameters()))
    fr.reparametrize(module, originals, transforms, lazy=lazy)(torch.ones(2, 4)).sum().backward()
    assert link.most == alive


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.gru, self.norm = nn.Embedding(9, 4), nn.GRU(4, 4), nn.BatchNorm1d(3)
        self.inner, self.head = nn.Linear(4, 4), nn.Linear(4, 9)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        x = self.inner(self.norm(self.gru(self.embed(ids))[0]))
        return self.head(checkpoint(self.inner, x, use_reentrant=False))


@pytest.mark.parametrize(
    "chain",
    [(fr.Mask(), fr.WeightNorm()), fr.SpectralNorm(), (fr.Dropout(0.3), fr.LoRA(2))],
    ids=repr,
)
def test_lazy_equals_eager_to_second_order(chain):
    module = Mixed().double()
    transforms = dict.fromkeys(["head.weight", "gru.weight_hh_l0", "inner.weight"], chain)
    params, buffers = moved(module, transforms)

    def derivatives(lazy):
        torch.manual_seed(1)
        output, updates = fr.reparametrize(
            copy.deepcopy(module), (params, buffers), transforms, return_updates=True, lazy=lazy
        )(IDS)
        first = torch.autograd.grad(output.sin().sum(), list(params.values()), create_graph=True)
        square = sum(each.square().sum() for each in first)
        return output, updates, first, torch.autograd.grad(square, list(params.values()))

    assert_close(derivatives(True), derivatives(False))
