"""The fused MEE loss on the CPU. `functional.error` states the formula."""

import math

import numpy as np
import torch

from torchitl._core.jit import jit_helper, jit_reordered
from torchitl.kernels.interface import Result, Wanted
from torchitl.kernels.mee import (
    BIWEIGHT_STEPS,
    BIWEIGHT_WINDOW,
    HUBER_MIN_DELTA,
    MAD_TO_STD,
    MAX_FUSED_ERRORS,
    MEE,
    SHORTEST_TWO_THIRDS,
    least_spread,
    pullback_of,
)
from torchitl.kernels.numba.arrays import Array, Job, as_array
from torchitl.kernels.numba.moments import array_moments
from torchitl.kernels.pairs import TOTAL_NEED
from torchitl.kernels.sums import NEAR_ONE

_LEAST_SPREAD = {dtype: least_spread(dtype) for dtype in (torch.float32, torch.float64)}


def loss(arguments: MEE, wanted: Wanted) -> Result | None:
    input, target, sigma, width, tail, axis = arguments
    if input.numel() > MAX_FUSED_ERRORS:
        return None
    gradient = bool(wanted)
    shape = input.shape
    layout = (-1, 1, 1) if axis is None else (math.prod(shape[:axis]), shape[axis], -1)
    predicted, targets = as_array(input, layout), as_array(target, layout)
    outputs = predicted.shape[1]
    count = predicted.size // outputs

    errors = np.empty((outputs, count, 1), predicted.dtype)
    ordered = np.empty((2, outputs, count), predicted.dtype)
    _subtract(predicted, targets, errors, ordered)
    ordered.sort()
    sigmas, statistics = np.empty((outputs, 1)), np.empty((outputs, 2))
    _statistics(ordered, sigma or 0.0, width, _LEAST_SPREAD[input.dtype], sigmas, statistics)
    sums, _ = array_moments(Job(errors, None, sigmas), TOTAL_NEED[gradient])
    may_be_wide = errors.itemsize == 4 and (sigma or width > 1)
    if may_be_wide and np.count_nonzero(sums.zeroth.sum(1) > math.exp(NEAR_ONE) * count * count):
        errors = errors.astype(np.float64)  # as in `log_mean_kernel_near_one`
        sums, _ = array_moments(Job(errors, None, sigmas), TOTAL_NEED[gradient])
    slopes = np.empty(predicted.shape, predicted.dtype)
    value = _combine(errors, sums.zeroth, sums.first, sigmas, statistics, tail, slopes)
    pullback = pullback_of(torch.from_numpy(slopes.reshape(shape)), wanted)
    return torch.scalar_tensor(value, dtype=input.dtype), pullback


@jit_reordered
def _subtract(predicted: Array, wanted: Array, errors: Array, ordered: Array) -> None:
    """From (outer, output, inner) to one row per output: the errors twice, and the targets."""
    outer, outputs, inner = predicted.shape
    for k in range(outputs):
        for j in range(inner):
            for i in range(outer):
                at = np.uint64(j * outer + i)
                errors[k, at, 0] = ordered[0, k, at] = wanted[i, k, j] - predicted[i, k, j]
                ordered[1, k, at] = wanted[i, k, j]


@jit_helper
def _median(ordered: Array) -> float:
    return (np.float64(ordered[(len(ordered) - 1) // 2]) + ordered[len(ordered) // 2]) / 2


@jit_helper
def _spread(errors: Array, median: float) -> float:
    gaps = min((2 * len(errors) + 2) // 3, len(errors) - 1)
    shortest = np.inf
    for i in range(len(errors) - gaps):
        length = errors[np.uint64(i + gaps)] - errors[i]
        shortest = length if length < shortest else shortest
    if shortest > 0:
        return shortest / SHORTEST_TWO_THIRDS
    total = 0.0
    for i in range(len(errors)):
        total += abs(errors[i] - median)
    return min(total / len(errors), _median_nonzero_deviation(errors))


@jit_helper
def _biweight_location(errors: Array, location: float, spread: float) -> float:
    inverse_window = 1 / (BIWEIGHT_WINDOW * spread)
    for _ in range(BIWEIGHT_STEPS):
        moment = mass = 0.0
        for i in range(len(errors)):
            offset = errors[i] - location
            root = 1 - (offset * inverse_window) * (offset * inverse_window)
            weight = root * root if root > 0 else 0.0
            moment += weight * offset
            mass += weight
        location += moment / mass
    return location


@jit_helper
def _deviation_of_rank(ordered: Array, median: float, rank: int) -> float:
    """The values up to that rank are a run of `ordered`, which bisection finds."""
    low, high = 0, len(ordered) - rank - 1
    while low < high:
        middle = (low + high) // 2
        if median - ordered[middle] > ordered[middle + rank + 1] - median:
            low = middle + 1
        else:
            high = middle
    return max(median - ordered[low], ordered[low + rank] - median)


@jit_helper
def _median_nonzero_deviation(ordered: Array) -> float:
    median, count = _median(ordered), len(ordered)
    ties = 0
    for i in range(count):
        ties += ordered[i] == median
    if ties == count:
        return 0.0
    lower = _deviation_of_rank(ordered, median, (ties + count - 1) // 2)
    return (lower + _deviation_of_rank(ordered, median, (ties + count) // 2)) / 2


@jit_reordered
def _statistics(
    ordered: Array, sigma: float, width: float, least: float, sigmas: Array, statistics: Array
) -> None:
    """Each output's σ, and its m and δ."""
    for k in range(ordered.shape[1]):
        errors = ordered[0, k]
        median = _median(errors)
        spread = max(_spread(errors, median), least)
        sigmas[k, 0] = sigma if sigma else width * spread
        statistics[k, 0] = _biweight_location(errors, median, spread)
        statistics[k, 1] = max(
            HUBER_MIN_DELTA * spread, MAD_TO_STD * _median_nonzero_deviation(ordered[1, k])
        )


@jit_reordered
def _combine(
    errors: Array,
    zeroth: Array,
    first: Array,
    sigmas: Array,
    statistics: Array,
    tail: float,
    slopes: Array,
) -> float:
    """Return the loss and, given first moments, write its gradient by the input to `slopes`."""
    outer, outputs, inner = slopes.shape
    count = outer * inner
    loss = 0.0
    for k in range(outputs):
        sigma, location, delta = sigmas[k, 0], statistics[k, 0], statistics[k, 1]
        potential = huber = mean_clipped = 0.0
        for i in range(count):
            centred = errors[k, i, 0] - location
            clipped = _clip(centred, delta)
            potential += zeroth[k, i]
            huber += clipped * (2 * centred - clipped)
            mean_clipped += clipped
        potential, mean_clipped = potential / count / count, mean_clipped / count
        power = sigma * sigma * (1 / (potential * potential) - 1)
        loss += (1 - tail) * power + tail * huber / count + location * location
        if first.shape[2]:
            pull = (1 - tail) * 2 * sigma / (potential * potential * potential * count)
            for j in range(inner):
                for i in range(outer):
                    at = np.uint64(j * outer + i)
                    robust = tail * (_clip(errors[k, at, 0] - location, delta) - mean_clipped)
                    slopes[i, k, j] = (pull * first[k, at, 0] + robust + location) * (
                        -2 / (count * outputs)
                    )
    return loss / outputs


@jit_helper
def _clip(value: float, bound: float) -> float:
    return bound if value > bound else -bound if value < -bound else value
