"""Into and out of the direct path's layout.

A set of points is packed as (block, coordinate, lane), so that one vector load takes one
coordinate of a block of points. The last block is padded.
"""

import math

import numpy as np

from torchitl._core.jit import jit_helper, jit_optional
from torchitl.kernels.numba.arrays import Array
from torchitl.kernels.numba.simd.lane_math import fma, full_row, row_sum
from torchitl.kernels.numba.simd.lane_memory import (
    SQUARE,
    add_transposed_square,
    aligned_zeros,
    load_row,
    store,
)
from torchitl.kernels.numba.simd.lanes import FLOAT64_LANES


@jit_helper
def packed_zeros(count: int, coordinates: int, lanes: int, like: Array) -> Array:
    return aligned_zeros(((count + lanes - 1) // lanes, coordinates, lanes), like)


@jit_helper
def filled_lanes(count: int, block: int, lanes: int) -> int:
    return lanes if (block + 1) * lanes <= count else count - block * lanes


@jit_optional
def pack_values(values: Array, s: int, lanes: int, like: Array) -> Array:
    """Pack set s of one number per point."""
    packed = packed_zeros(values.shape[1], 1, lanes, like)
    for block in range(len(packed)):
        for lane in range(filled_lanes(values.shape[1], block, lanes)):
            packed[block, 0, lane] = values[s, np.uint64(block * lanes + lane)]
    return packed


@jit_helper
def split_scale(sigma: Array, s: int, dimensions: int) -> Array:
    """Write 1/2σ as `scale * sqrt(rate)`, and return the scales and rates as (1, 2, d).

    A scale is a power of two, which brings the points into range and rounds nothing. A rate is
    applied after the subtraction, so points far from the origin lose no precision.
    """
    parts = aligned_zeros((1, 2, dimensions), sigma)
    for k in range(dimensions):
        if k < sigma.shape[1]:
            mantissa, exponent = math.frexp(sigma[s, k])
            scale, rate = math.ldexp(0.5, -exponent) + 0 * mantissa, 1 / (mantissa * mantissa)
        parts[0, 0, k], parts[0, 1, k] = scale, rate
    return parts


@jit_helper
def pack_points(
    points: Array, s: int, parts: Array, lanes: int, like: Array
) -> tuple[Array, float]:
    """Pack and scale set s. Also return NaN if it is not finite, and otherwise 0."""
    _, count, dimensions = points.shape
    packed = packed_zeros(count, dimensions, lanes, like)
    nan_or_zero = full_row(packed, 0)
    for block in range(len(packed)):
        start, filled = block * lanes, filled_lanes(count, block, lanes)
        for first in range(0, filled, SQUARE):
            whole = dimensions // SQUARE * SQUARE if first + SQUARE <= filled else 0
            for k in range(0, whole, SQUARE):
                add_transposed_square(points, (s, start + first, k), packed, (block, k, first))
            for lane in range(first, first + SQUARE if first + SQUARE < filled else filled):
                for k in range(np.uint64(whole), np.uint64(dimensions)):
                    packed[block, k, lane] = points[s, np.uint64(start + lane), k]
        for k in range(dimensions):
            row = load_row(packed, (block, k, 0)) * parts[0, 0, k]
            store(packed, (block, k, 0), row)
            nan_or_zero = fma(row, 0, nan_or_zero)
    return packed, row_sum(nan_or_zero)


@jit_helper
def add_unpacked(
    totals: Array, slot: int, parts: Array, power: int, nan_or_zero: float, s: int, moment: Array
) -> None:
    """Add the totals from that slot on to set s of a moment of that power, in units of t.

    `nan_or_zero` comes from `pack_points`, and spoils the results of a set that is not finite.
    """
    _, count, dimensions = moment.shape
    lanes = totals.shape[2]
    for block in range(len(totals)):
        start, filled = block * lanes, filled_lanes(count, block, lanes)
        squares = dimensions // SQUARE * SQUARE if filled % SQUARE == 0 else 0
        for k in range(dimensions):
            unit = (
                1.0 if power == 0 else math.sqrt(parts[0, 1, k]) if power == 1 else parts[0, 1, k]
            )
            for lane in range(0, lanes, FLOAT64_LANES):
                at = (block, slot + k, lane)
                store(totals, at, load_row(totals, at) * (unit + nan_or_zero))
            for lane in range(filled if k >= squares else 0):
                moment[s, np.uint64(start + lane), k] += totals[block, slot + k, lane]
        for lane in range(0, filled, SQUARE):
            for k in range(0, squares, SQUARE):
                add_transposed_square(totals, (block, slot + k, lane), moment, (s, start + lane, k))
