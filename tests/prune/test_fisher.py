"""Fisher scores against a Python loop over the samples of a plain module."""

import weakref

import pytest
import torch
import transformers as hf
from torch import nn
from torch.func import functional_call, vmap
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pack_sequence
from torch.testing import assert_close

import functional_reparam as fr
from functional_reparam import prune
from tests.compress.helpers import SMALL
from tests.prune.helpers import masked, mlp
from tests.prune.pairings import Pairing

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
CLOSE = {"atol": 1e-14, "rtol": 1e-4}


def loss(net, x):
    return (net(x) - 1).abs().square().mean()


def fisher(three, batches, loss=loss, **options):
    return prune.fisher_scores(*three, batches, loss, progress=False, **options)


def looped(three, samples, loss=loss):
    plain = fr.materialize(*three).eval()
    weights = {name: plain.get_parameter(name).requires_grad_() for name in three[2]}
    totals = dict.fromkeys(weights, 0)
    for sample in samples:
        gradients = torch.autograd.grad(loss(plain, sample), list(weights.values()))
        for (name, weight), gradient in zip(weights.items(), gradients, strict=True):
            totals[name] += (weight.detach().conj() * gradient).real.square() / len(samples)
    return totals


@pytest.mark.parametrize("chunk_size", [1, 3, 8])
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_batches_of_any_length_weigh_each_sample_alike(chunk_size, dtype):
    model = nn.Sequential(nn.Linear(4, 4, dtype=dtype), nn.Tanh(), nn.Linear(4, 4, dtype=dtype))
    _, (params, buffers), transforms = masked(model, (fr.LoRA(2), fr.Mask()))
    three = model, (fr.apply(lambda x: torch.randn_like(x) / 3, params), buffers), transforms
    buffers |= prune.masks(*three, 0.25)
    x = torch.randn(9, 4, dtype=dtype)
    found = fisher(three, x.split([4, 0, 5]), chunk_size=chunk_size)
    assert_close(found, looped(three, x.split(1)))
    assert not any(score.requires_grad for score in found.values())


@pytest.mark.parametrize(
    ("family", "side", "attention"),
    [("Llama", "right", "sdpa"), ("Llama", "left", "sdpa"), ("GPTNeoX", "right", "eager")],
)
def test_a_padded_batch_gives_the_scores_of_its_rows_without_padding(family, side, attention):
    options = {"pad_token_id": 0, "tie_word_embeddings": True, "attn_implementation": attention}
    config = getattr(hf, f"{family}Config")(**SMALL | options)
    model = getattr(hf, f"{family}ForCausalLM")(config).double().eval()
    three = masked(model)
    three[1][1].update(prune.masks(*three, 0.25))
    ids, real = (
        torch.randint(1, 32, (5, 5)),
        torch.arange(5) < torch.tensor([[5], [2], [4], [5], [3]]),
    )
    real = real if side == "right" else real.flip(1)
    batch = hf.BatchEncoding({"input_ids": ids * real, "attention_mask": real.long()})

    def next_token(net, batch):
        ids, real = batch["input_ids"], batch["attention_mask"]
        losses = cross_entropy(net(**batch).logits[:, :-1].mT, ids[:, 1:], reduction="none")
        return (losses * real[:, 1:] * real[:, :-1]).sum()

    rows = [row[kept][None] for row, kept in zip(ids, real, strict=True)]
    alone = [{"input_ids": row, "attention_mask": torch.ones_like(row)} for row in rows]
    found = fisher(three, [batch], next_token, chunk_size=5)
    assert_close(found, looped(three, alone, next_token), atol=1e-11, rtol=1e-3)


@pytest.mark.parametrize("name", ["From, experts", "From, RNN"])
def test_the_uses_through_from_count(name):
    case, xs = Pairing(name), torch.randn(4, 4, 4, dtype=torch.float64)
    three, (source, reader) = case.sparse(), case.transforms
    weights = fr.clone(fr.derive(*three))
    weight, expected = weights[source].requires_grad_(), 0
    for x in xs:
        value = functional_call(case.model, weights | {reader: weight.mT}, x).sin().sum()
        expected += (weight * torch.autograd.grad(value, weight)[0]).detach().square() / 4
    assert_close(fisher(three, [xs], lambda net, x: net(x[0]).sin().sum()), {source: expected})


def test_under_vmap_and_in_half_precision():
    three, xs = masked(mlp()), torch.randn(3, 3, 8)
    found = vmap(lambda x: fisher(three, [x], chunk_size=2))(xs)
    assert_close({k: v[1] for k, v in found.items()}, looped(three, xs[1].split(1)), **CLOSE)
    layer = nn.Linear(1, 1, bias=False).half()
    nn.init.constant_(layer.weight, 2**-8)
    tiny = fisher(masked(layer), [torch.full((3, 1), 2**-8).half()], lambda f, x: f(x).sum())
    assert tiny["weight"].item() == 2**-32


def test_one_chunk_of_gradients_is_alive_at_a_time(monkeypatch):
    chunks = []

    def watching(f, **options):
        def run(params, chunk):
            assert all(gradients() is None for _, gradients in chunks)
            gradients, values = fr.func.per_sample_grad(f, **options)(params, chunk)
            assert all(gradients.factored.values())
            chunks.append((len(gradients), weakref.ref(gradients)))
            return gradients, values

        return run

    monkeypatch.setattr("functional_reparam.prune._fisher.per_sample_grad", watching)
    fisher(masked(mlp()), [torch.randn(8, 8)], chunk_size=3)
    assert [length for length, _ in chunks] == [3, 3, 2]


def test_a_batch_norm_must_use_running_statistics():
    three, x = masked(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))), torch.randn(4, 4)
    with pytest.raises(ValueError, match=r"batch norm '1'.*training=False"):
        fisher(three, [x])
    assert_close(fisher(three, [x], training=False), looped(three, x.split(1)), **CLOSE)


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ((torch.ones(3, 8), torch.ones(2)), r"batch\[1\] has 2 samples.*batch\[0\] has 3"),
        ({"x": torch.ones(2, 8), "y": [0, 1]}, r"batch\['y'\]\[0\] must be a tensor"),
        (torch.tensor(1.0), "not a scalar"),
        (pack_sequence([torch.ones(3, 8)]), "PackedSequence"),
        (torch.ones(0, 8), "no sample"),
    ],
)
def test_a_batch_that_cannot_be_split_is_refused(batch, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fisher(masked(mlp()), [batch])


def test_bad_losses_and_unused_weights():
    layer, batches = nn.Linear(4, 4), [torch.randn(2, 4)]
    layer.spare = nn.Linear(4, 4)
    three = masked(layer)
    with pytest.warns(UserWarning, match="'spare.weight' are all zero"):
        fisher(three, batches)
    with pytest.raises(TypeError, match=r"scalar tensor, but gave shape \(1, 4\)"):
        fisher(three, batches, lambda net, x: net(x))
    with pytest.raises(ValueError, match="calling net, not the module"):
        fisher(three, batches, lambda net, x: loss(layer, x))
    with pytest.raises(ValueError, match="chunk_size must be"):
        fisher(three, batches, chunk_size=0)
