"""The near-linear path in one and two dimensions. `kernels.quadrature` has the idea."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from torchitl._core import thresholds
from torchitl._core.jit import jit_reordered
from torchitl._core.threads import split, thread_count, thread_map
from torchitl.kernels.numba.arrays import Array, Extent, Job, Sums
from torchitl.kernels.numba.series import grid, grid_line, grid_plane
from torchitl.kernels.pairs import Need
from torchitl.kernels.quadrature import (
    COARSE,
    COARSE_MIN_FIRST,
    COARSE_MIN_SECOND,
    FINE,
    TOLERANCE,
    Quadrature,
)

_MAX_COARSE_WEIGHT = 4  # times the mean
_LOOPS: dict[int, Any] = {1: grid_line, 2: grid_plane}
NANOSECONDS_PER_POINT = {1: 5, 2: 50}  # on the coarse grid, by dimension


def series_pays(extent: Extent, float32_rows: bool) -> bool:
    """Whether the sets are large enough, in few enough dimensions.

    `float32_rows` says that each row is wanted by itself, which needs the slower, fine grid.
    """
    sets, rows, columns, dimensions, symmetric = extent
    if dimensions not in thresholds.SERIES_MIN_PARTNERS:
        return False
    least: float = thresholds.SERIES_MIN_PARTNERS[dimensions]
    if float32_rows:
        least *= thresholds.FINE_GRID_HANDICAP[dimensions]
    elif sets >= 4 and dimensions == 1:
        least *= thresholds.BATCH_ADVANTAGE
    if sets * rows * columns < thresholds.SERIES_SET_UP * least * least:
        return False
    return (rows / 2 if symmetric else 2 / (1 / rows + 1 / columns)) >= least


def series_sums(job: Job, sums: Sums, need: Need) -> Array | float | None:
    """Fill the sums. Return the least zeroth moments that are exact enough for a logarithm.

    Return None if the points are too scattered for a grid, or not finite.
    """
    # One heavy row's own error could swamp the pull of all light ones.
    even = job.weights is None or job.weights.max() * job.weights.shape[1] <= _MAX_COARSE_WEIGHT
    if even and job.x.itemsize == 4 and not need.rows:
        floors = _sum_on_grid(job, sums, COARSE, need.logs)
        if floors is None or _is_resolved(job, sums, floors):
            return floors
    return _sum_on_grid(job, sums, FINE, need.logs)


def crowded_points(job: Job) -> tuple[Array, Array] | None:
    """Which rows and columns of a single set share their cell with many, unless few or all do."""
    found = _locate(job, FINE, job.x.shape[1] + job.columns.shape[1] + 1)
    if found is None:
        return None
    cells = [found.rows[0]] if job.y is None else [found.rows[0], found.columns[0]]
    crowded = np.bincount(np.concatenate(cells)) >= 3 * _points_per_cell(FINE, job.x.shape[2])
    rows, columns = crowded[cells[0]], crowded[cells[-1]]
    return (rows, columns) if 0.01 < rows.mean() * columns.mean() < 1 else None


def _cost(quadrature: Quadrature, dimensions: int) -> int:
    """Per point, relative to the coarse rule."""
    return int((quadrature.window // COARSE.window) ** dimensions)


def _points_per_cell(quadrature: Quadrature, dimensions: int) -> float:
    return thresholds.SERIES_MIN_POINTS_PER_CELL[dimensions] * _cost(quadrature, dimensions)


@functools.cache
def window_profile(quadrature: Quadrature, shift: float = 0.0) -> tuple[Array, Array]:
    """The `profile` and `terms` of `grid`. The polynomials are more exact than the rule.

    `shift` moves the nodes back by that fraction of their spacing.
    """
    terms = 8 if quadrature is COARSE else 14
    places = np.polynomial.chebyshev.chebpts1(4 * terms) / 2
    steps = places[:, None] + shift + (quadrature.window - 1) / 2 - np.arange(quadrature.window)
    u = quadrature.spacing * steps
    factors = [each * np.exp(-2 * u * u) for each in (1, 2 * u, 4 * u * u - 0.5)]
    profile = [np.polyfit(places, each, terms - 1)[::-1] for each in factors]
    return np.array(profile), np.empty((0,) * terms)


class _Located(NamedTuple):
    """See `grid`. Rows and columns are each point's cell and place, one set after the other."""

    table: Array
    keys: Array
    used: int
    rows: tuple[Array, Array]
    columns: tuple[Array, Array]


def _locate(job: Job, quadrature: Quadrature, cells_per_set: int) -> _Located | None:
    sets, _, dimensions = job.x.shape
    widths = job.sigma * (2 * quadrature.window * quadrature.spacing)
    table = np.zeros((sets, 2 << cells_per_set.bit_length()), np.uint32)
    keys, used, found = np.empty((sets * cells_per_set, 3), np.int64), 0, []
    for points in (job.x,) if job.y is None else (job.x, job.y):
        count = sets * points.shape[1]
        found.append((np.empty(count, np.uint32), np.empty((count, dimensions))))
        used = grid.locate(points, widths, dimensions == 2 or None, table, keys, used, *found[-1])
        if used < 0:
            return None
    return _Located(table, keys, used, found[0], found[-1])


def _sum_on_grid(job: Job, sums: Sums, quadrature: Quadrature, logs: bool) -> Array | float | None:
    sets, count, dimensions = job.x.shape
    points = count + (0 if job.y is None else job.y.shape[1])
    found = _locate(job, quadrature, 16 + int(points / _points_per_cell(quadrature, dimensions)))
    if found is None:
        return None
    loops, profile, nodes = _LOOPS[dimensions], window_profile(quadrature), 2 * quadrature.window
    duration = sets * points * NANOSECONDS_PER_POINT[dimensions] * _cost(quadrature, dimensions)
    threads = thread_count(duration / 2)
    weights = None if job.weights is None else job.weights.reshape(-1)

    def spread(*columns: Array | None) -> Array:
        own_grid = np.zeros((found.used, nodes ** (dimensions - 1), nodes))
        loops.spread(*columns, *profile, own_grid)
        return own_grid

    grids = _map_over_chunks(threads, spread, (*found.columns, weights))
    field = grid.overlap(functools.reduce(np.add, grids), found.table, found.keys)

    def gather(cells: Array, places: Array, own: Array | None, *moments: Array) -> None:
        loops.gather(
            cells, places, own, *profile, field, quadrature.normaliser**dimensions, *moments
        )

    own = weights if job.leave_one_out else None
    if job.leave_one_out and weights is None:
        own = np.ones(sets * count, job.x.dtype)
    moments = [each.reshape(sets * count, *each.shape[2:]) for each in sums]
    _map_over_chunks(threads, gather, (*found.rows, own, *moments))
    if not logs:
        return 0.0
    # Columns whose window misses a row's cell leave no trace in it. They add at most error².
    peaks = field.max(axis=(1, 2)) + quadrature.error * job.mass
    floors = peaks * (quadrature.error / TOLERANCE[job.x.itemsize])
    return floors.take(found.rows[0]).reshape(sets, count)


def _map_over_chunks(
    threads: int, function: Callable[..., Any], arrays: Sequence[Any]
) -> list[Any]:
    """Give each thread a chunk of the arrays' points."""
    if threads == 1:
        return [function(*arrays)]

    def run(chunk: slice) -> Any:
        return function(*(None if array is None else array[chunk] for array in arrays))

    return thread_map(run, split(len(arrays[0]), threads))


def _is_resolved(job: Job, sums: Sums, floors: Array | float) -> bool:
    """Whether every moment of every set stands clear of the coarse rule's error."""
    if isinstance(floors, np.ndarray) and (sums.zeroth.sum(1) < floors.sum(1)).any():
        return False
    zeroth, first, second = sums
    if job.leave_one_out:  # the error is that of the whole sum
        zeroth = zeroth + (1 if job.weights is None else job.weights)
    return _are_steep(zeroth, first.reshape(len(zeroth), -1), second)


@jit_reordered
def _are_steep(zeroth: Array, first: Array, second: Array) -> bool:
    """Whether the higher moments are large enough beside the zeroth. See `COARSE_MIN_FIRST`."""
    for s in range(len(zeroth)):
        total = squares = first_squares = second_total = 0.0
        for i in range(zeroth.shape[1]):
            total += zeroth[s, i]
            squares += np.float64(zeroth[s, i]) ** 2
        for i in range(first.shape[1]):
            first_squares += np.float64(first[s, i]) ** 2
        for i in range(second.shape[1] if second.size else 0):
            second_total += second[s, i, -1]
        if first.size and first_squares < COARSE_MIN_FIRST**2 * squares:
            return False
        if second.size and second_total < COARSE_MIN_SECOND * total:
            return False
    return True
