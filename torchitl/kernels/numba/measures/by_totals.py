"""Measures that are made of totals: mean kernels within a set, and between two."""

import math
from typing import NamedTuple

import numpy as np

from torchitl._core import thresholds
from torchitl._core.jit import jit_reordered, not_unrolled
from torchitl.kernels.numba import schedule
from torchitl.kernels.numba.arrays import Array, Declined, Job, Sums
from torchitl.kernels.numba.direct.sums import add_tiles
from torchitl.kernels.numba.gradients import to_gradient
from torchitl.kernels.numba.measures import by_fields
from torchitl.kernels.numba.measures.space import Space
from torchitl.kernels.numba.moments import array_moments
from torchitl.kernels.numba.series.series import series_pays
from torchitl.kernels.numba.two_pass.log_fields import LEAST_SUM
from torchitl.kernels.numba.two_pass.small_sets import are_small
from torchitl.kernels.pairs import TOTAL_NEED, Need

_EVEN = {size: np.empty((0, 0), f"f{size}") for size in (4, 8)}


class Totals(NamedTuple):
    """`Σ factors_ab V_ab` over the sets a ≤ b, or that of the logarithms."""

    factors: Array
    logarithm: bool
    relative: bool  # a tiny V between two sets must be right relative to its own size


LOG_POTENTIAL = Totals(np.array([[1.0]]), logarithm=True, relative=False)
ENTROPY = Totals(np.array([[-1.0]]), logarithm=True, relative=False)
POTENTIAL = Totals(np.array([[1.0]]), logarithm=False, relative=False)
CROSS_POTENTIAL = Totals(np.array([[0.0, 1], [0, 0]]), logarithm=False, relative=True)
CAUCHY_SCHWARZ = Totals(np.array([[1.0, -2], [0, 1]]), logarithm=True, relative=True)
EUCLIDEAN = Totals(np.array([[1.0, -2], [0, 1]]), logarithm=False, relative=False)
CENTRING = Totals(np.array([[0.0, -1], [0, 0]]), logarithm=False, relative=True)


def totals(space: Space, formula: Totals) -> Array:
    """The values, (B,). The gradients are added to the space."""
    if len(space.points) == 1 and _takes_one_pass(space):
        return _in_one_pass(space, formula)
    if _are_small(space, formula.factors):
        return by_fields.totals(space, *formula)
    (factors, logarithm, relative), values = formula, np.zeros(len(space.sigma))
    if len(factors) > 1:
        _add_between(space, factors[0, 1], logarithm, values, relative)
    for index in range(len(factors)):
        if factors[index, index]:
            _add_within(space, index, factors[index, index], logarithm, values)
    return values


def _takes_one_pass(space: Space) -> bool:
    """The commonest call, of one unweighted batch, for which each further step would count."""
    sets, count, dimensions = space.points[0].shape
    return (
        sets == 1
        and count <= thresholds.ONE_PASS_MAX_POINTS
        and dimensions <= thresholds.ONE_PASS_MAX_DIMENSIONS
        and space.weights[0] is None
        and space.sigma.shape[1] == 1
    )


def _in_one_pass(space: Space, formula: Totals) -> Array:
    job, moves, values = Job(space.points[0], None, space.sigma), space.moves[0], np.empty(1)
    sums = Sums.zeros(job, 2 if space.wants_sigma else moves)
    schedule.sweep(add_tiles, job.extent, job, sums)
    _finish_one_pass(*sums, space.sigma, formula.factors, formula.logarithm, values, space.by_sigma)
    space.by_points[0] = sums.first
    return values


@jit_reordered
@not_unrolled
def _finish_one_pass(
    zeroth: Array, first: Array, second: Array, sigma: Array, factors: Array, logarithm: bool,
    values: Array, by_sigma: Array,
) -> None:  # fmt: skip
    """Add the diagonal, fill the results, and turn the first moments into the gradient."""
    count, factor, total, spread = zeroth.shape[1], factors[0, 0], 0.0, 0.0
    for i in range(count):
        total += zeroth[0, i]
    for i in range(count if second.shape[2] else 0):
        spread += second[0, i, 0]
    mean = (total + count) / (count * count)
    values[0] = factor * (math.log(mean) if logarithm else mean)
    scale = 2 * factor / (sigma[0, 0] * count * count * (mean if logarithm else 1.0))
    by_sigma[0, 0], flat = spread * scale, first.reshape(first.size)
    for place in range(len(flat)):
        flat[place] *= -scale


def _are_small(space: Space, factors: Array) -> bool:
    (sets, count, dimensions), others = space.points[0].shape, space.points[-1].shape[1]
    if len(factors) == 1:
        return are_small(sets, count, count, dimensions)
    if factors[0, 0]:
        return are_small(sets, count + others, count + others, dimensions, saving=1.7)
    return are_small(sets, count, others, dimensions)


def _add_within(space: Space, index: int, factor: float, logarithm: bool, values: Array) -> None:
    """Add `factor` times V of one set with itself, or times its logarithm, and the gradients."""
    moves, weights = space.moves[index], space.weights[index]
    job = Job(space.points[index], None, space.sigma, weights)
    if space.sigma_from_points and series_pays(job.extent, float32_rows=False):
        raise Declined  # its first moments are not exact enough to stand in for the second
    sums, _ = array_moments(job, TOTAL_NEED[2 if space.wants_sigma else moves])
    by_total = _add_total(space, sums, weights, job.mass, factor, logarithm, 0.0, values)
    if moves:
        space.add(index, to_gradient(sums.first, space.sigma, weights, 2 * by_total))


def _add_between(
    space: Space, factor: float, logarithm: bool, values: Array, relative: bool
) -> None:
    """Likewise for two sets."""
    (x, y), (weights_x, weights_y), (moves_x, moves_y) = space.points, space.weights, space.moves
    job, order = Job(x, y, space.sigma, weights_y), 2 if space.wants_sigma else moves_x
    extent = job.extent
    has_series = series_pays(extent, float32_rows=False)
    if space.sigma_from_points and has_series:
        raise Declined
    is_large = has_series or extent.rows * extent.columns >= thresholds.SKIP_TILES_MIN_PAIRS
    for size in by_fields.precisions(space, relative, is_large):
        least = LEAST_SUM[size] * relative
        if size != x.itemsize:
            job = _in_float64(job)
        rows = None if weights_x is None else weights_x.astype(job.x.dtype, copy=False)
        sums, pull_on_y = (_by_any_path if is_large else _directly)(job, rows, order, moves_y)
        by_total = _add_total(space, sums, rows, job.mass, factor, logarithm, least, values)
        if by_total is not None:
            break
    else:
        raise Declined
    if moves_x:
        space.add(0, to_gradient(sums.first, space.sigma, rows, by_total))
    if moves_y:
        space.add(1, to_gradient(pull_on_y, space.sigma, job.weights, by_total))


def _in_float64(job: Job) -> Job:
    weights = None if job.weights is None else job.weights.astype(np.float64)
    return Job(job.x.astype(np.float64), job.columns.astype(np.float64), job.sigma, weights)


def _directly(job: Job, rows: Array | None, order: int, moves_y: bool) -> tuple[Sums, Array]:
    """The moments of x, and the first ones of y. Without weights, one pass gives both."""
    sums, y = Sums.zeros(job, order), job.columns
    at_once = moves_y and rows is None and job.weights is None
    if at_once and not order:
        sums = Sums.zeros(job, 1)
    pull_on_y = np.zeros(y.shape if at_once else (len(y), 0, 0), y.dtype)
    schedule.sweep(add_tiles, job.extent, job, (*sums, pull_on_y))
    if moves_y and not at_once:
        pull_on_y = _directly(Job(y, job.x, job.sigma, rows), None, 1, False)[0].first
    return sums, pull_on_y


def _by_any_path(job: Job, rows: Array | None, order: int, moves_y: bool) -> tuple[Sums, Array]:
    """As `_directly`. It declines sums that need the log domain."""
    sums, shifts = array_moments(job, Need(order, rows=rows is not None, logs=True))
    if shifts is not None:
        raise Declined
    transposed = Job(job.columns, job.x, job.sigma, rows)
    return sums, (_by_any_path(transposed, job.weights, 1, False)[0] if moves_y else sums).first


def _add_total(
    space: Space, sums: Sums, weights: Array | None, mass: int,
    factor: float, logarithm: bool, least: float, values: Array,
) -> Array:  # fmt: skip
    """Return each set's gradient by a weighted row sum, or None if a total is below `least`."""
    zeroth, _, second = sums
    if weights is None:
        weights, mass = _EVEN[zeroth.itemsize], mass * zeroth.shape[1]
    by_total = np.empty(len(values))
    enough = _add_totals(
        zeroth, second, weights, mass, space.sigma, factor, logarithm, least,
        values, space.by_sigma, by_total,
    )  # fmt: skip
    return by_total if enough else None  # type: ignore[return-value]


@jit_reordered
@not_unrolled
def _add_totals(
    zeroth: Array, second: Array, weights: Array, mass: int, sigma: Array,
    factor: float, logarithm: bool, least: float, values: Array, by_sigma: Array, by_total: Array,
) -> bool:  # fmt: skip
    sets, count = zeroth.shape
    for s in range(sets):
        total = 0.0
        for i in range(count):
            total += np.float64(zeroth[s, i]) * (weights[s, i] if len(weights) else 1)
        if total < least * mass:
            return False
        by_total[s] = total
    for s in range(sets):
        total, spread = by_total[s], 0.0
        values[s] += factor * (math.log(total / mass) if logarithm else total / mass)
        by_total[s] = factor / (total if logarithm else mass)
        for i in range(count if second.shape[2] else 0):
            spread += np.float64(second[s, i, 0]) * (weights[s, i] if len(weights) else 1)
        by_sigma[s, 0] += 2 * spread * by_total[s] / sigma[s, 0]
    return True


def add_paired(space: Space, values: Array) -> None:
    """Add the mean kernel between each sample and its partner in the other set."""
    (x, y), weights = space.points, space.weights[0]
    zeroth, first = np.empty(x.shape[:2]), np.empty(x.shape)
    second = np.empty((*x.shape[:2], 1))
    _fill_paired(x, y, space.sigma, zeroth, first, second)
    weights = None if weights is None else weights.astype(np.float64)
    by_total = _add_total(space, Sums(zeroth, first, second), weights, 1, 1.0, False, 0.0, values)
    by_x = to_gradient(first, space.sigma, weights, by_total)
    if space.moves[1]:
        space.add(1, -by_x)
    if space.moves[0]:
        space.add(0, by_x)


@jit_reordered
def _fill_paired(
    x: Array, y: Array, sigma: Array, zeroth: Array, first: Array, second: Array
) -> None:
    for s in range(len(x)):
        for i in range(x.shape[1]):
            squared = 0.0
            for k in range(x.shape[2]):
                width = sigma[s, k if sigma.shape[1] > 1 else 0]
                first[s, i, k] = t = (np.float64(x[s, i, k]) - y[s, i, k]) / (2 * width)
                squared += t * t
            # An infinite difference gives NaN, not merely a kernel of 0.
            zeroth[s, i] = kernel = math.exp(-squared) + 0 * squared
            second[s, i, 0] = kernel * squared
            for k in range(x.shape[2]):
                first[s, i, k] *= kernel
