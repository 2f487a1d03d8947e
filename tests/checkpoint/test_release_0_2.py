"""Every release must load the file that 0.2.0 wrote, with what 0.1.0 lacked. Never write it again.

It holds `(params, buffers, x, output)`: packed and sparse weights, shared tensors and a `From`, and
what the model below gave for `x` in that release.
"""

import zlib
from pathlib import Path

import torch
from torch import nn

import functional_reparam as fr

FILE = Path(__file__).with_name("release_0.2.0.safetensors")


def model():
    return nn.Sequential(*[nn.Linear(8, 8) for _ in range(6)]).eval()


def test_it_gives_the_output_of_that_release():
    assert zlib.crc32(FILE.read_bytes()) == 0x4FEC43B5
    (*originals, x, output), transforms = fr.load(FILE, types=[torch.t])
    originals = tuple(originals)
    assert {"0.weight_codes", "1.weight_values", "vera_A", "A"} <= {*originals[0], *originals[1]}
    for make in (fr.reparametrize, fr.materialize):
        torch.testing.assert_close(make(model(), originals, transforms)(x), output)
