"""The quadratic entropy of errors on the CPU, in as few steps as a batch of 32 can afford."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchitl._core.jit import jit_reordered
from torchitl._core.weights import LEAST_WEIGHT
from torchitl.kernels.interface import Result, Wanted
from torchitl.kernels.numba.arrays import HIGH_WIDTH, LOW_WIDTH, Array, Job, as_array, as_widths
from torchitl.kernels.numba.measures.widths import held_width
from torchitl.kernels.numba.moments import array_moments
from torchitl.kernels.operations.measures import LOG_2_ROOT_PI
from torchitl.kernels.operations.mee import ErrorEntropy, pullback_of
from torchitl.kernels.pairs import TOTAL_NEED

_MOST_OUTPUTS = 16  # beyond, the sums take most of the time, and `measures` has quicker ones


def loss(arguments: ErrorEntropy, wanted: Wanted) -> Result | None:
    """It takes one set, and leaves whatever is unusual or wrong to the reference."""
    input, target, weights, sigma = arguments
    shape = input.shape
    if not (len(shape) == 1 or (len(shape) == 2 and shape[1] <= _MOST_OUTPUTS)):
        return None
    if "weights" in wanted:
        return None
    errors = (target - input).contiguous().numpy(force=True).reshape(1, shape[0], -1)
    shares = None
    if weights is not None:
        shares = np.empty((1, shape[0]), errors.dtype)
        given = as_array(weights, errors.shape, keep=False)
        if not _fill_shares(errors, given, LEAST_WEIGHT[input.dtype], shares):
            return None
    widths = _widths(sigma, errors, shares)
    if widths is None:
        return None

    order = 2 if "sigma" in wanted else 1 if wanted else 0
    sums, _ = array_moments(Job(errors, None, widths, shares), TOTAL_NEED[order])
    value, widening = _finish(*sums, shares, widths, errors.shape[2])
    pullback = None
    if wanted:
        by_sigma = torch.full_like(sigma, widening) if order == 2 else None
        pullback = pullback_of(torch.from_numpy(sums.first.reshape(shape)), wanted, by_sigma)
    return torch.scalar_tensor(value, dtype=input.dtype), pullback


def _widths(sigma: Any, errors: Array, shares: Array | None) -> Array | None:
    """(1, 1) or (1, d). A rule sees the samples that have any weight, all alike."""
    if type(sigma) is str:
        present = errors if shares is None else errors.compress(shares[0] != 0, 1)
        return held_width(sigma, present)
    if isinstance(sigma, Tensor):
        is_single = sigma.numel() == 1 and sigma.ndim < 3 and sigma.is_floating_point()
        sigma = sigma.item() if is_single and sigma.is_cpu else None
    return as_widths(sigma, 1) if type(sigma) is float and LOW_WIDTH < sigma < HIGH_WIDTH else None


@jit_reordered
def _fill_shares(errors: Array, weights: Array, least: float, shares: Array) -> bool:
    """Clear the errors that have no weight. Return whether each sample has one ordinary weight."""
    total, bad = 0.0, 0
    for i in range(errors.shape[1]):
        total += weights[0, i, 0]
    for i in range(errors.shape[1]):
        weight = weights[0, i, 0]
        shares[0, i] = share = weight / total
        bad += (share < least) & (weight != 0)
        for k in range(errors.shape[2]):
            errors[0, i, k] = errors[0, i, k] if weight != 0 else 0
            bad += weights[0, i, k] != weight
    return bad == 0 and least < total < 1 / least


@jit_reordered
def _finish(
    zeroth: Array, first: Array, second: Array, shares: Array | None, widths: Array, dimensions: int
) -> tuple[float, float]:
    """Return the entropy and its gradient by one σ. `first` turns into that by the input."""
    count, total, squares, log_volume = zeroth.shape[1], 0.0, 0.0, 0.0
    for i in range(count):
        share = 1.0 if shares is None else np.float64(shares[0, i])
        total += share * zeroth[0, i]
        squares += share * second[0, i, 0] if second.shape[2] else 0.0
    for k in range(first.shape[2]):
        factor = -2 / (total * widths[0, k % widths.shape[1]])
        for i in range(count):
            first[0, i, k] *= factor if shares is None else factor * shares[0, i]
    for k in range(dimensions):
        log_volume += math.log(widths[0, k % widths.shape[1]]) + LOG_2_ROOT_PI
    potential = total / count / count if shares is None else total
    return log_volume - math.log(potential), (dimensions - 2 * squares / total) / widths[0, 0]
