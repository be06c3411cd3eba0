"""Stacks of float64 matrices, padded with zeros to whole registers, and their products."""

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np

from torchitl._core import thresholds
from torchitl._core.jit import jit
from torchitl._core.threads import thread_count, thread_map
from torchitl.kernels.numba.arrays import Array
from torchitl.kernels.numba.simd.lane_math import fma, full_block
from torchitl.kernels.numba.simd.lane_memory import (
    SQUARE,
    add_row,
    add_transposed_square,
    aligned_zeros,
    load_column,
    load_row,
    store,
)
from torchitl.kernels.numba.simd.lanes import FLOAT64_LANES as LANES
from torchitl.kernels.numba.simd.lanes import ROWS

# Adding this keeps products from becoming subnormal, which some processors take 100 cycles for.
NOT_SUBNORMAL = 1e-100
_PRODUCTS_PER_NANOSECOND = 50
_TILE = max(LANES, SQUARE)
_TERMS_IN_CACHE = 128
_ENTRIES_PER_COPY = 2**16


def is_mostly_padding(sets: int, count: int) -> bool:
    """For a large batch of such tiny matrices, torch's batched operations are the quicker."""
    return count < thresholds.TINY_MATRIX and sets >= thresholds.TINY_MATRIX_MIN_SETS


def zeros(sets: int, rows: int, columns: int) -> Array:
    """A row is an odd number of whole cache lines, or a column would crowd into a few cache sets.

    They come from NumPy, which asks for huge pages. To touch small ones takes 2 ns an entry.
    """
    rows, columns = -(-rows // _TILE) * _TILE, -(-columns // _TILE) * _TILE + SQUARE
    memory = np.zeros(sets * rows * columns + SQUARE)
    offset = -ctypes.addressof(ctypes.c_char.from_buffer(memory.data)) % 64
    return np.ndarray((sets, rows, columns), np.float64, memory, offset)


def in_parts(function: Callable[..., None], products: float, *arguments: Any) -> None:
    """Call `function(*arguments, part, parts)` on as many threads as its multiply-adds pay for."""
    parts = thread_count(products / _PRODUCTS_PER_NANOSECOND)
    if parts == 1:
        function(*arguments, 0, 1)
    else:
        thread_map(lambda part: function(*arguments, part, parts), range(parts))


def product(symmetric: Array, right: Array, count: int) -> Array:
    """BLAS has half of this speed where it does not use AVX-512, as MKL on AMD's processors."""
    result = zeros(len(right), count, right.shape[2] - SQUARE)
    add_product(symmetric, right, count, count, result)
    return result


def add_product(left: Array, right: Array, rows: int, terms: int, result: Array) -> None:
    """Add `leftᵀ right`, where left is terms x rows."""
    in_parts(_add_product, result.size * terms, left, right, rows, terms, False, result)


def inner_products(points: Array, count: int, dimensions: int, *, upper: bool = False) -> Array:
    """Of (B, N, d) points, padded or not. With `upper`, what lies below the diagonal is void."""
    result = zeros(len(points), count, count)
    step = max(_TERMS_IN_CACHE, _ENTRIES_PER_COPY // count // SQUARE * SQUARE)
    for start in range(0, dimensions, step):
        terms = min(dimensions - start, step)
        columns, work = zeros(len(points), terms, count), result.size * terms / 2
        if points.flags.c_contiguous:  # NumPy transposes slowly
            _fill_columns(points, count, start, terms, columns)
        else:
            columns[:, :terms, :count] = points[:, :count, start : start + terms].mT
        in_parts(_add_product, work, columns, columns, count, terms, True, result)
    if not upper:
        _halve_diagonal_tiles(result)
        symmetrise(result)
    return result


@jit
def _halve_diagonal_tiles(stack: Array) -> None:
    for s in range(len(stack)):
        for i in range(stack.shape[1]):
            place = s, i, i // LANES * LANES
            store(stack, place, load_row(stack, place) * 0.5)


@jit
def _add_product(
    left: Array, right: Array, rows: int, terms: int, upper: bool, result: Array,
    part: int, parts: int,
) -> None:  # fmt: skip
    block = aligned_zeros((ROWS, LANES), result)
    for s in range(len(result)):
        for start in range(0, terms, _TERMS_IN_CACHE):
            for j in range(part * LANES, result.shape[2] - SQUARE, parts * LANES):
                for i in range(0, min(j + LANES, rows) if upper else rows, ROWS):
                    total = full_block(result, 0)
                    for k in range(start, min(start + _TERMS_IN_CACHE, terms)):
                        total = fma(load_column(left, (s, k, i)), load_row(right, (s, k, j)), total)
                    store(block, (0, 0), total)
                    for row in range(ROWS):
                        add_row(result, (s, i + row, j), load_row(block, (row, 0)))


@jit
def _fill_columns(points: Array, count: int, start: int, terms: int, columns: Array) -> None:
    for s in range(len(points)):
        for k in range(0, terms, SQUARE):
            for i in range(0, count, SQUARE):
                if i + SQUARE <= points.shape[1] and start + k + SQUARE <= points.shape[2]:
                    add_transposed_square(points, (s, i, start + k), columns, (s, k, i))
                    continue
                for row in range(i, min(i + SQUARE, count)):
                    for column in range(k, min(k + SQUARE, terms)):
                        columns[s, column, row] = points[s, row, start + column]


@jit
def symmetrise(stack: Array) -> None:
    """Add to each matrix its own transpose."""
    for s in range(len(stack)):
        for i in range(0, stack.shape[1], SQUARE):
            for j in range(0, i, SQUARE):
                add_transposed_square(stack, (s, i, j), stack, (s, j, i))
                for row in range(SQUARE):
                    for column in range(SQUARE):
                        stack[s, np.uintp(i + row), np.uintp(j + column)] = 0
                add_transposed_square(stack, (s, j, i), stack, (s, i, j))
            add_transposed_square(stack, (s, i, i), stack, (s, i, i))
