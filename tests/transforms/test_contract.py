"""Every built-in norm, mask and matrix transform passes `fr.testing`."""

import dataclasses

import pytest
import torch
from torch import nn

import functional_reparam as fr
from tests.transforms import properties as has
from tests.transforms.helpers import randn, with_eigenvalues, with_singular_values

MASK = torch.arange(12).view(3, 4) % 3 > 0
REAL = (torch.float32, torch.float64, torch.bfloat16)
MAPS = ("matrix_exp", "cayley", "householder")


def case(transform, layer, constraint=None, *members, **options):
    options = {"constraint": constraint, "members": members, "dtypes": has.ALL} | options
    shape = getattr(layer, "weight", layer).shape
    title = f"{transform}-{'x'.join(map(str, shape))}".replace(" ", "")
    return pytest.param(transform, layer, options, id=title)


def layer(cls, *sizes):
    made = cls(*sizes)
    made.weight.data = randn(*made.weight.shape, dtype=torch.float32) / 2
    return made


SQUARE, WIDE, CONV = layer(nn.Linear, 3, 3), layer(nn.Linear, 4, 3), layer(nn.Conv1d, 2, 3, 2)
BATCH = randn(2, 3, 3) / 2
ROWS = torch.nn.functional.normalize(randn(3, 4))
RANK_TWO = with_singular_values(3, 4, [2, 0.5])
ROTATION = with_singular_values(3, 3, [1, 1, 1])

RANDOM_OR_ADAPTERS = [
    case(fr.Gaussian(), WIDE, None, ROWS, dtypes=REAL),
    case(fr.Shift(0.5), WIDE, None, ROWS),
    case(fr.Untied(), WIDE, None, ROWS),
    case(fr.TrainableTokens([2, 0]), CONV, None, randn(3, 2, 2)),
    case(fr.VeRA(2, dropout=0.1), WIDE, None, ROWS),
    case(fr.LoRA(2, init="pissa"), WIDE, None, ROWS, dtypes=REAL[:2]),
    case(fr.prune.HardConcrete(fr.prune.Channel(), initial=0.5), CONV, dtypes=REAL),
    case(fr.LoRA(1, layout=fr.Layout(1, 2, batch_dims=1)), BATCH, dtypes=REAL),
]
CASES = [
    case(fr.Mask(), WIDE, lambda w, _: w[~MASK] == 0, ROWS, overrides={"weight_mask": MASK}),
    case(fr.Mask(real=True), WIDE, overrides={"weight_mask": MASK.float()}),
    case(fr.Dropout(0.5), WIDE, None, ROWS),
    case(fr.WeightNorm(), CONV, None, randn(3, 2, 2)),
    case(fr.WeightNorm(None), WIDE, None, ROWS, dtypes=[torch.float16]),
    case(fr.Sphere(), WIDE, has.unit_rows, ROWS),
    case(fr.SpectralNorm(), CONV, has.unit_spectral_norm, (RANK_TWO / 2).view(3, 2, 2)),
    case(fr.SpectralNorm(exact=True), WIDE, has.unit_spectral_norm, RANK_TWO / 2),
    case(fr.Symmetric(), BATCH, has.symmetric, BATCH + BATCH.mT),
    case(fr.Skew(), BATCH, has.skew, BATCH - BATCH.mT),
    case(fr.Triangular(upper=True), WIDE, lambda w, _: w.tril(-1) == 0, ROWS.triu()),
    *[case(fr.Orthogonal(map), SQUARE, has.orthogonal, ROTATION, -ROTATION) for map in MAPS],
    *[case(fr.Orthogonal(map), randn(2, 4, 2), has.orthogonal) for map in MAPS],
    case(fr.Orthogonal(), CONV, has.flattened(has.orthogonal), dtypes=[torch.float32]),
    case(
        fr.BoundedSingularValues(0.5, 2),
        WIDE,
        has.singular_values_in(0.5, 2),
        with_singular_values(3, 4, [2, 1, 0.5]),
    ),
    case(fr.LowRank(2), WIDE, has.rank_at_most(2), RANK_TWO, with_singular_values(3, 4, [3])),
    case(fr.FixedRank(2), WIDE, has.rank_exactly(2), RANK_TWO),
    case(fr.Invertible(), BATCH, has.rank_exactly(3), randn(2, 3, 3, seed=5)),
    case(
        fr.DeterminantOne(),
        SQUARE,
        has.determinant_one,
        torch.tensor([[2, 1, 0], [1, 1, 0], [0, 3, 1]], dtype=torch.float64),
    ),
    case(
        fr.PositiveDefinite(min_eigenvalue=0.1),
        SQUARE,
        has.eigenvalues_above(0.08),
        with_eigenvalues([3, 1, 0.2]),
    ),
    case(fr.PositiveSemidefinite(2), SQUARE, has.semidefinite(2), with_eigenvalues([3, 0, 0])),
    case(fr.PositiveSemidefinite(), BATCH, has.semidefinite(3), dtypes=[torch.float32]),
    case(
        (fr.LowRank(2), fr.Mask(), fr.WeightNorm()),
        WIDE,
        lambda w, _: w[~MASK] == 0,
        overrides={"weight_mask": MASK},
        dtypes=[torch.float32],
        skip="round_trip",  # A masked product has no closed-form inverse.
    ),
]


@pytest.mark.filterwarnings("error:There is a performance drop")
@pytest.mark.parametrize(("transform", "layer", "options"), CASES + RANDOM_OR_ADAPTERS)
def test_contract(transform, layer, options):
    fr.testing.check_transform(transform, layer, **options)


def test_the_cases_cover_the_catalogue():
    beside_their_definitions = {"LoRA", "DoRA", "IA3", "Quantize", "From"}
    covered = {
        type(case.values[0]).__name__ for case in CASES + RANDOM_OR_ADAPTERS
    } | beside_their_definitions
    assert covered >= set(fr.transforms.__all__)


@pytest.mark.parametrize("transform", [c.values[0] for c in CASES[:-1]], ids=repr)
def test_a_built_in_is_a_frozen_value_of_plain_fields(transform):
    options = dataclasses.asdict(transform)
    assert all(isinstance(value, (bool, int, float, str, type(None))) for value in options.values())
    assert type(transform)(**options) == eval(repr(transform), vars(fr)) == transform
    assert hash(type(transform)(**options)) == hash(transform)
    assert transform.stackable == (not isinstance(transform, fr.Dropout))
    with pytest.raises(dataclasses.FrozenInstanceError):
        transform.name = "other"
