import copy

import pytest
import torch
from torch import nn
from torch.func import hessian, jacfwd, jacrev
from torch.nn.utils import parametrizations
from torch.testing import assert_close

import functional_reparam as fr
from tests.transforms.helpers import projected, randn, start, with_singular_values

EXACT = fr.SpectralNorm(exact=True)


@pytest.mark.parametrize("dim", [0, 1, 2, None])
def test_weight_norm_equals_torchs(dim):
    layer = nn.Conv1d(2, 3, 4).double()
    theirs = parametrizations.weight_norm(copy.deepcopy(layer), dim=dim)
    g, v = theirs.parametrizations.weight.parameters()
    tensors, derive = start(fr.WeightNorm(dim), layer)
    assert_close((tensors["weight_magnitude"], tensors["weight"]), (g, v))
    g.data += 1
    ours, probe = derive(tensors | {"weight": v, "weight_magnitude": g}), randn(3, 2, 4)
    assert_close(ours, theirs.weight)
    assert_close(*(torch.autograd.grad(weight, (g, v), probe) for weight in (ours, theirs.weight)))


def test_weight_norm_keeps_the_layers_output_and_counts_dims_from_the_end():
    layer = nn.ConvTranspose1d(2, 3, 4)
    assert start(fr.WeightNorm(), layer)[0]["weight_magnitude"].shape == (1, 3, 1)
    assert start(fr.WeightNorm(-1), layer)[0]["weight_magnitude"].shape == (1, 1, 4)


def test_weight_norm_trains_a_layer_that_starts_at_zero():
    tensors, derive = start(fr.WeightNorm(), torch.zeros(3, 4, dtype=torch.float64))
    assert not derive(tensors).any()
    optimizer, target = torch.optim.Adam(tensors.values(), lr=0.1), randn(3, 4)
    for _ in range(200):
        optimizer.zero_grad()
        (derive(tensors) - target).square().sum().backward()
        optimizer.step()
    assert_close(derive(tensors), target, atol=0.02, rtol=0)


def test_weight_norm_keeps_a_row_of_zeros():
    weight = torch.tensor([[0.0, 0.0], [3.0, 4.0]])
    assert_close(projected(fr.WeightNorm(), weight), weight)


def test_sphere_is_normalize():
    weight, normalize = randn(3, 4), nn.functional.normalize
    assert_close(projected(fr.Sphere(radius=2), weight), 2 * normalize(weight, dim=1))
    assert_close(projected(fr.Sphere(dim=1), weight), normalize(weight, dim=0))
    assert_close(projected(fr.Sphere(dim=None), weight), weight / weight.norm())
    assert_close(projected(fr.Sphere(), weight[0]), normalize(weight[0], dim=0))
    assert_close(projected(fr.Sphere(), torch.zeros(2, 4)), torch.full((2, 4), 0.5))


@pytest.mark.parametrize("iterations", [1, 3])
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Linear(5, 3, dtype=torch.float64),
        lambda: nn.Linear(3, 5, dtype=torch.complex128),
        lambda: nn.Conv1d(5, 3, 2, dtype=torch.float64),
        lambda: nn.ConvTranspose1d(5, 3, 2, dtype=torch.float64),
    ],
)
def test_spectral_norm_equals_torchs_in_both_modes(make, iterations):
    layer, transforms = make(), {"weight": fr.SpectralNorm(iterations=iterations)}
    theirs = parametrizations.spectral_norm(copy.deepcopy(layer), n_power_iterations=iterations)
    original, norm = theirs.parametrizations.weight.original, theirs.parametrizations.weight[0]
    original.data += torch.randn_like(original)
    state = {"weight_u": norm._u.clone(), "weight_v": norm._v.clone()}
    tensors = {"weight": original, "bias": layer.bias} | state
    shape = (2, 5, 4) if original.ndim == 3 else (2, layer.in_features)
    x = torch.randn(shape, dtype=original.dtype)
    for training in (True, True, False):
        net = fr.reparametrize(layer, tensors, transforms, training=training, return_updates=True)
        (ours, updates), expected = net(x), theirs.train(training)(x)
        tensors |= updates
        assert bool(updates) == training
        assert_close((ours, tensors["weight_u"], tensors["weight_v"]), (expected, norm._u, norm._v))
        # Torch's σ is complex, which adds a phase to its gradient. This loss ignores phases.
        losses = [
            (y - layer.bias.view(-1, *[1] * (y.ndim - 2))).abs().sum() for y in (ours, expected)
        ]
        assert_close(*(torch.autograd.grad(loss, original) for loss in losses))


@pytest.mark.parametrize("transform", [fr.SpectralNorm(), EXACT], ids=repr)
@pytest.mark.parametrize("scale", [1e-25, 1, 1e25])
def test_spectral_norm_is_right_from_the_first_call(transform, scale):
    weight = with_singular_values(30, 20, [2, 1.99, 1.98]).float()
    assert_close(projected(transform, weight * scale), weight / 2)


def test_spectral_norm_recovers_from_zeros():
    layer, transforms = nn.Linear(4, 3, bias=False), {"weight": fr.SpectralNorm()}
    nn.init.zeros_(layer.weight)
    params, buffers = fr.init(layer, transforms)
    net = fr.reparametrize(layer, (params, buffers), transforms, return_updates=True)
    output, updates = net(torch.eye(4))
    assert not output.any()
    params["weight"] = with_singular_values(3, 4, [4, 1]).float()
    for _ in range(10):
        buffers |= updates
        output, updates = net(torch.eye(4))
    assert_close(output.T, params["weight"] / 4)


def test_exact_spectral_norm_has_the_true_derivatives_to_third_order():
    _, derive = start(EXACT, weight := randn(2, 3))

    def ours(x):
        return derive({"weight": x})[0, 0]

    def theirs(x):
        return x[0, 0] / torch.linalg.svdvals(x)[0]

    for order in (jacrev, hessian, lambda f: jacfwd(hessian(f))):
        assert_close(order(ours)(weight), order(theirs)(weight))


def test_exact_spectral_norm_is_exact_where_lesser_singular_values_repeat():
    _, derive = start(EXACT, weight := torch.diag(torch.tensor([3.0, 1.0, 1.0])).double())
    slope, step = jacrev(lambda x: derive({"weight": x}).sum()), 1e-6 * randn(3, 3)
    expected = (slope(weight + step) - slope(weight - step)) / 2
    assert_close((jacfwd(slope)(weight) * step).sum((-2, -1)) * 1e6, expected * 1e6)


@pytest.mark.parametrize("link", [fr.WeightNorm(), fr.Sphere(radius=2)], ids=repr)
def test_each_output_of_a_grouped_transposed_convolution_has_its_own_norm(link):
    layer = nn.ConvTranspose1d(4, 6, 3, groups=2, bias=False).double()
    tensors, derive = start(link, layer)
    wanted = torch.full((6,), 2.0).double()
    if isinstance(link, fr.WeightNorm):
        assert_close(derive(tensors), layer.weight)
        wanted = torch.arange(1.0, 7).double()
        tensors["weight_magnitude"] = wanted.view(2, 3, 1)
    # One impulse for each input channel brings out all the weights that feed an output.
    impulses = torch.eye(4).double()[:, :, None]
    responses = nn.functional.conv_transpose1d(impulses, derive(tensors), groups=2)
    assert_close(responses.square().sum((0, 2)).sqrt(), wanted)
    fr.testing.check_transform(link, layer, skip="compile")
