"""The MMD in one pass over the pairs of both sets, for all scales."""

import functools
import math
from typing import NamedTuple

import numpy as np

from torchitl._core.jit import jit, jit_helper, not_unrolled
from torchitl.kernels.numba import schedule
from torchitl.kernels.numba.arrays import Array, Declined, Extent
from torchitl.kernels.numba.direct import strips
from torchitl.kernels.numba.direct.strips import LOG2_E, Place, columns_of, place_of, rows_of
from torchitl.kernels.numba.gradients import to_gradient
from torchitl.kernels.numba.measures.space import Space
from torchitl.kernels.numba.packing import add_unpacked, pack_points, packed_zeros, split_scale
from torchitl.kernels.numba.series.series import series_pays
from torchitl.kernels.numba.simd.lane_math import exp2, fma, full_row, row_sum
from torchitl.kernels.numba.simd.lane_memory import aligned_zeros, load_row, store
from torchitl.kernels.numba.simd.lanes import ROWS, lanes_of

_TINY_POINTS, _FEW_POINTS, _FEW_DIMENSIONS = 128, 768, 16  # in both sets together
_MAX_SQUARINGS = 4  # each doubles the rounding error


class _Pooled(NamedTuple):
    points: Array  # (B, N + M, d)
    sigma: Array  # (B, 1) or (B, d)
    weights: Array  # (B, N + M), summing to 1 in each set
    within: Array  # (B, 2): the factor of the sum within x, and of that within y
    first_of_y: int
    ladder: tuple[Array, Array]


def pooling_pays(space: Space) -> bool:
    """Whether, at one scale, a pass over the union beats the totals within and between the sets.

    It has less to set up, and pads less. But it moves both sets if either, and takes no products.
    """
    (sets, count, dimensions), others = space.points[0].shape, space.points[1].shape[1]
    if sets == 1 and count + others <= _TINY_POINTS:
        return False  # `small_sets` has still less
    if dimensions < _FEW_DIMENSIONS and count + others <= _FEW_POINTS:
        return not _series_pays(space, 1)
    return count + others <= _TINY_POINTS


def pooled_mmd(space: Space, scales: tuple[float, ...], unbiased: bool) -> Array:
    """The values, (B,). The gradients are added to the space."""
    if _series_pays(space, len(scales)):
        raise Declined
    points = np.concatenate(space.points, 1)
    (sets, total, dimensions), count = points.shape, space.points[0].shape[1]
    weights, within = np.empty((sets, total)), np.empty((sets, 2))
    for own, part in zip(space.weights, (weights[:, :count], weights[:, count:]), strict=True):
        part[:] = 1 / part.shape[1] if own is None else own
    sums = np.zeros((sets, 2))
    diagonals = np.empty(sets)
    if not _fill_pair_weights(weights, count, unbiased, within, diagonals):
        raise Declined
    job = _Pooled(points, space.sigma, weights, within, count, _ladder(scales))
    first = np.zeros((sets, total, dimensions * (True in space.moves)), points.dtype)
    extent = Extent(sets, total, total, dimensions, True)
    schedule.sweep(_add_pooled_sums, extent, job, (sums, first))
    if first.size:
        to_gradient(first, space.sigma)
        for index, part in enumerate((first[:, :count], first[:, count:])):
            if space.moves[index]:
                space.add(index, np.ascontiguousarray(part))
    if space.wants_sigma:
        space.by_sigma += 2 * sums[:, 1:] / space.sigma
    return sums[:, 0] + diagonals


def _series_pays(space: Space, scales: int) -> bool:
    """The reference takes three sums for each scale, but the series makes them linear in time."""
    (sets, count, dimensions), others = space.points[0].shape, space.points[1].shape[1]
    return series_pays(Extent(sets, count // scales, others // scales, dimensions, True), False)


@jit
@not_unrolled
def _fill_pair_weights(
    weights: Array, first_of_y: int, unbiased: bool, within: Array, diagonals: Array
) -> bool:
    """Fill `_Pooled.within`, and the sum over i = j. Return whether there are enough pairs."""
    for s in range(len(weights)):
        diagonals[s] = 0
        for side in range(2):
            before = distinct = squares = 0.0
            for i in range(first_of_y * side, weights.shape[1] if side else first_of_y):
                weight = weights[s, i]
                before, distinct = before + weight, distinct + 2 * before * weight
                squares += weight * weight
            if unbiased and not distinct:
                return False
            within[s, side] = 1 / distinct if unbiased else 1.0
            diagonals[s] += 0 if unbiased else squares
    return True


@functools.lru_cache(maxsize=32)
def _ladder(scales: tuple[float, ...]) -> tuple[Array, Array]:
    """Kernels in an order in which most are the square of the one before, which spares an exp.

    The first array has a row for each kernel: its share of the mean, which may be 0; its 1 / s²;
    and their product. The second has the index of each kernel that needs an exp, and the end.
    """
    rungs: list[tuple[float, float]] = []
    starts: list[int] = []
    for rate in sorted(scale**-2.0 for scale in scales):
        squarings = round(math.log2(rate / rungs[-1][1])) if rungs else 0
        if (
            squarings
            and len(rungs) - starts[-1] + squarings <= _MAX_SQUARINGS + 1
            and math.isclose(rate, rungs[-1][1] * 2**squarings, rel_tol=1e-14)
        ):
            rungs += [(0.0, rate / 2**left) for left in range(squarings - 1, 0, -1)]
        else:
            starts.append(len(rungs))
        rungs.append((1 / len(scales), rate))
    table = [(share, rate, share * rate) for share, rate in rungs]
    return np.array(table), np.array([*starts, len(rungs)])


def _add_pooled_sums(job: _Pooled, size: int, tiles: Array, *results: Array) -> None:
    _add_sums(*job[:-1], *job.ladder, size, tiles, *results)


@jit
@not_unrolled
def _add_sums(
    points: Array,
    sigma: Array,
    weights: Array,
    within: Array,
    first_of_y: int,
    ladder: Array,
    starts: Array,
    size: int,
    tiles: Array,
    sums: Array,
    first: Array,
) -> None:
    """With c a pair's coefficient and g the kernel's slope by -|t|², over all pairs i ≠ j:

    add `Σ c k` and `Σ c g |t|²` to `sums`, and each point's `Σ c g t` to `first`, if not empty.
    """
    sets, count, dimensions = points.shape
    lanes, slots = lanes_of(points), 1 + first.shape[2]
    stretched = sigma.shape[1] > 1
    strip = aligned_zeros((size // lanes, ROWS, lanes), points)
    mirror = packed_zeros(size, slots, lanes, points)
    rungs = ladder.astype(points.dtype)
    for s in range(sets):
        parts = split_scale(sigma, s, dimensions)
        packed, spoilt = pack_points(points, s, parts, lanes, points)
        rate = strips.rate_of(parts, stretched)
        columns = _column_coefficients(weights[s], within[s], first_of_y, lanes, points)
        totals = packed_zeros(count, slots, lanes, sigma)
        for tile in range(len(tiles)):
            start, end = columns_of(tiles, tile, size // lanes, packed)
            for i in rows_of(tiles, tile, size, count):
                at = place_of(i, lanes, start, end, True)
                strips.scaled_distances(packed, packed, parts, stretched, at, strip)
                strips.drop_absent(count, None, at, strip)
                if at[0] == at[2]:
                    strips.drop_diagonal_and_below(at, strip)
                for row in range(ROWS):
                    weight = weights[s, i + row] if i + row < count else 0.0
                    side = 1 if i + row >= first_of_y else 0
                    value, radial = _weigh_row(
                        strip, row, at, weight, columns, side, rate, rungs, starts
                    )
                    sums[s, 0] += value
                    sums[s, 1] += radial * rate
                if slots > 1:
                    strips.add_moment(packed, packed, None, None, at, strip, totals, mirror, start)
            strips.flush(mirror, start, end, dimensions, totals)
        add_unpacked(totals, 1, parts, 1, spoilt, s, first)
        sums[s, 0] += spoilt
        sums[s, 1] += spoilt


@jit_helper
def _column_coefficients(
    weights: Array, within: Array, first_of_y: int, lanes: int, like: Array
) -> Array:
    """Packed, for a row of x and for a row of y. Each pair is visited once, so it counts twice."""
    columns = packed_zeros(len(weights), 2, lanes, like)
    for j in range(len(weights)):
        side = 1 if j >= first_of_y else 0
        columns[j // lanes, side, j % lanes] = 2 * within[side] * weights[j]
        columns[j // lanes, 1 - side, j % lanes] = -2 * weights[j]
    return columns


@jit_helper
def _weigh_row(
    strip: Array,
    row: int,
    at: Place,
    weight: float,
    columns: Array,
    side: int,
    rate: float,
    rungs: Array,
    starts: Array,
) -> tuple[float, float]:
    """Turn one row of squared distances into `c g`, and return its `Σ c k` and `Σ c g d²`."""
    value = radial = full_row(strip, 0)
    for j in range(at[2], at[3]):
        squared = load_row(strip, (j - at[2], row, 0))
        exponent = squared * (-rate * LOG2_E)
        mean = slope = full_row(strip, 0)
        for run in range(len(starts) - 1):
            kernel = exp2(exponent * rungs[np.uint64(starts[run]), 1])
            for rung in range(np.uint64(starts[run]), np.uint64(starts[run + 1])):
                mean = fma(kernel, rungs[rung, 0], mean)
                slope = fma(kernel, rungs[rung, 2], slope)
                kernel = kernel * kernel
        coefficients = load_row(columns, (j, side, 0)) * weight
        terms = slope * coefficients
        value = fma(mean, coefficients, value)
        radial = fma(terms, strips.finite(squared), radial)
        store(strip, (j - at[2], row, 0), terms)
    return row_sum(value), row_sum(radial)
