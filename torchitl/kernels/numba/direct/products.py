"""Wide points by matrix products, from `|t|² = |x|² + |y|² - 2xy` on centred, scaled points z.

Differences take five operations per pair and coordinate, and with 16 registers they also wait for
memory. Products take three, on operands that stay in the L1 cache. They lose digits far from the
centre, and where a first moment nearly cancels; differences then serve, as in `torch.products`.

Every operand has one layout, (run, k, lane): k is summed over, and the other axis is cut into runs
of one row of lanes.
"""

from typing import NamedTuple

import numpy as np

from torchitl._core import thresholds
from torchitl._core.jit import jit, jit_helper, jit_reordered
from torchitl.kernels.numba import schedule
from torchitl.kernels.numba.arrays import Array, Extent, Job, Sums, of_sets
from torchitl.kernels.numba.direct.strips import LOG2_E
from torchitl.kernels.numba.simd.lane_math import exp2, fma, full_block, full_row, row_sum
from torchitl.kernels.numba.simd.lane_memory import (
    SQUARE,
    add_row,
    add_transposed_square,
    aligned_zeros,
    load_block,
    load_column,
    load_row,
    store,
)
from torchitl.kernels.numba.simd.lanes import REGISTER_BYTES, ROWS, lanes_of

# By bytes per number: the largest |z|² at which exponents are exact,
_MAX_NORM = {4: 8.0, 8: 1e4}
# and the least part of its terms that a first moment must keep.
_MIN_KEPT = {4: 0.05, 8: 1e-4}
_TERMS_PER_SUM = 128  # a longer float32 sum rounds too much, and leaves the L1 cache
_NOWHERE = 1e30  # the |z|² of padding


class _Points(NamedTuple):
    """One set, padded to whole runs."""

    by_coordinate: Array  # (run of points, coordinate, lane)
    by_point: Array  # (run of coordinates, point, lane)
    norms: Array  # (points,)
    weights: Array


class _Both(NamedTuple):
    rows: _Points
    columns: _Points
    symmetric: bool


def products_pay(extent: Extent) -> bool:
    least = thresholds.PRODUCTS_MIN_DIMENSIONS.get(REGISTER_BYTES, np.inf)
    return extent.dimensions >= least and min(extent[1:3]) >= thresholds.PRODUCTS_MIN_POINTS


def sum_by_products(job: Job, sums: Sums) -> bool:
    """Fill a single set's sums, without the diagonal. Return False if they would be inexact."""
    x, y, kind = job.x[0], job.columns[0], job.x.dtype
    with np.errstate(all="ignore"):
        centre = y[:: 1 + len(y) // 32].mean(0)
        scale = np.broadcast_to(0.5 / job.sigma[0], centre.shape).astype(kind)
    weights = np.ones(len(y), kind) if job.weights is None else job.weights[0]
    columns = _Points(*_prepare(y, centre, scale, weights))
    rows = columns if job.y is None else _Points(*_prepare(x, centre, scale, weights[:0]))
    norms = rows.norms[: len(x)], columns.norms[: len(y)]
    if sums.second.shape[2] > 1 or not all(
        each.max() <= _MAX_NORM[kind.itemsize] for each in norms
    ):
        return False
    runs, *shape = rows.by_point.shape
    totals, pulls = (
        np.zeros((1, 2, shape[0])),
        np.zeros((1, runs * bool(sums.first.size), *shape), kind),
    )
    schedule.sweep(_visit, job.extent, _Both(rows, columns, job.y is None), (totals, pulls))
    kept = _finish(rows.by_point, rows.norms, totals[0], pulls[0], *of_sets(sums, 0))
    if kept < _MIN_KEPT[kind.itemsize] ** 2:
        for moment in sums:
            moment.fill(0)
        return False
    return True


def _visit(both: _Both, size: int, listed: Array, totals: Array, pulls: Array) -> None:
    _add_tiles(
        tuple(both.rows), tuple(both.columns), both.symmetric, size, listed, totals[0], pulls[0]
    )


@jit
def _prepare(points: Array, centre: Array, scale: Array, weights: Array) -> tuple[Array, ...]:
    """The fields of `_Points`."""
    (count, dimensions), lanes = points.shape, lanes_of(points)
    blocks, runs = -(-count // lanes), -(-dimensions // lanes)
    by_point = aligned_zeros((runs, blocks * lanes, lanes), points)
    by_coordinate = aligned_zeros((blocks, runs * lanes, lanes), points)
    norms, padded = (
        aligned_zeros((blocks * lanes,), points),
        aligned_zeros((blocks * lanes,), points),
    )
    for i in range(count):
        squares = full_row(points, 0)
        for run in range(runs):
            k = run * lanes
            if k + lanes <= dimensions:
                z = (load_row(points, (i, k)) - load_row(centre, (k,))) * load_row(scale, (k,))
                store(by_point, (run, i, 0), z)
            else:
                for lane in range(dimensions - k):
                    by_point[run, i, lane] = (points[i, k + lane] - centre[k + lane]) * scale[
                        k + lane
                    ]
                z = load_row(by_point, (run, i, 0))
            squares = fma(z, z, squares)
        norms[i], padded[i] = row_sum(squares), weights[i] if len(weights) else 0
    for i in range(count, len(norms)):
        norms[i] = _NOWHERE
    _add_transpose(by_point, runs, blocks, by_coordinate)
    return by_coordinate, by_point, norms, padded


@jit_helper
def _add_transpose(source: Array, source_runs: int, target_runs: int, target: Array) -> None:
    lanes = lanes_of(source)
    for k in range(0, target_runs * lanes, SQUARE):
        for other in range(0, source_runs * lanes, SQUARE):
            start, place = (other // lanes, k, other % lanes), (k // lanes, other, k % lanes)
            add_transposed_square(source, start, target, place)


@jit_helper
def _add_product(left: Array, right: Array, target: Array) -> None:
    """Add `leftᵀ right`, of two (k, lane) operands, to a square of lanes."""
    for start in range(0, len(left), _TERMS_PER_SUM):
        for lane in range(0, lanes_of(left), ROWS):
            total = full_block(left, 0)
            for k in range(start, min(start + _TERMS_PER_SUM, len(left))):
                total = fma(load_column(left, (k, lane)), load_row(right, (k, 0)), total)
            store(target, (lane, 0), load_block(target, (lane, 0)) + total)


@jit
def _add_tiles(
    x: _Points, y: _Points, symmetric: bool, size: int, tiles: Array, totals: Array, pulls: Array
) -> None:
    """Add each row's `Σ c` and `Σ c |z_j|²` to `totals`, and its `Σ c z_j` to `pulls`."""
    lanes = lanes_of(pulls)
    for tile in range(len(tiles)):
        top, left = tiles[tile, 0] * size, tiles[tile, 1] * size
        rows, columns = min(size, len(x[2]) - top), min(size, len(y[2]) - left)
        on_diagonal = symmetric and top == left
        terms = aligned_zeros((rows // lanes, columns, lanes), pulls)
        for run in range(len(terms)):
            i = top + run * lanes
            for j in range(run * lanes if on_diagonal else 0, columns, lanes):
                _add_product(y[0][(left + j) // lanes], x[0][i // lanes], terms[run, j:])
                for k in range(j, j + lanes):
                    norms = load_row(x[2], (i,)) + y[2][left + k]
                    exponents = fma(load_row(terms, (run, k, 0)), 2, norms * -1)
                    store(terms, (run, k, 0), exp2(exponents * LOG2_E))
            for lane in range(lanes if on_diagonal else 0):
                for k in range(lane + 1):
                    terms[run, run * lanes + k, lane] = 0
        if symmetric:
            mirrored = aligned_zeros((columns // lanes, rows, lanes), pulls)
            _add_transpose(terms, len(terms), len(mirrored), mirrored)
            for run in range(len(terms) if on_diagonal else 0):
                for k in range(columns):
                    add_row(terms, (run, k, 0), load_row(mirrored, (run, k, 0)))
        for side in range(1 + (symmetric and not on_diagonal)):
            own, start, other = (mirrored, left, top) if side else (terms, top, left)
            _add_moments(own, start, other, y, totals, pulls)


@jit_helper
def _add_moments(
    terms: Array, top: int, left: int, y: _Points, totals: Array, pulls: Array
) -> None:
    """From the kernel values of a tile, (run of rows, column, lane)."""
    _, by_point, norms, weights = y
    runs, columns, lanes = terms.shape
    for run in range(runs):
        total = radial = full_row(terms, 0)
        for j in range(columns):
            weighted = load_row(terms, (run, j, 0)) * weights[left + j]
            store(terms, (run, j, 0), weighted)
            total, radial = total + weighted, fma(weighted, norms[left + j], radial)
        add_row(totals, (0, top + run * lanes), total)
        add_row(totals, (1, top + run * lanes), radial)
    for k in range(len(pulls)):
        for run in range(runs):
            _add_product(terms[run], by_point[k, left:], pulls[k, top + run * lanes :])


@jit_reordered
def _finish(
    by_point: Array, norms: Array, totals: Array, pulls: Array,
    zeroth: Array, first: Array, second: Array,
) -> float:  # fmt: skip
    """Fill the moments. Return the first's squared norm over that of its terms."""
    lanes, kept, whole = lanes_of(pulls), 1e-300, 1e-300
    for i in range(len(zeroth)):
        zeroth[i] = totals[0, i]
        squares = along = full_row(pulls, 0)
        for run in range(len(pulls)):
            z, pull = load_row(by_point, (run, i, 0)), load_row(pulls, (run, i, 0))
            moment = fma(z, zeroth[i], pull * -1)
            if (run + 1) * lanes <= first.shape[1]:
                store(first, (i, run * lanes), moment)
            else:
                store(pulls, (run, i, 0), moment)
                for k in range(run * lanes, first.shape[1]):
                    first[i, k] = pulls[run, i, k % lanes]
            moment = moment * (1 / zeroth[i] if abs(zeroth[i]) > 1e-30 else 0.0)
            squares, along = fma(moment, moment, squares), fma(z, pull, along)
        if len(pulls):
            kept += row_sum(squares) * totals[0, i] ** 2
            whole += norms[i] * totals[0, i] ** 2
        if second.size:
            second[i, 0] = norms[i] * totals[0, i] + totals[1, i] - 2 * row_sum(along)
    return kept / whole
