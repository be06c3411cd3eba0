"""A fast form of `operations.rms_width`: the width and its gradient, with no copy of the points."""

import math

import numpy as np
import torch
from torch import Tensor

from torchitl._core.jit import jit_helper, jit_reordered, jit_subroutine
from torchitl.kernels.interface import Result, Wanted
from torchitl.kernels.numba.arrays import Array, as_array
from torchitl.kernels.numba.simd.lane_memory import aligned_zeros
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

_ROUNDS = REWEIGHTINGS + 1
_GOLDEN_RATIO = (1 + 5**0.5) / 2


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
    _fill_widths(sets, np.empty((0, 0)) if weights is None else weights, least, widths, gradients)
    return widths, gradients


@jit_reordered
def add_through_width(by_points: Array, by_width: Array, slopes: Array) -> None:
    """Add to a measure's (B, N, d) gradient what reaches the points through each set's width."""
    for s in range(len(slopes)):
        factor = by_width[s]
        for i in range(slopes.shape[1]):
            for k in range(slopes.shape[2]):
                by_points[s, i, k] += factor * slopes[s, i, k]


@jit_reordered
def _fill_widths(points: Array, own: Array, least: float, widths: Array, gradients: Array) -> None:
    """For (B, N, d) points and (B, N) weights. `own` and `gradients` may be empty instead."""
    sets, count, dimensions = points.shape
    weights, squares = np.empty((_ROUNDS, count)), np.empty((_ROUNDS, count))
    means, variances = np.empty((_ROUNDS, dimensions)), np.empty(_ROUNDS)
    for s in range(sets):
        x = points[s]
        for i in range(count):
            weights[0, i] = own[s, i] if len(own) else 1 / count
        variance = _fill_round(x, weights[0], means[0], squares[0])
        tied, removed = _remove_far_outliers(x, squares[0], weights[0], squares[1])
        if removed:
            variance = _fill_round(x, weights[0], means[0], squares[0])
        floor, rounds = variance * RELATIVE_FLOOR + 2 * least * least, 1 if tied else _ROUNDS
        variances[0] = variance + floor
        for r in range(1, rounds):
            rate = -1 / (REACH * variances[r - 1])
            for i in range(count):
                weights[r, i] = weights[0, i] * math.exp(squares[r - 1, i] * rate)
            variances[r] = _fill_round(x, weights[r], means[r], squares[r]) + floor
        widths[s] = width = math.sqrt(variances[rounds - 1] / 2)
        if len(gradients):
            _fill_gradient(x, weights, squares, means, variances[:rounds], width, gradients[s])


@jit_subroutine
def _fill_round(x: Array, weights: Array, mean: Array, squares: Array) -> float:
    """Normalise the weights, fill their mean and the squares from it, and return the variance."""
    total, heaviest = 0.0, 0
    for i in range(len(x)):
        total += weights[i]
        heaviest = i if weights[i] > weights[heaviest] else heaviest
    for i in range(len(x)):
        weights[i] /= total
    origin = _row(x, heaviest)
    _fill_offset_sum(x, weights, origin, mean)
    for k in range(len(mean)):
        mean[k] += origin[k]
    _fill_squares(x, mean, squares)
    variance = 0.0
    for i in range(len(x)):
        variance += weights[i] * squares[i]
    return variance


@jit_subroutine
def _remove_far_outliers(
    x: Array, from_mean: Array, weights: Array, squares: Array
) -> tuple[bool, bool]:
    """See `inliers`. Return whether most samples are equal, and whether any was removed."""
    _fill_squares(x, _row(x, _index_of_quantile(from_mean, weights, 0.5)), squares)
    ties = largest = near = 0.0
    for i in range(len(x)):
        ties += weights[i] * (squares[i] == 0)
        largest = max(largest, squares[i] * (weights[i] > 0))
    for i in range(len(x)):
        near += weights[i] * (FAR * FAR * squares[i] < largest)
    if ties > MOSTLY_TIED or not near >= BULK - LEVEL_MARGIN:
        return ties > MOSTLY_TIED, False
    limit = FAR * FAR * squares[_index_of_quantile(squares, weights, BULK)]
    for i in range(len(x)):
        weights[i] *= squares[i] <= limit
    return False, True


@jit_subroutine
def _index_of_quantile(values: Array, weights: Array, level: float) -> int:
    """By quickselect, whose guesses jump about so that no order of the values slows it."""
    size, missing, place = len(values), level - LEVEL_MARGIN, 0.0
    left = np.empty(size, np.uint64)
    for i in range(size):
        left[i] = i
    while True:
        place = (place + _GOLDEN_RATIO) % 1
        guess = left[int(place * size)]
        value, below, up_to, kept = values[guess], 0.0, 0.0, 0
        for i in range(size):
            below += weights[left[i]] * (values[left[i]] < value)
            up_to += weights[left[i]] * (values[left[i]] <= value)
        side = -1 if below >= missing else 1 if up_to < missing else 0
        for i in range(size):
            left[kept] = left[i]
            kept += side * (values[left[i]] - value) > 0
        if not kept:  # it is found, or there is NaN
            return np.int64(guess)  # type: ignore[return-value]
        size, missing = kept, missing - up_to * (side > 0)


@jit_helper
def _row(x: Array, i: int) -> Array:
    row = np.empty(x.shape[1])
    for k in range(len(row)):
        row[k] = x[i, k]
    return row


@jit_subroutine
def _fill_squares(x: Array, origin: Array, squares: Array) -> None:
    for i in range(len(x)):
        square = 0.0
        for k in range(len(origin)):
            square += (x[i, k] - origin[k]) * (x[i, k] - origin[k])
        squares[i] = square


@jit_subroutine
def _fill_gradient(
    x: Array,
    weights: Array,
    squares: Array,
    means: Array,
    variances: Array,
    width: float,
    gradient: Array,
) -> None:
    """The rounds in reverse. `by_name` is the width's derivative by that quantity."""
    count, dimensions = x.shape
    last = len(variances) - 1
    by_squares = aligned_zeros((last + 1, count), means)
    by_means = aligned_zeros((last + 1, dimensions), means)
    by_variance = by_floor = 1 / (4 * width)
    for r in range(last, -1, -1):
        # A variance is least at its own mean, so a mean acts only through the next weights.
        if r < last:
            _fill_offset_sum(x, by_squares[r], means[r], by_means[r])
            for k in range(dimensions):
                by_means[r, k] *= -2
        if not r:
            by_variance += by_floor * RELATIVE_FLOOR
        for i in range(count):
            by_squares[r, i] += by_variance * weights[r, i]
        if r:
            mean_square = by_earlier = 0.0
            for i in range(count):
                mean_square += weights[r, i] * squares[r, i]
            for i in range(count):
                by_weight = by_variance * (squares[r, i] - mean_square)
                for k in range(dimensions if r < last else 0):
                    by_weight += by_means[r, k] * (x[i, k] - means[r, k])
                by_squares[r - 1, i] = -weights[r, i] * by_weight / (REACH * variances[r - 1])
                by_earlier -= by_squares[r - 1, i] * squares[r - 1, i]
            by_variance = by_earlier / variances[r - 1]
            by_floor += by_variance
    for i in range(count):
        for k in range(dimensions if last else 0):
            total = 0.0
            for r in range(_ROUNDS):  # a constant number, so that the loop over k is vectorised
                total += 2 * by_squares[r, i] * (x[i, k] - means[r, k])
                total += weights[r, i] * by_means[r, k]
            gradient[i, k] = total
        for k in range(0 if last else dimensions):
            gradient[i, k] = 2 * by_squares[0, i] * (x[i, k] - means[0, k])


@jit_subroutine
def _fill_offset_sum(x: Array, weights: Array, origin: Array, total: Array) -> None:
    """`Σ weights_i (x_i - origin)`."""
    for k in range(len(total)):
        total[k] = 0
    for i in range(len(x)):
        weight = weights[i]
        for k in range(len(total)):
            total[k] += weight * (x[i, k] - origin[k])
