"""The inner loops of the series: a sparse grid in one or two dimensions.

Space is cut into cells of one window's width, and only occupied cells are stored, as an error
may lie 1e12 widths from the rest. A cell holds two windows of nodes per dimension, so that every
point in it finds its whole window there. A grid is (cell, node across, node along); in one
dimension there is a single node across, and `planar` is None.

`profile` is (coefficient, node): each node's Gaussian factor as a polynomial in the point's place
between two nodes, from -1/2 to 1/2. `degree` is an empty array whose number of axes is the
polynomials' degree: as a part of its type, that is a constant to the compiler.
"""

from typing import Any

import numpy as np

from torchitl._jit import jit, jit_helper
from torchitl.kernels.cpu.arrays import Array
from torchitl.kernels.cpu.lane_math import exact_fma, fma, full_row, lane_numbers, row_sum
from torchitl.kernels.cpu.lane_memory import aligned_zeros, load_row, store
from torchitl.kernels.cpu.lanes import lane_count

_LANES = lane_count(np.dtype(np.float64))


@jit_helper
def _cell_and_place(coordinate: float, width: float) -> tuple[Any, float]:
    """The cell's number, and the place within it in [0, 1], without loss far from the origin."""
    rough = np.floor(coordinate * (1 / width))
    if abs(rough) >= 2.0**53:  # neighbouring floats are a cell apart, so only ties interact
        return np.float64(coordinate).view(np.int64), 0.0
    place = exact_fma(-rough, width, coordinate) * (1 / width)
    if 0 <= place < 1:
        return int(rough), place
    return int(rough) + int(np.floor(place)), place - np.floor(place)


@jit_helper
def _slot(table: Array, keys: Array, across: int, along: int) -> np.uint64:
    """Where the hash table has, or would have, a cell. It stores cell indices plus one."""
    mask = np.uint64(len(table) - 1)
    slot = np.uint64((along + across * 0x632BE5AB) * 0x2545F4914F6CDD1D >> 32) & mask
    while table[slot] and (keys[table[slot], 1] != along or keys[table[slot], 0] != across):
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
    """Write each point's cell and place, and add to the `used` cells. Return their number, or -1
    if the keys run out or a point is not finite. Row 0 of `keys` is not used."""
    width_across, width_along = widths[0], widths[-1]
    for i in range(len(points)):
        if not abs(points[i, 0]) + abs(points[i, -1]) + (width_across + width_along) < np.inf:
            return -1
        across = 0
        if planar is not None:
            across, places[i, 0] = _cell_and_place(points[i, 0], width_across)
        along, places[i, -1] = _cell_and_place(points[i, -1], width_along)
        slot = _slot(table, keys, across, along)
        if not table[slot]:
            used += 1
            if used == len(keys):
                return -1
            table[slot], keys[used, 0], keys[used, 1] = used, across, along
        cells[i] = table[slot] - 1
    return used


@jit_helper
def _window(place: float, size: int) -> tuple[int, float]:
    """A point's first node in its cell, and the argument of its profile."""
    first = int(place * size)
    first = first if first < size else size - 1
    return first, place * size - first - 0.5


@jit_helper
def _factors(profile: Array, degree: Array, fraction: float, node: int) -> Array:
    value = load_row(profile, (0, node))
    for power in range(1, degree.ndim + 1):
        value = fma(value, fraction, load_row(profile, (power, node)))
    return value


@jit_helper
def _window_across(place: float, profile: Array, degree: Array, across: Array) -> tuple[int, float]:
    """As `_window`, and fill `across` with the factors."""
    top, fraction = _window(place, len(across))
    for node in range(0, len(across), _LANES):
        store(across, (node,), _factors(profile, degree, fraction, node))
    return top, fraction


@jit
def spread(
    cells: Array,
    places: Array,
    weights: Array | None,
    planar: bool | None,
    profile: Array,
    degree: Array,
    grid: Array,
) -> None:
    """Add each point's weight to its window."""
    size = profile.shape[1]
    across = aligned_zeros((size,), grid)
    for i in range(len(cells)):
        first, fraction = _window(places[i, -1], size)
        top = 0 if planar is None else _window_across(places[i, 0], profile, degree, across)[0]
        for node in range(0, size, _LANES):
            along = _factors(profile, degree, fraction, node)
            along = along if weights is None else along * weights[i]
            for row in range(1 if planar is None else size):
                at = (cells[i], top + row, first + node)
                store(
                    grid, at, fma(along, 1.0 if planar is None else across[row], load_row(grid, at))
                )


@jit
def overlap(grid: Array, table: Array, keys: Array) -> Array:
    """Add up what neighbouring cells hold for the same node."""
    field = aligned_zeros(grid.shape, grid)
    cells, rows, nodes = grid.shape
    size, reach = nodes // 2, int(rows > 1)
    for cell in range(cells):
        for down in range(-reach, reach + 1):
            for right in range(-1, 2):
                other = (
                    table[_slot(table, keys, keys[cell + 1, 0] + down, keys[cell + 1, 1] + right)]
                    - 1
                )
                if other < 0:
                    continue
                for row in range(size * (down > 0), rows - size * (down < 0)):
                    for node in range(size * (right > 0), nodes - size * (right < 0), _LANES):
                        theirs = load_row(grid, (other, row - down * size, node - right * size))
                        store(field, (cell, row, node), load_row(field, (cell, row, node)) + theirs)
    return field


@jit
def gather(
    cells: Array,
    places: Array,
    own: Array | None,
    planar: bool | None,
    squared: bool | None,
    profile: Array,
    degree: Array,
    field: Array,
    spacing: float,
    scale: float,
    zeroth: Array,
    first: Array,
    second: Array,
) -> tuple[float, float, float, float]:
    """Write the points' moments, less their `own` weights.

    Return the totals of the zeroth, of its squares, of the first's squares and of the second.
    """
    size = profile.shape[1]
    middle = (size - 1) / 2
    across = aligned_zeros((size,), field)
    once, twice = 2 * spacing * scale, 4 * spacing * spacing * scale
    total = total_squares = first_squares = second_total = 0.0
    for i in range(len(cells)):
        start, fraction = _window(places[i, -1], size)
        if planar is not None:
            top, fraction_across = _window_across(places[i, 0], profile, degree, across)
        plain = along1 = along2 = across1 = across2 = full_row(field, 0)
        for node in range(0, size, _LANES):
            factors = _factors(profile, degree, fraction, node)
            if planar is None:
                values = load_row(field, (cells[i], 0, start + node))
            else:
                values = values1 = values2 = full_row(field, 0)
                step = fraction_across + middle
                for row in range(size):
                    nodes = load_row(field, (cells[i], top + row, start + node))
                    values = fma(nodes, across[row], values)
                    values1 = fma(nodes, across[row] * step, values1)
                    if squared is not None:
                        values2 = fma(nodes, across[row] * step * step, values2)
                    step -= 1
                across1, across2 = fma(values1, factors, across1), fma(values2, factors, across2)
            steps = (fraction + (middle - node)) - lane_numbers(field)
            values = values * factors
            plain = plain + values
            along1 = fma(values, steps, along1)
            along2 = fma(values * steps, steps, along2)
        value = row_sum(plain) * scale
        zeroth[i] = rest = value if own is None else value - own[i]
        total += rest
        total_squares += value * value
        if first.shape[1]:
            first[i, -1] = slope = row_sum(along1) * once
            first_squares += slope * slope
            if planar is not None:
                first[i, 0] = slope = row_sum(across1) * once
                first_squares += slope * slope
        if squared is not None:
            second[i, 0] = 0
            second[i, -1] = width = row_sum(along2) * twice - value / 2
            second_total += width
            if planar is not None:
                second[i, 0] += row_sum(across2) * twice - value / 2
    return total, total_squares, first_squares, second_total
