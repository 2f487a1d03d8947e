"""Hessians and Wanda's scores against a loop over single samples without their padding."""

import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import functional_reparam as fr
from tests.compress.helpers import SMALL, mixtral, tokens_by_expert
from tests.measure.architectures import batches, catalogue

N = 4
LENGTHS = (4, 1, 3, 2)
REAL = torch.arange(N) < torch.tensor(LENGTHS)[:, None]


class Around(nn.Module):
    def __init__(self, function, layer=None):
        super().__init__()
        self.layer, self.function = layer or nn.Linear(N, N), function

    def forward(self, x, attention_mask=None, other=None):
        return self.function(self.layer, x, attention_mask)


def three(model, *names, link=None):
    transforms = dict.fromkeys(names or ["layer.weight"], link or fr.Mask())
    return model, fr.init(model, transforms), transforms


def hessian(model, batch):
    return fr.compress.hessians(*three(model), [batch], progress=False)["layer.weight"]


def wanda(model, batch):
    return fr.prune.wanda_scores(*three(model), [batch], progress=False)["layer.weight"]


def attention(layer, x, mask):
    hidden = -1e9 * (1 - mask.float())[:, :, None] + x @ x.mT  # Keys come first.
    return layer(hidden.softmax(1).mT @ x)


FORMS = {
    "plain": lambda layer, x, mask: layer(x),
    "time first": lambda layer, x, mask: layer(x.transpose(0, 1)),
    "time first, flat": lambda layer, x, mask: layer(x.transpose(0, 1).flatten(0, 1)),
    "on the left": lambda layer, x, mask: layer.weight @ x.mT,
    "on the left, with a bias": lambda layer, x, mask: torch.addmm(
        layer.bias[:, None], layer.weight, x.flatten(0, 1).T
    ),
    "sorted": lambda layer, x, mask: layer(x.flatten(0, 1)[x[..., 0].flatten().argsort()]),
    "last token": lambda layer, x, mask: layer(x[torch.arange(len(x)), mask.sum(1) - 1]),
    "pooled": lambda layer, x, mask: layer((x * mask[..., None]).sum(1)),
    "attention": attention,
}


@pytest.mark.parametrize("form", FORMS)
def test_padding_is_left_out_in_each_form(form):
    model, x, seen = Around(FORMS[form]), torch.randn(N, N, N), []
    spy = nn.Linear(N, N)
    nn.init.eye_(spy.weight), nn.init.zeros_(spy.bias)
    for sample, n in zip(x, LENGTHS, strict=True):
        output = FORMS[form](spy, sample[None, :n], torch.ones(1, n).long()).detach()
        seen.append((output.mT if "left" in form else output).reshape(-1, N))
    rows, batch = torch.cat(seen), {"x": x, "attention_mask": REAL.long()}
    assert_close(hessian(model, batch), rows.T @ rows, atol=1e-4, rtol=1e-4)
    assert_close(wanda(model, tuple(batch.values())), model.layer.weight.abs() * rows.norm(dim=0))


def test_wanda_through_einsum_a_lookup_and_a_narrow_kernel():
    x, ids = torch.randn(N, N, N), torch.randint(N, (N, N))
    model = Around(lambda layer, x, mask: torch.einsum("bti,oi->tbo", x, layer.weight))
    assert_close(wanda(model, (x, REAL)), model.layer.weight.abs() * x[REAL].norm(dim=0))
    model = Around(lambda layer, x, mask: layer(x.mT), nn.Conv1d(N, N, 1))
    assert_close(wanda(model, (x, REAL)), model.layer.weight.abs() * x[REAL].norm(dim=0)[:, None])
    model = Around(FORMS["plain"], nn.Embedding(N, N))
    counts = ids[REAL].bincount(minlength=N)[:, None]
    assert_close(wanda(model, (ids, REAL)), model.layer.weight.abs() * counts.sqrt())


def test_padding_on_the_left_that_holds_nan():
    x = torch.randn(N, N, N).masked_fill(REAL[..., None], torch.nan)
    assert_close(hessian(Around(FORMS["time first"]), (x, ~REAL)), x[~REAL].T @ x[~REAL])


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm", "batched_mm"])
def test_padding_does_not_reach_routed_experts(implementation):
    model, ids = mixtral(implementation), torch.randint(32, (N, N))
    name, batch = (
        "model.layers.0.mlp.experts.gate_up_proj",
        {"input_ids": ids, "attention_mask": REAL},
    )
    given = three(model, name, link=fr.Mask(layout=fr.Layout(1, 2, batch_dims=1)))
    alone = [tokens_by_expert(model, ids[row, None, :n]) for row, n in enumerate(LENGTHS)]
    expected = [x.T @ x for x in map(torch.cat, zip(*alone, strict=True))]
    found = fr.compress.hessians(*given, [batch], progress=False)[name]
    assert_close(found, torch.stack(expected), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["t5", "xlnet", "longformer", "mamba"])
def test_architectures_whose_sizes_all_coincide(name):
    for job in ("rows, linear layers and convolutions", "Hessians and Wanda"):
        assert batches.verdict_of(job, name) == "right"


def test_a_decoder_that_reads_the_shifted_source():
    model, ids = catalogue.build("bart"), torch.randint(3, 50, (N, N))
    name = "model.decoder.layers.1.fc1.weight"
    given, alone = three(model, name), [ids[row, None, :n] for row, n in enumerate(LENGTHS)]
    padded = fr.compress.hessians(*given, [(ids, REAL)], progress=False)
    assert_close(padded, fr.compress.hessians(*given, alone, progress=False), atol=1e-4, rtol=1e-4)
    with pytest.raises(ValueError, match="Add decoder_input_ids"):
        fr.compress.hessians(*three(model.model, name[6:]), [(ids, REAL)], progress=False)


def test_one_tensor_as_source_and_target():
    config = hf.T5Config(vocab_size=9, d_model=8, d_kv=2, d_ff=8, num_layers=1, num_heads=N)
    model, ids = hf.T5Model(config).eval(), torch.randint(9, (N, N))
    batch = {"input_ids": ids, "decoder_input_ids": ids, "attention_mask": REAL}
    name = "decoder.block.0.layer.2.DenseReluDense.wi.weight"
    x = batches.inputs_of(model, batch, {name: model.get_submodule(name[:-7])})[name][0]
    found = fr.compress.hessians(*three(model, name), [batch], progress=False)[name]
    assert_close(found, x.flatten(0, 1).T @ x.flatten(0, 1))


@pytest.mark.parametrize("measure", [hessian, wanda])
def test_a_mask_that_cannot_be_matched_is_reported(measure):
    x, plain = torch.randn(N, N, N), Around(FORMS["plain"])
    mixing = Around(lambda layer, x, mask: layer(F.avg_pool1d(x.mT, 3, 1, 1).mT))
    wide = Around(lambda layer, x, mask: layer(x.mT), nn.Conv1d(N, N, 3))

    def mixed_queries(layer, x, mask):
        scores = F.avg_pool1d(x.mT, 3, 1, 1).mT @ x.mT + mask[:, None].log()
        return layer(scores.softmax(-1) @ x)

    def pairs(layer, x, mask):
        return layer(torch.cat([x, x.roll(1, 1)], -1) @ torch.ones(2 * N, N))

    for model in (mixing, wide, Around(mixed_queries), Around(pairs)):
        with pytest.raises(ValueError, match=r"'layer\.weight'.*cannot be matched.*only="):
            measure(model, (x, REAL))
    with pytest.raises(ValueError, match="fits no other tensor"):
        measure(plain, (x, REAL[:, :3]))
    with pytest.raises(ValueError, match=r"fits each of 'x'.*'other'"):
        measure(plain, (x, REAL, x))
    with pytest.warns(UserWarning, match=r"'layer\.weight' does not come from the batch"):
        measure(Around(lambda layer, x, mask: x + layer(torch.eye(N))), (x, REAL))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_recurrence_keeps_its_steps_apart_or_is_refused(kind):
    rnn, x = kind(N, N, batch_first=True), torch.randn(N, N, N)
    model, rows = Around(lambda layer, x, mask: layer(rnn(x)[0])), rnn(x)[0][REAL].detach()
    assert_close(hessian(model, (x, REAL)), rows.T @ rows)

    def by_hand(layer, x, mask):
        memory = x[:, 0]
        for step in x.unbind(1)[1:]:
            memory = (step + memory).sigmoid() * memory
            layer(memory)

    for function in (by_hand, lambda layer, x, mask: layer(x[:, :1].expand_as(x))):
        with pytest.raises(ValueError, match="cannot be matched"):
            hessian(Around(function), (x, REAL))


def test_a_weight_and_the_one_that_from_makes_of_it():
    model, x = nn.Sequential(nn.Linear(N, N), nn.Linear(N, N)), torch.randn(9, N)
    transforms = {"0.weight": fr.Mask(), "1.weight": fr.From("0.weight")}
    found = fr.compress.hessians(model, fr.init(model, transforms), transforms, [x], progress=False)
    hidden = model[0](x)
    assert_close(found, {"0.weight": x.T @ x, "1.weight": hidden.T @ hidden})


CAUSAL = torch.ones(N, N).tril().bool()


def additive(mask, hidden):
    return torch.zeros(mask.shape).masked_fill(~mask, hidden)


SPELLINGS = {
    "floats": lambda real: real.float(),
    "segments": lambda real: 2 * real.long(),
    "additive": lambda real: additive(real, -1e4),
    "minus infinity": lambda real: additive(real, -torch.inf),
    "one query": lambda real: additive(real, -1e9)[:, None, None],
    "no heads": lambda real: real[:, None] & real[..., None],
    "causal": lambda real: real[:, None, None] & CAUSAL,
    "sliding": lambda real: (real[:, None, None] & CAUSAL.triu(-1)).expand(N, N, N, N),
    "causal, additive": lambda real: additive(real[:, None, None] & CAUSAL, torch.finfo().min),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("real", [REAL, REAL.flip(1), REAL | True], ids=["right", "left", "none"])
def test_each_spelling_of_a_mask(spelling, real):
    x = torch.randn(N, N, N)
    found = hessian(Around(FORMS["time first"]), (x, SPELLINGS[spelling](real)))
    assert_close(found, x[real].T @ x[real])


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
def test_a_mask_of_four_dimensions_in_a_language_model(implementation):
    config = hf.LlamaConfig(**SMALL, attn_implementation=implementation)
    model, ids = hf.LlamaModel(config).eval(), torch.randint(16, (N, N))
    given = three(model, "layers.0.mlp.down_proj.weight")
    padded = [{"input_ids": ids, "attention_mask": SPELLINGS["causal, additive"](REAL)}]
    alone = [ids[row, None, :n] for row, n in enumerate(LENGTHS)]
    assert_close(*[fr.compress.hessians(*given, each, progress=False) for each in (padded, alone)])


LEFT_PADDED = REAL.flip(1)[:, None] & CAUSAL
UNREADABLE = {
    "a bias": additive(REAL, -0.5),
    "padding sees itself": (REAL[:, None] & CAUSAL) | torch.eye(N).bool(),
    "left padding sees itself": LEFT_PADDED | torch.eye(N).bool(),
    "padding sees everything": LEFT_PADDED | ~LEFT_PADDED.any(-1, keepdim=True),
    "fewer queries": REAL[:, None].expand(N, 2, N),
    "a dict": {"full_attention": REAL},
}


@pytest.mark.parametrize("case", UNREADABLE)
def test_a_mask_that_does_not_say_what_is_padding(case):
    with pytest.raises(ValueError, match=r"attention_mask.*Pass a mask of shape \(batch, length"):
        hessian(Around(FORMS["plain"]), (torch.randn(N, N, N), UNREADABLE[case]))
