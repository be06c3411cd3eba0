"""A fast form of `FieldSlope`, and so of second derivatives: two more sums over the pairs.

Along the direction, t changes by `w - τt`, with `w_ij = (along_x_i - along_y_j) / 2σ` and τ the
relative change of σ. So a pair's exponent changes by `s = 2τ|t|² - 2t·w`, and a row's slope is
the mean of s under its terms. With g the gradient by the slopes, and Z the rows' sums:

    Q_ij = g_i b_j K_ij / Z_i,    R_ij = Q_ij (s_ij - slope_i)
    by x_i: -Σ_j (Q w + (R - 2τQ) t) / σ,    by σ: 2 Σ_ij ((R - τQ) |t|² - Q s) / σ
"""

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
from torchitl.kernels.numba.two_pass.log_fields import LEAST_SUM
from torchitl.kernels.operations.log_sum import FieldSlope


class _Job(NamedTuple):
    x: Array  # (B, N, d)
    y: Array  # the columns if `cross`, and otherwise x again
    along_x: Array
    along_y: Array
    sigma: Array  # (B, 1)
    tau: Array  # (B, 1)
    weights: Array  # (B, M), padded to whole blocks
    cross: bool
    by_rows: Array  # (B, 2, N), padded: g / Z, and that times -slope. Empty in the first pass.


def field_slope(arguments: FieldSlope, wanted: Wanted) -> Result | None:
    """It declines a width per coordinate, anything by weights, and sums below `LEAST_SUM`."""
    (x, _, sigma, *_), along = arguments
    is_stretched = not isinstance(sigma, float) and sigma.shape[-1] > 1
    if is_stretched or "column_weights" in {*along, *wanted} or not x.numel():
        return None
    found = _in_precision(arguments, wanted, x.dtype)
    return found or (_in_precision(arguments, wanted, torch.float64) if x.itemsize == 4 else None)


def _in_precision(arguments: FieldSlope, wanted: Wanted, dtype: torch.dtype) -> Result | None:
    (x, y, sigma, _, weights, _, leave_one_out), along = arguments
    batch, (count, dimensions) = x.shape[:-2], x.shape[-2:]
    sets, cross = math.prod(batch), y is not None
    sides = {"x": x, "y": y} if cross else {"x": x}
    points, directions = (
        [as_array(each.to(dtype), (sets, -1, dimensions)) for each in tensors]
        for tensors in (
            sides.values(),
            [along.get(name, torch.zeros_like(own)) for name, own in sides.items()],
        )
    )
    widths, others, kind = as_widths(sigma, sets), points[-1].shape[1], points[0].dtype
    lanes = lane_count(kind)
    padded = np.zeros((sets, others + -others % lanes), kind)
    padded[:, :others] = 1 / others if weights is None else as_array(weights, (sets, -1))
    tau, none = as_widths(along.get("sigma", 0.0), sets) / widths, np.empty((sets, 0, 0), kind)
    job = _Job(
        points[0], points[-1], directions[0], directions[-1], widths, tau, padded, cross, none
    )
    extent = Extent(sets, count, others, 2 * dimensions, not cross)
    sums = np.zeros((sets, 2, count + -count % lanes))
    schedule.sweep(_visit, extent, job, (sums, none, none, np.zeros((sets, 1))))
    totals = sums[:, 0, :count] + (0 if cross or leave_one_out else padded[:, :count])
    if not (totals >= LEAST_SUM[kind.itemsize]).all():
        return None
    slopes = sums[:, 1, :count] / totals

    def pullback(grad: Tensor) -> dict[str, Tensor]:
        g, by_rows = as_array(grad, (sets, count)), np.zeros(sums.shape, kind)
        by_rows[:, 0, :count], by_rows[:, 1, :count] = g / totals, -g / totals * slopes
        first_x, first_y = np.zeros_like(job.x), np.zeros_like(job.y) if cross else none
        radial = np.zeros((sets, 1))
        results = np.empty((sets, 0, 0)), first_x, first_y, radial
        schedule.sweep(_visit, extent, job._replace(by_rows=by_rows), results)
        by_sigma = 2 * (radial - (g * slopes).sum(1, keepdims=True))
        found = {"x": -first_x, "y": -first_y, "sigma": by_sigma[:, None]}
        return {
            name: torch.from_numpy(found[name] / widths[:, None]).unflatten(0, (1, *batch))[0]
            for name in wanted
        }

    return torch.from_numpy(slopes.reshape(*batch, count)), pullback


def _visit(job: _Job, size: int, listed: Array, *results: Array) -> None:
    _add_pass(*job, size, listed, *results)


@jit
def _add_pass(
    x: Array, y: Array, along_x: Array, along_y: Array, sigma: Array, tau: Array, weights: Array,
    cross: bool, by_rows: Array, size: int, tiles: Array,
    sums: Array, first_x: Array, first_y: Array, radial: Array,
) -> None:  # fmt: skip
    """The first pass adds `Σ b K` and `Σ b K s` to `sums`, and the second adds to the rest."""
    lanes, slots = lanes_of(x), 1 + first_x.shape[2]
    strip = aligned_zeros((2, size // lanes, ROWS, lanes), x)
    mirror = packed_zeros(size, slots, lanes, x)
    for s in range(len(x)):
        points, parts, spoilt = field_sweeps.pack_both(x, y, sigma, sigma, s, cross)
        directions = field_sweeps.pack_both(along_x, along_y, sigma, sigma, s, cross)[0]
        totals = packed_zeros(x.shape[1], slots, lanes, sigma)
        column_totals = packed_zeros(y.shape[1], slots, lanes, sigma) if cross else totals
        for tile in range(len(tiles)):
            start, end = columns_of(tiles, tile, size // lanes, points[1])
            for i in rows_of(tiles, tile, size, x.shape[1]):
                at = place_of(i, lanes, start, end, not cross)
                field_sweeps.measure_distances(
                    points, 0, cross, parts[0], False, y.shape[1], at, strip[0]
                )
                radial[s, 0] += _weigh(
                    points, directions, parts[0][0, 1, 0], tau[s, 0], weights[s], by_rows[s],
                    cross, at, strip,
                )  # fmt: skip
                for k in range(2):
                    if by_rows.size:
                        rows, columns = (directions, points)[k]
                        strips.add_moment(
                            rows, columns, None, None, at, strip[k], totals, mirror, start
                        )
                    else:
                        field_sweeps.add_to_rows(strip[k], weights[s], at, sums[s, k])
                        if not cross:
                            field_sweeps.add_to_columns(strip[k], weights[s], at, sums[s, k])
            strips.flush(mirror, start, end, x.shape[2], column_totals)
        add_unpacked(totals, 1, parts[0], 1, spoilt, s, first_x)
        add_unpacked(column_totals, 1, parts[0], 1, spoilt, s, first_y)
        if sums.size:
            sums[s, 0, 0] += spoilt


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
