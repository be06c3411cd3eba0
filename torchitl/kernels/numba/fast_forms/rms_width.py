"""A fast form of `operations.rms_width`: the width and its gradient, with no copy of the points."""

import math

import numpy as np
import torch
from torch import Tensor

from torchitl._core.jit import jit, jit_helper, jit_reordered, jit_subroutine, not_unrolled
from torchitl.kernels.interface import Result, Wanted
from torchitl.kernels.numba.arrays import Array, as_array
from torchitl.kernels.numba.simd.lane_math import exp2
from torchitl.kernels.numba.simd.lane_memory import aligned_zeros, load_row, store
from torchitl.kernels.numba.simd.lanes import FLOAT64_LANES
from torchitl.kernels.operations.rms_width import (
    BULK,
    FAR,
    LEAST_WIDTH,
    LEVEL_MARGIN,
    MOSTLY_TIED,
    REACH,
    RELATIVE_FLOOR,
    REWEIGHTINGS,
    RmsWidth,
)

_ROUNDS = REWEIGHTINGS + 1  # 3, which `_by_point` writes out
_LOG2_E = math.log2(math.e)
_GOLDEN_STEP = np.uint64(2**32 * (5**0.5 - 1) / 2)
_NARROW = 4  # in fewer dimensions, the innermost loops run over the samples


def rms_width(samples: RmsWidth, wanted: Wanted) -> Result | None:
    """It declines if the weights need a gradient."""
    points, weights = samples
    if "weights" in wanted or not points.numel():
        return None
    shape = points.shape
    sets = as_array(points, (-1, shape[-2], shape[-1]), keep=False)
    own = None if weights is None else as_array(weights.double(), sets.shape[:2], keep=False)
    widths, gradients = widths_and_gradients(sets, own, LEAST_WIDTH[points.dtype], bool(wanted))

    def pullback(grad: Tensor) -> dict[str, Tensor]:
        slopes = torch.from_numpy(gradients.reshape(shape))
        return {"points": slopes.mul_(grad[..., None, None] if grad.ndim else grad)}

    return torch.from_numpy(widths.reshape(shape[:-2])), pullback


def widths_and_gradients(
    sets: Array, weights: Array | None, least: float, gradient: bool
) -> tuple[Array, Array]:
    """Of (B, N, d) points under (B, N) weights. Without `gradient`, the second array is empty."""
    widths = np.empty(len(sets), sets.dtype)
    gradients = np.empty(sets.shape if gradient else (0, 0, 0), sets.dtype)
    # In one piece and with whole rows of lanes. Smaller pieces would get fresh pages in each call.
    work = np.empty((3, _ROUNDS, -(-sets.shape[1] // FLOAT64_LANES) * FLOAT64_LANES))
    own = np.empty((0, 0)) if weights is None else weights
    _fill_widths(sets, own, least, work, widths, gradients)
    return widths, gradients


@jit_reordered
@not_unrolled
def _fill_widths(
    points: Array, own: Array, least: float, work: Array, widths: Array, gradients: Array
) -> None:
    """For (B, N, d) points and (B, N) weights. `own` and `gradients` may be empty instead."""
    sets, count, dimensions = points.shape
    weights, squares = work[0], work[1]
    # The last mean is a sample. Measured from it, equal samples have a variance of exactly 0.
    means, rates = aligned_zeros((_ROUNDS + 1, dimensions), work), aligned_zeros((_ROUNDS,), work)
    for s in range(sets):
        x, heaviest = points[s], 0
        for i in range(count):
            weights[0, i] = own[s, i] if len(own) else 1 / count
        for i in range(count if len(own) else 0):
            heaviest = i if own[s, i] > own[s, heaviest] else heaviest
        _copy_row(x, heaviest, means[-1])
        variance = _fill_round(x, weights[0], means[-1], means[0], squares[0])
        _copy_row(x, _index_of_quantile(squares[0], weights[0], count, 0.5), means[-1])
        _fill_squares(x, means[-1], squares[1])
        tied, removed = _remove_far_outliers(squares[1], weights[0], count)
        if removed:
            variance = _fill_round(x, weights[0], means[-1], means[0], squares[0])
        floor = variance * RELATIVE_FLOOR + 2 * least * least
        for r in range(1, _ROUNDS):
            rates[r] = 0 if tied else -1 / (REACH * (variance + floor))
            _reweigh(weights, squares, r, rates[r])
            variance = _fill_round(x, weights[r], means[r - 1], means[r], squares[r])
        widths[s] = width = math.sqrt((variance + floor) / 2)
        if len(gradients):
            _fill_gradient(x, work, means, rates, width, gradients[s])


@jit  # `exp2` must not be reordered
def _reweigh(weights: Array, squares: Array, r: int, rate: float) -> None:
    for i in range(0, weights.shape[1], FLOAT64_LANES):
        factors = exp2(load_row(squares, (r - 1, i)) * (rate * _LOG2_E))
        store(weights, (r, i), load_row(weights, (0, i)) * factors)


@jit_subroutine
def _fill_round(x: Array, weights: Array, origin: Array, mean: Array, squares: Array) -> float:
    """Normalise the weights, fill their mean and the squares from it, and return the variance."""
    total = variance = 0.0
    for i in range(len(x)):
        total += weights[i]
    for i in range(len(x)):
        weights[i] /= total
    _fill_offset_sum(x, weights, origin, mean)
    for k in range(len(mean)):
        mean[k] += origin[k]
    _fill_squares(x, mean, squares)
    for i in range(len(x)):
        variance += weights[i] * squares[i]
    return variance


@jit_subroutine
def _remove_far_outliers(squares: Array, weights: Array, count: int) -> tuple[bool, bool]:
    """See `inliers`. Return whether most samples are equal, and whether any was removed."""
    ties = largest = near = 0.0
    for i in range(count):
        ties += weights[i] * (squares[i] == 0)
        own = squares[i] * (weights[i] > 0)
        largest = own if own > largest else largest
    for i in range(count):
        near += weights[i] * (FAR * FAR * squares[i] < largest)
    if ties > MOSTLY_TIED or not near >= BULK - LEVEL_MARGIN:
        return ties > MOSTLY_TIED, False
    limit = FAR * FAR * squares[_index_of_quantile(squares, weights, count, BULK)]
    for i in range(count):
        weights[i] *= squares[i] <= limit
    return False, True


@jit_subroutine
def _index_of_quantile(values: Array, weights: Array, count: int, level: float) -> int:
    """By quickselect, whose guesses jump about so that no order of the values slows it.

    Weighing a guess is vectorised, and moving values is not, so they move only after a few guesses.
    """
    left, shares, size, missing = values, weights, count, level - LEVEL_MARGIN
    low, high, under_low, value = -1.0, math.inf, 0.0, math.nan
    place, guesses, misses = np.uint64(0), 0, 0
    while misses < 4 * size:  # by then each place has been tried, so there is NaN or inf
        place, misses = (place + _GOLDEN_STEP) & np.uint64(2**32 - 1), misses + 1
        guess = left[place * np.uint64(size) >> np.uint64(32)]
        if not low < guess < high:
            continue
        value, below, up_to, guesses, misses = guess, 0.0, 0.0, guesses + 1, 0
        for i in range(size):
            below += shares[i] * (left[i] < value)
            up_to += shares[i] * (left[i] <= value)
        if below >= missing:
            high = value
        elif up_to < missing:
            low, under_low = value, up_to
        else:
            missing -= below
            break
        if guesses % 4 == 0 and size > 256:
            moved, kept = aligned_zeros((2, size + 1), values), 0
            for i in range(size):
                moved[0, np.uint64(kept)], moved[1, np.uint64(kept)] = left[i], shares[i]
                kept += (low < left[i]) & (left[i] < high)
            left, shares, size = moved[0], moved[1], kept
            missing, under_low = missing - under_low, 0.0
    found = 0
    for i in range(count):  # equal values count in their order, as rounding may tie an outlier
        if values[i] == value and missing > 0:
            found, missing = i, missing - weights[i]
    return found


@jit_helper
def _copy_row(x: Array, i: int, row: Array) -> None:
    for k in range(len(row)):
        row[k] = x[i, k]


@jit_subroutine
def _fill_squares(x: Array, origin: Array, squares: Array) -> None:
    count, dimensions = x.shape
    for k in range(dimensions if dimensions < _NARROW else 0):
        centre = origin[k]
        for i in range(count):
            squares[i] = (squares[i] if k else 0.0) + (x[i, k] - centre) * (x[i, k] - centre)
    for i in range(0 if dimensions < _NARROW else count):
        square = 0.0
        for k in range(dimensions):
            square += (x[i, k] - origin[k]) * (x[i, k] - origin[k])
        squares[i] = square


@jit_subroutine
def _fill_gradient(
    x: Array, work: Array, means: Array, rates: Array, width: float, gradient: Array
) -> None:
    """The rounds in reverse. `by_name` is the width's derivative by that quantity."""
    count, dimensions = x.shape
    weights, squares, by_squares = work[0], work[1], work[2]
    by_means = aligned_zeros((_ROUNDS, dimensions), work)
    for r in range(_ROUNDS):
        for i in range(count):
            by_squares[r, i] = 0
    by_variance = by_floor = 1 / (4 * width)
    for r in range(REWEIGHTINGS, -1, -1):
        # A variance is least at its own mean, so a mean acts only through the next weights.
        if r < REWEIGHTINGS:
            _fill_offset_sum(x, by_squares[r], means[r], by_means[r])
            for k in range(dimensions):
                by_means[r, k] *= -2
        if not r:
            by_variance += by_floor * RELATIVE_FLOOR
        for i in range(count):
            by_squares[r, i] += by_variance * weights[r, i]
        if r:
            mean_square = by_earlier = 0.0
            by_weights, rate = by_squares[r - 1], rates[r]
            if r < REWEIGHTINGS:
                _add_projections(x, means[r], by_means[r], by_weights)
            for i in range(count):
                mean_square += weights[r, i] * squares[r, i]
            for i in range(count):
                by_weight = by_weights[i] + by_variance * (squares[r, i] - mean_square)
                by_weights[i] = by_square = weights[r, i] * by_weight * rate
                by_earlier += by_square * squares[r - 1, i]
            by_variance = by_earlier * REACH * rate
            by_floor += by_variance
    for k in range(dimensions if dimensions < _NARROW else 0):
        for i in range(count):
            gradient[i, k] = _by_point(x[i, k], i, k, weights, means, by_squares, by_means)
    for i in range(0 if dimensions < _NARROW else count):
        for k in range(dimensions):
            gradient[i, k] = _by_point(x[i, k], i, k, weights, means, by_squares, by_means)


@jit_helper
def _by_point(
    value: float, i: int, k: int, weights: Array, means: Array, by_squares: Array, by_means: Array
) -> float:
    """The last mean acts on no later weights."""
    return (
        2 * by_squares[0, i] * (value - means[0, k]) + weights[0, i] * by_means[0, k]
        + 2 * by_squares[1, i] * (value - means[1, k]) + weights[1, i] * by_means[1, k]
        + 2 * by_squares[2, i] * (value - means[2, k])
    )  # fmt: skip


@jit_subroutine
def _add_projections(x: Array, origin: Array, direction: Array, totals: Array) -> None:
    """`direction · (x_i - origin)`."""
    count, dimensions = x.shape
    for k in range(dimensions if dimensions < _NARROW else 0):
        for i in range(count):
            totals[i] += direction[k] * (x[i, k] - origin[k])
    for i in range(0 if dimensions < _NARROW else count):
        total = 0.0
        for k in range(dimensions):
            total += direction[k] * (x[i, k] - origin[k])
        totals[i] += total


@jit_subroutine
def _fill_offset_sum(x: Array, weights: Array, origin: Array, totals: Array) -> None:
    """`Σ weights_i (x_i - origin)`."""
    count, dimensions = x.shape
    for k in range(dimensions):
        total = 0.0
        for i in range(count if dimensions < _NARROW else 0):
            total += weights[i] * (x[i, k] - origin[k])
        totals[k] = total
    for i in range(0 if dimensions < _NARROW else count):
        weight = weights[i]
        for k in range(dimensions):
            totals[k] += weight * (x[i, k] - origin[k])
