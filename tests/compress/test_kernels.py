"""Packed codes that stay packed, against a plain module with the weights written in."""

import copy
import gc
import warnings

import pytest
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.func import grad, vmap
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import functional_reparam as fr
from functional_reparam._base import torch_kernels
from functional_reparam.compress import Packed, Sparse, _cache, _packed_product
from tests.compress.helpers import SMALL

HEAD = fr.Layout(0, 1)


def packed(module, chain, name="weight"):
    return module, fr.init(module.requires_grad_(False), {name: chain}), {name: chain}


def shells(*three):
    return fr.reparametrize(*three), fr.as_module(*three)


def counting(monkeypatch, owner, name):
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(args) or real(*args))
    return calls


@given(
    bits=st.sampled_from([2, 3, 4, 4, 5, 8]),
    affine=st.booleans(),
    per=st.sampled_from(["tensor", "channel", 16, 24, 32, 64]),
    shape=st.sampled_from([(64, 64), (96, 80), (37, 131), (32, 1)]),
    lead=st.sampled_from([(), (1, 1), (2, 3)]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    is_transposed=st.booleans(),
)
def test_a_few_rows_unpack_nothing(bits, affine, per, shape, lead, dtype, is_transposed):
    layer = (hf.Conv1D(*shape[::-1]) if is_transposed else nn.Linear(*shape)).to(dtype)
    three = packed(layer, Packed(bits, affine=affine, per=per))
    x = torch.randn(*lead, 2 * shape[0]).to(dtype)[..., 1::2].requires_grad_()
    expected = fr.materialize(*three).double()(x.double())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_packed_product, "_PART", 1)
        tiles = counting(patch, Packed, "_tiles")
        found = fr.reparametrize(*three)(x).mul_(1)
    assert not tiles
    slack = {torch.float32: 5e-6, torch.bfloat16: 2e-2, torch.float16: 2e-3}[dtype]
    assert found.dtype == dtype
    assert_close(found.double(), expected, atol=slack * max(expected.abs().max().item(), 1), rtol=0)
    gradients = [torch.autograd.grad(y.sum(), x)[0].double() for y in (found, expected)]
    assert_close(*gradients, atol=4 * slack, rtol=4 * slack)


@pytest.mark.parametrize("outputs", [16, 80, 128])
@pytest.mark.parametrize("per", [32, 96, "channel"])
def test_bfloat16_has_its_own_kernel(outputs, per, monkeypatch):
    calls = counting(monkeypatch, torch_kernels, "int4_linear")
    three = packed(nn.Linear(160, outputs, bias=False).bfloat16(), Packed(4, affine=True, per=per))
    net, weight = fr.reparametrize(*three), fr.derive(*three)["weight"]
    found = torch.cat([net(rows) for rows in torch.eye(160).bfloat16().split(8)])
    assert len(calls) == 20
    assert_close(found.mT, weight, atol=2**-6 * weight.abs().max().item(), rtol=0)


WRITES = {
    "copy_": lambda old, new: old.copy_(new),
    "data": lambda old, new: old.data.copy_(new),
    "numpy": lambda old, new: old.numpy().__setitem__(..., new.numpy()),
    "new memory": lambda old, new: setattr(old, "data", new.clone()),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("key", ["codes", "scale", "zero_point", "columns"])
def test_no_write_leaves_a_stale_result(key, inference, write):
    link, rows = (Sparse(), 200) if key == "columns" else (Packed(4, affine=True, per=16), 1)
    with torch.inference_mode(inference):
        layer, originals, transforms = three = packed(nn.Linear(32, 8), link)
        x, key = torch.randn(rows, 32), f"weight_{key}"
        call, module = shells(*three)
        for net, stored in (call, originals[1]), (module, module.state_dict(keep_vars=True)):
            before = net(x)
            WRITES[write](stored[key], stored[key].flip(-1).roll(1, 0))
            plain = fr.materialize(layer, {k: v.clone() for k, v in stored.items()}, transforms)
            assert_close(net(x), plain(x))
            assert not torch.allclose(net(x), before)


def test_checksums_notice_changes_in_the_highest_bits():
    codes = torch.randint(256, (512,), dtype=torch.uint8)
    before = _cache._checksums(codes)
    for word in range(1, 64):
        changed = codes.clone()
        changed[[7, 8 * word + 7]] ^= 128
        assert _cache._checksums(changed) != before


def test_a_layout_is_made_once_and_goes_with_its_codes(monkeypatch):
    gc.collect()
    made, count = counting(monkeypatch, _packed_product, "_bags"), len(_cache._ENTRIES)
    three = packed(nn.Linear(32, 8), Packed(4, per="tensor"))
    for _ in range(2):
        fr.reparametrize(*three)(torch.ones(32))
    assert (len(made), len(_cache._ENTRIES)) == (1, count + 1)
    del three, made[:]
    gc.collect()
    assert len(_cache._ENTRIES) == count


def test_a_trace_reads_the_codes_that_it_is_given():
    layer, (_, first), transforms = packed(nn.Linear(32, 8), Packed(4))
    other, x = packed(nn.Linear(32, 8), Packed(4))[1][1], torch.randn(1, 32)

    def run(stored):
        return fr.reparametrize(layer, stored, transforms)(x)

    run(first)
    assert_close(make_fx(run)(first)(other), fr.materialize(layer, other, transforms)(x))


@pytest.mark.parametrize("rows", [1, 100])
@pytest.mark.parametrize("key", ["weight_codes", "weight_zero_point"])
def test_codes_of_another_dtype_are_refused(key, rows):
    _, (_, stored), _ = three = packed(nn.Linear(32, 8), Packed(8, affine=True))
    net = fr.reparametrize(*three)
    net(torch.ones(rows, 32))
    stored[key] = stored[key].view(torch.int8)
    for use in (lambda: net(torch.ones(rows, 32)), lambda: fr.derive(*three)):
        with pytest.raises(ValueError, match=f"'{key}' must be torch.uint8"):
            use()


@pytest.mark.parametrize(
    ("key", "place", "value"),
    [
        ("columns", 0, 4),
        ("columns", 5, -1),
        ("offsets", 1, 99),
        ("offsets", 0, 1),
        ("offsets", 3, 9),
    ],
)
def test_indices_outside_the_matrix_are_refused_on_every_path(key, place, value):
    _, (_, stored), _ = three = packed(nn.Linear(4, 3), Sparse())
    net, x = fr.reparametrize(*three), torch.ones(200, 4, requires_grad=True)
    output = net(x)
    stored[f"weight_{key}"].data[place] = value
    uses = [lambda: net(x[:1]), lambda: net(x), lambda: vmap(net)(x), lambda: fr.derive(*three)]
    for use in [*uses, output.sum().backward]:
        with pytest.raises(ValueError, match=f"'weight_{key}' must"):
            use()
    if place == 5:
        with pytest.raises(RuntimeError, match="'weight_columns' must"):
            torch.compile(net, backend="eager", fullgraph=True)(x)


@pytest.mark.parametrize("rows", [1, 5, 40, 200])
def test_two_values_in_one_place_are_refused_on_every_path(rows):
    _, (_, stored), _ = three = packed(nn.Linear(3, 2, bias=False), Sparse())
    stored["weight_columns"][:3] = torch.tensor([2, 0, 2])
    with pytest.raises(ValueError, match="each column of a row once"):
        fr.derive(*three)
    with pytest.raises(ValueError, match="each column of a row once"):
        fr.reparametrize(*three)(torch.randn(rows, 3))


def test_a_sparse_call_leaves_the_warning_filters_alone(monkeypatch):
    three = packed(nn.Linear(4, 3), Sparse())
    monkeypatch.setattr(warnings, "catch_warnings", None)
    assert_close(fr.reparametrize(*three)(torch.ones(4)), three[0](torch.ones(4)))


@pytest.mark.parametrize("layout", [None, HEAD])
@pytest.mark.parametrize("per", ["tensor", "channel", 5])
@pytest.mark.parametrize("bits", [3, 8, 13])
def test_an_embedding_unpacks_its_tokens_alone(bits, per, layout, monkeypatch):
    three = packed(nn.Embedding(13, 13, 2), Packed(bits, affine=True, per=per, layout=layout))
    plain, ids = fr.materialize(*three), torch.randint(13, (3, 13)).int()
    monkeypatch.setattr(Packed, "forward", None)
    for net in shells(*three):
        assert torch.equal(net(ids), plain(ids))
        assert net(ids[:0]).shape == (0, 13, 13)
        for wrong in (-1, 13):
            with pytest.raises(IndexError):
                net(torch.tensor([wrong]))


def tied(chain, name="lm_head.weight"):
    config = hf.LlamaConfig(**SMALL | {"vocab_size": 16}, tie_word_embeddings=True)
    return packed(hf.LlamaForCausalLM(config).eval(), chain, name)


def test_generating_builds_no_tied_weight(monkeypatch):
    three, ids = tied(Packed(4)), torch.tensor([[3, 4]])
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    expected = fr.materialize(*three).generate(ids, **options).logits
    calls = counting(monkeypatch, Packed, "forward")
    for generate in fr.reparametrize(*three, method="generate"), shells(*three)[1].generate:
        assert_close(generate(ids, **options).logits, expected)
    assert all(x[0].is_meta for _, x, *_ in calls)


@pytest.mark.parametrize("name", ["lm_head.weight", "model.embed_tokens.weight"])
@pytest.mark.parametrize("later", [(), (fr.LoRA(2),)], ids=str)
@pytest.mark.filterwarnings("ignore:.*is tied to")
def test_a_tied_weight_has_the_gradients_of_both_layers(later, name):
    model, (params, stored), transforms = tied((Packed(4), *later), name)
    ids, key = torch.randint(16, (1, 4)), "model.embed_tokens.weight_scale"
    stored |= {k: torch.randn_like(v) for k, v in params.items()}

    def ours(scale):
        return fr.reparametrize(model, stored | {key: scale}, transforms)(ids).logits.sin().sum()

    def plain(scale):
        weights = fr.derive(model, stored | {key: scale}, transforms)
        return torch.func.functional_call(model, weights, ids).logits.sin().sum()

    leaf = stored[key].clone().requires_grad_()
    assert_close(ours(stored[key]), plain(stored[key]))
    expected = torch.autograd.grad(plain(leaf), leaf)
    assert_close(torch.autograd.grad(ours(leaf), leaf), expected)
    assert_close((grad(ours)(leaf),), expected)


class Reader(nn.Module):
    def __init__(self, read):
        super().__init__()
        self.layer, self.read = nn.Linear(16, 16).bfloat16(), read

    def forward(self):
        return self.read(self.layer.weight)


@pytest.mark.parametrize(
    "read",
    [
        lambda w: torch.zeros(w.shape, dtype=w.dtype, device=w.device),
        lambda w: torch.cat([w, w.T]) * 2,
        lambda w: torch.tensor(w.tolist()),
        lambda w: nn.Parameter(w.data, False)[1],
        lambda w: copy.deepcopy(w),
        lambda w: grad(lambda x: (x @ w).sum())(torch.ones(16).bfloat16()),
        lambda w: w,
    ],
)
def test_code_that_reads_a_packed_weight_gets_its_values(read):
    three = packed(Reader(read), Packed(4), "layer.weight")
    for net in shells(*three):
        assert_close(net().detach(), fr.materialize(*three)().detach())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("name", "dim"), [("lm_head.weight", 1), ("model.embed_tokens.weight", 0)])
def test_the_name_of_a_tied_weight_picks_its_grid(name, dim):
    three = tied(fr.Quantize(4), name)
    weight = three[0].lm_head.weight
    scale = weight.abs().amax(dim, keepdim=True) / 7
    assert_close(fr.derive(*three)[name], (weight / scale).round() * scale)
