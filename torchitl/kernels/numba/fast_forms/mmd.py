"""A fast form of `operations.mmd`: one pass over the pairs of both sets, for all scales."""

import functools
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchitl._core.jit import jit, jit_helper
from torchitl.kernels.interface import Result, Wanted
from torchitl.kernels.numba import schedule
from torchitl.kernels.numba.arrays import Array, Extent, as_array, as_widths
from torchitl.kernels.numba.direct import strips
from torchitl.kernels.numba.direct.strips import LOG2_E, Place, columns_of, place_of, rows_of
from torchitl.kernels.numba.packing import add_unpacked, pack_points, packed_zeros, split_scale
from torchitl.kernels.numba.series.series import series_pays
from torchitl.kernels.numba.simd.lane_math import exp2, fma, full_row, row_sum
from torchitl.kernels.numba.simd.lane_memory import aligned_zeros, load_row, store
from torchitl.kernels.numba.simd.lanes import ROWS, lanes_of
from torchitl.kernels.operations.mmd import MMD, distinct_pairs

_MAX_SQUARINGS = 4  # each doubles the rounding error


class _Pooled(NamedTuple):
    points: Array  # (B, N + M, d)
    sigma: Array  # (B, 1) or (B, d)
    weights: Array  # (B, N + M), summing to 1 in each set
    within: Array  # (B, 2): the factor of the sum within x, and of that within y
    first_of_y: int
    ladder: tuple[Array, Array]


def mmd(arguments: MMD, wanted: Wanted) -> Result | None:
    """It declines gradients by weights, and sets that the series serves."""
    x, y, sigma, weights_x, weights_y, scales, unbiased = arguments
    batch, (count, dimensions), others = x.shape[:-2], x.shape[-2:], y.shape[-2]
    sets = math.prod(batch)
    if not sets or "weights_x" in wanted or "weights_y" in wanted:
        return None
    # The reference takes three sums for each scale, but the series makes them linear in time.
    if series_pays(
        Extent(sets, count // len(scales), others // len(scales), dimensions, True), False
    ):
        return None

    points = torch.cat([x, y], -2).numpy().reshape(sets, -1, dimensions)
    weights, within = np.empty(points.shape[:2]), np.ones((sets, 2))
    for side, (own, given) in enumerate([(x, weights_x), (y, weights_y)]):
        part = weights[:, count:] if side else weights[:, :count]
        part[:] = 1 / part.shape[1] if given is None else as_array(given, part.shape)
        if unbiased:
            within[:, side] = 1 / np.ravel(distinct_pairs(own, given))
    widths = as_widths(sigma, sets)
    job = _Pooled(np.ascontiguousarray(points), widths, weights, within, count, _ladder(scales))
    sums = np.zeros((sets, 2))
    first = np.zeros((sets, count + others, dimensions if wanted else 0), points.dtype)
    by_coordinate = "sigma" in wanted and widths.shape[1] > 1
    second = np.zeros((sets, count + others, dimensions * by_coordinate), points.dtype)
    extent = Extent(sets, count + others, count + others, dimensions, True)
    schedule.sweep(_add_pooled_sums, extent, job, (sums, first, second))
    values = sums[:, 0] if unbiased else sums[:, 0] + (weights * weights).sum(1)

    def pullback(grad: Tensor) -> dict[str, Tensor]:
        factors = as_array(grad, (sets, 1)) / widths
        np.multiply(first, -factors.astype(first.dtype)[:, None], first)
        slopes = first.reshape(*batch, -1, dimensions)
        spread = second.sum(1, dtype=np.float64) if by_coordinate else sums[:, 1:]
        by_sigma = (2 * factors * spread).astype(first.dtype).reshape(*batch, 1, -1)
        found = {"x": slopes[..., :count, :], "y": slopes[..., count:, :], "sigma": by_sigma}
        return {name: torch.from_numpy(found[name]) for name in wanted}

    return torch.from_numpy(values.astype(points.dtype).reshape(batch)), pullback


@functools.lru_cache(maxsize=32)
def _ladder(scales: tuple[float, ...]) -> tuple[Array, Array]:
    """Kernels in an order in which most are the square of the one before, which spares an exp.

    The first array has a row for each kernel: its share of the mean, which may be 0; its 1 / s²;
    and their product. The second has the index of each kernel that needs an exp, and the end.
    """
    rungs: list[tuple[float, float]] = []
    starts: list[int] = []
    for rate in sorted(scale**-2 for scale in scales):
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
    second: Array,
) -> None:
    """With c a pair's coefficient and g the kernel's slope by -|t|², over all pairs i ≠ j:

    add `Σ c k` and `Σ c g |t|²` to `sums`, and each point's `Σ c g t` to `first`, if not empty.
    Likewise the rows of `second` add up to `Σ c g t²`.
    """
    sets, count, dimensions = points.shape
    lanes, slots = lanes_of(points), 1 + first.shape[2] + second.shape[2]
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
                    side = int(i + row >= first_of_y)
                    value, radial = _weigh_row(
                        strip, row, at, weight, columns, side, rate, rungs, starts
                    )
                    sums[s, 0] += value
                    sums[s, 1] += radial * rate
                if slots > 1:
                    strips.add_moment(packed, packed, None, None, at, strip, totals, mirror, start)
                if second.shape[2]:
                    strips.add_moment(packed, packed, None, True, at, strip, totals, None, start)
            strips.flush(mirror, start, end, dimensions, totals)
        for power, moment in enumerate((first, second)):
            add_unpacked(totals, 1 + power * dimensions, parts, 1 + power, spoilt, s, moment)
        sums[s, 0] += spoilt
        sums[s, 1] += spoilt


@jit_helper
def _column_coefficients(
    weights: Array, within: Array, first_of_y: int, lanes: int, like: Array
) -> Array:
    """Packed, for a row of x and for a row of y. Each pair is visited once, so it counts twice."""
    columns = packed_zeros(len(weights), 2, lanes, like)
    for j in range(len(weights)):
        side = int(j >= first_of_y)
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
