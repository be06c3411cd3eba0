"""The inner loops of the fused path.

Points are packed as (set, block, coordinate, lane), so that one vector load takes one coordinate
of a block of points. A strip is `ROWS` rows against one tile of columns. It stays in the first
cache while it turns from squared distances into kernel values and then into moments.
Arguments that are None are compiled away.
"""

import math

import numpy as np

from torchitl._jit import jit, jit_helper
from torchitl.kernels.cpu.arrays import Array
from torchitl.kernels.cpu.lanes import (
    ROWS,
    add_column_products,
    add_row,
    add_row_sums,
    exp2,
    fma,
    full_block,
    full_row,
    keep_row_minima,
    load_block,
    load_column,
    load_row,
    minimum,
    store,
)
from torchitl.kernels.pairs import MAX_EXPONENT

_LOG2_E = math.log2(math.e)
_COORDINATES_PER_SUM = 64  # a longer float32 sum rounds too much, and leaves the first cache

# The set, the block and lane of the first row, and the first and the end block of columns.
Place = tuple[int, int, int, int, int]


@jit_helper
def _squared_distances(x: Array, y: Array, stretch: Array | None, at: Place, strip: Array) -> None:
    s, block, lane, first, end = at
    for start in range(0, x.shape[2], _COORDINATES_PER_SUM):
        stop = start + _COORDINATES_PER_SUM
        for j in range(first, end):
            total = full_block(x, 0)
            for k in range(start, stop if stop < x.shape[2] else x.shape[2]):
                difference = load_column(x, (s, block, k, lane)) - load_row(y, (s, j, k, 0))
                stretched = difference if stretch is None else difference * stretch[s, k]
                total = fma(stretched, difference, total)
            if start:
                total = total + load_block(strip, (0, j - first, 0, 0))
            store(strip, (0, j - first, 0, 0), total)


@jit_helper
def _drop_columns(strip: Array, row: int, start: int, stop: int) -> None:
    """Move the columns in a range, counted from the strip's first, infinitely far from a row."""
    lanes = strip.shape[3]
    block = start // lanes
    for lane in range(start - block * lanes, stop - block * lanes):
        strip[0, block, row, lane] = np.inf


@jit_helper
def _drop_absent(strip: Array, columns: int, skip: Array | None, at: Place) -> None:
    """Drop the padding of the last block, and the column that each row leaves out."""
    s, block, lane, first, end = at
    start, stop = first * strip.shape[3], end * strip.shape[3]
    for row in range(ROWS):
        if columns < stop:
            _drop_columns(strip, row, columns - start, stop - start)
        if skip is not None:
            own = int(skip[s, block, 0, lane + row])
            if start <= own < stop:
                _drop_columns(strip, row, own - start, own - start + 1)


@jit_helper
def _kernel_values(
    rate: float,
    weights: Array | None,
    shifts: tuple[Array, Array] | None,
    at: Place,
    strip: Array,
    sums: Array,
    mirror: Array | None,
    tile_start: int,
) -> None:
    """Turn the strip into weighted kernel values, and add up the zeroth moment."""
    s, block, lane, first, end = at
    total = full_block(strip, 0)
    for j in range(first, end):
        squared = load_block(strip, (0, j - first, 0, 0))
        if shifts is None:
            kernel = exp2(squared * (-rate * _LOG2_E))
        else:
            shift = load_column(shifts[0], (s, block, 0, lane)) - load_row(shifts[1], (s, j, 0, 0))
            kernel = exp2(minimum(squared * -rate - shift, MAX_EXPONENT) * _LOG2_E)
        if weights is None:
            if mirror is not None:
                add_column_products(mirror, (0, j - tile_start, 0, 0), kernel, 1)
        else:
            if mirror is not None:
                mirrored = kernel * load_column(weights, (s, block, 0, lane))
                store(strip, (1, j - first, 0, 0), mirrored)
                add_column_products(mirror, (0, j - tile_start, 0, 0), mirrored, 1)
            kernel = kernel * load_row(weights, (s, j, 0, 0))
        store(strip, (0, j - first, 0, 0), kernel)
        total = total + kernel
    add_row_sums(sums, (s, block, 0, lane), total)


@jit_helper
def _moment(
    x: Array,
    y: Array,
    weights: Array | None,
    squared: bool | None,
    at: Place,
    strip: Array,
    sums: Array,
    mirror: Array | None,
    tile_start: int,
) -> None:
    """Add up the first moment or, if `squared`, the second."""
    s, block, lane, first, end = at
    dimensions = x.shape[2]
    for k in range(dimensions):
        slot = 1 + k if squared is None else 1 + dimensions + k
        rows = load_column(x, (s, block, k, lane))
        total = full_block(x, 0)
        for j in range(first, end):
            factor = rows - load_row(y, (s, j, k, 0))
            if squared is not None:
                factor = minimum(factor * factor, 1e38)  # finite, as it may meet a kernel of 0
            kernel = load_block(strip, (0, j - first, 0, 0))
            total = fma(kernel, factor, total)
            if mirror is not None:
                if weights is not None:
                    kernel = load_block(strip, (1, j - first, 0, 0))
                add_column_products(mirror, (0, j - tile_start, slot, 0), kernel, factor)
        add_row_sums(sums, (s, block, slot, lane), total)


@jit_helper
def _flush(mirror: Array, s: int, first: int, end: int, dimensions: int, sums: Array) -> None:
    """Move a tile's column sums into float64. Seen from a column, t has the other sign."""
    for j in range(first, end):
        for slot in range(sums.shape[2]):
            sign = -1 if 0 < slot <= dimensions else 1
            add_row(sums, (s, j, slot, 0), load_row(mirror, (0, j - first, slot, 0)) * sign)
            store(mirror, (0, j - first, slot, 0), full_row(mirror, 0))


@jit
def sum_tiles(
    x: Array,
    y: Array,
    counts: tuple[int, int],
    rates: Array,
    stretch: Array | None,
    weights: Array | None,
    shifts: tuple[Array, Array] | None,
    skip: Array | None,
    second: bool | None,
    tiles: Array,
    strip: Array,
    mirror: Array | None,
    sums: Array,
) -> None:
    """Add the moments over the listed (row tile, column tile) to `sums`, for every set.

    With a `mirror` to collect column sums in, y is x: each pair i < j is visited once.
    """
    lanes, blocks = strip.shape[3], strip.shape[1]
    size = lanes * blocks
    for s in range(x.shape[0]):
        for tile in range(tiles.shape[0]):
            start = tiles[tile, 1] * blocks
            end = start + blocks if start + blocks < y.shape[1] else y.shape[1]
            for i in range(tiles[tile, 0] * size, (tiles[tile, 0] + 1) * size, ROWS):
                if i >= counts[0]:
                    break
                block = i // lanes
                lane = i - block * lanes
                on_diagonal = mirror is not None and block >= start
                at = (s, block, lane, block if on_diagonal else start, end)
                _squared_distances(x, y, stretch, at, strip)
                _drop_absent(strip, counts[1], skip, at)
                if on_diagonal:
                    for row in range(ROWS):
                        _drop_columns(strip, row, 0, lane + row + 1)
                _kernel_values(rates[s, 0], weights, shifts, at, strip, sums, mirror, start)
                if sums.shape[2] > 1:
                    _moment(x, y, weights, None, at, strip, sums, mirror, start)
                if second is not None:
                    _moment(x, y, weights, second, at, strip, sums, mirror, start)
            if mirror is not None:
                _flush(mirror, s, start, end, x.shape[2], sums)


@jit
def nearest_in_tiles(
    x: Array,
    y: Array,
    counts: tuple[int, int],
    stretch: Array | None,
    barrier: Array,
    skip: Array | None,
    tiles: Array,
    strip: Array,
    nearest: Array,
) -> None:
    """Lower `nearest` to each row's least squared distance plus the column's `barrier`."""
    lanes, blocks = strip.shape[3], strip.shape[1]
    size = lanes * blocks
    for s in range(x.shape[0]):
        for tile in range(tiles.shape[0]):
            first = tiles[tile, 1] * blocks
            end = min(first + blocks, y.shape[1])
            for i in range(
                tiles[tile, 0] * size, min((tiles[tile, 0] + 1) * size, counts[0]), ROWS
            ):
                at = (s, i // lanes, i % lanes, first, end)
                _squared_distances(x, y, stretch, at, strip)
                _drop_absent(strip, counts[1], skip, at)
                least = full_block(x, np.inf)
                for j in range(first, end):
                    squared = load_block(strip, (0, j - first, 0, 0))
                    least = minimum(least, squared + load_row(barrier, (s, j, 0, 0)))
                keep_row_minima(nearest, (s, at[1], 0, at[2]), least)
