"""What it means for a weight to satisfy each constraint, written without the library."""

import torch
from torch.linalg import eigvalsh, svdvals, vector_norm

REAL = (torch.float32, torch.float64, torch.bfloat16)
ALL = (*REAL, torch.complex128)


def orthogonal(w, tolerance):
    return (svdvals(w) - 1).abs() <= tolerance


def symmetric(w, tolerance):
    return w == w.mH


def skew(w, tolerance):
    return w == -w.mH


def unit_rows(w, tolerance):
    return (vector_norm(w.flatten(1), dim=1) - 1).abs() <= tolerance


def unit_spectral_norm(w, tolerance):
    return (svdvals(w.flatten(1))[0] - 1).abs() <= tolerance


def singular_values_in(low, high):
    return lambda w, tolerance: (svdvals(w) >= low - tolerance) & (svdvals(w) <= high + tolerance)


def rank_at_most(rank):
    return lambda w, tolerance: svdvals(w)[..., rank:] <= tolerance * svdvals(w)[..., :1]


def rank_exactly(rank):
    def holds(w, tolerance):
        values = svdvals(w)
        noise = values[..., rank:].sum(-1)
        return rank_at_most(rank)(w, tolerance).all() & (values[..., rank - 1] > 4 * noise + 1e-4)

    return holds


def determinant_one(w, tolerance):
    return (torch.linalg.det(w) - 1).abs() <= tolerance


def eigenvalues_above(least):
    return lambda w, tolerance: symmetric(w, 0).all() & (eigvalsh(w) > least)


def semidefinite(rank):
    def holds(w, tolerance):
        signs = (eigvalsh(w) >= -tolerance).all()
        return signs & symmetric(w, 0).all() & rank_at_most(rank)(w, tolerance).all()

    return holds


def flattened(holds):
    """The same for a convolution's weight."""
    return lambda w, tolerance: holds(w.flatten(1), tolerance)
