"""With `batch_dims`, each member is treated as the weight of a layer of its own would be."""

import dataclasses

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import functional_reparam as fr

STACK = fr.Layout(1, 2, batch_dims=1)
LINKS = [
    fr.LoRA(2),
    fr.LoRA(2, init="pissa"),
    fr.DoRA(2),
    fr.IA3("in"),
    fr.VeRA(2),
    fr.Quantize(3, affine=True, per="tensor"),
    fr.Quantize(4, learned=True, per=2),
    fr.WeightNorm(None),
    fr.Sphere(),
    fr.SpectralNorm(),
    fr.Orthogonal(),
    fr.LowRank(2),
    fr.FixedRank(2),
    fr.Gaussian(),
    fr.prune.TopK(0.5),
    fr.prune.HardConcrete(fr.prune.Channel(), initial=1.0),
]


def experts(*leading):
    sizes = torch.logspace(-2, 1, 6)[: torch.Size(leading).numel()].view(*leading, 1, 1)
    return nn.ParameterDict({"weight": (torch.randn(*leading, 6, 4) * sizes).double()})


def layer_of(weight):
    layer = nn.Linear(4, 6, bias=False)
    layer.weight = nn.Parameter(weight.detach())
    return layer


@pytest.mark.parametrize("leading", [(3,), (2, 3)])
@pytest.mark.parametrize("link", LINKS, ids=repr)
def test_a_transform(link, leading):
    module, count = experts(*leading), len(leading)
    layout = fr.Layout(count, count + 1, batch_dims=count)
    transforms = {"weight": dataclasses.replace(link, layout=layout)}
    params, buffers = fr.init(module, transforms)
    started = fr.derive(module, (params, buffers), transforms)["weight"].flatten(0, count - 1)
    tensors = fr.apply(lambda t: t * (1 + 0.1 * torch.randn_like(t)) + 0.01, params) | buffers
    weights = fr.derive(module, tensors, transforms)["weight"].flatten(0, count - 1)
    total = 0
    for index, weight in enumerate(module["weight"].flatten(0, count - 1)):
        layer, alone = layer_of(weight), {"weight": link}
        assert_close(started[index], fr.derive(layer, fr.init(layer, alone), alone)["weight"])
        own = {
            k: v.flatten(0, count - 1)[index] if k.startswith("weight") else v
            for k, v in tensors.items()
        }
        assert_close(weights[index], fr.derive(layer, own, alone)["weight"])
        total += sum(fr.penalties(layer, own, alone).values())
    assert_close(sum(fr.penalties(module, tensors, transforms).values()), total)


@pytest.mark.parametrize(
    "options",
    [
        {"sparsity": 0.5},
        {"count": 1, "over": "output"},
        {"sparsity": 0.5, "pattern": fr.prune.Channel()},
        {"sparsity": 0.5, "pattern": fr.prune.Block((2, 2))},
        {"pattern": fr.prune.NofM(2, 4)},
    ],
    ids=str,
)
def test_pruning_and_regrowth(options):
    def pruned(module, link, scores):
        transforms = {"weight": link}
        params, buffers = fr.init(module, transforms)
        buffers |= fr.prune.masks(module, (params, buffers), transforms, **options)
        growth = {"grow_scores": {"weight": scores}, "pattern": options.get("pattern")}
        (_, after), _ = fr.prune.regrow(module, (params, buffers), transforms, 0.4, **growth)
        return torch.stack([buffers["weight_mask"], after["weight_mask"]], -1)

    module, scores = experts(3), torch.rand(3, 6, 4)
    expected = [
        pruned(layer_of(w), fr.Mask(), s) for w, s in zip(module["weight"], scores, strict=True)
    ]
    assert_close(pruned(module, fr.Mask(layout=STACK), scores), torch.stack(expected))


def test_members_draw_apart_and_keep_their_own_state():
    module = experts(3)
    transforms = {"weight": (fr.SpectralNorm(layout=STACK), fr.Dropout(0.5))}
    originals = fr.init(module, transforms)
    zeros = fr.derive(module, originals, transforms, training=True)["weight"] == 0
    assert not torch.equal(zeros[0], zeros[1])
    assert originals[1]["weight_u"].shape == (3, 6)


def test_an_unclaimed_stack_is_refused(recwarn):
    fr.init(experts(3), {"weight": fr.Mask()})
    fr.init(nn.Conv2d(3, 3, 3), {"weight": fr.LoRA(2)})
    assert not recwarn
    for link in (fr.LoRA(2), fr.Quantize(4, layout=fr.Layout(1, 2))):
        with pytest.raises(ValueError, match=r"layout=fr.Layout\(1, 2, batch_dims=1\)"):
            fr.init(experts(3), {"weight": link})
    with pytest.raises(ValueError, match="after batch_dims"):
        fr.init(experts(3), {"weight": fr.LoRA(2, layout=fr.Layout(0, 1, batch_dims=1))})


@pytest.mark.parametrize("kind", ["Mixtral", "GptOss"])
def test_the_error_gives_the_layout_of_fused_experts(kind):
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 4, "num_local_experts": 4, "vocab_size": 9}
    config = getattr(transformers, f"{kind}Config")(**sizes, num_hidden_layers=1, head_dim=2)
    module = transformers.AutoModel.from_config(config).layers[0].mlp.experts
    with pytest.raises(ValueError, match="layout=") as caught:
        fr.init(module, {"down_proj": fr.LoRA(2)})
    layout = fr.Layout(2, 1, batch_dims=1) if kind == "GptOss" else fr.Layout(1, 2, batch_dims=1)
    assert f"Layout({layout.out_dim}, {layout.in_dim}, batch_dims=1)" in str(caught.value)
    params, _ = fr.init(module, {"down_proj": fr.LoRA(2, layout=layout)})
    assert params["down_proj_lora_A"].shape == (4, 2, 4)
