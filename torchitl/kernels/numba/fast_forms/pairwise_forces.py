"""Pairwise forces in one pass over the result, and their gradients in another."""

import math

import numpy as np
import torch
from torch import Tensor

from torchitl._core.jit import jit, jit_helper
from torchitl.kernels.interface import Result, Wanted
from torchitl.kernels.numba.arrays import Array, as_array, as_widths
from torchitl.kernels.numba.direct.strips import LOG2_E
from torchitl.kernels.numba.simd.lane_math import exp2, fma, full_row, row_sum
from torchitl.kernels.numba.simd.lane_memory import add_row, aligned_zeros, load_row, store
from torchitl.kernels.numba.simd.lanes import lane_count, lanes_of
from torchitl.kernels.operations.pairwise_forces import PairwiseForces

_MAX_LOG_NORMALISER = 16
_TINY = {dtype: torch.finfo(dtype).tiny for dtype in (torch.float32, torch.float64)}


def pairwise_forces(arguments: PairwiseForces, wanted: Wanted) -> Result | None:
    """It declines what is not finite, and a normaliser that would lift a kernel from underflow."""
    x, sigma, unit = arguments
    if not x.numel():
        return None
    points = as_array(x, (-1, *x.shape[-2:]), keep=False)
    (sets, count, dimensions), kind = points.shape, points.dtype
    widths, lanes = as_widths(sigma, sets), lane_count(kind)
    columns = np.zeros((sets, dimensions, -(-count // lanes) * lanes), kind)
    scales = np.empty((sets, 2, dimensions), kind)
    if not _prepare(points, widths, as_widths(unit, sets), _TINY[x.dtype], columns, scales):
        return None
    forces = np.empty((sets, count, count, dimensions), kind)
    _fill_forces(columns, scales, forces)
    shapes = {name: getattr(arguments, name).shape for name in wanted}

    def pullback(grad: Tensor) -> dict[str, Tensor]:
        by_columns, sums = np.zeros(columns.shape), np.zeros((sets, 2, dimensions))
        slopes = as_array(grad, (sets, count, count, dimensions), keep=False)
        _fill_gradients(columns, scales, slopes, by_columns, sums)
        found = {"x": by_columns[..., :count].mT.astype(kind, "C")}
        if "sigma" in wanted:
            by_widths = -sums.sum(1) / widths
            found["sigma"] = by_widths if widths.shape[1] > 1 else by_widths.sum(1)
        if "log_normaliser" in wanted:
            found["log_normaliser"] = sums[:, 1].sum(1)
        return {name: torch.from_numpy(found[name].reshape(shapes[name])) for name in wanted}

    return torch.from_numpy(forces.reshape(*x.shape[:-1], count, dimensions)), pullback


@jit
def _prepare(
    points: Array, widths: Array, logs: Array, tiny: float, columns: Array, scales: Array
) -> bool:
    """`scales` are the factors from a difference to t, and from t times its kernel to a force."""
    sets, count, dimensions = points.shape
    for s in range(sets):
        for k in range(dimensions):
            width, zero_if_finite = widths[s, k % widths.shape[1]], 0.0
            scales[s, 0, k], scales[s, 1, k] = 0.5 / width, math.exp(logs[s, 0]) / width
            for i in range(count):
                columns[s, k, i] = points[s, i, k]
                zero_if_finite += 0 * points[s, i, k]
            in_range = tiny < scales[s, 0, k] < math.inf and tiny < scales[s, 1, k] < math.inf
            if not (in_range and zero_if_finite == 0 and logs[s, 0] <= _MAX_LOG_NORMALISER):
                return False
    return True


@jit_helper
def _kernels(columns: Array, scales: Array, s: int, i: int, j: int, t: Array) -> Array:
    """Of sample i with one row of lanes from j on. It fills t with their scaled differences."""
    squares = full_row(t, 0)
    for k in range(len(t)):
        own = (load_row(columns, (s, k, j)) - columns[s, k, i]) * scales[s, 0, k]
        store(t, (k, 0), own)
        squares = fma(own, own, squares)
    return exp2(squares * -LOG2_E)


@jit
def _fill_forces(columns: Array, scales: Array, forces: Array) -> None:
    (sets, count, _, dimensions), lanes = forces.shape, lanes_of(forces)
    t, row = aligned_zeros((dimensions, lanes), forces), aligned_zeros(columns.shape[1:], forces)
    for s in range(sets):
        for i in range(count):
            for j in range(0, count, lanes):
                kernels = _kernels(columns, scales, s, i, j, t)
                for k in range(dimensions):
                    store(row, (k, j), load_row(t, (k, 0)) * kernels * scales[s, 1, k])
            for k in range(dimensions):
                for j in range(count):
                    forces[s, i, j, k] = row[k, j]


@jit
def _fill_gradients(
    columns: Array, scales: Array, slopes: Array, by_columns: Array, sums: Array
) -> None:
    """Each pair is visited once, as F_ji = -F_ij. `sums` are the gradients by log `scales`."""
    (sets, count, _, dimensions), lanes = slopes.shape, lanes_of(slopes)
    t, row = aligned_zeros((dimensions, lanes), slopes), aligned_zeros(columns.shape[1:], slopes)
    totals = aligned_zeros((3, dimensions, lanes), slopes)
    for s in range(sets):
        for i in range(count):
            for k in range(dimensions):
                store(row, (k, i // lanes * lanes), full_row(t, 0))
                for j in range(i):
                    row[k, j] = slopes[s, i, j, k] - slopes[s, j, i, k]
            for j in range(0, i, lanes):
                kernels, along = _kernels(columns, scales, s, i, j, t), full_row(t, 0)
                for k in range(dimensions):
                    by_force = load_row(row, (k, j)) * kernels * scales[s, 1, k]
                    store(row, (k, j), by_force)
                    along = fma(by_force, load_row(t, (k, 0)), along)
                for k in range(dimensions):
                    own, by_force = load_row(t, (k, 0)), load_row(row, (k, j))
                    by_t = fma(along * -2, own, by_force)
                    add_row(by_columns, (s, k, j), by_t * scales[s, 0, k])
                    add_row(totals, (0, k, 0), by_t * own)
                    add_row(totals, (1, k, 0), by_force * own)
                    add_row(totals, (2, k, 0), by_t * scales[s, 0, k])
            for k in range(dimensions):
                by_columns[s, k, i] -= row_sum(load_row(totals, (2, k, 0)))
                store(totals, (2, k, 0), full_row(t, 0))
                for which in range(2):
                    sums[s, which, k] += row_sum(load_row(totals, (which, k, 0)))
                    store(totals, (which, k, 0), full_row(t, 0))
