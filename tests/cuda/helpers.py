"""The devices that each test of this folder runs on."""

import pytest
import torch

CUDA = pytest.param(
    "cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
)
on_each_device = pytest.mark.parametrize("device", ["cpu", CUDA])
CLOSE = {"atol": 5e-3, "rtol": 5e-3}  # cuDNN uses TF32.
