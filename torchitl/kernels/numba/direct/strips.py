"""The inner loops of the direct path, on packed points.

A strip is `ROWS` rows against one tile of columns, as (block, row, lane). It stays in the L1
cache while it turns from squared distances into kernel values and then into moments.
`totals` holds the rows' sums in float64, packed like points, with one slot for the zeroth moment
and then one for each coordinate of the others. A `mirror` holds the same for the columns of one
tile, in the working precision. Arguments that are None are compiled away.
"""

import math

import numpy as np

from torchitl._core.jit import jit_helper, jit_optional
from torchitl.kernels.numba.arrays import Array
from torchitl.kernels.numba.simd.lane_math import (
    add_squared_difference,
    exp2,
    fma,
    full_block,
    full_row,
    infinite_where_negative,
    lane_numbers,
    minimum,
    row_numbers,
)
from torchitl.kernels.numba.simd.lane_memory import (
    add_column_products,
    add_row,
    add_row_sums,
    keep_row_minima,
    load_block,
    load_column,
    load_row,
    store,
)
from torchitl.kernels.numba.simd.lanes import ROWS
from torchitl.kernels.pairs import MAX_EXPONENT

LOG2_E = math.log2(math.e)
COORDINATES_PER_SUM = 64  # a longer float32 sum rounds too much, and leaves the L1 cache

# The block and lane of the first row, and the first and the end block of columns.
Place = tuple[int, int, int, int]


@jit_helper
def columns_of(tiles: Array, tile: int, blocks: int, y: Array) -> tuple[int, int]:
    """The first and the end block of a listed tile's columns."""
    first = tiles[tile, 1] * blocks
    return first, first + blocks if first + blocks < len(y) else len(y)


@jit_helper
def rows_of(tiles: Array, tile: int, size: int, count: int) -> range:
    """The first row of each of its strips."""
    first = tiles[tile, 0] * size
    return range(first, first + size if first + size < count else count, ROWS)


@jit_helper
def place_of(i: int, lanes: int, start: int, end: int, symmetric: bool) -> Place:
    """Where the strip from row i lies. A symmetric sum has no blocks left of the diagonal."""
    block = i // lanes
    return block, i % lanes, block if symmetric and block > start else start, end


@jit_optional
def given(flag: bool | None, value: Array) -> Array:
    """The value, or None if the flag is None."""
    return value


@jit_helper
def squared_distances(x: Array, y: Array, stretch: Array | None, at: Place, strip: Array) -> None:
    """`stretch` holds a rate per coordinate, as from `split_scale`, where they differ."""
    block, lane, first, end = at
    for start in range(0, x.shape[1], COORDINATES_PER_SUM):
        stop = start + COORDINATES_PER_SUM
        for j in range(first, end):
            total = full_block(x, 0)
            for k in range(start, stop if stop < x.shape[1] else x.shape[1]):
                rows, columns = load_column(x, (block, k, lane)), load_row(y, (j, k, 0))
                rate = 1.0 if stretch is None else stretch[0, 1, k]
                total = add_squared_difference(total, rows, columns, rate)
            if start:
                total = total + load_block(strip, (j - first, 0, 0))
            store(strip, (j - first, 0, 0), total)


@jit_helper
def scaled_distances(
    x: Array, y: Array, parts: Array, stretched: bool, at: Place, strip: Array
) -> None:
    """`squared_distances`, which times `rate_of` are |t|². `stretched` is a σ per coordinate."""
    if stretched:
        squared_distances(x, y, parts, at, strip)
    else:
        squared_distances(x, y, None, at, strip)


@jit_helper
def rate_of(parts: Array, stretched: bool) -> float:
    return 1.0 if stretched else parts[0, 1, 0]


@jit_helper
def drop_diagonal_and_below(at: Place, strip: Array) -> None:
    """In a strip that starts at its own rows' block, move each j ≤ i infinitely far away."""
    below = lane_numbers(strip) - row_numbers(strip) - (at[1] + 1)
    store(strip, (0, 0, 0), infinite_where_negative(below, load_block(strip, (0, 0, 0))))


@jit_helper
def drop_absent(columns: int, skip: Array | None, at: Place, strip: Array) -> None:
    """Likewise the last block's padding, and the column that each row leaves out."""
    block, lane, first, end = at
    lanes = strip.shape[2]
    if columns < end * lanes:
        last, beyond = (
            (end - 1 - first, 0, 0),
            (columns - (end - 1) * lanes - 1) - lane_numbers(strip),
        )
        store(strip, last, infinite_where_negative(beyond, load_block(strip, last)))
    if skip is not None:
        for row in range(ROWS):
            own = np.int64(skip[block, 0, lane + row])
            if first * lanes <= own < end * lanes:
                strip[own // lanes - first, row, own % lanes] = np.inf


@jit_helper
def drop_rows_from(row: int, at: Place, strip: Array) -> None:
    """Likewise the rows that are padding, which would otherwise count for the columns."""
    beyond = (row - 1) - row_numbers(strip)
    for j in range(at[3] - at[2]):
        store(strip, (j, 0, 0), infinite_where_negative(beyond, load_block(strip, (j, 0, 0))))


@jit_helper
def keep_nearest(barrier: Array, at: Place, strip: Array, nearest: Array) -> None:
    """Lower `nearest` to each row's least squared distance plus the column's `barrier`."""
    block, lane, first, end = at
    least = full_block(strip, np.inf)
    for j in range(first, end):
        least = minimum(least, load_block(strip, (j - first, 0, 0)) + load_row(barrier, (j, 0, 0)))
    keep_row_minima(nearest, (block, 0, lane), least)


@jit_helper
def add_zeroth(
    rate: float,
    weights: Array | None,
    shifts: Array | None,
    offsets: Array | None,
    radial: bool | None,
    at: Place,
    strip: Array,
    totals: Array,
    mirror: Array | None,
    tile_start: int,
) -> None:
    """Turn the strip into weighted kernel values, and add them up; if `radial`, also times |t|².

    With a `mirror`, each pair also counts for its column, where it carries the row's weight.
    Those values go to the second half of the strip.
    """
    block, lane, first, end = at
    total = spread = full_block(strip, 0)
    last = totals.shape[1] - 1
    for j in range(first, end):
        squared = load_block(strip, (j - first, 0, 0))
        if shifts is not None:
            kernel = _capped_exp(squared * -rate - load_column(shifts, (block, 0, lane)))
        elif offsets is not None:
            kernel = _capped_exp(squared * -rate + load_row(offsets, (j, 0, 0)))
        else:
            kernel = exp2(squared * (-rate * LOG2_E))
        if mirror is not None:
            mirrored = (
                kernel if weights is None else kernel * load_column(weights, (block, 0, lane))
            )
            add_column_products(mirror, (j - tile_start, 0, 0), mirrored, 1)
            if radial is not None:
                add_column_products(mirror, (j - tile_start, last, 0), mirrored, finite(squared))
            if weights is not None:
                store(strip, (len(strip) // 2 + j - first, 0, 0), mirrored)
        if weights is not None:
            kernel = kernel * load_row(weights, (j, 0, 0))
        store(strip, (j - first, 0, 0), kernel)
        total = total + kernel
        if radial is not None:
            spread = fma(kernel, finite(squared), spread)
    add_row_sums(totals, (block, 0, lane), total)
    if radial is not None:
        add_row_sums(totals, (block, last, lane), spread)


@jit_helper
def finite(squared: Array) -> Array:
    """A dropped pair is infinitely far away, and that times its kernel of 0 would be NaN."""
    return minimum(squared, 1e38)


@jit_helper
def _capped_exp(exponent: Array) -> Array:
    return exp2(minimum(exponent, MAX_EXPONENT) * LOG2_E)


@jit_helper
def add_moment(
    x: Array,
    y: Array,
    weights: Array | None,
    squared: bool | None,
    at: Place,
    strip: Array,
    totals: Array | None,
    mirror: Array | None,
    tile_start: int,
) -> None:
    """Add up the first moment or, if `squared`, the second: of the rows, the columns, or both."""
    block, lane, first, end = at
    dimensions = x.shape[1]
    for k in range(dimensions):
        slot = 1 + k if squared is None else 1 + dimensions + k
        rows = load_column(x, (block, k, lane))
        total = full_block(x, 0)
        for j in range(first, end):
            factor = rows - load_row(y, (j, k, 0))
            if squared is not None:
                factor = finite(factor * factor)
            kernel = load_block(strip, (j - first, 0, 0))
            total = fma(kernel, factor, total)
            if mirror is not None:
                if weights is not None:
                    kernel = load_block(strip, (len(strip) // 2 + j - first, 0, 0))
                add_column_products(mirror, (j - tile_start, slot, 0), kernel, factor)
        if totals is not None:
            add_row_sums(totals, (block, slot, lane), total)


@jit_helper
def flush(mirror: Array, first: int, end: int, dimensions: int, totals: Array) -> None:
    """Move a tile's column sums into float64. Seen from a column, t has the other sign."""
    for j in range(first, end):
        for slot in range(totals.shape[1]):
            sign = -1 if 0 < slot <= dimensions else 1
            add_row(totals, (j, slot, 0), load_row(mirror, (j - first, slot, 0)) * sign)
            store(mirror, (j - first, slot, 0), full_row(mirror, 0))
