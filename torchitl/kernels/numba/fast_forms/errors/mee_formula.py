"""The compiled steps of the MEE loss. `functional.error` has the formula.

Arrays hold one row per output. `shares` are weights whose rows sum to 1, or None for equal ones;
an argument that is None is compiled away.
"""

import math

import numpy as np

from torchitl._core.jit import jit_helper, jit_optional, jit_reordered
from torchitl.kernels.numba.arrays import Array
from torchitl.kernels.numba.series.sorted_line import LEAST_DEFICIT
from torchitl.kernels.numba.simd.lane_memory import aligned_zeros
from torchitl.kernels.operations import mee
from torchitl.kernels.operations.sums import NEAR_ONE
from torchitl.kernels.quadrature import COARSE_MIN_FIRST


@jit_reordered
def normalise(errors: Array, weights: Array, whole: float, parts: Array) -> None:
    """Turn the weights into shares, and clear the errors that they leave out."""
    outputs, count = errors.shape
    for k in range(outputs):
        total = 0.0
        for i in range(count):
            total += weights[k, i] if weights[k, i] >= 0 else np.nan
            errors[k, i] = errors[k, i] if weights[k, i] != 0 else 0
        for i in range(count):
            weights[k, i] = weights[k, i] / total if total != 0 else 1 / count
        parts[k] = total / whole if whole != 0 else 0


@jit_reordered
def find_bulk(ordered: Array, width: float, least: float, bulk: Array, sigmas: Array) -> None:
    outputs, count = ordered.shape
    gaps = count * mee.BULK_PER_MILLION // 1_000_000
    for k in range(outputs):
        # The bits of lengths are in their order, and only a minimum of integers is vectorised.
        row, shortest = ordered[k], np.float64(np.inf).view(np.int64)
        for i in range(count - gaps):
            length = np.float64(abs(row[np.uint64(i + gaps)] - row[i])).view(np.int64)
            shortest = length if length < shortest else shortest
        spread = _spread(np.int64(shortest).view(np.float64), count, least)
        _locate(row, None, (row[count - 1 - gaps], row[gaps]), spread, bulk[k])
        sigmas[k, 0] = width * spread


@jit_reordered
def find_weighted_bulk(
    ordered: Array,
    shares: Array,
    width: float,
    least: float,
    bulk: Array,
    sigmas: Array,
) -> None:
    outputs, count = ordered.shape
    before = aligned_zeros((count + 1,), bulk)  # the share of the errors ahead of each
    for k in range(outputs):
        row, total, squares = ordered[k], 0.0, 0.0
        for i in range(count):
            share = np.float64(shares[k, i])
            before[i] = total
            total += share
            squares += share * share
        before[count] = total

        shortest, end, low, high = np.inf, 0, row[0], row[0]
        for start in range(count):
            wanted = before[start] + mee.BULK * total
            if not wanted <= total:
                break
            while before[np.uint64(end + 1)] < wanted:
                end += 1
            low = row[start]
            high = high if start else row[np.uint64(end)]
            length = row[np.uint64(end)] - low
            shortest = length if length < shortest else shortest
        spread = _spread(shortest, total * total / squares, least)
        _locate(row, shares[k], (low, high), spread, bulk[k])
        sigmas[k, 0] = width * spread


@jit_helper
def _spread(shortest: float, count: float, least: float) -> float:
    count = count if count > mee.SMALL_SAMPLE_COUNT else mee.SMALL_SAMPLE_COUNT
    spread = shortest / 2 * (1 + mee.SMALL_SAMPLE_BIAS / count)
    return least if spread < least else spread


@jit_helper
def _locate(
    errors: Array, shares: Array | None, quantiles: tuple[float, float], spread: float, bulk: Array
) -> None:
    """Write the spread, and Tukey's location by a few steps from between the quantiles."""
    low, high = quantiles
    location, inverse = low + (high - low) / 2, 1 / (mee.BIWEIGHT_WINDOW * spread)
    for _ in range(mee.BIWEIGHT_STEPS):
        moment = mass = 0.0
        for i in range(len(errors)):
            offset = errors[i] - location
            root = 1 - (offset * inverse) * (offset * inverse)
            weight = (root * root if root > 0 else 0.0) * _share(shares, i)
            moment += weight * offset
            mass += weight
        location += moment / mass
    bulk[0], bulk[1] = spread, location


@jit_reordered
def combine(
    errors: Array,
    shares: Array | None,
    totals: Array,
    slopes: Array,
    bulk: Array,
    sigmas: Array,
    parts: Array,
    tail: float,
    least: float,
    losses: Array,
    by_sigma: Array,
) -> tuple[float, bool]:
    """Write each output's loss. `totals` are the kernel sums. The first moments in `slopes`, if
    any, become the gradient by the input, and the sums of the second in `by_sigma` that by σ.

    Return the losses' part of the mean, and whether the coarse series was exact enough for all.
    """
    mean, all_exact = 0.0, True
    for k in range(len(errors)):
        losses[k], by_sigma[k], is_exact = _one_output(
            errors[k], _row(shares, k), totals[k], slopes[k], by_sigma[k],
            bulk[k], sigmas[k, 0], parts[k], tail, least,
        )  # fmt: skip
        mean += parts[k] * losses[k]
        all_exact &= is_exact or parts[k] == 0
    return mean, all_exact


@jit_helper
def _one_output(
    errors: Array,
    shares: Array | None,
    total: float,
    slopes: Array,
    second: float,
    bulk: Array,
    sigma: float,
    part: float,
    tail: float,
    least: float,
) -> tuple[float, float, bool]:
    spread, location = bulk[0], bulk[1]
    mass, within, knot_sums = _clipped_distances(errors, shares, location, spread, sigma)
    potential, size = (
        total / (mass * mass),
        math.hypot(spread if within < spread else within, location),
    )
    delta = size * _pull_limit(knot_sums, mass * spread)

    huber = mean_pull = 0.0
    for i in range(len(errors)):
        share, centred = _share(shares, i), errors[i] - location
        clipped = _clip(centred, mee.VALUE_LIMIT * size)
        huber += share * clipped * (2 * centred - clipped)
        mean_pull += share * _clip(centred, delta)

    entropy_pull = (1 - tail) * 2 * sigma / (potential * potential * potential * mass)
    if within == 0:  # equal errors exert no force, and the series' noise must not stand in for one
        entropy_pull = 0.0
    common, factor = location - tail * mean_pull / mass, -part / (mass * size)
    least_pull, margin = COARSE_MIN_FIRST * entropy_pull * potential * mass, 0.0
    for i in range(len(slopes)):
        pull = entropy_pull * slopes[i] + tail * _clip(errors[i] - location, delta) + common
        slopes[i] = pull * factor * _share(shares, i)
        margin += (pull * pull - least_pull * least_pull) * _share(shares, i) ** 2

    is_flat = (within / sigma) ** 2 < mee.FLAT_KERNEL
    power = within * within if is_flat else sigma * sigma * (1 / (potential * potential) - 1)
    scaled = ((1 - tail) * power + tail * huber / mass) / size + location * (location / size)
    widening = 0.0 if is_flat else power / sigma - 2 * sigma * second / (mass**2 * potential**3)
    by_sigma = part * (1 - tail) * widening / size
    # The series' errors are absolute: they show in a tiny pull, and in 1 - v under a wide kernel.
    # They show sooner in the gradient by σ, whose two terms then nearly cancel.
    least_deficit = LEAST_DEFICIT if second == 0 else -NEAR_ONE
    is_wide = sigma > spread and 1 - potential < least_deficit and not is_flat
    return (scaled + (size - least)) / 2, by_sigma, not (margin < 0 or is_wide)


@jit_helper
def _clipped_distances(
    errors: Array, shares: Array | None, location: float, spread: float, sigma: float
) -> tuple[float, float, tuple[float, ...]]:
    """The total share, the RMS of the distances from the location when they are clipped at σ, and
    their sums when they are clipped at each knot."""
    mass = squares = at_1 = at_2 = at_4 = at_8 = at_16 = 0.0
    for i in range(len(errors)):
        share, distance = _share(shares, i), abs(errors[i] - location)
        mass += share
        squares += share * _at_most(distance, sigma) ** 2
        at_1 += share * _at_most(distance, spread)
        at_2 += share * _at_most(distance, 2 * spread)
        at_4 += share * _at_most(distance, 4 * spread)
        at_8 += share * _at_most(distance, 8 * spread)
        at_16 += share * _at_most(distance, 16 * spread)
    return mass, math.sqrt(squares / mass), (at_1, at_2, at_4, at_8, at_16)


@jit_helper
def _pull_limit(sums: tuple[float, ...], unit: float) -> float:
    knot = 1.0
    for j in range(len(sums) - 1):
        excess = sums[j] / unit - (mee.PULL_BUDGET + mee.PULL_SLACK * knot)
        rise = (sums[j + 1] - sums[j]) / unit - mee.PULL_SLACK * knot
        if excess >= 0:
            return knot
        if excess + rise > 0:
            return knot * (1 - excess / rise)
        knot *= 2
    return knot


@jit_reordered
def deal_out(errors: Array, shares: Array | None, losses: Array, parts: Array) -> None:
    """Write each output's loss to its elements, in proportion to the sizes of their errors."""
    for k in range(len(errors)):
        mass = total = 0.0
        for i in range(errors.shape[1]):
            share = _share(_row(shares, k), i)
            mass, total = mass + share, total + share * abs(errors[k, i])
        factor = losses[k] * mass / total if total != 0 else 0.0
        for i in range(errors.shape[1]):
            parts[k, i] = factor * abs(errors[k, i])


@jit_optional
def _row(shares: Array, k: int) -> Array:
    return shares[k]


@jit_helper
def _share(shares: Array | None, i: int) -> float:
    return 1.0 if shares is None else np.float64(shares[i])


@jit_helper
def _at_most(value: float, bound: float) -> float:
    return bound if value > bound else value


@jit_helper
def _clip(value: float, bound: float) -> float:
    return bound if value > bound else -bound if value < -bound else value
