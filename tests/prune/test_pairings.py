"""Regrowth, scores and compact files where masks meet other features: right, or refused by name."""

import warnings

import pytest
import torch
from torch import nn
from torch.func import functional_call, grad
from torch.testing import assert_close

import functional_reparam as fr
from functional_reparam import prune
from tests.checkpoint.helpers import assert_same, round_trip
from tests.prune.helpers import joined
from tests.prune.pairings import BOTH, HH, OWN, PAIRINGS, STACKS, Mixed, Pairing, flipped

each_pairing = pytest.mark.parametrize("name", PAIRINGS)


def shown(model, originals, transforms):
    """Which entries of each stored weight reach a weight of the module."""
    found = grad(lambda p: joined(fr.derive(model, (p, originals[1]), transforms)).sum())
    return {key: value != 0 for key, value in found(originals[0]).items() if "lora" not in key}


def mixed(transforms):
    model = Mixed()
    return model, fr.init(model, transforms), transforms


@each_pairing
def test_every_entry_that_regrowth_shows_starts_at_zero(name):
    case = Pairing(name)
    three = model, before, transforms = case.sparse()
    after, grown = prune.regrow(*three, 0.5, only=case.pruned)
    was, now = shown(*three), shown(model, after, transforms)
    assert all(grown[key].any() for key in case.pruned)
    for key in now:
        new = now[key] & ~was[key]
        assert torch.equal(grown.get(key, torch.zeros_like(new)), new), key
        assert torch.equal(after[0][key], before[0][key] * ~new), key
        if new.ndim > 1:  # Each expert keeps its own count.
            assert torch.equal(now[key].sum((-1, -2)), was[key].sum((-1, -2)))


@pytest.mark.parametrize(
    ("transforms", "only", "message"),
    [
        (PAIRINGS["shared"], None, "'two.weight' shares the mask 'both_mask' with 'one.weight'"),
        ({"up": STACKS}, None, "stacked in 'up' share the mask 'both_mask'"),
        ({"one.weight": OWN, "one.weight_mask": torch.t}, None, "'one.weight_mask' .* derived"),
        (PAIRINGS["derived"], "two.weight", "'two.weight_mask' of 'two.weight' is derived"),
        (PAIRINGS["derived"], "tw*.weight", "'two.weight_mask' of 'two.weight' is derived"),
    ],
)
def test_a_mask_that_cannot_be_set_is_refused(transforms, only, message):
    for function in (prune.masks, prune.regrow):
        with pytest.raises(ValueError, match=message):
            function(*mixed(transforms), 0.5, only=only)


@pytest.mark.parametrize(
    "others",
    [
        {"two.weight": (fr.LoRA(2), BOTH)},
        {"two.weight": (fr.From(HH), BOTH)},
        {"two.weight": fr.From((HH, "both_mask"), torch.mul)},
        {"two.weight": (fr.WeightNorm(), OWN), "two.weight_mask": fr.From("both_mask", torch.t)},
    ],
)
def test_an_owner_that_cannot_start_at_zero_is_refused(others):
    with pytest.raises(ValueError, match=r"cannot start new entries of 'two\.weight'"):
        prune.regrow(*mixed({"one.weight": BOTH} | others), 0.5, only="one.weight")


def test_masks_that_depend_on_each_other_do_not_move_together():
    with pytest.raises(ValueError, match=r"count of 'two\.weight' while it moves 'both_mask'"):
        prune.regrow(*mixed({"one.weight": BOTH, "two.weight": (BOTH, OWN)}), 0.5)
    with pytest.raises(ValueError, match="because it is a mask"):
        prune.regrow(*mixed({"one.weight": fr.Mask(real=True), "one.weight_mask": OWN}), 0.5)


def test_gradient_scores_count_the_uses_through_from():
    model = nn.Sequential(*[nn.Linear(4, 4, bias=False) for _ in range(3)])
    transforms = {
        "0.weight": OWN,
        "1.weight": (fr.From("0.weight", torch.t), OWN),
        "2.weight": fr.From("1.weight", torch.sin),
    }
    (params, buffers), x = fr.init(model, transforms), torch.randn(4, 4)
    buffers = {key: torch.rand(4, 4) < 0.6 for key in buffers}
    first = (params["0.weight"] * buffers["0.weight_mask"]).detach().requires_grad_()
    second = first.T * buffers["1.weight_mask"]
    weights = {"0.weight": first, "1.weight": second, "2.weight": second.sin()}
    expected = torch.autograd.grad(functional_call(model, weights, x).sum(), [first, second])
    found = prune.gradient_scores(
        model, (params, buffers), transforms, [x], lambda f, x: f(x).sum(), progress=False
    )
    assert_close(list(found.values()), [gradient.abs() for gradient in expected])


def test_rewind_carries_derived_masks():
    three = model, now, transforms = Pairing("derived").sparse()
    assert_same(prune.rewind(*three, fr.init(model, transforms))[1], now[1])
    three = _, now, _ = mixed({HH: fr.Mask(real=True), f"{HH}_mask": fr.Shift()})
    snapshot, now[0][f"{HH}_mask_shift"] = fr.clone(now), -torch.eye(4)
    assert not fr.derive(three[0], prune.rewind(*three, snapshot), three[2])[HH].diag().any()
    three = mixed({HH: OWN, f"{HH}_mask": fr.From("one.weight", torch.signbit)})
    with pytest.raises(ValueError, match=r"derived from 'one\.weight'"):
        prune.rewind(*three, three[1])


@each_pairing
def test_a_compact_file_gives_the_same_weights(name, tmp_path):
    three = model, originals, transforms = Pairing(name).sparse()
    with warnings.catch_warnings(action="ignore"):
        loaded = round_trip(
            tmp_path, originals, transforms, [torch.t, torch.tanh, flipped], compact=True
        )
    assert_close(fr.derive(model, loaded, transforms), fr.derive(*three), atol=0, rtol=0)
    # A function of one's own may tell the zeros apart, so its source stays whole.
    assert loaded[0][next(iter(transforms))].all() == (name == "From, experts")
