"""Which masks are set, from which weights, and what is refused."""

import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.func import grad, vmap

import functional_reparam as fr
from functional_reparam import prune
from tests.prune.helpers import assert_same, holding, joined, masked, mlp


def test_nothing_is_changed_or_shared():
    model, originals, transforms = masked(mlp())
    before = fr.clone(originals)
    for sparsity in (0, 0.5):
        for mask in prune.masks(model, originals, transforms, sparsity, over="global").values():
            assert mask.untyped_storage().nbytes() == mask.numel()
            mask.zero_()
    assert_same(originals[0] | originals[1], before[0] | before[1])


def test_ties_follow_the_module_not_the_order_of_transforms():
    model, originals, transforms = masked(holding(torch.ones(4), torch.ones(4)))
    masks = prune.masks(
        model, originals, dict(reversed(transforms.items())), count=3, over="global"
    )
    assert torch.equal(joined(masks), torch.arange(8) >= 3)


def test_a_mapping_or_only_leaves_other_tensors_alone():
    three = masked(mlp())
    expected = {"2.weight_mask": prune.masks(*three, 0.25)["2.weight_mask"]}
    assert_same(prune.masks(*three, {"2.weight": np.float32(0.25)}), expected)
    assert_same(prune.masks(*three, count={"2.weight": np.int64(12)}), expected)
    assert_same(prune.masks(*three, torch.tensor(0.25), over="global", only="2.*"), expected)


def test_a_tie_is_pruned_once_under_any_alias_with_the_named_layout():
    model = nn.Sequential(nn.Embedding(6, 4), nn.Linear(4, 6))
    model[1].weight = model[0].weight
    transforms = {"1.weight": fr.Mask()}
    three, score = (model, fr.init(model, transforms), transforms), torch.rand(6, 4)
    for names in (["0.weight"], ["1.weight"], ["0.weight", "1.weight"]):
        scores = dict.fromkeys(names, score)
        masks = prune.masks(*three, {names[0]: 0.75}, scores=scores, over="output")
        assert_same(masks, {"0.weight_mask": score == score.amax(1, keepdim=True)})
    with pytest.raises(ValueError, match="one tied tensor"):
        prune.masks(*three, {"0.weight": 0.5, "1.weight": 0.6})


@pytest.mark.parametrize(
    ("links", "key"),
    [
        ((fr.LoRA(2), fr.Mask()), "weight_mask"),
        ((fr.Mask(name="late"), fr.WeightNorm()), "weight_late_mask"),
        ((fr.LowRank(2), fr.Mask(), fr.Dropout(0.5)), "weight_mask"),
        (fr.Mask(real=True), "weight_mask"),
    ],
    ids=str,
)
def test_default_scores_are_the_derived_magnitudes(links, key):
    model, originals, transforms = masked(nn.Linear(6, 4), links)
    originals = fr.apply(lambda x: torch.randn_like(x) if x.is_floating_point() else x, originals)
    size = fr.derive(model, originals, transforms)["weight"].abs()
    expected = (size > size.median()).to(originals[1][key].dtype)
    assert_same(prune.masks(model, originals, transforms, 0.5), {key: expected})
    assert_same(prune.magnitude_scores(model, originals, transforms), {"weight": size})


def test_zeros_of_a_real_or_neighbouring_mask_count_as_pruned():
    model, (params, buffers), transforms = masked(nn.Linear(6, 1), (fr.Mask(name="a"), fr.Mask()))
    buffers["weight_a_mask"] = torch.tensor([[1, 1, 1, 1, 1, 0]]).bool()
    buffers["weight_mask"] = torch.tensor([[1, 1, 1, -0.5, 0, 1]])
    scores = {"weight": torch.arange(6.0)[None]}
    masks = prune.masks(model, (params, buffers), transforms, 0.5, scores=scores)
    assert_same(masks, {"weight_mask": torch.tensor([[0, 1, 1, 1, 0, 0]]).bool()})


CHOICES = [
    {},
    {"over": "global"},
    {"over": "output"},
    {"pattern": prune.Block((2, 2))},
    {"pattern": prune.Block((1, 2)), "over": "output"},
    {"pattern": prune.Channel("in"), "over": "global"},
]


@pytest.mark.filterwarnings("error", "ignore:The new masks prune every")
@pytest.mark.parametrize("choice", CHOICES, ids=str)
def test_vmap_over_sparsities_and_scores(choice):
    three, levels = masked(mlp()), torch.tensor([0, 0.25, 0.4, 0.7, 1])
    scores = {name: torch.rand(2, *three[1][0][name].shape) for name in three[2]}

    def masks(level, scores):
        return joined(prune.masks(*three, level, scores=scores, **choice))

    found = vmap(vmap(masks, (0, None)), (None, 0))(levels, scores)
    for seed in range(2):
        own = {name: score[seed] for name, score in scores.items()}
        assert torch.equal(found[seed], torch.stack([masks(x, own) for x in levels.tolist()]))


def test_under_vmap_nan_ranks_highest_and_amounts_are_still_checked():
    three = masked(nn.Linear(4, 1))
    scores = torch.tensor([[[math.nan, 1, 3, 2]], [[1, 2, 3, 4]]])
    for choice in ({"sparsity": 0.5}, {"pattern": prune.NofM(2, 4)}):
        found = vmap(lambda s, c=choice: joined(prune.masks(*three, scores={"weight": s}, **c)))
        assert found(scores).tolist() == [[1, 0, 1, 0], [0, 0, 1, 1]]
    sweep = vmap(lambda level: prune.masks(*three, level))
    with pytest.raises(ValueError, match="not 50"):
        sweep(torch.tensor([0.5, 50]))
    three[1][1].update(prune.masks(*three, 0.5))
    with pytest.raises(ValueError, match=r"sparsity=0.25 is below"):
        sweep(torch.tensor([0.75, 0.25]))


def test_masks_are_constants_under_grad():
    model, (params, buffers), transforms = masked(nn.Linear(4, 3))

    def total(params):
        masks = prune.masks(model, (params, buffers), transforms, 0.5)
        return fr.derive(model, (params, masks), transforms)["weight"].sum()

    size = params["weight"].abs()
    assert torch.equal(grad(total)(params)["weight"], (size > size.median()).float())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("choice", CHOICES, ids=str)
def test_meta_and_empty_tensors(choice):
    model, originals, transforms = masked(mlp())
    masks = prune.masks(model, fr.to(originals, "meta"), transforms, 0.5, **choice)
    assert masks["0.weight_mask"].is_meta and masks["0.weight_mask"].shape == (12, 8)
    empty = masked(holding(torch.ones(0, 4)), fr.Mask(layout=fr.Layout()))
    assert prune.masks(*empty, 0.5, **choice)["0.weight_mask"].shape == (0, 4)


def test_an_emptied_layer_warns():
    three = masked(holding(torch.ones(4), torch.full((4,), 0.1)))
    with pytest.warns(UserWarning, match="every entry of '1.weight'") as caught:
        prune.masks(*three, 0.5, over="global")
    assert caught[0].filename == __file__


GOOD = {"0.weight": torch.ones(12, 8), "2.weight": torch.ones(4, 12)}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"sparsity": 50}, "from 0 to 1, not 50. Write 0.5.*count="),
        ({"sparsity": -0.1}, "negative -0.1"),
        ({"sparsity": math.nan}, "not NaN"),
        ({"sparsity": {"0.weight": 2}}, r"sparsity\['0.weight'\] must be"),
        ({"sparsity": "0.5"}, "real number"),
        ({"sparsity": True}, "real number"),
        ({"sparsity": torch.rand(3)}, "vmap"),
        ({"sparsity": {}}, "names none"),
        ({"sparsity": None}, "how much"),
        ({"count": 3}, "one of them"),
        ({"sparsity": None, "count": -1}, "negative -1"),
        ({"sparsity": None, "count": 0.5}, "integer"),
        ({"sparsity": None, "count": 49}, "more than the 48 entries of '2.weight'"),
        ({"sparsity": {"0.bias": 0.5}}, "'0.bias', which has no Mask"),
        ({"sparsity": {"0.wieght": 0.5}}, "Did you mean '0.weight'"),
        ({"sparsity": {"0.weight_mask": 0.5}}, "mask's key"),
        ({"sparsity": {"0.weight": 0.5}, "over": "global"}, "only="),
        ({"only": "0.bias"}, "no Mask"),
        ({"only": "*.bias"}, "matches no tensor with a Mask"),
        ({"only": []}, "only is empty"),
        ({"over": "layer"}, "over must be"),
        ({"pattern": "2:4"}, "NofM"),
        ({"pattern": prune.NofM(1, 4)}, "fixes the sparsity at 0.75"),
        ({"pattern": prune.NofM(4, 8)}, "multiple of 8 inputs, but '2.weight'.*has 12"),
        ({"pattern": prune.Block((3, 4))}, "do not divide '2.weight'"),
        ({"pattern": prune.Block((1, 1, 1))}, "do not divide '0.weight'"),
        ({"pattern": prune.Channel(2)}, "no dimension 2"),
        ({"pattern": prune.Channel(), "over": "output"}, "cannot compete"),
        ({"scores": torch.ones(3)}, "dict from tensor name"),
        ({"scores": {"0.weight": GOOD["0.weight"]}}, "missing '2.weight'"),
        ({"scores": GOOD | {"0.bias": torch.ones(12)}}, "'0.bias', which has no Mask"),
        ({"scores": GOOD | {"0.weight": None}}, "must be a tensor"),
        ({"scores": GOOD | {"0.weight": torch.ones(8, 12)}}, r"shape \(8, 12\).*\(12, 8\)"),
        ({"scores": GOOD | {"0.weight": torch.ones(12, 8) * 1j}}, "complex"),
        ({"scores": GOOD | {"2.weight": torch.eye(4, 12) / 0}}, r"scores\['2.weight'\] holds NaN"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        prune.masks(*masked(mlp()), **{"sparsity": 0.5} | arguments)


@pytest.mark.parametrize("choice", [*CHOICES, {"pattern": prune.NofM(3, 4)}], ids=str)
def test_a_goal_below_what_is_pruned(choice):
    three = masked(mlp())
    three[1][1].update(prune.masks(*three, 0.5))
    with pytest.raises(ValueError, match=r"0\.25 is below what is already pruned"):
        prune.masks(*three, 0.25, **choice)


def test_other_refusals():
    with pytest.raises(ValueError, match="has no Mask"):
        prune.masks(*masked(mlp(), fr.WeightNorm()), 0.5)
    with pytest.raises(ValueError, match=r"weight '0\.weight' holds NaN"):
        prune.masks(*masked(holding(torch.tensor([1, math.nan]))), 0.5)
    with pytest.raises(ValueError, match="an output and an input dimension"):
        prune.masks(*masked(nn.LayerNorm(4)), 0.5, over="output")


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        (prune.NofM, (4, 2)),
        (prune.NofM, (2.0, 4)),
        (prune.Block, (4,)),
        (prune.Block, ((0, 4),)),
        (prune.Channel, ("rows",)),
        (prune.Channel, (0, "fro")),
        (prune.Channel, (0, math.nan)),
    ],
)
def test_bad_patterns(kind, arguments):
    with pytest.raises(ValueError, match=kind.__name__):
        kind(*arguments)


class Shard(torch.Tensor):
    """Like a DTensor, it has the whole shape but only a part of the values."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def detach(self):
        return self

    def full_tensor(self):
        return self.whole


def shard(tensor):
    part = torch.zeros_like(tensor).as_subclass(Shard)
    part.whole = tensor.detach()
    return part


@pytest.mark.parametrize("links", [fr.Mask(), (fr.WeightNorm(), fr.Mask())], ids=str)
def test_sharded_originals_and_scores_are_gathered(links):
    model, (params, buffers), transforms = three = masked(mlp(), links)
    buffers |= prune.masks(*three, 0.25)
    parts = {key: shard(tensor) for key, tensor in (params | buffers).items()}
    random = prune.random_scores(*three)
    for scores, given in ((None, None), (random, {k: shard(v) for k, v in random.items()})):
        masks = prune.masks(model, parts, transforms, 0.5, scores=given, over="global")
        assert_same(masks, prune.masks(*three, 0.5, scores=scores, over="global"))
        assert {type(mask) for mask in masks.values()} == {torch.Tensor}
