"""Second derivatives of kernel sums, as the gradients of their slopes along a direction.

Along the direction, t changes by `w - τt`, with `w_ij = (along_x_i - along_y_j) / 2σ` and τ the
relative change of σ. So a pair's exponent changes by `s = 2τ|t|² - 2t·w`, and a row's slope is
the mean of s under its terms. With g the gradient by the slopes, and Z the rows' sums:

    Q_ij = g_i b_j K_ij / Z_i,    R_ij = Q_ij (s_ij - slope_i)
    by x_i: -Σ_j (Q w + (R - 2τQ) t) / σ,    by σ: 2 Σ_ij ((R - τQ) |t|² - Q s) / σ
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from torchitl._core.jit import jit, jit_helper, not_unrolled
from torchitl.kernels.numba import schedule
from torchitl.kernels.numba.arrays import Array, Extent, Job, as_widths
from torchitl.kernels.numba.direct import strips
from torchitl.kernels.numba.direct.strips import LOG2_E, Place, columns_of, place_of, rows_of
from torchitl.kernels.numba.packing import add_unpacked, packed_zeros
from torchitl.kernels.numba.simd.lane_math import exp2, fma, full_block, row_sum, sum_of_rows
from torchitl.kernels.numba.simd.lane_memory import (
    aligned_zeros,
    load_block,
    load_column,
    load_row,
    store,
)
from torchitl.kernels.numba.simd.lanes import ROWS, lane_count, lanes_of
from torchitl.kernels.numba.two_pass import field_sweeps
from torchitl.kernels.numba.two_pass.field_sweeps import Both

_KINDS = {4: np.float32, 8: np.float64}


class Slopes(NamedTuple):
    """The pairs of a sum with one width per set, and a direction."""

    x: Array  # (B, N, d)
    y: Array  # the columns if `cross`, and otherwise x again
    along_x: Array
    along_y: Array
    sigma: Array  # (B, 1)
    tau: Array  # (B, 1)
    weights: Array  # (B, M), or (B, 1) if they are equal. float64, as σ and τ are
    cross: bool
    factors: Any = None  # these three belong to one pass: see `gradients`
    slopes: Any = None
    scale: Any = None

    @classmethod
    def of(cls, job: Job, along: Mapping[str, Array], itemsize: int) -> Self:
        """The direction is by the names "x", "y" and "sigma", each with the sets first."""
        kind, sides = _KINDS[itemsize], []
        for name, points in ("x", job.x), ("y", job.y):
            if points is not None:
                own = along[name].reshape(points.shape) if name in along else np.zeros(points.shape)
                sides.append((points.astype(kind, copy=False), own.astype(kind, copy=False)))
        (x, along_x), (y, along_y) = sides[0], sides[-1]
        sets, count, _ = y.shape
        tau = along["sigma"] / job.sigma if "sigma" in along else np.zeros((sets, 1))
        weights = _per_set(1 / count if job.weights is None else job.weights, sets)
        return cls(x, y, along_x, along_y, job.sigma, tau, weights, len(sides) > 1)

    def sums(self) -> Array:
        """The first pass: each row's `Σ b K` and `Σ b K s` without the diagonal, (B, 2, N)."""
        (sets, count, _), kind = self.x.shape, self.x.dtype
        sums = np.zeros((sets, 2, count + -count % lane_count(kind)))
        none, no_points = np.empty((sets, 0)), np.empty((sets, 0, 0), kind)
        self._sweep((none, none, self.sigma), sums, no_points, no_points, np.zeros((sets, 1)))
        return sums[:, :, :count]

    def gradients(self, factors: Any, slopes: Any, scale: Any) -> dict[str, Array]:
        """The second pass. The factors times the (B, 1) scale are g / Z. They and the slopes are
        numbers, (B, 1) or (B, N). The gradient by σ lacks its term in `Σ Q s`."""
        x, sets = self.x, len(self.x)
        found = {
            "x": np.zeros(x.shape, x.dtype),
            "y": np.zeros(self.y.shape if self.cross else (sets, 0, 0), x.dtype),
            "sigma": np.zeros((sets, 1)),
        }
        by_rows = _per_set(factors, sets), _per_set(slopes, sets), _per_set(scale, sets)
        self._sweep(by_rows, np.empty((sets, 0, 0)), *found.values())
        return found

    def _sweep(self, by_rows: tuple[Array, ...], *results: Array) -> None:
        sets, count, dimensions = self.x.shape
        extent = Extent(sets, count, self.y.shape[1], 2 * dimensions, not self.cross)
        schedule.sweep(_visit, extent, Slopes(*self[:-3], *by_rows), results)


def _per_set(values: Array | float, sets: int) -> Array:
    return as_widths(values, sets) if type(values) is float else np.ascontiguousarray(values, float)


def _visit(job: Slopes, size: int, listed: Array, *results: Array) -> None:
    _add_pass(*job, size, listed, *results)


@jit
@not_unrolled
def _add_pass(
    x: Array, y: Array, along_x: Array, along_y: Array, sigma: Array, tau: Array, weights: Array,
    cross: bool, factors: Array, slopes: Array, scale: Array, size: int, tiles: Array,
    sums: Array, first_x: Array, first_y: Array, radial: Array,
) -> None:  # fmt: skip
    """The first pass has no factors, and adds to `sums`. The second adds to the rest."""
    lanes, slots = lanes_of(x), 1 + first_x.shape[2]
    strip = aligned_zeros((2, size // lanes, ROWS, lanes), x)
    mirror = packed_zeros(size, slots, lanes, x)
    shares = aligned_zeros((y.shape[1] + lanes,), x)
    by_rows = aligned_zeros((2 if factors.size else 0, x.shape[1] + lanes), x)
    for s in range(len(x)):
        for j in range(y.shape[1]):
            shares[j] = _entry(weights, s, j)
        for i in range(x.shape[1] if factors.size else 0):
            by_rows[0, i] = factor = _entry(factors, s, i)
            by_rows[1, i] = -factor * _entry(slopes, s, i)
        points, parts, spoilt = field_sweeps.pack_both(x, y, sigma, sigma, s, cross)
        directions = field_sweeps.pack_both(along_x, along_y, sigma, sigma, s, cross)[0]
        unit = scale[s, 0] / sigma[s, 0]
        totals = packed_zeros(x.shape[1], slots, lanes, sigma)
        column_totals = packed_zeros(y.shape[1], slots, lanes, sigma) if cross else totals
        for tile in range(len(tiles)):
            start, end = columns_of(tiles, tile, size // lanes, points[1])
            for i in rows_of(tiles, tile, size, x.shape[1]):
                at = place_of(i, lanes, start, end, not cross)
                field_sweeps.measure_distances(
                    points, 0, cross, parts[0], False, y.shape[1], at, strip[0]
                )
                radial[s, 0] += 2 * unit * _weigh(
                    points, directions, parts[0][0, 1, 0], tau[s, 0], shares, by_rows,
                    cross, at, strip,
                )  # fmt: skip
                for k in range(2):
                    if by_rows.size:
                        rows, columns = (directions, points)[k]
                        strips.add_moment(
                            rows, columns, None, None, at, strip[k], totals, mirror, start
                        )
                    else:
                        field_sweeps.add_to_rows(strip[k], shares, at, sums[s, k])
                        if not cross:
                            field_sweeps.add_to_columns(strip[k], shares, at, sums[s, k])
            strips.flush(mirror, start, end, x.shape[2], column_totals)
        for k in range(x.shape[2]):  # the factor that `add_unpacked` takes for a power of 2
            parts[0][0, 1, k] = -unit * math.sqrt(parts[0][0, 1, k])
        for side in range(2):
            packed, first = (column_totals, first_y) if side else (totals, first_x)
            add_unpacked(packed, 1, parts[0], 2, spoilt, s, first)
        if sums.size:
            sums[s, 0, 0] += spoilt


@jit_helper
def _entry(values: Array, s: int, i: int) -> float:
    return values[s, i if values.shape[1] > 1 else 0]


@jit_helper
def _weigh(
    points: Both, directions: Both, rate: float, tau: float, weights: Array, by_rows: Array,
    cross: bool, at: Place, strip: Array,
) -> float:  # fmt: skip
    """From squared distances to K and `K s`; or to Q and `R - 2τQ`, returning `Σ (R - τQ) |t|²`."""
    block, lane, first, end = at
    lanes, radial = lanes_of(strip), full_block(strip, 0)
    i = block * lanes + lane
    for j in range(first, end):
        dot = full_block(strip, 0)
        for k in range(points[0].shape[1]):
            row, column = (block, k, lane), (j, k, 0)
            apart = load_column(points[0], row) - load_row(points[1], column)
            dot = fma(apart, load_column(directions[0], row) - load_row(directions[1], column), dot)
        squared = load_block(strip, (0, j - first, 0, 0))
        kernel, squared = exp2(squared * (-rate * LOG2_E)), strips.finite(squared)
        sloped = (kernel * squared * tau - kernel * dot) * (2 * rate)
        if by_rows.size:
            weight = load_row(weights, (j * lanes,))
            q, r = load_column(by_rows, (0, i)) * weight, load_column(by_rows, (1, i)) * weight
            if not cross:
                own = load_column(weights, (i,))
                q = fma(own, load_row(by_rows, (0, j * lanes)), q)
                r = fma(own, load_row(by_rows, (1, j * lanes)), r)
            sloped, kernel = fma(q, sloped, r * kernel), q * kernel
            radial = fma(fma(kernel, -tau, sloped), squared, radial)
            sloped = fma(kernel, -2 * tau, sloped)
        store(strip, (0, j - first, 0, 0), kernel)
        store(strip, (1, j - first, 0, 0), sloped)
    return row_sum(sum_of_rows(radial)) * rate
