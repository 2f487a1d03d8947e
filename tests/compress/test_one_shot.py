"""Hessians against hooks and autograd, and the solvers against simpler methods and exact optima."""

import pytest
import torch
import transformers as hf
from torch import nn
from torch.testing import assert_close

import functional_reparam as fr
from functional_reparam.compress import _one_shot
from tests.compress.helpers import SMALL, mixtral, tokens_by_expert

EXPERTS = fr.Layout(1, 2, batch_dims=1)


def three(module, chain, names=("weight",)):
    transforms = dict.fromkeys(names, chain)
    return module, fr.init(module, transforms), transforms


def hessians(*arguments):
    return fr.compress.hessians(*arguments, progress=False)


def one_shot(*arguments, **options):
    return arguments[0], *fr.compress.one_shot(*arguments, **options, progress=False)


def correlated(*shape):
    mixed = torch.randn(shape).double().cumsum(1) * torch.logspace(-1, 1, shape[-1])
    return mixed.contiguous()


def error(three, x):
    return (fr.reparametrize(*three)(x) - three[0](x)).square().sum()


LAYERS = [
    (lambda: nn.Linear(16, 6), (200, 16)),
    (lambda: hf.pytorch_utils.Conv1D(6, 16), (200, 16)),
    (
        lambda: nn.Conv2d(8, 6, 2, stride=2, padding=1, groups=2, padding_mode="reflect"),
        (20, 8, 5, 5),
    ),
    (lambda: nn.ConvTranspose1d(8, 6, 3, stride=2, groups=2), (30, 8, 5)),
]


@pytest.mark.parametrize(("make", "shape"), LAYERS)
def test_a_hessian_measures_the_change_in_the_outputs(make, shape):
    layer, x = make().double(), correlated(*shape)
    (found,) = hessians(*three(layer, fr.Mask()), x.chunk(2)).values()
    change = torch.randn_like(layer.weight)
    moved = torch.func.functional_call(layer, {"weight": layer.weight + change}, x)
    groups, is_transposed = getattr(layer, "groups", 1), len(layer.weight) != 6
    rows = change.unflatten(0, (groups, -1))
    rows = (rows.transpose(1, 2) if is_transposed else rows).flatten(2)
    assert_close((rows @ found * rows).sum(), (moved - layer(x)).square().sum())


def test_padding_is_left_out():
    model = hf.LlamaModel(hf.LlamaConfig(**SMALL))
    ids, values = (
        torch.randint(32, (2, 5)),
        three(model, fr.Mask(), fr.select(model, "*proj.weight")),
    )
    padded = {"input_ids": ids, "attention_mask": torch.arange(5) < torch.tensor([[5], [2]])}
    assert_close(hessians(*values, [padded]), hessians(*values, [ids[:1], ids[1:, :2]]))


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm"])
def test_experts(implementation):
    model, ids = mixtral(implementation), torch.randint(32, (2, 9))
    name = "model.layers.0.mlp.experts.gate_up_proj"
    values = three(model, (fr.Mask(layout=EXPERTS), fr.Quantize(8)), [name])
    found = hessians(*values, [ids])[name]
    assert_close(found, torch.stack([x.T @ x for x in tokens_by_expert(model, ids)]))
    with pytest.warns(UserWarning, match="No token reached some experts"):
        weight = fr.derive(*one_shot(*values, [ids[:1, :1]], 0.5))[name]
    assert_close((weight == 0).float().mean((1, 2)), torch.full((4,), 0.5))


@pytest.mark.parametrize(("make", "shape"), LAYERS)
@pytest.mark.parametrize(
    ("chain", "options"),
    [
        (fr.Mask(), {"sparsity": 0.6}),
        (fr.Mask(), {"pattern": fr.prune.NofM(2, 4)}),
        (fr.Quantize(3, affine=True, per=4), {}),
        (fr.Quantize(3, per="tensor"), {}),
        ((fr.Quantize(4), fr.Mask(), fr.LoRA(1)), {"sparsity": 0.5}),
        (fr.LowRank(2), {}),
    ],
    ids=str,
)
def test_it_beats_the_simple_method_and_keeps_its_constraints(make, shape, chain, options):
    layer, x = make().double(), correlated(*shape)
    _, (params, buffers), transforms = values = three(layer, chain)
    before = fr.clone((params, buffers))
    masks = fr.prune.masks(*values, **options) if options else {}
    result = one_shot(*values, [x], **options)
    assert error(result, x) < 0.8 * error((layer, (params, buffers | masks), transforms), x)
    assert_close((params, buffers), before)
    if options:
        mask = result[1][1]["weight_mask"]
        again = fr.prune.masks(*values, **options, scores={"weight": mask.float()})
        assert_close(again["weight_mask"], mask)
    if "Quantize" in str(chain):
        assert_close(fr.derive(*result)["weight"], result[1][0]["weight"])


def test_pruned_weights_are_the_least_squares_solution():
    layer, x = (
        nn.Linear(12, 3, bias=False).double(),
        torch.randn(500, 12).double() @ (torch.eye(12) + 0.3 * torch.randn(12, 12)).double(),
    )
    _, (params, buffers), _ = one_shot(*three(layer, fr.Mask()), [x], 0.5)
    hessian = x.T @ x
    hessian += 0.1 * hessian.diag().diag()
    for row, kept, found in zip(
        layer.weight, buffers["weight_mask"], params["weight"], strict=True
    ):
        best = torch.linalg.solve(hessian[kept][:, kept], hessian[kept] @ row)
        missed, least = found - row, torch.zeros_like(row).masked_scatter(kept, best) - row
        assert missed @ hessian @ missed < 1.01 * least @ hessian @ least


def test_low_rank_factors_are_nearly_the_best():
    layer, x = (
        nn.Linear(16, 8, bias=False).double(),
        torch.randn(300, 16).double() * torch.logspace(-1, 1, 16),
    )
    least = torch.linalg.svdvals(layer(x))[3:].square().sum()
    assert least <= error(one_shot(*three(layer, fr.LowRank(3)), [x]), x) < 1.01 * least


def test_what_is_pruned_stays_pruned_under_any_hessian():
    layer, x = nn.Linear(16, 6), torch.randn(2, 16) * (torch.arange(16) % 3 > 0)
    values = three(layer, (fr.Mask(), fr.Quantize(4)))
    values[1][1]["weight_mask"] = old = torch.rand(6, 16) < 0.8
    weight = fr.derive(*one_shot(*values, [x], 0.5))["weight"]
    assert weight.isfinite().all()
    assert not weight[~old].any()


def test_several_passes_over_an_iterator(monkeypatch):
    monkeypatch.setattr(_one_shot, "_MOST_ENTRIES", 64)
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), torch.randn(40, 8)
    values = three(model, fr.Mask(), ["0.weight", "1.weight"])
    looped = one_shot(*one_shot(*values, [x], 0.5, only="0.*"), [x], 0.5, only="1.*")
    assert_close(one_shot(*values, iter([x]), 0.5)[1], looped[1])


def test_refusals():
    layer, x = nn.Linear(8, 4), torch.ones(3, 8)
    for values, arguments, message in [
        (three(layer, fr.Mask()), ([x], 50), "fraction"),
        (three(layer, fr.Mask()), ([0 * x], 0.5), "no inputs"),
        (three(layer, fr.Mask()), ([x / 0], 0.5), "NaN or infinity"),
        (three(layer, fr.Mask()), ([], 0.5), "empty"),
        (three(layer, fr.Quantize(4)), ([x], 0.5), "no chosen tensor has a Mask"),
        (three(layer, (fr.LoRA(1), fr.Mask())), ([x], 0.5), "cannot solve"),
        (three(layer, fr.LoRA(1)), ([x],), "no matrix with a Mask"),
        (three(nn.Embedding(4, 4), fr.Mask()), ([x.long()], 0.5), "an embedding"),
    ]:
        with pytest.raises(ValueError, match=message):
            one_shot(*values, *arguments)
