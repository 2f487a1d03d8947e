import pytest
import torch
from torch import nn
from torch.linalg import eigvalsh, matrix_rank, svdvals
from torch.testing import assert_close

import functional_reparam as fr
from tests.transforms import properties as has
from tests.transforms.helpers import (
    ANY_SHAPE,
    SQUARE_ONLY,
    holder,
    projected,
    randn,
    start,
    with_eigenvalues,
    with_singular_values,
)

EVERY = pytest.mark.parametrize("transform", SQUARE_ONLY + ANY_SHAPE, ids=repr)


@EVERY
def test_an_unknown_layers_leading_dimensions_are_a_batch(transform):
    weight = randn(2, 2, 4, 4) * torch.tensor([1.0, 1e-3]).view(2, 1, 1, 1)
    each = [projected(transform, matrix) for matrix in weight.flatten(0, 1)]
    assert_close(projected(transform, weight), torch.stack(each).view_as(weight))


@EVERY
def test_a_convolution_is_one_matrix_with_a_row_for_each_output(transform):
    layer = nn.Conv1d(2, 4, 2).double()
    assert_close(
        projected(transform, layer).flatten(1), projected(transform, layer.weight.flatten(1))
    )
    layer = nn.ConvTranspose1d(2, 4, 2).double()
    expected = projected(transform, layer.weight.transpose(0, 1).flatten(1))
    assert_close(projected(transform, layer).transpose(0, 1).flatten(1), expected)


def test_batched_and_a_stated_layout_override_the_layer():
    conv, weight = nn.Conv2d(2, 3, 3).double(), randn(2, 3, 4)
    assert has.orthogonal(projected(fr.Orthogonal(batched=True), conv), 1e-9).all()
    assert has.orthogonal(projected(fr.Orthogonal(batched=False), weight).flatten(1), 1e-9).all()
    experts = fr.LowRank(1, layout=fr.Layout(out_dim=2, in_dim=1))
    assert start(experts, weight)[0]["weight_left"].shape == (2, 4, 1)
    assert_close(projected(experts, weight), projected(fr.LowRank(1), weight))
    kernels = fr.LowRank(1, layout=fr.Layout(out_dim=1, in_dim=2))
    assert matrix_rank(projected(kernels, randn(2, 3, 4, 2)).flatten(2)).tolist() == [1, 1]


def test_low_rank_factors_are_out_by_rank_and_rank_by_in_in_every_layout():
    tensors, derive = start(fr.LowRank(2), nn.Embedding(7, 3))
    assert (tensors["weight_left"].shape, tensors["weight_right"].shape) == ((3, 2), (2, 7))
    assert_close(derive(tensors).T, tensors["weight_left"] @ tensors["weight_right"])


def test_structure():
    w = randn(3, 3, dtype=torch.complex128)
    assert_close(projected(fr.Symmetric(), w), (w + w.conj().T) / 2)
    assert_close(projected(fr.Skew(), w), (w - w.conj().T) / 2)
    w = torch.tensor([[2.0, 3, 4], [5, 6, 7]])
    assert projected(fr.Triangular(), w).tolist() == [[2, 0, 0], [5, 6, 0]]
    assert projected(fr.Triangular(diagonal="zero"), w).tolist() == [[0, 0, 0], [5, 0, 0]]
    assert projected(fr.Triangular(upper=True, diagonal="unit"), w).tolist() == [
        [1, 3, 4],
        [0, 1, 7],
    ]


@pytest.mark.parametrize(
    ("transform", "values"),
    [
        (fr.LowRank(2), [5, 2, 0, 0]),
        (fr.FixedRank(2), [5, 2, 0, 0]),
        (fr.BoundedSingularValues(1.5, 2.5), [2.4975, 2, 1.5025, 1.5025]),
    ],
)
def test_projection_changes_singular_values_alone(transform, values):
    found = projected(transform, with_singular_values(4, 6, [5, 2, 1, 0.5]))
    assert_close(found, with_singular_values(4, 6, values), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("transform", "values"),
    [
        (fr.PositiveDefinite(), [2, 1, 0.002]),
        (fr.PositiveDefinite(min_eigenvalue=1.5), [2, 1.5025, 1.5025]),
        (fr.PositiveSemidefinite(), [2, 1, 0.002]),
        (fr.PositiveSemidefinite(1), [2, 0, 0]),
    ],
)
def test_projection_symmetrises_and_changes_eigenvalues_alone(transform, values):
    skew = randn(3, 3) - randn(3, 3).T
    assert_close(
        projected(transform, with_eigenvalues([2, 1, -1]) + skew), with_eigenvalues(values)
    )


@pytest.mark.parametrize("dtype", has.ALL)
@pytest.mark.parametrize("fill", [0, 1])
@pytest.mark.parametrize(
    ("transform", "rank"),
    [
        (fr.Invertible(), 4),
        (fr.DeterminantOne(), 4),
        (fr.FixedRank(3), 3),
        (fr.PositiveDefinite(), 4),
    ],
)
def test_a_singular_weight_gets_the_rank_it_must_have(transform, rank, fill, dtype):
    weight = projected(transform, torch.full((4, 4), fill, dtype=dtype)).to(torch.complex128)
    assert svdvals(weight)[rank - 1] > 5e-4 * svdvals(weight)[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_small_weight_survives_a_wide_interval(dtype):
    weight = (torch.randn(8, 6) / 10).to(dtype)
    found = projected(fr.BoundedSingularValues(0, 1e4), weight)
    assert_close(found, weight, atol=torch.finfo(dtype).eps, rtol=0)


@pytest.mark.parametrize(
    "transform",
    [fr.BoundedSingularValues(0, 1), fr.PositiveSemidefinite(), fr.LowRank(1)],
    ids=repr,
)
def test_zeros_can_be_assigned_where_they_are_a_member(transform):
    layer, transforms = holder(torch.eye(3)), {"weight": transform}
    originals = fr.assign(
        layer, fr.init(layer, transforms), transforms, {"weight": torch.zeros(3, 3)}
    )
    assert not fr.derive(layer, originals, transforms)["weight"].any()


def test_determinant_one_reflects_the_weakest_direction():
    weight = torch.diag(torch.tensor([-8.0, 2.0, 0.5]))
    assert_close(projected(fr.DeterminantOne(), weight), torch.diag(torch.tensor([-4, 1, -0.25])))


def test_positive_definite_equals_torchs_transform():
    x, probe = randn(3, 3).requires_grad_(), randn(3, 3, seed=1)
    ours = start(fr.PositiveDefinite(), x.detach())[1]({"weight": x})
    theirs = torch.distributions.PositiveDefiniteTransform()(x)
    assert_close(ours, theirs)
    assert_close(*(torch.autograd.grad(weight, x, probe) for weight in (ours, theirs)))


def test_positive_definite_stays_so_where_rounding_ends_that_for_torchs():
    x = torch.randn(64, 64)
    assert eigvalsh(torch.distributions.PositiveDefiniteTransform()(x).double())[0] < 0
    weight = start(fr.PositiveDefinite(), x)[1]({"weight": x})
    assert eigvalsh(weight.double())[0] > 0
    assert torch.linalg.cholesky_ex(weight).info == 0


@EVERY
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_trained_weight_of_some_size_can_be_assigned(transform, dtype):
    layer, transforms = holder((torch.randn(48, 48) / 7).to(dtype)), {"weight": transform}
    params, buffers = fr.init(layer, transforms)
    moved = {key: value + 0.05 * torch.randn_like(value) for key, value in params.items()}
    weights = fr.derive(layer, (moved, buffers), transforms)
    assigned = fr.assign(layer, (params, buffers), transforms, weights)
    error = (fr.derive(layer, assigned, transforms)["weight"] - weights["weight"]).abs().max()
    assert error <= weights["weight"].abs().max() * (2e-5 if dtype == torch.float32 else 2e-2)


@pytest.mark.parametrize(
    ("transform", "first", "target"),
    [
        (fr.LowRank(2), torch.zeros(3, 3), with_singular_values(3, 3, [2, 1])),
        (fr.FixedRank(2), randn(3, 3, seed=3), with_singular_values(3, 3, [2, 1])),
        (fr.BoundedSingularValues(1, 3), torch.eye(3), torch.diag(torch.tensor([1.5, 2, 2.5]))),
        (fr.PositiveDefinite(), randn(3, 3), with_eigenvalues([2, 1, 0.5])),
        (fr.PositiveSemidefinite(), torch.ones(3, 3), with_eigenvalues([2, 1, 0.5])),
        (fr.PositiveSemidefinite(), torch.zeros(3, 3), with_eigenvalues([2, 1, 0.5])),
        (fr.BoundedSingularValues(0, 3), torch.zeros(3, 3), torch.diag(torch.tensor([1.5, 2, 1]))),
        (fr.BoundedSingularValues(0, 1), torch.eye(3), torch.diag(torch.tensor([0.5, 0.2, 0.8]))),
        (fr.Invertible(), torch.eye(3), with_eigenvalues([2, 1, 0.5])),
        (fr.DeterminantOne(), torch.eye(3), with_eigenvalues([2, 1, 0.5])),
    ],
    ids=lambda value: repr(value) if isinstance(value, fr.Transform) else "",
)
def test_training_leaves_an_awkward_start_and_reaches_a_member(transform, first, target):
    tensors, derive = start(transform, first.float())
    optimizer = torch.optim.Adam([t for t in tensors.values() if t.requires_grad], lr=0.1)
    for _ in range(200):
        optimizer.zero_grad()
        (derive(tensors) - target).square().sum().backward()
        optimizer.step()
    assert_close(derive(tensors), target.float(), atol=0.02, rtol=0)
