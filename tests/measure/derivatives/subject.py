"""One layer as a function of its parameters and inputs, through the library and without it."""

import torch
from torch.func import functional_call

import functional_reparam as fr
from tests.measure.derivatives import compositions
from tests.measure.derivatives.layers import LAYERS
from tests.oracle import outputs

TOLERANCE = 2e-5


def _score(output):
    """Curved, and with no symmetry that a norm or a softmax could cancel."""
    flat = torch.cat([tensor.flatten() for tensor in outputs(output)])
    return (flat + torch.arange(len(flat)) % 7).sin().sum() / len(flat) ** 0.5


class Subject:
    def __init__(self, name):
        torch.manual_seed(0)
        layer, shapes = LAYERS[name]
        self.module = layer().double()
        self.buffers = dict(self.module.named_buffers())
        params = {
            key: value.detach() + 0.2 * torch.randn_like(value)
            for key, value in self.module.named_parameters()
        }
        self.point = params, [torch.randn(shape, dtype=torch.float64) for shape in shapes]
        self._expected = {}

    def ours(self, point):
        net = fr.reparametrize(self.module, (point[0], self.buffers), {}, return_updates=True)
        return _score(net(*point[1])[0])

    def torchs(self, point):
        # Batched copies, so that torch can update running statistics under vmap.
        zero = point[1][0].new_zeros(())
        buffers = {key: value + zero.to(value.dtype) for key, value in self.buffers.items()}
        return _score(functional_call(self.module, (point[0], buffers), tuple(point[1])))

    def error(self, f, composition):
        """How far a composition of `f` is from finite differences of torch's own forward."""
        steps = compositions.canonical(composition)
        if steps not in self._expected:
            self._expected[steps] = compositions.oracle(self.torchs, self.point, steps)
        expected = self._expected[steps]
        found = compositions.evaluate(f, self.point, composition)
        return ((found - expected).abs() / expected.abs().clamp(min=0.1)).item()
