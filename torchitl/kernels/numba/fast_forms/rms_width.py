"""A fast form of `operations.rms_width`: the width and its gradient, with no copy of the points."""

import math

import numpy as np
import torch
from torch import Tensor

from torchitl._core.jit import jit_helper, jit_reordered
from torchitl.kernels.interface import Result, Wanted
from torchitl.kernels.numba.arrays import Array, as_array
from torchitl.kernels.operations.rms_width import (
    LEAST_WIDTH,
    MOSTLY_TIED,
    REACH,
    RELATIVE_FLOOR,
    REWEIGHTINGS,
    RmsWidth,
)

_ROUNDS = REWEIGHTINGS + 1


def rms_width(samples: RmsWidth, wanted: Wanted) -> Result | None:
    """It declines if the weights need a gradient."""
    points, weights = samples
    if "weights" in wanted or not points.numel():
        return None
    shape = points.shape
    sets = as_array(points, (-1, shape[-2], shape[-1]))
    own = np.empty((0, 0)) if weights is None else as_array(weights.double(), sets.shape[:2])
    widths = np.empty(len(sets), sets.dtype)
    gradients = np.empty(sets.shape if wanted else (0, 0, 0), sets.dtype)
    _fill_widths(sets, own, LEAST_WIDTH[points.dtype], widths, gradients)

    def pullback(grad: Tensor) -> dict[str, Tensor]:
        slopes = torch.from_numpy(gradients.reshape(shape))
        return {"points": slopes.mul_(grad[..., None, None] if grad.ndim else grad)}

    return torch.from_numpy(widths.reshape(shape[:-2])), pullback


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
        rounds = 1 if _weight_of_ties(x, weights[0]) > MOSTLY_TIED else _ROUNDS
        _fill_rounds(x, least, weights, squares, means, variances[:rounds])
        widths[s] = width = math.sqrt(variances[rounds - 1] / 2)
        if len(gradients):
            _fill_gradient(x, weights, squares, means, variances[:rounds], width, gradients[s])


@jit_reordered
def _weight_of_ties(x: Array, weights: Array) -> float:
    """Of the samples that equal the winner of Boyer and Moore's vote, which any majority wins."""
    winner, lead = 0, 0.0
    for i in range(len(x)):
        lead += weights[i] if _are_equal(x, i, winner) else -weights[i]
        if lead < 0:
            winner, lead = i, -lead
    total = 0.0
    for i in range(len(x)):
        total += weights[i] * _are_equal(x, i, winner)
    return total


@jit_helper
def _are_equal(x: Array, i: int, j: int) -> bool:
    k = 0
    while k < x.shape[1] and x[i, k] == x[j, k]:
        k += 1
    return k == x.shape[1]


@jit_reordered
def _fill_rounds(
    x: Array,
    least: float,
    weights: Array,
    squares: Array,
    means: Array,
    variances: Array,
) -> None:
    """Each round's weights, squared distances, mean and variance, from the first one's weights."""
    count, dimensions = x.shape
    floor, anchor = 0.0, np.argmax(weights[0])
    for r in range(len(variances)):
        if r:
            rate, total = -1 / (REACH * variances[r - 1]), 0.0
            for i in range(count):
                weights[r, i] = weights[0, i] * math.exp(squares[r - 1, i] * rate)
                total += weights[r, i]
            for i in range(count):
                weights[r, i] /= total
        origin = means[r - 1] if r else x[anchor].astype(np.float64)
        _fill_offset_sum(x, weights[r], origin, means[r])
        for k in range(dimensions):
            means[r, k] += origin[k]
        variance = 0.0
        for i in range(count):
            square = 0.0
            for k in range(dimensions):
                square += (x[i, k] - means[r, k]) ** 2
            squares[r, i] = square
            variance += weights[r, i] * square
        if not r:
            floor = variance * RELATIVE_FLOOR + 2 * least * least
        variances[r] = variance + floor


@jit_reordered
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
    by_squares, by_means = np.zeros((last + 1, count)), np.zeros((last + 1, dimensions))
    by_variance = by_floor = 1 / (4 * width)
    for r in range(last, -1, -1):
        # A variance is least at its own mean, so a mean acts only through the next weights.
        if r < last:
            _fill_offset_sum(x, by_squares[r], means[r], by_means[r])
            by_means[r] *= -2
        if not r:
            by_variance += by_floor * RELATIVE_FLOOR
        for i in range(count):
            by_squares[r, i] += by_variance * weights[r, i]
        if r:
            mean_square, by_earlier = np.sum(weights[r] * squares[r]), 0.0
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


@jit_reordered
def _fill_offset_sum(x: Array, weights: Array, origin: Array, total: Array) -> None:
    """`Σ weights_i (x_i - origin)`."""
    total[:] = 0
    for i in range(len(x)):
        weight = weights[i]
        for k in range(len(total)):
            total[k] += weight * (x[i, k] - origin[k])
