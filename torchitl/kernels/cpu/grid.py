"""The inner loops of the series: a sparse grid in one or two dimensions.

Space is cut into cells of one window's width, and only occupied cells are stored, as an error
may lie 1e12 widths from the rest. A cell holds two windows of nodes per dimension, so that every
point in it finds its whole window there. A grid is (cell, node across, node along); in one
dimension there is a single node across.
"""

import math

import numpy as np

from torchitl._jit import jit, jit_helper
from torchitl.kernels.cpu.arrays import Array
from torchitl.kernels.cpu.lanes import (
    exact_fma,
    exp2,
    fma,
    full_row,
    lane_count,
    load_row,
    row_sum,
    store,
)

_LANES = lane_count(np.dtype(np.float64))
_STEPS = np.arange(64.0)
_EXPONENT = -2 * math.log2(math.e)


@jit_helper
def _cell_and_place(coordinate: float, width: float) -> tuple[int, float]:
    """The cell's number, and the place within it in [0, 1], without loss far from the origin."""
    cell = np.floor(coordinate / width)
    if abs(cell) >= 2.0**53:  # neighbouring floats are a cell apart, so only ties interact
        return np.float64(coordinate).view(np.int64), 0.0
    place = exact_fma(-cell, width, coordinate) * (1 / width)
    return (int(cell) - 1, place + 1) if place < 0 else (int(cell), place)


@jit_helper
def _slot(table: Array, keys: Array, across: int, along: int) -> int:
    """Where the hash table has, or would have, a cell. It stores cell indices plus one."""
    mask = len(table) - 1
    slot = ((along + across * 0x632BE5AB) * 0x2545F4914F6CDD1D >> 32) & mask
    while table[slot] and (keys[table[slot] - 1, 1] != along or keys[table[slot] - 1, 0] != across):
        slot = (slot + 1) & mask
    return slot


@jit
def locate(points: Array, widths: Array, table: Array, keys: Array, used: int, cells: Array) -> int:
    """Write each point's cell, adding to the `used` ones. Return their number, or -1 if the
    keys run out or a point is not finite."""
    for i in range(len(points)):
        if not abs(points[i, 0]) + abs(points[i, -1]) + widths[0] + widths[-1] < np.inf:
            return -1
        across = _cell_and_place(points[i, 0], widths[0])[0] if points.shape[1] == 2 else 0
        along = _cell_and_place(points[i, -1], widths[-1])[0]
        slot = _slot(table, keys, across, along)
        if not table[slot]:
            if used == len(keys):
                return -1
            keys[used, 0], keys[used, 1] = across, along
            used += 1
            table[slot] = used
        cells[i] = table[slot] - 1
    return used


@jit_helper
def _window(coordinate: float, width: float, size: int) -> tuple[int, float]:
    """A point's first node in its cell, and how many spacings that node lies before it."""
    place = _cell_and_place(coordinate, width)[1] * size
    first = int(place) if place < size else size - 1
    return first, place - first + (size // 2 - 1)


@jit_helper
def _gaussian(ahead: float, node: int, spacing: float) -> tuple[Array, Array]:
    """The distances u to a row of nodes, and exp(-2u²)."""
    distance = (ahead - load_row(_STEPS, (node,))) * spacing
    return distance, exp2(distance * distance * _EXPONENT)


@jit_helper
def _window_across(point: Array, i: int, width: float, spacing: float, factors: Array) -> int:
    """Fill `factors` with u and exp(-2u²) along the first of two coordinates."""
    first, ahead = _window(point[i, 0], width, factors.shape[1])
    for node in range(0, factors.shape[1], _LANES):
        distance, gaussian = _gaussian(ahead, node, spacing)
        store(factors, (0, node), distance)
        store(factors, (1, node), gaussian)
    return first


@jit
def spread(
    points: Array,
    weights: Array | None,
    cells: Array,
    widths: Array,
    spacing: float,
    factors: Array | None,
    grid: Array,
) -> None:
    """Add each point's weight to its window. `factors` is scratch space for a second dimension."""
    size = grid.shape[2] // 2
    for i in range(len(points)):
        cell, weight = cells[i], 1.0 if weights is None else weights[i]
        first, ahead = _window(points[i, -1], widths[-1], size)
        top = 0 if factors is None else _window_across(points, i, widths[0], spacing, factors)
        for node in range(0, size, _LANES):
            gaussian = _gaussian(ahead, node, spacing)[1]
            for row in range(1 if factors is None else size):
                share = weight if factors is None else weight * factors[1, row]
                at = (cell, top + row, first + node)
                store(grid, at, fma(gaussian, share, load_row(grid, at)))


@jit
def overlap(grid: Array, table: Array, keys: Array, field: Array) -> None:
    """Add up, in `field`, what neighbouring cells hold for the same node."""
    cells, rows, nodes = grid.shape
    size, reach = nodes // 2, int(rows > 1)
    for cell in range(cells):
        for down in range(-reach, reach + 1):
            for right in range(-1, 2):
                other = table[_slot(table, keys, keys[cell, 0] + down, keys[cell, 1] + right)] - 1
                if other < 0:
                    continue
                for row in range(size * (down > 0), rows - size * (down < 0)):
                    for node in range(size * (right > 0), nodes - size * (right < 0), _LANES):
                        theirs = load_row(grid, (other, row - down * size, node - right * size))
                        store(field, (cell, row, node), load_row(field, (cell, row, node)) + theirs)


@jit
def gather(
    points: Array,
    own: Array | None,
    cells: Array,
    widths: Array,
    spacing: float,
    factors: Array | None,
    field: Array,
    scale: float,
    zeroth: Array,
    first: Array,
    second: Array,
) -> tuple[float, float, float, float]:
    """Write the points' moments, less their `own` weights.

    Return the totals of the zeroth, of its squares, of the first's squares and of the second.
    """
    size = field.shape[2] // 2
    total = total_squares = first_squares = second_total = 0.0
    for i in range(len(points)):
        start, ahead = _window(points[i, -1], widths[-1], size)
        top = 0 if factors is None else _window_across(points, i, widths[0], spacing, factors)
        plain = along = along2 = across = across2 = full_row(field, 0)
        for node in range(0, size, _LANES):
            distance, gaussian = _gaussian(ahead, node, spacing)
            if factors is None:
                values = load_row(field, (cells[i], 0, start + node))
            else:
                values = once = twice = full_row(field, 0)
                for row in range(size):
                    term = load_row(field, (cells[i], top + row, start + node)) * factors[1, row]
                    values = values + term
                    once = fma(term, factors[0, row], once)
                    twice = fma(term, factors[0, row] ** 2, twice)
                across, across2 = fma(once, gaussian, across), fma(twice, gaussian, across2)
            values = values * gaussian
            plain = plain + values
            along = fma(values, distance, along)
            along2 = fma(values * distance, distance, along2)
        value = row_sum(plain) * scale
        zeroth[i] = value if own is None else value - own[i]
        total += zeroth[i]
        total_squares += value * value
        if first.shape[1]:
            slope = first[i, -1] = row_sum(along) * (2 * scale)
            first_squares += slope * slope
            if factors is not None:
                slope = first[i, 0] = row_sum(across) * (2 * scale)
                first_squares += slope * slope
        if second.shape[1]:
            second[i, -1] = row_sum(along2) * (4 * scale) - value / 2
            if factors is not None:
                second[i, 0] = row_sum(across2) * (4 * scale) - value / 2
            second_total += (second[i, 0] + second[i, -1]) / 2
    return total, total_squares, first_squares, second_total
