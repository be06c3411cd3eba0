"""The near-linear path in one and two dimensions. `kernels.quadrature` has the idea."""

import functools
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


def _starts_coarse(job: Job, need: Need) -> bool:
    return not need.rows and job.x.itemsize == 4


def _cost(quadrature: Quadrature, dimensions: int) -> int:
    return int((quadrature.window // COARSE.window) ** dimensions)


def series_pays(job: Job, need: Need) -> bool:
    """Whether the sets are large enough, in few enough dimensions."""
    _, count, dimensions = job.x.shape
    if dimensions not in thresholds.SERIES_MIN_PARTNERS:
        return False
    partners = count / 2 if job.y is None else 2 / (1 / count + 1 / job.y.shape[1])
    cost = 1 if _starts_coarse(job, need) else _cost(FINE, dimensions) * 4 / job.x.itemsize
    return bool(partners >= thresholds.SERIES_MIN_PARTNERS[dimensions] * cost)


def series_sums(job: Job, sums: Sums, need: Need) -> Array | float | None:
    """Fill the sums of a single set, and return the least zeroth moment that is right in its
    logarithm. Return None if the points are too scattered for a grid, or not finite."""
    if _starts_coarse(job, need):
        result = _transform(job, sums, COARSE, need.logs)
        if result is None or result.resolved:
            return None if result is None else result.floor
    result = _transform(job, sums, FINE, need.logs)
    return None if result is None else result.floor


class _Result(NamedTuple):
    floor: Array | float
    resolved: bool  # every moment stands clear of the coarse rule's error


def _transform(job: Job, sums: Sums, quadrature: Quadrature, logs: bool) -> _Result | None:
    x, y = job.x[0], job.columns[0]
    weights = None if job.weights is None else job.weights[0]
    count, dimensions = x.shape
    size, spacing = quadrature.window, quadrature.spacing
    widths = job.sigma[0] * (2 * size * spacing)
    cost = _cost(quadrature, dimensions)
    points = count if job.y is None else count + len(y)
    capacity = 16 + int(points / (thresholds.SERIES_MIN_POINTS_PER_CELL[dimensions] * cost))

    table, keys = np.zeros(4 << capacity.bit_length(), np.int32), np.empty((capacity, 2), np.int64)
    x_cells = y_cells = np.empty(count, np.int32)
    used = grid.locate(x, widths, table, keys, 0, x_cells)
    if job.y is not None and used > 0:
        y_cells = np.empty(len(y), np.int32)
        used = grid.locate(y, widths, table, keys, used, y_cells)
    if used < 0:
        return None
    shape = (used, 1 if dimensions == 1 else 2 * size, 2 * size)

    def scratch() -> Array | None:
        return None if dimensions == 1 else np.empty((2, size))

    def spread(part: slice) -> Array:
        nodes, shares = np.zeros(shape), None if weights is None else weights[part]
        grid.spread(y[part], shares, y_cells[part], widths, spacing, scratch(), nodes)
        return nodes

    def gather(part: slice) -> tuple[float, ...]:
        return grid.gather(  # type: ignore[no-any-return]
            x[part], None if own is None else own[part], x_cells[part], widths, spacing, scratch(),
            field, quadrature.normaliser**dimensions,
            sums.zeroth[0, part], sums.first[0, part], sums.second[0, part],
        )  # fmt: skip

    threads = thread_count(points * cost * 5**dimensions)
    field = np.zeros(shape)
    grid.overlap(
        functools.reduce(np.add, thread_map(spread, split(len(y), threads))), table, keys, field
    )
    own = None if not job.leave_one_out else np.ones(count, x.dtype) if weights is None else weights
    shares = thread_map(gather, split(count, threads))
    total, squares, first_squares, second_total = map(sum, zip(*shares, strict=True))

    resolved = (not sums.first.size or first_squares >= COARSE_MIN_FIRST**2 * squares) and (
        not sums.second.size or second_total >= COARSE_MIN_SECOND * total
    )
    if not logs:
        return _Result(0.0, resolved)
    # Columns whose window misses a row's cell leave no trace in it. They add at most error².
    peaks = field.max(axis=(1, 2)) + quadrature.error * job.mass
    floor = (peaks * (quadrature.error / _TOLERANCE[x.itemsize]))[x_cells]
    return _Result(floor, resolved and total >= floor.sum())
