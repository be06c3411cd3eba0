"""The sparse grid of the series, in one or two dimensions.

Space is cut into cells of one window's width, and only occupied cells are stored, as an error
may lie 1e12 widths from the rest. A cell holds two windows of nodes per dimension, so that every
point in it finds its whole window there. A grid is (cell, node across, node along), with a single
node across on a line.

Each set has a row of the hash `table`, which stores cell indices plus one. At that number, `keys`
holds the cell's position across and along, and its set.

`profile` is (moment, power, node): the factors of a point's window, as polynomials in its place
between two nodes. `terms` is an empty array with an axis per power: as a part of its type, their
number is a constant to the compiler.
"""

from typing import Any

import numpy as np

from torchitl._core.jit import jit, jit_helper
from torchitl.kernels.numba.arrays import Array
from torchitl.kernels.numba.simd.lane_math import exact_fma, fma
from torchitl.kernels.numba.simd.lane_memory import aligned_zeros, load_row, store
from torchitl.kernels.numba.simd.lanes import FLOAT64_LANES


@jit_helper
def _cell_and_place(coordinate: float, width: float) -> tuple[Any, float]:
    """The cell's number, and the place within it in [0, 1], without loss far from the origin."""
    rough = np.floor(coordinate * (1 / width))
    if abs(rough) >= 2.0**53:  # neighbouring floats are a cell apart, so only ties interact
        return np.float64(coordinate).view(np.int64), 0.0
    place = exact_fma(-rough, width, coordinate) * (1 / width)
    if 0 <= place < 1:
        return np.int64(rough), place
    return np.int64(rough) + np.int64(np.floor(place)), place - np.floor(place)


@jit_helper
def _slot(table: Array, keys: Array, s: int, across: int, along: int) -> np.uint64:
    """Where the table has, or would have, a cell."""
    mask = np.uint64(table.shape[1] - 1)
    slot = np.uint64((along + across * 0x632BE5AB) * 0x2545F4914F6CDD1D >> 32) & mask
    while table[s, slot] and (
        keys[table[s, slot], 1] != along or keys[table[s, slot], 0] != across
    ):
        slot = (slot + np.uint64(1)) & mask
    return slot


@jit
def locate(
    points: Array,
    widths: Array,
    planar: bool | None,
    table: Array,
    keys: Array,
    used: int,
    cells: Array,
    places: Array,
) -> int:
    """Write each point's cell and place, one set after the other, and add to the `used` cells.

    Return their number, or -1 if there is no room for them or a point is not finite.
    """
    sets, count, _ = points.shape
    for s in range(sets):
        width_across, width_along = widths[s, 0], widths[s, -1]
        # A set's rows and its columns may each fill less than half of its table.
        limit = min(len(keys), used + table.shape[1] // 2)
        for i in range(count):
            if (
                not abs(points[s, i, 0]) + abs(points[s, i, -1]) + (width_across + width_along)
                < np.inf
            ):
                return -1
            at, across = np.uint64(s * count + i), 0
            if planar is not None:
                across, places[at, 0] = _cell_and_place(points[s, i, 0], width_across)
            along, places[at, -1] = _cell_and_place(points[s, i, -1], width_along)
            slot = _slot(table, keys, s, across, along)
            if not table[s, slot]:
                used += 1
                if used == limit:
                    return -1
                table[s, slot], keys[used, 0], keys[used, 1], keys[used, 2] = used, across, along, s
            cells[at] = table[s, slot] - 1
    return used


@jit_helper
def window(place: float, size: int) -> tuple[int, float]:
    """A point's first node in its cell, and its place between two nodes, from -1/2 to 1/2."""
    first: Any = np.int64(place * size)
    first = first if first < size else size - 1
    return first, place * size - first - 0.5


@jit_helper
def factors_at(profile: Array, terms: Array, moment: int, node: int, fraction: float) -> Array:
    """A point's factors for a row of nodes, from that one of its window on."""
    value = load_row(profile, (moment, terms.ndim - 1, node))
    for term in range(terms.ndim - 2, -1, -1):
        value = fma(value, fraction, load_row(profile, (moment, term, node)))
    return value


@jit
def overlap(grid: Array, table: Array, keys: Array) -> Array:
    """Add up what neighbouring cells hold for the same node."""
    field = aligned_zeros(grid.shape, grid)
    cells, rows, nodes = grid.shape
    size, reach = nodes // 2, np.int64(rows > 1)
    for cell in range(cells):
        across, along, s = keys[cell + 1, 0], keys[cell + 1, 1], keys[cell + 1, 2]
        for down in range(-reach, reach + 1):
            for right in range(-1, 2):
                other = table[s, _slot(table, keys, s, across + down, along + right)] - 1
                if other < 0:
                    continue
                for row in range(size * (down > 0), rows - size * (down < 0)):
                    for node in range(
                        size * (right > 0), nodes - size * (right < 0), FLOAT64_LANES
                    ):
                        theirs = load_row(grid, (other, row - down * size, node - right * size))
                        store(field, (cell, row, node), load_row(field, (cell, row, node)) + theirs)
    return field
