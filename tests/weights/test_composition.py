"""Any model, chains, options and shell, against a plain module with weights derived by hand."""

import copy

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.func import functional_call, grad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import functional_reparam as fr

SIZE = 4  # Of every dimension, so that no mix-up shows as an error of shape.


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(SIZE, SIZE, SIZE) / 2)

    def forward(self, x):
        return torch.einsum("bi,boi->bo", x, self.weight)


class Recurrent(nn.RNN):
    def forward(self, x):
        return super().forward(x)[0]


class Reads(nn.Linear):
    def forward(self, x):
        return x @ self.weight.T + self.bias


# How to make each layer, and the name of its matrix.
LAYERS = {
    "linear": (lambda: nn.Linear(SIZE, SIZE), "weight"),
    "own forward": (lambda: Reads(SIZE, SIZE), "weight"),
    "recurrent": (lambda: Recurrent(SIZE, SIZE), "weight_hh_l0"),
    "experts": (Experts, "weight"),
}


class Model(nn.Module):
    def __init__(self, kinds, is_tied, is_checkpointed):
        super().__init__()
        self.layers = nn.ModuleList(LAYERS[kind][0]() for kind in kinds)
        self.norm, self.head = nn.BatchNorm1d(SIZE), nn.Linear(SIZE, SIZE)
        self.names = [f"layers.{i}.{LAYERS[kind][1]}" for i, kind in enumerate(kinds)]
        self.is_checkpointed = is_checkpointed
        if is_tied and kinds[0] != "experts":
            self.head.weight = self.get_parameter(self.names[0])

    def forward(self, x):
        for layer in (*self.layers, self.layers[0]):
            x = checkpoint(layer, x, use_reentrant=False) if self.is_checkpointed else layer(x)
            x = x.tanh()
        return self.head(self.norm(x))


class Averaged(fr.Transform):
    """A user's transform with state."""

    def fields(self, ctx):
        return {"mean": fr.Field(ctx.shape, "state")}

    def init(self, weight, ctx):
        return weight, {"mean": torch.zeros_like(weight)}

    def forward(self, x, own, ctx):
        return x + own["mean"]

    def step(self, x, own, ctx):
        return x + own["mean"], {"mean": (own["mean"] + x) / 2} if ctx.training else {}


def _averaged(x, own, hand):
    if hand.training:
        hand.state[f"{hand.name}_mean"] = (own("mean") + x.detach()) / 2
    return x + own("mean")


def _vera(x, own, hand):
    a, b = hand.tensors["vera_A"], hand.tensors["vera_B"]
    return x + (own("vera_lambda_b")[..., None] * b) @ (own("vera_lambda_d")[..., None] * a)


# Each link by its options, and its weight by hand.
LINKS = {
    "mask": (fr.Mask, lambda x, own, _: x * own("mask")),
    "shared mask": (
        lambda **k: fr.Mask(share=f"all{k['layout'] is None}", name="shared", **k),
        lambda x, own, hand: x * hand.tensors[f"all{x.ndim == 2}_mask"],
    ),
    "derived mask": (
        lambda **k: fr.Mask(real=True, name="soft", **k),
        lambda x, own, _: x * own("soft_mask").cos(),
    ),
    "lora": (
        lambda **k: fr.LoRA(2, alpha=3, **k),
        lambda x, own, _: x + 1.5 * own("lora_B") @ own("lora_A"),
    ),
    "vera": (lambda **k: fr.VeRA(2, **k), _vera),
    "ia3": (fr.IA3, lambda x, own, _: x * own("ia3_l")[..., None]),
    "function": (lambda **k: fr.as_transform(torch.sin, **k), lambda x, own, _: x.sin()),
    "state": (Averaged, _averaged),
}


class ByHand:
    def __init__(self, chains, tensors, training, generator):
        self.tensors, self.training, self.state, self.weights = tensors, training, {}, {}
        for self.name, (source, kinds, is_random) in chains.items():
            x = tensors[self.name] if source is None else -self.weights[source].mT
            for kind in kinds:
                x = LINKS[kind][1](x, lambda field: tensors[f"{self.name}_{field}"], self)
            if is_random and training:
                x = x * (torch.rand(x.shape, generator=generator) >= 0.25) / 0.75
            self.weights[self.name] = x


def transforms_of(model, chains):
    transforms = {}
    for name, (source, kinds, is_random) in chains.items():
        layout = fr.Layout(1, 2, batch_dims=1) if model.get_parameter(name).ndim == 3 else None
        first = [] if source is None else [fr.From(source, lambda weight: -weight.mT)]
        links = [LINKS[kind][0](layout=layout) for kind in kinds]
        transforms[name] = (*first, *links, *[fr.Dropout(0.25)] * is_random)
        transforms |= {f"{name}_soft_mask": torch.cos} if "derived mask" in kinds else {}
    return transforms


@st.composite
def cases(draw):
    torch.manual_seed(draw(st.integers(0, 9)))
    kinds = draw(st.lists(st.sampled_from(list(LAYERS)), min_size=1, max_size=3))
    way = draw(st.sampled_from(["backward", "checkpoint", "grad"]))
    model = Model(kinds, draw(st.booleans()), way == "checkpoint").double()
    model.train(draw(st.booleans()))
    chains, random = {}, draw(st.integers(0, 3))
    for index, name in enumerate(model.names):
        alike = [n for n in chains if model.get_parameter(n).ndim == model.get_parameter(name).ndim]
        links = draw(st.lists(st.sampled_from(list(LINKS)), max_size=3, unique=True))
        source = draw(st.sampled_from([None, None, *alike]))
        chains[name] = source, links, index == random and kinds[index] != "experts"
    shell = draw(st.sampled_from(["callable", "remat"] + ["as_module"] * 2 * (way != "grad")))
    return model, chains, way, "callable" if (way, shell) == ("checkpoint", "remat") else shell


@settings(max_examples=250)
@given(cases(), st.booleans())
def test_outputs_gradients_and_state(case, lazy):
    model, chains, way, shell = case
    transforms, x = transforms_of(model, chains), torch.randn(SIZE, SIZE).double()
    params, buffers = fr.init(model, transforms)
    params = fr.apply(lambda t: t + 0.3 * torch.randn_like(t), params)
    buffers |= {k: torch.rand(v.shape) < 0.8 for k, v in buffers.items() if v.dtype == torch.bool}
    options = {"lazy": lazy, "generator": torch.Generator().manual_seed(1)}
    net = fr.as_module(model, fr.clone((params, buffers)), transforms, **options)
    plain, generator = copy.deepcopy(model), torch.Generator().manual_seed(1)
    plain.is_checkpointed, expected_state = False, fr.clone(buffers)

    def ours(params):
        more = {"remat": "layers.*" if shell == "remat" else (), "return_updates": True}
        output, updates = fr.reparametrize(model, (params, buffers), transforms, **options, **more)(
            x
        )
        return output.sin().sum(), (output, updates)

    for _ in range(2):
        hand = ByHand(chains, params | expected_state, model.training, generator)
        own = {k: v for k, v in (params | expected_state).items() if k in plain.state_dict()}
        output = functional_call(plain, own | hand.weights, x)
        expected = output, gradients(output.sin().sum(), params)
        expected_state |= hand.state
        if shell == "as_module":
            output = net(x)
            found, state = gradients(output.sin().sum(), net.originals()[0]), net.originals()[1]
        else:
            if way == "grad":
                found, (output, updates) = grad(ours, has_aux=True)(params)
            else:
                loss, (output, updates) = ours(params)
                found = gradients(loss, params)
            state = buffers = buffers | updates
        assert_close((output, found, state), (*expected, expected_state))


def gradients(loss, params):
    found = torch.autograd.grad(loss, list(params.values()), materialize_grads=True)
    return dict(zip(params, found, strict=True))
