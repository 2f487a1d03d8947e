"""Coupled channels: the smaller model against the masked one, on many architectures."""

import collections
import copy
import pickle
import random
import re
import types
import warnings

import numpy as np
import pytest
import torch
import transformers as hf
from torch import nn
from torch.func import vmap
from torch.testing import assert_close

import functional_reparam as fr
from functional_reparam import prune
from tests.oracle import outputs, snapshot
from tests.prune.architectures import (
    GROUPED,
    MODELS,
    TEXT,
    DenseNet,
    encoder,
    ids,
    lenet,
    of,
    pixels,
    shaken,
)

pytestmark = pytest.mark.filterwarnings("ignore:The config no longer")


def run(model, batch):
    torch.manual_seed(3)
    return outputs(model(**batch) if isinstance(batch, dict) else model(batch))[0]


def pruned(model, example, amount=0.5, link=None, **options):
    groups = prune.groups(model, example, **options)
    transforms = dict.fromkeys(groups.tensors, link or fr.Mask())
    params, buffers = fr.init(model, transforms)
    buffers |= prune.masks(model, (params, buffers), transforms, amount, pattern=groups)
    return (model, (params, buffers), transforms), groups


def loadable(three, groups, config):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The config no longer")
        return prune.shrink(*three, groups, config=config)


def size(model):
    return sum(map(torch.numel, model.parameters()))


def without_dropout(model):
    for module in model.train().modules():
        for name, value in vars(module).items():
            if type(value) is float and ("dropout" in name or name == "p"):
                setattr(module, name, 0.0)
    return model


@pytest.mark.parametrize("name", MODELS)
def test_the_smaller_model_is_the_masked_one(name):
    make, batch, count = MODELS[name]
    model = shaken(make)
    before = snapshot(model)
    three, groups = pruned(model, batch(2))
    small, masked, other = prune.shrink(*three, groups), fr.materialize(*three), batch(3)
    assert snapshot(model) == before
    assert (len(groups), size(small) < 0.9 * size(model)) == (count, True)
    expected = run(masked, other)
    again = prune.resize(shaken(make), small.state_dict(), batch(2))
    for each in (small, pickle.loads(pickle.dumps(small)), again):
        assert_close(run(each, other), expected, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(run(model, other), expected, atol=1e-4)

    output = run(without_dropout(small), other)
    assert_close(output, run(without_dropout(masked), other), atol=2e-3, rtol=2e-3)
    output.sum().backward()
    assert all(each.grad is not None for each in small.parameters())


def test_the_result_exports():
    three, groups = pruned(shaken(DenseNet), pixels(2))
    small, x = prune.shrink(*three, groups), pixels(3)
    assert_close(torch.export.export(small, (x,)).module()(x), small(x))


class Rigid(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.a, self.b, self.c = nn.Linear(4, 6), nn.Linear(6, 8), nn.Linear(8, 2)
        self.middle = middle

    def forward(self, x):
        return self.c(self.b(self.middle(self.a(x))).relu())


@pytest.mark.parametrize(
    ("middle", "reason"),
    [
        (lambda x: x.view(3, 6), "the code of the root module needs their number"),
        (lambda x: x * x.shape[-1], "differs from the masked one"),
        (lambda x: torch.fft.fft(x).real, "fft in the root module is an operator that is not"),
        (lambda x: x.softmax(-1), "softmax in the root module mixes them"),
        (lambda x: x * torch.arange(6), "a size that comes from the input or the code"),
        (nn.LayerNorm(6), "layer_norm in 'middle'.*exact=False"),
    ],
)
def test_what_cannot_be_cut_is_frozen_with_its_reason(middle, reason):
    groups = prune.groups(Rigid(middle), torch.randn(3, 4))
    assert [group.name for group in groups] == ["b.weight"]
    assert "b.weight: 8 units\n    b.weight[0] b.bias[0] c.weight[1]" in repr(groups)
    assert re.search(f"frozen: 'a.weight': .*{reason}", repr(groups))


class Slotted:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda x: types.SimpleNamespace(inner=[Slotted(x)]),
        lambda x: collections.deque([x]),
        lambda x: nn.BCELoss(weight=x),
        lambda x: lambda: x,
        lambda x: (row for row in [x]),
        lambda x: torch.distributions.Normal(x, 1.0),
        lambda x: x.tolist(),
        lambda x: x.numpy(),
        lambda x: np.asarray(x),
    ],
    ids=[
        "objects",
        "deque",
        "module",
        "closure",
        "generator",
        "distribution",
        "list",
        "numpy",
        "array",
    ],
)
def test_an_output_keeps_its_width_in_any_container(wrap, exact):
    class Detector(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.boxes, self.scores = nn.Linear(4, 8), nn.Linear(8, 4), nn.Linear(8, 6)

        def forward(self, x):
            hidden = self.body(x).relu()
            return self.boxes(hidden), wrap(self.scores(hidden))

    three, groups = pruned(Detector(), torch.randn(2, 4), exact=exact)
    small = prune.shrink(*three, groups)
    assert (small.scores.in_features, small.scores.out_features) == (4, 6)


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize(
    ("middle", "kind"),
    [
        (lambda x: x * (100 ** torch.linspace(-1, 0, 3)).sum(), torch.Tensor),
        (lambda x: 2**x, torch.Tensor),
        (lambda x: x * random.random(), torch.Tensor),
        (lambda x: x * np.random.rand(), torch.Tensor),
        (torch.tanh, Tagged),
    ],
    ids=["power", "power of the channels", "random", "numpy", "subclass"],
)
def test_code_as_people_write_it(middle, kind):
    x, before = torch.randn(3, 4), (random.getstate(), np.random.get_state()[1].tolist())
    three, groups = pruned(Rigid(middle), x.as_subclass(kind))
    small = prune.shrink(*three, groups)
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before
    assert small.a.out_features == 3

    def seeded(model):
        random.seed(1)
        np.random.seed(1)
        return model(x)

    assert_close(seeded(small), seeded(fr.materialize(*three)))


def test_a_model_that_trains_only_with_targets():
    class Detector(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 8))
            self.head, self.extra = nn.Linear(8, 2), nn.Linear(8, 5)

        def forward(self, x, targets=None):
            x = self.body(x)
            return (self.extra(x) - targets).square() if self.training else self.head(x)

    model, x, targets = Detector(), torch.randn(3, 4), torch.randn(3, 5)
    with pytest.warns(UserWarning, match="Only eval mode.*TypeError.*such as targets"):
        blind = pruned(model, x)
    for (three, groups), width in [(blind, 8), (pruned(model, (x, targets)), 4)]:
        small = prune.shrink(*three, groups)
        assert (small.body[0].out_features, small.extra.weight.shape) == (3, (5, width))
        assert_close(small(x, targets), fr.materialize(*three)(x, targets))


def test_torchs_heads_go_with_the_channels_around_them():
    model = shaken(encoder)
    reason = prune.groups(model, ids(2)).frozen["1.layers.1.self_attn.in_proj_weight"]
    assert re.search("as wide as its input.*exact=False", reason)
    three, groups = pruned(model, ids(2), exact=False)
    small = prune.shrink(*three, groups)
    layer = nn.TransformerEncoderLayer(4, 1, 6, batch_first=True)
    fresh = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False).eval()
    fresh.load_state_dict(small[1].state_dict())
    x, padding = torch.randn(2, 3, 4), torch.tensor([[False] * 3, [False, False, True]])
    with torch.no_grad():
        assert_close(*[each(x, src_key_padding_mask=padding) for each in (small[1], fresh)])


def test_a_layer_that_the_example_misses_keeps_its_inputs():
    model = Rigid(nn.Identity())
    model.spare = nn.Linear(6, 3)
    assert "'spare.weight'" in prune.groups(model, torch.ones(1, 4)).frozen["a.weight"]


def test_inexact_groups_and_exclusions():
    model, x = Rigid(nn.LayerNorm(6)), torch.randn(3, 4)
    three, groups = pruned(model, x, exact=False, exclude="c")
    small = prune.shrink(*three, groups)
    assert (small.middle.normalized_shape, small.b.out_features, small(x).shape) == (
        (3,),
        8,
        (3, 2),
    )


def test_the_weakest_units_go_and_stay_gone():
    model = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 2))
    (_, (params, buffers), transforms), groups = pruned(model, torch.ones(1, 3), 0.25)
    norms = torch.cat([model[0].weight, model[0].bias[:, None], model[2].weight.T], 1).norm(dim=1)
    kept = norms > norms.kthvalue(2).values
    assert_close([buffers["0.bias_mask"], buffers["2.weight_mask"]], [kept, kept.expand(2, 8)])
    later = prune.masks(
        model,
        (params, buffers),
        transforms,
        count=5,
        pattern=groups,
        scores=prune.random_scores(model, (params, buffers), transforms),
    )
    assert later["0.bias_mask"].sum() == 3
    assert not later["0.bias_mask"][~kept].any()


def test_global_ranking_is_comparable_and_empties_nothing():
    model = Rigid(nn.Identity())
    three, groups = pruned(model, torch.ones(1, 4), 0.0)
    scores = {"a.bias": 1e-6 * torch.arange(1.0, 7), "b.bias": 1e6 * torch.arange(1.0, 9)}
    for amount, expected in [(0.5, (3, 4)), (1.0, (1, 1))]:
        masks = prune.masks(*three, amount, pattern=groups, over="global", scores=scores)
        assert (masks["a.bias_mask"].sum(), masks["b.bias_mask"].sum()) == expected


def test_widths_are_multiples():
    model = nn.Sequential(nn.Linear(3, 30), nn.Linear(30, 6), nn.Linear(6, 2))
    three, groups = pruned(model, torch.ones(1, 3), 0.4, multiple_of=8)
    assert [layer.out_features for layer in prune.shrink(*three, groups)] == [16, 6, 2]


def test_group_masks_under_vmap_and_with_scores_from_data():
    model, x = shaken(lenet), pixels(2)
    three, groups = pruned(model, x, 0.0)
    amounts = torch.tensor([0.2, 0.7])
    for scores in (
        None,
        prune.wanda_scores(*three, [x], progress=False),
        prune.taylor_scores(*three, [x], lambda net, x: net(x).sum(), progress=False),
    ):

        def masks(amount, scores=scores):
            return prune.masks(*three, amount, pattern=groups, scores=scores, over="global")

        stacked = vmap(masks)(amounts)
        assert_close({key: value[1] for key, value in stacked.items()}, masks(0.7))


def test_masks_behind_an_adapter_and_not_before_it():
    model, x = nn.Sequential(nn.Linear(3, 8, False), nn.Tanh(), nn.Linear(8, 2)), torch.randn(4, 3)
    three, groups = pruned(model, x, link=(fr.LoRA(2, init="pissa"), fr.Mask()))
    assert_close(prune.shrink(*three, groups)(x), fr.reparametrize(*three)(x))
    with pytest.raises(ValueError, match="Put the Mask last"):
        prune.shrink(*pruned(model, x, link=(fr.Mask(), fr.LoRA(2, init="pissa")))[0], groups)


def test_shrink_checks_the_real_cut():
    model = Rigid(lambda x: x if x.shape[-1] > 2 else 2 * x)
    three, groups = pruned(model, torch.randn(3, 4), 0.7)
    with pytest.raises(ValueError, match="differs from the masked one"):
        prune.shrink(*three, groups)


def test_refusals():
    model, x = Rigid(nn.Identity()), torch.ones(1, 4)
    three, groups = pruned(model, x)
    few = {"a.weight": fr.Mask()}
    for call, message in [
        (
            lambda: prune.masks(model, fr.init(model, few), few, 0.5, pattern=groups),
            "'a.bias'.*no Mask",
        ),
        (lambda: prune.masks(*three, {"a.bias": 0.5}, pattern=groups), "no group's name"),
        (lambda: prune.groups(fr.skeleton(model), x), "skeleton"),
        (lambda: prune.groups(model, x, exclude="d"), "matches no tensor"),
        (lambda: prune.resize(model, model.state_dict() | {"a.bias": torch.ones(2)}, x), "No cut"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_a_transformers_model_ships(tmp_path):
    make, batch, _ = MODELS["llama"]
    model, x = shaken(make), batch(3)
    config = copy.deepcopy(model.config)
    three, groups = pruned(model, batch(2))
    with pytest.warns(UserWarning, match="config no longer describes.*embed_tokens"):
        prune.shrink(*three, groups)
    sizes = {
        "hidden_size": 12,
        "intermediate_size": 10,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
    }
    small = loadable(three, groups, sizes)
    small.save_pretrained(tmp_path)
    assert_close(run(type(model).from_pretrained(tmp_path), x), run(small, x))
    options = {"max_new_tokens": 3, "do_sample": False}
    assert_close(small.generate(**x, **options), fr.materialize(*three).generate(**x, **options))
    assert model.config == config


def test_heads_that_the_forward_reads_from_the_config():
    model, x = shaken(of(hf.Phi3ForCausalLM, head_dim=6, **TEXT)), ids(3)
    config, names = copy.deepcopy(model.config), fr.select(model, "*.qkv_proj.weight")
    three, groups = pruned(model, ids(2), dict(zip(names, [0.25, 0.5], strict=True)))
    with pytest.warns(UserWarning, match="cannot load"), pytest.warns(match="now copies"):
        small = prune.shrink(*three, groups)
    assert [layer.self_attn.o_proj.in_features for layer in small.model.layers] == [18, 12]
    assert_close(run(small, x), run(fr.materialize(*three), x))

    three, groups = pruned(model, ids(2), dict.fromkeys(names, 0.5))
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    small = loadable(three, groups, heads)
    for each in (small, prune.resize(model, small.state_dict(), ids(2))):
        assert each.model.layers[1].self_attn.config is each.config
        assert each.config.num_attention_heads == 2
    assert model.config == config
    with pytest.raises(ValueError, match="reads its config as it runs"):
        prune.shrink(*pruned(model, ids(2), 0.0)[0], groups, config=heads)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_refusal_follows_what_from_pretrained_gives(dtype, tmp_path):
    sizes = {"hidden_size": 12, "intermediate_size": 10, "num_attention_heads": 2}
    sizes |= {"num_key_value_heads": 1}
    three, groups = pruned(shaken(of(hf.Qwen3ForCausalLM, **GROUPED)).to(dtype), ids(2))
    small, x = loadable(three, groups, sizes), ids(3)
    small.save_pretrained(tmp_path)
    assert {each.dtype for each in small.parameters()} == {dtype}
    loaded = type(small).from_pretrained(tmp_path).to(dtype)
    assert_close(run(loaded, x), run(small, x), atol=1e-4, rtol=1e-4)

    # All shapes fit here, but one entry sets the eps of norms that were cut and that were not.
    three, groups = pruned(shaken(of(hf.Qwen3ForCausalLM, rms_norm_eps=0.1, **GROUPED)), ids(2))
    with pytest.raises(ValueError, match="what from_pretrained makes of it is off by"):
        prune.shrink(*three, groups, config=sizes)
