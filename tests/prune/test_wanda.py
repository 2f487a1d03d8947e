import copy

import pytest
import torch
from torch import nn
from torch.func import vmap
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import functional_reparam as fr
from functional_reparam import prune
from tests.compress.helpers import STACKED, mixtral, tokens_by_expert
from tests.prune.helpers import LAYERS, jacobian, layer_and_input, masked, mlp


def wanda(three, *batches, **options):
    return prune.wanda_scores(*three, batches, progress=False, **options)


def by_hand(weight, *inputs):
    rows = torch.cat([x.reshape(-1, x.shape[-1]) for x in inputs])
    return weight.detach().abs() * rows.detach().norm(dim=0)


@pytest.mark.parametrize("kind", LAYERS)
def test_each_entry_meets_its_own_inputs(kind):
    layer, x = layer_and_input(kind)
    norms = jacobian(layer, x).reshape(-1, *layer.weight.shape).norm(dim=0)
    assert_close(wanda(masked(layer), x[:1], x[1:]), {"weight": layer.weight.abs() * norms})


class Custom(nn.Module):
    def __init__(self, product):
        super().__init__()
        self.weight, self.product = nn.Parameter(torch.randn(4, 4)), product

    def forward(self, x):
        return self.product(x.tanh(), self.weight)


PRODUCTS = {
    "linear": lambda x, w: functional.linear(x, weight=w, bias=w[0]),
    "matmul": lambda x, w: x @ w.T,
    "left": lambda x, w: w.matmul(x.T),
    "cast": lambda x, w: x.double().mm(w.t().contiguous().to(torch.float64)),
    "einsum": lambda x, w: torch.einsum("bi,hoi->bho", x, w.view(2, 2, 4)),
    "chunks": lambda x, w: [functional.linear(x, part) for part in w.chunk(2)],
    "addmm": lambda x, w: torch.addmm(x.flip(0), x, w.mT),
    "checkpoint": lambda x, w: checkpoint(functional.linear, x, w, use_reentrant=False),
}


@pytest.mark.parametrize("kind", PRODUCTS)
def test_weights_that_are_read_directly(kind):
    layer, x = Custom(PRODUCTS[kind]), torch.randn(5, 4)
    assert_close(wanda(masked(layer), x)["weight"], by_hand(layer.weight, x.tanh()))


def test_attention_projections():
    layer = nn.MultiheadAttention(4, 2, batch_first=True)
    query, key, value = torch.randn(3, 2, 5, 4)
    bare = copy.deepcopy(layer)
    nn.init.eye_(bare.out_proj.weight)
    for batch in ((query, key, value), (query, key, key), (query, query, query)):
        scores = wanda(masked(layer), batch)
        parts = list(map(by_hand, layer.in_proj_weight.chunk(3), batch))
        assert_close(scores["in_proj_weight"], torch.cat(parts))
        assert_close(scores["out_proj.weight"], by_hand(layer.out_proj.weight, bare(*batch)[0]))


def test_a_transformer_layer_does_not_take_its_fused_path():
    layer, x = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval(), torch.randn(2, 3, 4)
    hidden = layer.norm1(x + layer.self_attn(x, x, x)[0])
    scores = wanda(masked(layer), x, only=["*proj*", "linear*"])
    assert_close(scores["linear1.weight"], by_hand(layer.linear1.weight, hidden))


def test_a_compiled_module_runs_eagerly():
    layer, x = Custom(PRODUCTS["matmul"]), torch.randn(5, 4)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    assert_close(wanda(masked(compiled), x)["_orig_mod.weight"], by_hand(layer.weight, x.tanh()))


def test_recurrent_weights():
    lstm, x = nn.LSTM(3, 4), torch.randn(5, 2, 3)
    transforms = dict.fromkeys(fr.select(lstm, "weight*"), fr.Mask())
    scores = wanda((lstm, fr.init(lstm, transforms), transforms), x)
    assert_close(scores["weight_ih_l0"], by_hand(lstm.weight_ih_l0, x))
    assert_close(scores["weight_hh_l0"], by_hand(lstm.weight_hh_l0, lstm(x)[0][:-1]))


def test_shared_layers_and_tied_weights_add_up():
    shared, tied, x = nn.Linear(3, 3), nn.Linear(3, 3), torch.randn(5, 3)
    tied.weight = shared.weight
    expected = by_hand(shared.weight, x, shared(x), shared(shared(x)))
    assert_close(wanda(masked(nn.Sequential(shared, shared, tied)), x), {"0.weight": expected})


@pytest.mark.parametrize("lookup", [lambda w, ids: w[ids], lambda w, ids: w.index_select(0, ids)])
def test_a_tied_lookup_that_is_spelt_as_indexing(lookup):
    ids = torch.tensor([1, 1, 2])
    layer = Custom(lambda x, w: functional.linear(lookup(w, ids), w))
    weight = layer.weight.detach()
    squares = weight[ids].square().sum(0) + ids.bincount(minlength=4)[:, None]
    assert_close(wanda(masked(layer), torch.ones(1))["weight"], weight.abs() * squares.sqrt())


def test_derived_weights_in_eval_mode_and_an_untouched_module():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 2))
    transforms = dict.fromkeys(["0.weight", "3.weight"], (fr.Mask(), fr.LoRA(2)))
    originals = fr.apply(
        lambda x: x.uniform_() if x.requires_grad else x, fr.init(model, transforms)
    )
    three, x = (model, originals, transforms), torch.randn(6, 4)
    originals[1].update(prune.masks(*three, 0.5))
    plain = fr.materialize(*three).eval()
    assert_close(wanda(three, x)["3.weight"], by_hand(plain[3].weight, plain[:3](x)))
    assert model.training and originals[1]["1.num_batches_tracked"] == 0


def test_kinds_of_batch_and_the_progress_bar(capsys):
    layer, x = nn.Linear(3, 2), torch.randn(4, 3)
    three, expected = masked(layer), {"weight": by_hand(layer.weight, x)}
    assert_close(wanda(three, x[:1], (x[1:2],), {"input": x[2:]}), expected)
    assert not capsys.readouterr().err
    assert_close(prune.wanda_scores(*three, DataLoader(TensorDataset(x), 3)), expected)
    assert "Wanda" in capsys.readouterr().err


@pytest.mark.parametrize("context", [torch.inference_mode, lambda: torch.autocast("cpu")])
def test_surrounding_modes(context):
    layer, x = nn.Linear(3, 2), torch.randn(50, 3)
    three = masked(layer)
    with context():
        scores = wanda(three, x)
    assert_close(scores["weight"], by_hand(layer.weight, x))


def test_half_precision_does_not_overflow():
    layer, x = nn.Linear(2, 2).half(), torch.full((4, 2), 1000.0).half()
    assert_close(wanda(masked(layer), x)["weight"], layer.weight.abs().float() * 2000)


def test_under_vmap():
    three, xs = masked(mlp()), torch.randn(2, 5, 8)
    found = vmap(lambda x: wanda(three, x)["2.weight"])(xs)
    assert_close(found[1], by_hand(three[0][2].weight, three[0][:2](xs[1])))


def test_refusals():
    layer, x = nn.Linear(4, 4), torch.randn(2, 4)
    layer.spare = nn.Linear(4, 4)
    with pytest.raises(ValueError, match=r"no inputs for 'spare\.weight'.*only="):
        wanda(masked(layer), x)
    assert list(wanda(masked(layer), x, only="weight")) == ["weight"]
    for product in (lambda x, w: x @ w.exp(), lambda x, w: x @ w @ (2 * w).T):
        with pytest.raises(ValueError, match=r"cannot score 'weight'.*only="):
            wanda(masked(Custom(product)), x)
    with pytest.raises(ValueError, match="no inputs for 'weight'"):
        wanda(masked(layer), x[:0], only="weight")
    with pytest.raises(ValueError, match="batches is empty"):
        wanda(masked(layer))
    with pytest.raises(TypeError, match="single batch in a list"):
        prune.wanda_scores(*masked(layer), x)


def test_experts_in_every_implementation_of_transformers():
    ids, found = torch.randint(32, (3, 9)), {}
    for implementation in ("eager", "grouped_mm", "batched_mm"):
        model = mixtral(implementation)
        transforms = dict.fromkeys(fr.select(model, "*experts*"), fr.Mask(layout=STACKED))
        found[implementation] = wanda((model, fr.init(model, transforms), transforms), ids)
    name = "model.layers.0.mlp.experts.gate_up_proj"
    expected = list(map(by_hand, model.get_parameter(name), tokens_by_expert(model, ids)))
    assert_close(found["eager"][name], torch.stack(expected))
    assert_close(found["grouped_mm"], found["eager"])
    assert_close(found["batched_mm"], found["eager"])


def test_the_grouped_product_that_transformers_falls_back_on():
    import transformers.integrations.moe  # noqa: F401

    ends, x = torch.tensor([2, 5], dtype=torch.int32), torch.randn(5, 4)
    fallback = torch.ops.transformers.grouped_mm_fallback
    layer = Custom(lambda x, w: fallback(x, w.view(2, 2, 4).mT, offs=ends))
    expected = map(by_hand, layer.weight.chunk(2), x.tanh().split([2, 3]))
    assert_close(wanda(masked(layer), x)["weight"], torch.cat(list(expected)))


@pytest.mark.parametrize("layout", [None, STACKED])
def test_an_idle_expert_is_scored_like_the_others(layout):
    layer, x = Custom(lambda x, w: (x[:2] @ w[0].T, x[2:] @ w[2].T)), torch.randn(5, 4)
    layer.weight = nn.Parameter(torch.randn(3, 2, 4))
    with pytest.warns(UserWarning, match="No token reached some experts of 'weight'"):
        scores = wanda(masked(layer, fr.Mask(layout=layout)), x)["weight"]
    assert_close(scores[0], by_hand(layer.weight[0], x[:2].tanh()))
    assert_close(scores[1], by_hand(layer.weight[1], x.tanh()) / 2**0.5)
