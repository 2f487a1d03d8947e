import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

import functional_reparam as fr
from tests.transforms import properties as has
from tests.transforms.helpers import holder, projected, randn, start

MAPS = ("matrix_exp", "cayley", "householder")
KINDS = [(map, torch.float64) for map in MAPS] + [(map, torch.complex128) for map in MAPS[:2]]


@pytest.mark.parametrize("size", [0, 0.5])
@pytest.mark.parametrize("shape", [(4, 4), (5, 2), (2, 5), (2, 4, 3)])
@pytest.mark.parametrize(("map", "dtype"), KINDS)
def test_values_and_gradients_equal_torchs(map, dtype, shape, size):
    layer = holder(randn(*shape, dtype=dtype))
    theirs = parametrizations.orthogonal(layer, orthogonal_map=map).parametrizations.weight[0]
    x = (size * randn(*shape, dtype=dtype, seed=1)).requires_grad_()
    rows, columns = shape[-2:]
    eye, full = torch.eye(rows, columns, dtype=dtype), theirs.base
    # Torch keeps signs on the diagonal for reflections, and a square base with X in its terms.
    expected = theirs(x * (1 - eye) - eye if map == "householder" else x)
    if rows == columns:
        tensors = {"weight": x, "weight_base": full}
    elif rows > columns:
        tensors = {"weight": full @ x, "weight_base": full[..., :columns]}
    else:
        tensors = {"weight": x @ full.mT, "weight_base": full[..., :rows].mT}
    ours = start(fr.Orthogonal(map), x.detach())[1](tensors)
    assert_close(ours, expected)
    probe = randn(*shape, dtype=dtype, seed=2)
    assert_close(*(torch.autograd.grad(weight, x, probe) for weight in (ours, expected)))


@pytest.mark.parametrize("shape", [(3, 3), (4, 2)])
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize("map", MAPS)
def test_every_direction_along_the_manifold_can_be_taken(map, dtype, shape):
    tensors, derive = start(fr.Orthogonal(map), randn(*shape, dtype=dtype))
    (n, k), is_complex = shape, dtype.is_complex

    def weight(x):
        result = derive(tensors | {"weight": torch.view_as_complex(x) if is_complex else x[..., 0]})
        return torch.view_as_real(result) if is_complex else result

    jacobian = torch.func.jacrev(weight)(torch.zeros(n, k, 2, dtype=torch.float64))
    dimension = 2 * n * k - k * k if is_complex else n * k - k * (k + 1) // 2
    assert torch.linalg.matrix_rank(jacobian.reshape(-1, 2 * n * k), atol=1e-9) == dimension


@pytest.mark.parametrize(("shape", "map"), [((3, 3), "matrix_exp"), ((3, 2), "householder")])
def test_the_default_map_follows_the_shape(shape, map):
    tensors, derive = start(fr.Orthogonal(), randn(*shape))
    tensors["weight"] = randn(*shape, seed=1)
    assert torch.equal(derive(tensors), start(fr.Orthogonal(map), randn(*shape))[1](tensors))


def test_init_gives_the_nearest_orthogonal_matrix():
    weight = randn(5, 3)
    stretch = projected(fr.Orthogonal(), weight).T @ weight  # The polar decomposition's other half.
    assert_close(stretch @ stretch, weight.T @ weight)
    assert torch.linalg.eigvalsh(stretch).min() > 0


@pytest.mark.parametrize("shape", [(96, 96), (96, 24)])
@pytest.mark.parametrize("map", MAPS)
def test_a_trained_weight_of_torchs_can_be_assigned(map, shape):
    theirs = parametrizations.orthogonal(holder(torch.randn(shape)), orthogonal_map=map)
    theirs.parametrizations.weight.original.data += torch.randn(shape).tril(-1) / 2
    layer, transforms = holder(torch.randn(shape)), {"weight": fr.Orthogonal(map)}
    originals = fr.assign(layer, fr.init(layer, transforms), transforms, {"weight": theirs.weight})
    assert_close(
        fr.derive(layer, originals, transforms)["weight"], theirs.weight, atol=1e-6, rtol=0
    )


@pytest.mark.parametrize("shape", [(64, 64), (200, 16), (17, 16)])
@pytest.mark.parametrize("map", MAPS)
def test_it_stays_orthogonal_far_from_the_base(map, shape):
    tensors, derive = start(fr.Orthogonal(map), torch.randn(shape))
    weight = derive(tensors | {"weight": 3 * torch.randn(shape)})
    assert has.orthogonal(weight.double(), 1e-4).all()


class Largest(TorchFunctionMode):
    numel = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for each in result if isinstance(result, tuple) else [result]:
            if isinstance(each, torch.Tensor):
                self.numel = max(self.numel, each.numel())
        return result


@pytest.mark.parametrize("shape", [(3000, 4), (4, 3000)])
@pytest.mark.parametrize("map", MAPS)
def test_nothing_is_larger_than_a_thin_weight(map, shape):
    with Largest() as largest:
        projected(fr.Orthogonal(map), torch.randn(shape))
    assert largest.numel == 12_000


def test_the_base_is_never_trained():
    params, buffers = fr.init(nn.Linear(3, 3), {"weight": fr.Orthogonal()}, trainable="*")
    assert (list(params), list(buffers)) == (["weight", "bias"], ["weight_base"])
