import torch
from torch import nn

import functional_reparam as fr


def holder(weight):
    """An unknown layer with this weight."""
    return nn.ParameterDict({"weight": nn.Parameter(weight.clone())})


def start(transform, layer):
    """The originals in one dict, and the function from such a dict to the weight."""
    layer = holder(layer) if isinstance(layer, torch.Tensor) else layer
    params, buffers = fr.init(layer, {"weight": transform})
    return params | buffers, lambda t: fr.derive(layer, t, {"weight": transform})["weight"]


def projected(transform, layer):
    tensors, derive = start(transform, layer)
    return derive(tensors).detach()


def randn(*shape, dtype=torch.float64, seed=0):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(seed))


def with_singular_values(rows, columns, values, dtype=torch.float64):
    u = torch.linalg.qr(randn(rows, len(values), dtype=dtype, seed=1)).Q
    v = torch.linalg.qr(randn(columns, len(values), dtype=dtype, seed=2)).Q
    return u * torch.tensor(values, dtype=dtype) @ v.mH


def with_eigenvalues(values, dtype=torch.float64):
    u = torch.linalg.qr(randn(len(values), len(values), dtype=dtype, seed=1)).Q
    matrix = u * torch.tensor(values, dtype=dtype) @ u.mH
    return (matrix + matrix.mH) / 2


SQUARE_ONLY = [
    fr.Symmetric(),
    fr.Skew(),
    fr.Invertible(),
    fr.DeterminantOne(),
    fr.PositiveDefinite(),
    fr.PositiveSemidefinite(),
    fr.PositiveSemidefinite(2),
]


ANY_SHAPE = [
    fr.Triangular(),
    fr.Orthogonal(),
    fr.LowRank(2),
    fr.FixedRank(2),
    fr.BoundedSingularValues(0.5, 1),
]
