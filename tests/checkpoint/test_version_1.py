"""Every release must load `version_1.safetensors`. Never write that file again."""

import math
import struct
import zlib
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from dataclasses import dataclass
from enum import Enum
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import distributions, nn
from torch.distributions import constraints

import functional_reparam as fr
from tests.checkpoint.helpers import assert_same, split

FILE = Path(__file__).with_name("version_1.safetensors")
State, Phase = namedtuple("State", "count"), Enum("Phase", "warm cool")


@dataclass(frozen=True)
class Scale(fr.Transform):
    factor: float

    def forward(self, x, own, ctx):
        return x * self.factor


class Shift:
    def __init__(self, amount):
        self.amount = amount

    def __call__(self, x):
        return x + self.amount


class Leaky(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.PReLU()

    def forward(self, x):
        return self.inner(x)


TYPES = [State, Phase, Scale, Shift, Leaky, torch.clamp]


def tree():
    params = {
        "weight": torch.tensor([[3.0, 0, 4], [0, -2, 0]], requires_grad=True),
        "weight_magnitude": nn.Parameter(torch.tensor([[10.0], [1.0]])),
        "bias": torch.tensor([-1.0, 2.0], requires_grad=True),
        "bias_leaky_inner_weight": torch.tensor([0.5], requires_grad=True),
    }
    buffers = {"weight_mask": torch.tensor([[True, False, True], [False, True, False]])}
    grid = torch.arange(6, dtype=torch.int16).view(2, 3).T
    return {
        "originals": (params, buffers),
        "shared": [grid, grid, grid[1]],
        "dtypes": [
            torch.tensor(1.5).to(dtype)
            for dtype in (torch.bfloat16, torch.complex128, torch.float8_e4m3fnuz, torch.uint8)
        ],
        "containers": [OrderedDict({2: ()}), Counter("a"), defaultdict(list), deque([1], 2), {3}],
        "scalars": [None, True, 7, -0.0, math.inf, 1j, "é", b"\xff", np.float32(0.1)],
        "torch": [torch.Size([2]), torch.float16, torch.device("cpu")],
        "custom": State(Phase.cool),
    }


def transforms():
    return {
        "weight": (fr.Mask(), fr.WeightNorm()),
        "bias": [
            fr.as_transform(Leaky(), name="leaky"),
            Scale(2.0),
            Shift(1.0),
            partial(torch.clamp, max=4.0),
            distributions.AffineTransform(torch.tensor([1.0, 2.0]), 2.0).inv,
            constraints.real,
        ],
        "catalogue": (
            fr.Dropout(0.5),
            fr.LowRank(2, name="low", layout=fr.Layout(1, 0)),
            fr.SpectralNorm(iterations=2),
            fr.Orthogonal(map="cayley"),
            fr.Symmetric(),
            fr.Skew(),
            fr.PositiveDefinite(),
            fr.LoRA(2, alpha=4),
            fr.DoRA(2, detach_norm=False),
            fr.Quantize(4),
        ),
    }


def test_the_file_is_the_one_that_was_committed():
    assert zlib.crc32(FILE.read_bytes()) == 0xE0B1C736


def test_it_loads_and_derives_the_same_weights():
    loaded, links = fr.load(FILE, types=TYPES)
    assert_same(loaded, tree())
    grid, same, row = loaded["shared"]
    assert grid is same and grid.stride() == (1, 3) and row.data_ptr() == grid[1].data_ptr()
    assert links.pop("catalogue") == transforms()["catalogue"]
    weights = fr.derive(nn.Linear(3, 2), loaded["originals"], links)
    assert weights["weight"].tolist() == [[6, 0, 8], [0, -1, 0]]
    assert weights["bias"].tolist() == [-0.5, 1]


def test_a_new_file_follows_the_documented_encodings(tmp_path):
    fr.save(tmp_path / "new", tree(), transforms(), compact=True)
    for path in (FILE, tmp_path / "new"):
        header, document, data = split(path.read_bytes())
        for name, expected in (
            ("originals/1/weight_mask:bits", bytes([0b010101])),
            ("originals/0/weight:kept", struct.pack("<3f", 3, 4, -2)),
            ("shared/0", struct.pack("<6h", 0, 3, 1, 4, 2, 5)),
            ("dtypes/1", struct.pack("<2d", 1.5, 0)),
        ):
            assert data[slice(*header[name]["data_offsets"])] == expected
            assert document["entries"][name]["crc32"] == f"{zlib.crc32(expected):08x}"
