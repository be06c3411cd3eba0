"""The near-linear path in one and two dimensions. `kernels.quadrature` has the idea."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from torchitl._threads import split, thread_count, thread_map
from torchitl.kernels import thresholds
from torchitl.kernels.cpu import grid
from torchitl.kernels.cpu.arrays import Array, Job, Sums
from torchitl.kernels.pairs import Need
from torchitl.kernels.quadrature import (
    COARSE,
    COARSE_MIN_FIRST,
    COARSE_MIN_SECOND,
    FINE,
    Quadrature,
)

_TOLERANCE = {4: 2e-6, 8: 1e-11}  # of a sum whose logarithm is taken, by the size of its number
_MAX_COARSE_WEIGHT = 4  # times the mean


def _starts_coarse(job: Job, need: Need) -> bool:
    """One heavy row's own error could swamp the pull of all light ones."""
    even = job.weights is None or job.weights.max() * job.weights.shape[1] <= _MAX_COARSE_WEIGHT
    return not need.rows and job.x.itemsize == 4 and bool(even)


def _cost(quadrature: Quadrature, dimensions: int) -> int:
    return int((quadrature.window // COARSE.window) ** dimensions)


def series_pays(rows: int, columns: int | None, dimensions: int, float32_rows: bool) -> bool:
    """Whether the sets are large enough, in few enough dimensions. Each row needs the fine grid."""
    if dimensions not in thresholds.SERIES_MIN_PARTNERS:
        return False
    partners = rows / 2 if columns is None else 2 / (1 / rows + 1 / columns)
    cost = thresholds.FINE_PLANE_HANDICAP if dimensions == 2 and float32_rows else 1
    return partners >= thresholds.SERIES_MIN_PARTNERS[dimensions] * cost


def series_sums(job: Job, sums: Sums, need: Need) -> Array | float | None:
    """Fill the sums of a single set, and return the least zeroth moment that is right in its
    logarithm. Return None if the points are too scattered for a grid, or not finite."""
    if _starts_coarse(job, need):
        result = _transform(job, sums, COARSE, need.logs)
        if result is None or result.resolved:
            return None if result is None else result.floor
    result = _transform(job, sums, FINE, need.logs)
    return None if result is None else result.floor


def crowded_points(job: Job) -> tuple[Array, Array] | None:
    """Which rows and columns of a single set share their cell with many, unless few or all do."""
    points = job.x[0] if job.y is None else np.concatenate([job.x[0], job.y[0]])
    count, dimensions = points.shape
    widths = job.sigma[0] * (2 * FINE.window * FINE.spacing)
    cells, table, keys = np.empty(count, np.uint32), *_empty_table(count + 1)
    if (
        grid.locate(
            points, widths, dimensions == 2 or None, table, keys, 0, cells, np.empty(points.shape)
        )
        < 0
    ):
        return None
    crowded = np.bincount(cells)[cells] >= 3 * _points_per_cell(FINE, dimensions)
    rows, columns = crowded[: job.x.shape[1]], crowded[-job.columns.shape[1] :]
    worth_it = 0.01 < rows.mean() * columns.mean() < 1
    return (rows, columns) if worth_it else None


def _points_per_cell(quadrature: Quadrature, dimensions: int) -> float:
    return thresholds.SERIES_MIN_POINTS_PER_CELL[dimensions] * _cost(quadrature, dimensions)


def _empty_table(capacity: int) -> tuple[Array, Array]:
    return np.zeros(2 << capacity.bit_length(), np.uint32), np.empty((capacity, 2), np.int64)


class _Result(NamedTuple):
    floor: Array | float
    resolved: bool  # every moment stands clear of the coarse rule's error


@functools.cache
def _profile(quadrature: Quadrature) -> tuple[Array, Array]:
    """See `grid`. The polynomials are ten times as exact as the rule."""
    degree = 7 if quadrature is COARSE else 13
    places = np.polynomial.chebyshev.chebpts1(4 * degree) / 2
    steps = places[:, None] + (quadrature.window - 1) / 2 - np.arange(quadrature.window)
    coefficients = np.polyfit(places, np.exp(-2 * (quadrature.spacing * steps) ** 2), degree)
    return np.ascontiguousarray(coefficients), np.empty((0,) * degree)


def _transform(job: Job, sums: Sums, quadrature: Quadrature, logs: bool) -> _Result | None:
    x, y = job.x[0], None if job.y is None else job.y[0]
    weights = None if job.weights is None else job.weights[0]
    count, dimensions = x.shape
    size, spacing, _ = quadrature
    widths, planar = job.sigma[0] * (2 * size * spacing), dimensions == 2 or None
    cost = _cost(quadrature, dimensions)
    points = count if y is None else count + len(y)

    table, keys = _empty_table(16 + int(points / _points_per_cell(quadrature, dimensions)))
    rows = columns = np.empty(count, np.uint32), np.empty(x.shape)
    used = grid.locate(x, widths, planar, table, keys, 0, *rows)
    if y is not None and used > 0:
        columns = np.empty(len(y), np.uint32), np.empty(y.shape)
        used = grid.locate(y, widths, planar, table, keys, used, *columns)
    if used < 0:
        return None

    threads, profile = thread_count(points * cost * 5**dimensions), _profile(quadrature)
    shape = (used, 2 * size if planar else 1, 2 * size)

    def spread(cells: Array, places: Array, shares: Array | None) -> Array:
        nodes = np.zeros(shape)
        grid.spread(cells, places, shares, planar, *profile, nodes)
        return nodes

    field = grid.overlap(_total_over_shares(threads, spread, *columns, weights), table, keys)
    squared, scale = sums.second.size > 0 or None, quadrature.normaliser**dimensions

    def gather(cells: Array, places: Array, own: Array | None, *moments: Array) -> Array:
        return grid.gather(
            cells, places, own, planar, squared, *profile, field, spacing, scale, *moments
        )

    own = None if not job.leave_one_out else np.ones(count, x.dtype) if weights is None else weights
    total, squares, first_squares, second_total = _total_over_shares(
        threads, gather, *rows, own, sums.zeroth[0], sums.first[0], sums.second[0]
    )
    resolved = (not sums.first.size or first_squares >= COARSE_MIN_FIRST**2 * squares) and (
        not squared or second_total >= COARSE_MIN_SECOND * total
    )
    if not logs:
        return _Result(0.0, resolved)
    # Columns whose window misses a row's cell leave no trace in it. They add at most error².
    peaks = field.max(axis=(1, 2)) + quadrature.error * job.mass
    floor = (peaks * (quadrature.error / _TOLERANCE[x.itemsize])).take(rows[0])
    return _Result(floor, resolved and total >= floor.sum())


def _total_over_shares(
    threads: int, function: Callable[..., Array], *arrays: Array | None
) -> Array:
    """Give each thread its share of the arrays' points, and add up the results."""
    if threads == 1:
        return function(*arrays)

    def run(share: slice) -> Array:
        return function(*(None if array is None else array[share] for array in arrays))

    return functools.reduce(np.add, thread_map(run, split(len(arrays[0]), threads)))  # type: ignore[arg-type]
