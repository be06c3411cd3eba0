"""Compiled passes over a list of (row tile, column tile), for every set of a batch.

`like` is an empty array of the working precision. Each combination of arguments that are None is
compiled by itself, without the code that they would need.
"""

import numpy as np

from torchitl._core.jit import jit, jit_helper, not_unrolled
from torchitl.kernels.numba.arrays import Array
from torchitl.kernels.numba.direct import strips
from torchitl.kernels.numba.direct.strips import columns_of, given, place_of, rows_of
from torchitl.kernels.numba.packing import (
    add_unpacked,
    pack_points,
    pack_values,
    packed_zeros,
    split_scale,
)
from torchitl.kernels.numba.simd.lane_memory import aligned_zeros
from torchitl.kernels.numba.simd.lanes import ROWS, lanes_of


@jit
@not_unrolled
def add_moments(
    x: Array,
    y: Array,
    symmetric: bool,
    sigma: Array,
    weights: Array | None,
    shifts: Array | None,
    offsets: Array | None,
    skip: Array | None,
    mirrored: bool | None,
    radial: bool | None,
    squared: bool | None,
    like: Array,
    size: int,
    tiles: Array,
    zeroth: Array,
    first: Array,
    second: Array,
    first_of_y: Array,
) -> None:
    """Add to the moments, with `zeroth` as (B, N, 1). If `symmetric`, visit only i < j.

    If `mirrored`, each pair also counts for its column: in the same moments if `symmetric`, and
    otherwise in `first_of_y`, which takes no weights. That is empty where it is not wanted.
    The second moment is one sum over the coordinates if `radial`, and one for each if `squared`.
    """
    sets, count, dimensions = x.shape
    lanes, slots = lanes_of(like), 1 + first.shape[2] + second.shape[2]
    strip = aligned_zeros((2 * size // lanes, ROWS, lanes), like)
    mirror = given(mirrored, aligned_zeros((size // lanes, slots, lanes), like))
    for s in range(sets):
        parts = split_scale(sigma, s, dimensions)
        rows, nan_or_zero = like, 0.0
        for side in range(2 - symmetric):  # a second call would be a second copy to compile
            columns, own = pack_points(y if side else x, s, parts, lanes, like)
            rows, nan_or_zero = rows if side else columns, nan_or_zero + own
        totals = packed_zeros(count, slots, lanes, sigma)
        column_totals = packed_zeros(y.shape[1], slots, lanes, sigma) if first_of_y.size else totals
        _sum_tiles(
            rows, columns, (count, y.shape[1]), symmetric, parts, sigma.shape[1] > 1,
            pack_values(weights, s, lanes, like),
            pack_values(shifts, s, lanes, like),
            pack_values(offsets, s, lanes, like),
            pack_values(skip, s, lanes, like),
            radial, squared, tiles, strip, mirror, totals, column_totals,
        )  # fmt: skip
        for k, moment in enumerate((zeroth, first, second, first_of_y)):
            power, packed = (k, totals) if k < 3 else (1, column_totals)
            slot = 1 + (power - 1) * dimensions if power else 0
            add_unpacked(packed, slot, parts, power, nan_or_zero, s, moment)


@jit_helper
def _sum_tiles(
    x: Array,
    y: Array,
    counts: tuple[int, int],
    symmetric: bool,
    parts: Array,
    stretched: bool,
    weights: Array | None,
    shifts: Array | None,
    offsets: Array | None,
    skip: Array | None,
    radial: bool | None,
    squared: bool | None,
    tiles: Array,
    strip: Array,
    mirror: Array | None,
    totals: Array,
    column_totals: Array,
) -> None:
    lanes, blocks = lanes_of(strip), len(strip) // 2
    rate = strips.rate_of(parts, stretched)
    for tile in range(len(tiles)):
        start, end = columns_of(tiles, tile, blocks, y)
        for i in rows_of(tiles, tile, blocks * lanes, counts[0]):
            at = place_of(i, lanes, start, end, symmetric)
            strips.scaled_distances(x, y, parts, stretched, at, strip)
            strips.drop_absent(counts[1], skip, at, strip)
            if symmetric and at[0] == at[2]:
                strips.drop_diagonal_and_below(at, strip)
            if mirror is not None and not symmetric and i + ROWS > counts[0]:
                strips.drop_rows_from(counts[0] - i, at, strip)
            strips.add_zeroth(
                rate, weights, shifts, offsets, radial, at, strip, totals, mirror, start
            )
            if totals.shape[1] > 1:
                strips.add_moment(x, y, weights, None, at, strip, totals, mirror, start)
            if squared is not None:
                strips.add_moment(x, y, weights, squared, at, strip, totals, mirror, start)
        if mirror is not None:
            strips.flush(mirror, start, end, x.shape[1], column_totals)


@jit
@not_unrolled
def raise_shifts(
    x: Array,
    y: Array,
    sigma: Array,
    barrier: Array,
    skip: Array | None,
    size: int,
    tiles: Array,
    shifts: Array,
) -> None:
    """Raise each row's shift to its largest exponent among the columns whose `barrier` is not inf.

    It is rounded as in `add_moments`, so the largest term comes out as exactly 1.
    """
    sets, count, dimensions = x.shape
    lanes, stretched = lanes_of(shifts), sigma.shape[1] > 1
    strip = aligned_zeros((size // lanes, ROWS, lanes), shifts)
    for s in range(sets):
        parts = split_scale(sigma, s, dimensions)
        rows = strip
        for side in range(2):
            columns = pack_points(y if side else x, s, parts, lanes, strip)[0]
            rows = rows if side else columns
        barriers = pack_values(barrier, s, lanes, strip)
        skipped = pack_values(skip, s, lanes, strip)
        nearest = packed_zeros(count, 1, lanes, shifts)
        for i in range(count):
            nearest[i // lanes, 0, i % lanes] = np.inf
        for tile in range(len(tiles)):
            start, end = columns_of(tiles, tile, len(strip), columns)
            for i in rows_of(tiles, tile, size, count):
                at = place_of(i, lanes, start, end, False)
                strips.scaled_distances(rows, columns, parts, stretched, at, strip)
                strips.drop_absent(y.shape[1], skipped, at, strip)
                strips.keep_nearest(barriers, at, strip, nearest)
        for i in range(count):
            exponent = nearest[i // lanes, 0, i % lanes] * -strips.rate_of(parts, stretched)
            if exponent > shifts[s, i]:
                shifts[s, i] = exponent
