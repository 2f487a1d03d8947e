import pytest
import torch
from torch import nn

import functional_reparam as fr
from tests.transforms.helpers import ANY_SHAPE, SQUARE_ONLY, start


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: fr.LowRank(0), "rank must be a whole number of at least 1, not 0"),
        (lambda: fr.FixedRank(1.5), "rank must be a whole number"),
        (lambda: fr.PositiveSemidefinite(True), "rank must be a whole number"),
        (lambda: fr.Orthogonal("exp"), "map must be one of .*'cayley'"),
        (lambda: fr.FixedRank(1, map="qr"), "map must be one of"),
        (lambda: fr.BoundedSingularValues(-1, 1), "low must be a finite number of at least 0"),
        (lambda: fr.BoundedSingularValues(1, 1), "high must be a finite number greater than 1"),
        (lambda: fr.BoundedSingularValues(0, torch.inf), "high must be a finite number"),
        (lambda: fr.PositiveDefinite(min_eigenvalue=torch.nan), "must be a finite number"),
        (lambda: fr.Triangular(diagonal=1), "diagonal must be one of"),
        (lambda: fr.Triangular(upper="lower"), "upper must be one of"),
        (lambda: fr.Sphere(radius=0), "radius must be a finite number greater than 0"),
        (lambda: fr.WeightNorm("in"), "dim must be an integer or 'out', or None"),
        (lambda: fr.SpectralNorm(dim=None), "dim must be an integer or 'out', not None"),
        (lambda: fr.SpectralNorm(iterations=0), "iterations must be a whole number"),
        (lambda: fr.SpectralNorm(iterations=2, exact=True), "does not iterate"),
        (lambda: fr.Dropout(1.5), "a probability from 0 to 1"),
    ],
)
def test_an_option_that_makes_no_sense(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize("transform", SQUARE_ONLY, ids=repr)
def test_a_rectangle_where_a_square_is_needed(transform):
    with pytest.raises(ValueError, match=r"needs a square matrix, but 'weight'.* is 3 by 4\.$"):
        start(transform, torch.ones(3, 4))
    with pytest.raises(ValueError, match=r"is 3 by 27\. batched=True"):
        start(transform, nn.Conv2d(3, 3, 3))


@pytest.mark.parametrize("transform", SQUARE_ONLY + ANY_SHAPE, ids=repr)
@pytest.mark.parametrize("shape", [(3,), (0, 0)])
def test_no_matrix(transform, shape):
    with pytest.raises(ValueError, match="needs a matrix or a batch of them, but 'weight'"):
        start(transform, torch.ones(shape))


@pytest.mark.parametrize(
    ("transform", "weight", "message"),
    [
        (fr.LowRank(4), torch.ones(3, 5), "is 3 by 5 and cannot have rank 4"),
        (fr.FixedRank(4), torch.ones(5, 3), "is 5 by 3 and cannot have rank 4"),
        (fr.PositiveSemidefinite(4), torch.ones(3, 3), "cannot have rank 4"),
        (fr.WeightNorm(2), torch.ones(3, 3), "has no dimension 2"),
        (fr.Sphere(dim=-3), torch.ones(3, 3), "has no dimension -3"),
        (fr.SpectralNorm(), torch.ones(0, 3), "is empty"),
        (fr.SpectralNorm(), torch.full((3, 3), torch.nan), "holds NaN or infinity"),
        (fr.Orthogonal(), torch.full((2, 2), torch.inf), "holds NaN or infinity"),
        (fr.Orthogonal(batched="no"), torch.ones(2, 2), "batched must be True, False or None"),
        ((fr.Mask(), fr.FixedRank(1)), torch.ones(3, 3), "Move it to the front"),
        ((fr.Mask(), fr.PositiveSemidefinite(1)), torch.ones(3, 3), "Move it to the front"),
    ],
)
def test_a_weight_that_does_not_fit(transform, weight, message):
    with pytest.raises((ValueError, TypeError), match=message):
        start(transform, weight)


@pytest.mark.parametrize("transform", [fr.Orthogonal(), fr.SpectralNorm()], ids=repr)
def test_integers(transform):
    layer = nn.Module()
    layer.register_buffer("weight", torch.ones(2, 2, dtype=torch.int64))
    with pytest.raises(TypeError, match="needs floating point, but 'weight'"):
        start(transform, layer)
