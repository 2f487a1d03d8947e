"""Comparing the outputs of two models on the example."""

import torch
from torch import Tensor, nn

from ..._base.tensors import is_inexact
from .analysis import Analysis
from .fitting import Misfit
from .running import Run


def outputs_of(model: nn.Module, analysis: Analysis, shake: bool = False) -> list[Tensor]:
    """Run the example in each traced mode. `shake` first changes the last bit of the weights."""
    runs = [Run(model, training) for training in analysis.steps]
    generator = torch.Generator().manual_seed(0)
    for run in runs if shake else ():
        for name, tensor in run.tensors.items():
            if tensor.is_floating_point():
                signs = torch.randint(-1, 2, tensor.shape, generator=generator).to(tensor)
                run.tensors[name] = tensor * (1 + signs * torch.finfo(tensor.dtype).eps)
    return [output for run in runs for output in run(analysis.example)]


def require_equal(found: list[Tensor], masked: nn.Module, analysis: Analysis) -> None:
    """Raise a `Misfit` unless these are the masked model's outputs, up to rounding."""
    expected = outputs_of(masked, analysis)
    error = distance(found, expected)
    eps = max((torch.finfo(each.dtype).eps for each in expected if is_inexact(each)), default=0.0)
    # How far rounding carries depends on the model, so it is measured by shaking the last bits.
    if not (
        error <= 64 * eps
        or error <= 16 * distance(outputs_of(masked, analysis, shake=True), expected) < 1
    ):
        reason = f"the smaller model differs from the masked one, by {error:.2g} of its output"
        raise Misfit(reason, (True, 0), [])


def distance(found: list[Tensor], expected: list[Tensor]) -> float:
    """Return the largest difference, as a share of its output's largest entry."""
    if [each.shape for each in found] != [each.shape for each in expected]:
        return float("inf")
    worst = 0.0
    for one, other in zip(found, expected, strict=True):
        if is_inexact(other) and other.numel():
            error = torch.where(one == other, 0, one - other).abs().nan_to_num(float("inf")).max()
            worst = max(worst, float(error / other.abs().nan_to_num(0, 0).max().clamp(min=1e-30)))
    return worst
