"""Into and out of the fused path's layout, (set, block, coordinate, lane)."""

import ctypes
import math

import numpy as np

from torchitl._jit import jit
from torchitl.kernels.cpu.arrays import Array
from torchitl.kernels.cpu.lanes import lane_count

_CACHE_LINE = 64


def aligned_zeros(shape: tuple[int, ...], dtype: np.dtype) -> Array:
    """Zeros that start on a cache line, as a vector that straddles two costs two loads."""
    memory = np.zeros(math.prod(shape) * dtype.itemsize + _CACHE_LINE, np.uint8)
    start = -ctypes.addressof(ctypes.c_char.from_buffer(memory)) % _CACHE_LINE
    return np.ndarray(shape, dtype, memory, start)


def pack_values(values: Array, dtype: np.dtype) -> Array:
    """Pack one number per point, (B, N), padded with zeros."""
    sets, count = values.shape
    lanes = lane_count(dtype)
    packed = aligned_zeros((sets, -(-count // lanes), 1, lanes), dtype)
    packed.reshape(sets, -1)[:, :count] = values
    return packed


def pack_points(points: Array, scales: Array, rates: Array, dtype: np.dtype) -> Array:
    """Pack (B, N, d) points times `scales`. A set that is not finite gets the rate NaN."""
    sets, count, dimensions = points.shape
    lanes = lane_count(dtype)
    packed = aligned_zeros((sets, -(-count // lanes), dimensions, lanes), dtype)
    _transpose(points, scales, rates, packed)
    return packed


@jit
def _transpose(points: Array, scales: Array, rates: Array, packed: Array) -> None:
    sets, count, dimensions = points.shape
    lanes = packed.shape[3]
    for s in range(sets):
        broken = False
        for block in range(packed.shape[1]):
            start = np.uint64(block * lanes)
            filled = np.uint64(lanes if (block + 1) * lanes < count else count - block * lanes)
            for k in range(dimensions):
                scale = scales[s, k if scales.shape[1] > 1 else 0]
                for lane in range(filled):
                    packed[s, block, k, lane] = points[s, start + lane, k] * scale
                    broken |= not abs(packed[s, block, k, lane]) < np.inf
        if broken:
            rates[s, 0] = np.nan


@jit
def split_scale(sigma: Array, scales: Array, rates: Array) -> None:
    """Write 1/2σ as `scales * sqrt(rates)`.

    The scales are powers of two, which bring the points into range and round nothing. The rates
    are applied after the subtraction, so points far from the origin lose no precision.
    """
    for s in range(sigma.shape[0]):
        for k in range(sigma.shape[1]):
            mantissa, exponent = math.frexp(sigma[s, k])
            scales[s, k] = math.ldexp(0.5, -exponent) + 0 * mantissa  # keeps a NaN
            rates[s, k] = 1 / (mantissa * mantissa)


@jit
def unpack(sums: Array, rates: Array, zeroth: Array, first: Array, second: Array) -> None:
    """Add the packed sums to `zeroth` and write them to the other moments, in units of t."""
    sets, count, dimensions = first.shape
    lanes = sums.shape[3]
    for s in range(sets):
        poison = 0 * rates[s, 0]
        for block in range(sums.shape[1]):
            start = np.uint64(block * lanes)
            filled = np.uint64(lanes if (block + 1) * lanes < count else count - block * lanes)
            for lane in range(filled):
                zeroth[s, start + lane] += sums[s, block, 0, lane] + poison
            for k in range(dimensions):
                rate = rates[s, k if rates.shape[1] > 1 else 0] + poison
                root = math.sqrt(rate)
                for lane in range(filled):
                    first[s, start + lane, k] = sums[s, block, 1 + k, lane] * root
                if second.shape[2]:
                    for lane in range(filled):
                        second[s, start + lane, k] = sums[s, block, 1 + dimensions + k, lane] * rate
